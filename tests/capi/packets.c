/* Packet reserves, their caches, and packets. */
#include "check.h"

#include <errno.h>
#include <pthread.h>

struct rig {
    struct nic nic;
    pinpool_pool *pool;
    pinpool_packet_reserve *reserve;
    pinpool_packet_cache *cache;
};

/* Its blocks have 256 bytes, of which 32 are headroom. */
static void rig_open(struct rig *rig, size_t count)
{
    nic_open(&rig->nic, "nic", 0);
    rig->pool = pool_with(&rig->nic, NULL);
    OK(packet_reserve_create, rig->pool,
       OPTIONS(pinpool_packet_reserve_options, .size = 256, .count = count, .headroom = 32), &rig->reserve);
    OK(packet_cache_create, rig->reserve, &rig->cache);
}

static void rig_close(struct rig *rig)
{
    OK(destroy, rig->cache);
    OK(destroy, rig->reserve);
    OK(destroy, rig->pool);
    nic_close(&rig->nic);
}

static size_t take(pinpool_packet_cache *cache, pinpool_packet **packets, size_t count)
{
    size_t taken;
    OK(packet_take, cache, packets, count, &taken);
    return taken;
}

static int has_shape(const pinpool_packet *packet, size_t headroom, size_t size)
{
    return pinpool_packet_headroom(packet) == headroom && pinpool_packet_size(packet) == size &&
           pinpool_packet_tailroom(packet) == 256 - headroom - size;
}

TEST(packet_headers_go_on_and_come_off_in_place)
{
    struct rig rig;
    pinpool_packet *packet;
    pinpool_key key, same;
    rig_open(&rig, 1);
    for (int round = 0; round < 2; round++) {
        CHECK(take(rig.cache, &packet, 1) == 1 && has_shape(packet, 32, 0));
        char *body = memcpy(pinpool_packet_data(packet), "body", 4);
        CHECK((uintptr_t)body % 64 == 32);
        OK(packet_set_size, packet, 224);
        OK(packet_set_size, packet, 4);
        OK(packet_prepend, packet, 5);
        CHECK(!memcmp(memcpy(pinpool_packet_data(packet), "head ", 5), "head body", 9));
        FAILS(PINPOOL_TOO_LARGE, "headroom", packet_prepend, packet, 28);
        FAILS(PINPOOL_TOO_LARGE, "headroom", packet_prepend, packet, SIZE_MAX);
        FAILS(PINPOOL_TOO_LARGE, "do not fit", packet_set_size, packet, 230);
        CHECK(has_shape(packet, 27, 9));
        OK(packet_advance, packet, 5);
        CHECK(pinpool_packet_data(packet) == body && has_shape(packet, 32, 4));

        OK(packet_key, packet, 0, &key);
        OK(pool_key, rig.pool, body, 0, &same);
        CHECK(covers(&key, body, 224) && !memcmp(&key, &same, sizeof key));
        FAILS(PINPOOL_NOT_FOUND, "index", packet_key, packet, 1, &key);
        OK(packet_advance, packet, 5);
        CHECK(has_shape(packet, 36, 0));
        OK(packet_give, rig.cache, &packet, 1);
    }
    rig_close(&rig);
}

struct stamping {
    pinpool_pool *pool;
    int calls, fail_at;
};

static int stamp(void *context, void *block, size_t size)
{
    struct stamping *it = context;
    pinpool_key key;
    OK(pool_key, it->pool, block, 0, &key);
    CHECK(size == 100 && (uintptr_t)block % 128 == 0 && covers(&key, block, size));
    memcpy(block, &block, sizeof block);
    return ++it->calls == it->fail_at ? ENOSPC : 0;
}

TEST(packet_blocks_are_initialised_once_and_a_failure_leaves_nothing)
{
    struct rig rig;
    pinpool_packet *packets[40];
    nic_open(&rig.nic, "nic", 0);
    struct stamping stamping = {rig.pool = pool_with(&rig.nic, NULL), 0, 7};
    pinpool_packet_reserve_options *options = OPTIONS(
        pinpool_packet_reserve_options, .size = 100, .count = 40, .align = 128, .init = stamp, .context = &stamping);
    FAILS(PINPOOL_EXHAUSTED, "init", packet_reserve_create, rig.pool, options, &rig.reserve);
    FAILS(PINPOOL_INVALID_ARGUMENT, "at least one", packet_reserve_create, rig.pool, NULL, &rig.reserve);
    options->headroom = 101;
    FAILS(PINPOOL_INVALID_ARGUMENT, "headroom", packet_reserve_create, rig.pool, options, &rig.reserve);
    CHECK(!rig.reserve && stamping.calls == 7 && pool_stats(rig.pool).live_blocks == 0);

    options->headroom = 0;
    OK(packet_reserve_create, rig.pool, options, &rig.reserve);
    OK(packet_cache_create, rig.reserve, &rig.cache);
    CHECK(take(rig.cache, packets, 40) == 40 && stamping.calls == 47);
    for (int i = 0; i < 40; i++)
        CHECK(*(void **)pinpool_packet_data(packets[i]) == pinpool_packet_data(packets[i]));
    OK(packet_give, rig.cache, packets, 40);
    rig_close(&rig);
}

