/* The registration cache. */
#include "check.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <valgrind/valgrind.h>

static pinpool_cache *cache_with(struct nic *nic, const char *settings, pinpool_flags flags)
{
    pinpool_cache *cache;
    OK(cache_create,
       OPTIONS(pinpool_cache_options, .settings = settings, .registrars = &nic->registrar,
               .registrar_count = 1, .flags = flags),
       &cache);
    return cache;
}

static pinpool_cache_stats cache_stats(pinpool_cache *cache)
{
    pinpool_cache_stats stats = {.struct_size = sizeof stats};
    OK(cache_get_stats, cache, &stats);
    return stats;
}

/* Acquires and releases a range, and returns the number of its registration. */
static uint64_t use(pinpool_cache *cache, char *data, size_t size, pinpool_flags flags)
{
    pinpool_lease lease;
    pinpool_key key;
    OK(cache_acquire, cache, data, size, 0, flags, &lease);
    OK(lease_key, &lease, data, 0, &key);
    CHECK(lease.data == data && lease.size == size && covers(&key, data, size));
    OK(lease_release, &lease, 1);
    return key.local;
}

TEST(an_explicit_cache_hits_until_it_is_told)
{
    struct nic nic;
    pinpool_lease lease;
    char *memory = map(MIB);
    nic_open(&nic, NULL, 0);
    pinpool_cache *cache = cache_with(&nic, NULL, PINPOOL_EXPLICIT);
    OK(cache_check_monitor, cache);
    FAILS(PINPOOL_NOT_FOUND, "not cached", cache_acquire, cache, memory, MIB, 0, PINPOOL_HIT_ONLY, &lease);
    FAILS(PINPOOL_NOT_ALLOCATED, "never granted", lease_release, &lease, 1);
    CHECK(use(cache, memory, MIB, PINPOOL_PERSIST) == 1);
    OK(cache_trim, cache);
    CHECK(use(cache, memory + 100, 100, PINPOOL_HIT_ONLY) == 1);
    OK(cache_invalidate, cache, memory + 4096, 1);
    CHECK(use(cache, memory, MIB, 0) == 2 && cache_stats(cache).invalidations == 1);
    FAILS(PINPOOL_PERMISSION_DENIED, "remote", cache_acquire, cache, memory, 8, PINPOOL_REMOTE_WRITE, 0, &lease);
    FAILS(PINPOOL_INVALID_ARGUMENT, "", cache_acquire, cache, memory, SIZE_MAX, 0, 0, &lease);
    FAILS(PINPOOL_INVALID_ARGUMENT, "NULL", cache_acquire, cache, NULL, 8, 0, 0, &lease);
    OK(destroy, cache);
    nic_close(&nic);
    munmap(memory, MIB);
}

