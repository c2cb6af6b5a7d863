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

TEST(a_persistent_range_stays_until_it_is_unpersisted)
{
    struct nic nic;
    pinpool_lease lease;
    char *memory = map(MIB);
    nic_open(&nic, NULL, 0);
    pinpool_cache *cache = cache_with(&nic, NULL, PINPOOL_EXPLICIT);
    use(cache, memory, MIB, PINPOOL_PERSIST);
    OK(cache_trim, cache);
    CHECK(nic.deregistered == 0);
    OK(cache_unpersist, cache, memory + 4096, 1);
    CHECK(nic.deregistered == 1);
    FAILS(PINPOOL_PERMISSION_DENIED, "PINPOOL_ALLOW_REMOTE", cache_acquire, cache, memory, 8, PINPOOL_REMOTE_READ, 0, &lease);
    OK(destroy, cache);
    nic_close(&nic);
    munmap(memory, MIB);
}

TEST(a_shared_mapping_is_cached_only_on_request)
{
    struct nic nic;
    pinpool_cache *cache;
    nic_open(&nic, NULL, 0);
    for (int is_asked = 0; is_asked < 2; is_asked++) {
        int flags = MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE;
        char *memory = mmap(NULL, MIB, PROT_READ | PROT_WRITE, flags, -1, 0);
        cache = cache_with(&nic, NULL, is_asked ? PINPOOL_WATCH_SHARED : 0);
        uint64_t first = use(cache, memory, MIB, 0), second = use(cache, memory, MIB, 0);
        CHECK((first == second) == (is_asked && !RUNNING_ON_VALGRIND));
        CHECK(mmap(memory, MIB, PROT_READ | PROT_WRITE, flags | MAP_FIXED, -1, 0) == memory);
        CHECK(use(cache, memory, MIB, 0) > second);
        OK(destroy, cache);
        munmap(memory, MIB);
    }
    FAILS(PINPOOL_INVALID_ARGUMENT, "exclude", cache_create,
          OPTIONS(pinpool_cache_options, .flags = PINPOOL_EXPLICIT | PINPOOL_WATCH_SHARED), &cache);
    nic_close(&nic);
}

static int count_up(void *count, pinpool_access access, pinpool_key *key)
{
    key->local = access;
    return ++*(int *)count, 0;
}

static int count_down(void *count, const pinpool_key *key)
{
    return --*(int *)count, key->size == 0;
}

TEST(a_registrar_that_pins_by_address_keeps_nothing_past_its_lease)
{
    int live = 0;
    struct nic nic = {0};
    char *memory = map(MIB);
    OK(registrar_create,
       OPTIONS(pinpool_registrar_callbacks, .context = &live, .register_range = count_up, .deregister_range = count_down),
       PINPOOL_PINS_BY_ADDRESS, &nic.registrar);
    pinpool_cache *cache = cache_with(&nic, NULL, PINPOOL_EXPLICIT);
    use(cache, memory, MIB, 0);
    CHECK(live == 0 && cache_stats(cache).misses == 1);
    OK(destroy, cache);
    OK(destroy, nic.registrar);
    munmap(memory, MIB);
}

TEST(a_registrys_block_has_its_own_keys_at_the_caches_indexes)
{
    struct nic a, b;
    pinpool_registry *registry;
    pinpool_cache *cache;
    pinpool_lease lease;
    pinpool_key key;
    void *both, *only_b;
    nic_open(&a, NULL, 0);
    nic_open(&b, NULL, 0);
    pinpool_registrar *registrars[] = {a.registrar, b.registrar};
    pinpool_cache_options *options =
        OPTIONS(pinpool_cache_options, .registrars = registrars, .registrar_count = 2, .registries = &registry,
                .registry_count = 1, .flags = PINPOOL_EXPLICIT | PINPOOL_ALLOW_REMOTE);
    OK(registry_create, NULL, &registry);
    OK(registry_add, registry, "b", b.registrar, 0);
    FAILS(PINPOOL_INVALID_ARGUMENT, "pinpool_registry_add", cache_create, options, &cache);
    OK(registry_add, registry, "a", a.registrar, 0);
    OK(cache_create, options, &cache);

    OK(registry_alloc, registry, 100, 0, "a,b", 0, &both);
    for (int round = 1; round <= 2; round++) {
        /* The registry lacks the second round's right, so the cache registers for itself. */
        OK(cache_acquire, cache, both, 100, round == 2 ? PINPOOL_REMOTE_READ : 0, 0, &lease);
        OK(lease_key, &lease, both, 0, &key);
        CHECK(key.handle == a.last_handle && a.registered == round);
        OK(lease_key, &lease, both, 1, &key);
        CHECK(key.handle == b.last_handle && b.registered == round);
        OK(lease_release, &lease, 1);
    }
    OK(registry_alloc, registry, 100, 0, "b", 0, &only_b);
    OK(cache_acquire, cache, only_b, 100, 0, 0, &lease);
    FAILS(PINPOOL_NOT_FOUND, "pinpool_registry_alloc", lease_key, &lease, only_b, 0, &key);
    OK(lease_key, &lease, only_b, 1, &key);
    CHECK(key.handle == b.last_handle);
    OK(lease_release, &lease, 1);

    OK(registry_free, registry, both);
    OK(registry_free, registry, only_b);
    OK(destroy, registry);
    OK(destroy, cache);
    nic_close(&a);
    nic_close(&b);
}
