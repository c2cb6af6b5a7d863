/* Zeroed blocks, batches, sizes, waiting and prefilling. */
#include "check.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stddef.h>
#include <sys/mman.h>

static size_t usable(pinpool_pool *pool, void *block)
{
    size_t size;
    OK(pool_usable_size, pool, block, &size);
    return size;
}

TEST(a_zeroed_block_is_zero_when_it_is_reused_and_knows_its_size)
{
    pinpool_pool *pool;
    size_t sizes[] = {1, 100, 4096, 5000, MIB + 1}, size;
    OK(pool_create, NULL, &pool);
    for (int i = 0; i < 5; i++) {
        void *dirty, *block;
        OK(pool_alloc, pool, sizes[i], 64, &dirty);
        OK(pool_free, pool, memset(dirty, 0xEE, usable(pool, dirty)));
        FAILS(PINPOOL_NOT_ALLOCATED, "freed already", pool_usable_size, pool, dirty, &size);
        OK(pool_alloc_zeroed, pool, sizes[i], 64, &block);
        char *bytes = block;
        CHECK(block == dirty && !bytes[0] && !memcmp(bytes, bytes + 1, sizes[i] - 1));
        CHECK(usable(pool, block) == sizes[i]);
        FAILS(PINPOOL_NOT_ALLOCATED, "interior", pool_usable_size, pool, bytes + 1, &size);
        OK(pool_realloc, pool, &block, sizes[i] + 3);
        CHECK(usable(pool, block) == sizes[i] + 3);
        OK(pool_free, pool, block);
    }
    FAILS(PINPOOL_UNKNOWN_POINTER, "", pool_usable_size, pool, sizes, &size);
    OK(destroy, pool);
}

TEST(a_batch_of_blocks_is_all_or_nothing_and_a_bad_pointer_stops_no_other_free)
{
    struct nic nic;
    void *blocks[100];
    nic_open(&nic, NULL, 0);
    pinpool_pool *pool = pool_with(&nic, "limit=1M segment_size=128K");
    memset(blocks, 1, sizeof blocks);
    FAILS(PINPOOL_EXHAUSTED, "free blocks, or raise the setting limit", pool_alloc_batch, pool, 16 * KIB, 0, blocks, 100);
    CHECK(!blocks[0] && !blocks[99] && pool_stats(pool).held_bytes == 0 && nic.registered == nic.deregistered);
    FAILS(PINPOOL_INVALID_ARGUMENT, "NULL: blocks", pool_alloc_batch, pool, 8, 0, NULL, 1);
    FAILS(PINPOOL_TOO_LARGE, "blocks", pool_alloc_batch, pool, 8, 0, blocks, SIZE_MAX);
    OK(pool_alloc_batch, pool, 8, 0, NULL, 0);

    OK(pool_alloc_batch, pool, 1000, 4096, blocks, 100);
    for (int i = 0; i < 100; i++)
        CHECK((uintptr_t)blocks[i] % 4096 == 0 && usable(pool, blocks[i]) == 1000);
    void *kept = blocks[50];
    blocks[50] = blocks[49];
    FAILS(PINPOOL_NOT_ALLOCATED, "freed already", pool_free_batch, pool, blocks, 100);
    CHECK(!blocks[49] && blocks[50] && !blocks[99] && pool_stats(pool).live_blocks == 1);
    blocks[50] = kept;
    OK(pool_free_batch, pool, blocks, 100);

    pinpool_reserve *reserve;
    OK(reserve_create, pool, OPTIONS(pinpool_reserve_options, .size = 1500, .initial = 60, .max = 60), &reserve);
    FAILS(PINPOOL_EXHAUSTED, "pinpool_reserve_options", reserve_alloc_batch, reserve, blocks, 61);
    OK(reserve_alloc_batch, reserve, blocks, 50);
    OK(reserve_alloc_batch, reserve, blocks + 50, 10);
    CHECK(usable(pool, blocks[59]) == 1500 && pool_stats(pool).live_blocks == 60);
    FAILS(PINPOOL_TIMED_OUT, "", reserve_alloc_timeout, reserve, 0, &kept);
    OK(pool_free_batch, pool, blocks, 60);
    OK(reserve_alloc_timeout, reserve, -1, &kept);
    OK(pool_free, pool, kept);
    OK(destroy, reserve);
    OK(destroy, pool);
    nic_close(&nic);
}