TEST(a_raw_unmap_never_leaves_a_stale_key)
{
    struct nic nic;
    char *memory = map(MIB);
    nic_open(&nic, NULL, 0);
    pinpool_cache *cache = cache_with(&nic, NULL, 0);
    /* Valgrind has no userfaultfd, which tests the cache that has no monitor. */
    FAILS(RUNNING_ON_VALGRIND ? PINPOOL_UNSUPPORTED : PINPOOL_OK, "userfaultfd", cache_check_monitor, cache);
    uint64_t first = use(cache, memory, MIB, 0), second = use(cache, memory, MIB, 0);
    CHECK((first == second) == !RUNNING_ON_VALGRIND);
    CHECK(syscall(SYS_munmap, memory, MIB) == 0);
    CHECK(mmap(memory, MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == memory);
    CHECK(use(cache, memory, MIB, 0) > second);
    OK(destroy, cache);
    nic_close(&nic);
    munmap(memory, MIB);
}

TEST(a_range_acquired_twice_is_deregistered_once_and_an_extra_release_is_an_error)
{
    char *memory = map(MIB);
    for (int fails = 0; fails < 2; fails++) {
        struct nic nic;
        pinpool_lease leases[2];
        nic_open(&nic, "nic", 0);
        pinpool_cache *cache = cache_with(&nic, "cache_policy=deregister-on-release", PINPOOL_EXPLICIT);
        OK(cache_acquire, cache, memory, MIB, 0, 0, &leases[0]);
        OK(cache_acquire, cache, memory, MIB, 0, 0, &leases[1]);
        pinpool_lease copy = leases[0];
        FAILS(PINPOOL_NOT_ALLOCATED, "moved", lease_release, &copy, 1);
        FAILS(PINPOOL_BUSY, "still held: 2", destroy, cache);

        nic.refuse_deregister = fails ? EIO : 0;
        FAILS(fails ? PINPOOL_BACKEND : PINPOOL_OK, "cannot deregister: nic", lease_release, leases, 2);
        FAILS(PINPOOL_NOT_ALLOCATED, "released already", lease_release, &leases[1], 1);
        CHECK(cache_stats(cache).withheld_bytes == (fails ? MIB : 0) && nic.deregistered == !fails);
        OK(cache_flush, cache);
        CHECK(nic.registered == 1 && nic.deregistered == 1 && cache_stats(cache).pinned_bytes == 0);
        OK(destroy, cache);
        nic_close(&nic);
    }
    munmap(memory, MIB);
}

TEST(a_range_above_the_largest_registration_comes_in_pieces)
{
    struct nic nic;
    pinpool_lease lease;
    pinpool_key key;
    char *memory = map(5 * MIB), *at = memory;
    int pieces = 0;
    nic_open(&nic, NULL, 2 * MIB);
    pinpool_cache *cache = cache_with(&nic, NULL, PINPOOL_EXPLICIT | PINPOOL_ALLOW_REMOTE);
    OK(cache_acquire, cache, memory, 5 * MIB, PINPOOL_READ_ONLY | PINPOOL_REMOTE_READ, 0, &lease);
    for (; at < memory + 5 * MIB; at = (char *)key.base + key.size, pieces++) {
        OK(lease_key, &lease, at, 0, &key);
        CHECK(covers(&key, at, 1) && key.size <= 2 * MIB);
    }
    CHECK(pieces == 3 && nic.registered == 3 && nic.access == (PINPOOL_READ_ONLY | PINPOOL_REMOTE_READ));
    FAILS(PINPOOL_UNKNOWN_POINTER, "no key", lease_key, &lease, memory + 5 * MIB, 0, &key);
    OK(lease_release, &lease, 1);
    OK(destroy, cache);
    nic_close(&nic);
    munmap(memory, 5 * MIB);
}

TEST(a_batch_is_all_or_nothing_within_the_budget)
{
    struct nic nic;
    pinpool_lease lease;
    pinpool_key key;
    char *memory = map(MIB);
    pinpool_range ranges[] = {{memory, 100}, {memory + 256 * KIB, 100}, {memory + 512 * KIB, 100}};
    nic_open(&nic, NULL, 0);
    pinpool_cache *cache = cache_with(&nic, "cache_max_regions=2", PINPOOL_EXPLICIT);
    FAILS(PINPOOL_EXHAUSTED, "is 2", cache_acquire_batch, cache, ranges, 3, 0, &lease);
    CHECK(nic.registered == nic.deregistered);
    OK(cache_acquire_batch, cache, ranges, 2, 0, &lease);
    OK(lease_key, &lease, ranges[1].data, 0, &key);
    CHECK(covers(&key, ranges[1].data, 100));
    OK(lease_release, &lease, 1);
    OK(destroy, cache);
    nic_close(&nic);
    munmap(memory, MIB);
}

TEST(pool_memory_resolves_to_the_keys_of_its_pool)
{
    struct nic nic, other;
    pinpool_cache *cache;
    void *block;
    nic_open(&nic, NULL, 0);
    nic_open(&other, NULL, 0);
    pinpool_pool *pool = pool_with(&nic, NULL);
    pinpool_cache_options *options =
        OPTIONS(pinpool_cache_options, .registrars = &other.registrar, .registrar_count = 1,
                .pools = &pool, .pool_count = 1, .flags = PINPOOL_EXPLICIT);
    FAILS(PINPOOL_INVALID_ARGUMENT, "not the cache's", cache_create, options, &cache);
    options->registrars = &nic.registrar;
    OK(cache_create, options, &cache);
    OK(pool_alloc, pool, 1000, 0, &block);
    CHECK(use(cache, block, 1000, 0) == 1 && cache_stats(cache).misses == 0);
    OK(pool_free, pool, block);
    OK(destroy, pool);
    OK(destroy, cache);
    nic_close(&nic);
    nic_close(&other);
}

TEST(a_cache_with_a_lease_out_is_not_destroyed_after_a_failed_rollback)
{
    struct nic first, second;
    pinpool_cache *cache;
    pinpool_lease held, refused;
    char *memory = map(MIB);
    nic_open(&first, "first", 0);
    nic_open(&second, "second", 0);
    pinpool_registrar *both[] = {first.registrar, second.registrar};
    OK(cache_create,
       OPTIONS(pinpool_cache_options, .registrars = both, .registrar_count = 2, .flags = PINPOOL_EXPLICIT),
       &cache);
    OK(cache_acquire, cache, memory, 64, 0, 0, &held);

    /* No retry can reach a key whose rollback failed, so this test frees its handle. */
    second.refuse_register = first.refuse_deregister = EIO;
    FAILS(PINPOOL_BACKEND, "second", cache_acquire, cache, memory + 512 * KIB, 64, 0, 0, &refused);
    FAILS(PINPOOL_BUSY, "leases", destroy, cache);
    CHECK(first.deregistered == 0 && second.deregistered == 0);

    OK(lease_release, &held, 1);
    OK(destroy, cache);
    CHECK(first.registered == 2 && first.deregistered == 1);
    OK(destroy, first.registrar);
    free(first.last_handle);
    nic_close(&second);
    munmap(memory, MIB);
}