TEST(a_bad_packet_in_a_burst_loses_none)
{
    struct rig ours, theirs;
    pinpool_packet *packets[9], *foreign;
    size_t taken;
    rig_open(&ours, 8);
    rig_open(&theirs, 8);
    FAILS(PINPOOL_TOO_LARGE, "larger than its reserve", packet_take, ours.cache, packets, 9, &taken);
    FAILS(PINPOOL_INVALID_ARGUMENT, "packets", packet_take, ours.cache, NULL, 1, &taken);
    FAILS(PINPOOL_INVALID_ARGUMENT, "taken", packet_take, ours.cache, packets, 1, NULL);
    FAILS(PINPOOL_INVALID_ARGUMENT, "packet_cache", packet_give, (void *)ours.reserve, packets, 0);
    CHECK(take(ours.cache, NULL, 0) == 0 && take(theirs.cache, &foreign, 1) == 1);
    CHECK(take(ours.cache, packets, 5) == 5 && take(ours.cache, packets + 5, 4) == 3);
    OK(packet_set_size, packets[0], 7);

    pinpool_packet *unknown[] = {foreign, NULL, (void *)((char *)packets[0] + 1), pinpool_packet_data(packets[0])};
    for (int i = 0; i < 4; i++) {
        packets[8] = unknown[i];
        FAILS(PINPOOL_UNKNOWN_POINTER, "index 8", packet_give, ours.cache, packets, 9);
    }
    packets[8] = packets[3];
    FAILS(PINPOOL_NOT_ALLOCATED, "index 8", packet_give, ours.cache, packets, 9);
    CHECK(has_shape(packets[0], 32, 7) && take(ours.cache, packets + 8, 1) == 0);

    OK(packet_give, ours.cache, packets, 8);
    FAILS(PINPOOL_NOT_ALLOCATED, "given back", packet_give, ours.cache, packets, 1);
    FAILS(PINPOOL_NOT_ALLOCATED, "given back", packet_set_size, packets[0], 1);
    FAILS(PINPOOL_INVALID_ARGUMENT, "NULL", packet_advance, NULL, 1);
    FAILS(PINPOOL_INVALID_ARGUMENT, "not pinpool's", destroy, foreign);
    CHECK(!pinpool_packet_data(packets[0]) && !pinpool_packet_size(packets[0]) && !pinpool_packet_data(NULL));
    OK(packet_give, theirs.cache, &foreign, 1);
    rig_close(&ours);
    rig_close(&theirs);
}

TEST(a_packet_id_comes_back_once_and_keeps_its_reserve)
{
    struct rig ours, theirs;
    pinpool_packet *packet, *back;
    uint64_t id, again;
    rig_open(&ours, 4);
    rig_open(&theirs, 4);
    take(ours.cache, &packet, 1);
    OK(packet_prepend, packet, 3);
    FAILS(PINPOOL_INVALID_ARGUMENT, "id", packet_to_id, packet, NULL);
    OK(packet_to_id, packet, &id);
    FAILS(PINPOOL_NOT_ALLOCATED, "as an id", packet_to_id, packet, &again);
    FAILS(PINPOOL_NOT_ALLOCATED, "as an id", packet_give, ours.cache, &packet, 1);
    FAILS(PINPOOL_NOT_ALLOCATED, "foreign", packet_from_id, theirs.reserve, id, &back);
    FAILS(PINPOOL_INVALID_ARGUMENT, "packet", packet_from_id, ours.reserve, id, NULL);
    OK(destroy, ours.cache);
    FAILS(PINPOOL_BUSY, "packets are still out", destroy, ours.reserve);
    FAILS(PINPOOL_BUSY, "still has caches", destroy, theirs.reserve);
    FAILS(PINPOOL_BUSY, "blocks", destroy, theirs.pool);

    OK(packet_from_id, ours.reserve, id, &back);
    CHECK(back == packet && has_shape(packet, 29, 3));
    for (uint64_t state = 0; state < 16; state++)
        FAILS(PINPOOL_NOT_ALLOCATED, "come back", packet_from_id, ours.reserve, id ^ state << 32, &back);
    OK(packet_cache_create, ours.reserve, &ours.cache);
    OK(packet_give, ours.cache, &packet, 1);
    rig_close(&ours);
    rig_close(&theirs);
}

static pinpool_packet *handed[2000];

static void *give_all(void *cache)
{
    for (size_t i = 0; i < 2000; i += 25)
        OK(packet_give, cache, handed + i, 25);
    return NULL;
}

TEST(packets_in_another_threads_cache_are_taken_back)
{
    struct rig rig;
    pinpool_packet_cache *other;
    pthread_t thread;
    rig_open(&rig, 2000);
    OK(packet_cache_create, rig.reserve, &other);
    CHECK(take(rig.cache, handed, 2000) == 2000);
    CHECK(!pthread_create(&thread, NULL, give_all, other) && !pthread_join(thread, NULL));
    CHECK(take(rig.cache, handed, 2000) == 2000);
    OK(packet_give, rig.cache, handed, 2000);
    OK(destroy, other);
    rig_close(&rig);
}