static void *wait_for_a_block(void *pool)
{
    void *block;
    OK(pool_alloc_timeout, pool, 4096, 0, -1, &block);
    return block;
}

TEST(a_call_that_waits_gets_what_another_thread_frees)
{
    pinpool_pool *pool;
    pthread_t waiter;
    void *all, *block;
    OK(pool_create, OPTIONS(pinpool_pool_options, .settings = "limit=1M"), &pool);
    FAILS(PINPOOL_TOO_LARGE, "", pool_alloc_timeout, pool, 2 * MIB, 0, -1, &block);
    OK(pool_alloc, pool, MIB, 0, &all);
    FAILS(PINPOOL_TIMED_OUT, "raise the setting limit", pool_alloc_timeout, pool, 8, 0, 1000, &block);
    CHECK(pthread_create(&waiter, NULL, wait_for_a_block, pool) == 0);
    while (pool_stats(pool).waiters == 0)
        sched_yield();
    OK(pool_free, pool, all);
    CHECK(pthread_join(waiter, &block) == 0);

    pinpool_pool_stats s = pool_stats(pool);
    CHECK(s.live_bytes == 4096 && s.waiters == 0 && s.largest_available_bytes > 512 * KIB);
    CHECK(s.held_bytes == s.live_bytes + s.fenced_bytes + s.thread_cache_bytes + s.slab_free_bytes + s.heap_free_bytes);
    OK(pool_free, pool, block);
    OK(destroy, pool);
}

static void note_progress(void *last, size_t ready)
{
    CHECK(ready >= *(size_t *)last);
    *(size_t *)last = ready;
}

TEST(a_prefilled_pool_serves_without_registering)
{
    struct nic nic;
    size_t ready = 0;
    void *block;
    nic_open(&nic, NULL, 0);
    pinpool_pool *pool = pool_with(&nic, "limit=8M segment_size=1M");
    FAILS(PINPOOL_TOO_LARGE, "", pool_prefill, pool, 9 * MIB, 0, NULL, NULL);
    nic.refuse_register = EIO;
    FAILS(PINPOOL_BACKEND, "cannot register", pool_prefill, pool, 4 * MIB, 0, NULL, NULL);
    OK(pool_prefill, pool, 4 * MIB, 0, note_progress, &ready);
    OK(pool_alloc, pool, MIB, 0, &block);
    CHECK(ready == 4 * MIB && nic.registered == 4);
    OK(pool_free, pool, block);
    OK(destroy, pool);
    nic_close(&nic);

    ready = 0;
    OK(pool_create, NULL, &pool);
    OK(pool_prefill, pool, 8 * MIB, 3, note_progress, &ready);
    CHECK(ready >= 8 * MIB && pool_stats(pool).held_bytes == ready);
    OK(destroy, pool);
}

TEST(device_memory_is_prefilled_and_never_touched)
{
    pinpool_source *source;
    pinpool_pool *pool;
    void *block, *memory = mmap(NULL, 4 * MIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    OK(source_buffer, memory, 4 * MIB, PINPOOL_DEVICE_MEMORY, &source);
    OK(pool_create, OPTIONS(pinpool_pool_options, .source = source), &pool);
    OK(pool_prefill, pool, 2 * MIB, 1, NULL, NULL);
    CHECK(pool_stats(pool).held_bytes >= 2 * MIB);
    FAILS(PINPOOL_UNSUPPORTED, "device memory", pool_alloc_zeroed, pool, 8, 0, &block);
    OK(destroy, pool);
    OK(destroy, source);
    munmap(memory, 4 * MIB);
}
