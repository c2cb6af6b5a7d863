/* Regions and endpoints, between real processes, and checkpoint events. */
#include "check.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

struct seat {
    pinpool_region *region;
    pinpool_endpoint *endpoint;
    pinpool_peer id;
};

static struct seat sit_in(pinpool_region *region)
{
    struct seat seat = {.region = region};
    OK(endpoint_create, region, OPTIONS(pinpool_endpoint_options, .ring_size = 16 * KIB), &seat.endpoint);
    OK(endpoint_id, seat.endpoint, &seat.id);
    return seat;
}

static struct seat sit_in_new(const char *name)
{
    pinpool_region *region;
    OK(region_create, OPTIONS(pinpool_region_options, .size = 16 * MIB, .seats = 4, .name = name), &region);
    return sit_in(region);
}

static struct seat sit_beside(struct seat other)
{
    pinpool_region *region;
    OK(region_reopen, other.region, &region);
    return sit_in(region);
}

static void leave(struct seat seat)
{
    OK(destroy, seat.region);
    OK(destroy, seat.endpoint);
}

static pinpool_message receive(struct seat seat, pinpool_status wanted)
{
    pinpool_message message;
    pinpool_error error;
    pinpool_status status;
    while ((status = pinpool_endpoint_recv(seat.endpoint, &message, &error)) == PINPOOL_WOULD_BLOCK)
        OK(endpoint_wait, seat.endpoint, -1);
    expect(__FILE__, __LINE__, status, &error, wanted, "peer");
    return message;
}

static pinpool_pool *pool_on(pinpool_region *region)
{
    pinpool_source *source;
    pinpool_pool *pool;
    OK(source_region, region, &source);
    OK(pool_create, OPTIONS(pinpool_pool_options, .source = source), &pool);
    OK(destroy, source);
    return pool;
}

TEST(a_child_echoes_messages_of_every_size_and_then_leaves)
{
    char name[64], *text = malloc(MIB);
    snprintf(name, sizeof name, "capi-test-%d", getpid());
    int child = fork();
    if (!child) {
        pinpool_region *region;
        pinpool_message message;
        OK(region_open, name, SECONDS(200), &region);
        struct seat seat = sit_in(region);
        while ((message = receive(seat, PINPOOL_OK)).tag != 255)
            OK(endpoint_send, seat.endpoint, message.peer, message.tag, &(pinpool_range){message.data, message.size}, 1);
        leave(seat);
        free(text);
        _exit(0);
    }
    struct seat seat = sit_in_new(name);
    pinpool_peer peer;
    for (size_t count = 0; !count; usleep(1000))
        OK(endpoint_peers, seat.endpoint, &peer, 1, &count);
    for (size_t i = 0; i < MIB; i++)
        text[i] = (char)(i % 251);
    for (size_t size = 0, tag = 0; size < MIB; size = 3 * size + 1, tag++) {
        size_t cut = size / 3;
        pinpool_range parts[] = {{text, cut}, {text + cut, size - cut}, {NULL, 0}};
        if (tag % 3)
            OK(endpoint_send, seat.endpoint, peer, (uint32_t)tag, parts, 1 + tag % 3);
        else
            OK(endpoint_send_blocking, seat.endpoint, peer, (uint32_t)tag, text, size, -1);
        pinpool_message echo = receive(seat, PINPOOL_OK);
        CHECK(echo.peer == peer && echo.tag == tag && echo.size == size && !echo.flags);
        CHECK(!size || !memcmp(echo.data, text, size));
    }
    FAILS(PINPOOL_INVALID_ARGUMENT, "255", endpoint_send, seat.endpoint, peer, 256, NULL, 0);
    FAILS(PINPOOL_TOO_LARGE, "end of memory", endpoint_send, seat.endpoint, peer, 0, &(pinpool_range){text, SIZE_MAX}, 1);
    OK(endpoint_send, seat.endpoint, peer, 255, NULL, 0);
    OK(endpoint_flush, seat.endpoint, -1);
    pinpool_message notice = receive(seat, PINPOOL_PEER_GONE);
    CHECK(notice.peer == peer && notice.flags == PINPOOL_MESSAGE_LEFT);
    join(child);
    leave(seat);
    FAILS(PINPOOL_NOT_FOUND, name, region_open, name, 0, &seat.region);
    free(text);
}

TEST(two_peers_block_towards_each_other_behind_unread_messages)
{
    struct seat seat = sit_in_new(NULL);
    pinpool_peer peer = seat.id;
    int child = fork();
    if (!child)
        seat = sit_beside(seat);
    for (size_t count = !child; !count; usleep(1000))
        OK(endpoint_peers, seat.endpoint, &peer, 1, &count);
    char *text = map(4 * MIB);
    OK(endpoint_send, seat.endpoint, peer, 1, &(pinpool_range){text, 8}, 1);
    OK(endpoint_send_blocking, seat.endpoint, peer, 2, text, 4 * MIB, SECONDS(200));
    CHECK(receive(seat, PINPOOL_OK).size == 8 && receive(seat, PINPOOL_OK).size == 4 * MIB);
    leave(seat);
    if (!child)
        _exit(0);
    join(child);
}

TEST(a_loan_outlives_its_killed_owner)
{
    struct seat seat = sit_in_new(NULL);
    int child = fork();
    if (!child) {
        struct seat own = sit_beside(seat);
        pinpool_pool *pool = pool_on(own.region);
        void *block;
        OK(pool_alloc, pool, MIB, 0, &block);
        memset(block, 7, MIB);
        FAILS(PINPOOL_INVALID_ARGUMENT, "block's end", endpoint_hand_over, own.endpoint, seat.id, 9, pool, block, MIB + 1);
        FAILS(PINPOOL_PEER_GONE, "", endpoint_hand_over, own.endpoint, seat.id + 3, 9, pool, block, MIB);
        OK(endpoint_hand_over, own.endpoint, seat.id, 9, pool, block, MIB);
        FAILS(PINPOOL_NOT_ALLOCATED, "", pool_free, pool, block);
        pause();
    }
    pinpool_lease lease, again;
    pinpool_message message = receive(seat, PINPOOL_OK);
    CHECK(message.flags == PINPOOL_MESSAGE_LOAN && message.size == MIB);
    OK(endpoint_keep, seat.endpoint, &lease);
    FAILS(PINPOOL_WRONG_STATE, "not a loan", endpoint_keep, seat.endpoint, &again);
    CHECK(kill(child, SIGKILL) == 0 && waitpid(child, NULL, 0) == child);

    pinpool_message notice = receive(seat, PINPOOL_PEER_GONE);
    CHECK(notice.peer == message.peer && !notice.flags);
    FAILS(PINPOOL_WOULD_BLOCK, "no message", endpoint_recv, seat.endpoint, &notice);
    FAILS(PINPOOL_PEER_GONE, "", endpoint_send, seat.endpoint, message.peer, 0, NULL, 0);
    FAILS(PINPOOL_PEER_GONE, "", endpoint_add_peer, seat.endpoint, message.peer);
    leave(seat);
    CHECK(lease.size == MIB && ((char *)lease.data)[MIB - 1] == 7);
    OK(lease_release, &lease, 1);
}

TEST(a_fragment_is_built_in_place_while_a_message_is_read)
{
    struct seat one = sit_in_new(NULL), other = sit_beside(one);
    pinpool_lease lease, empty = {0};
    uint64_t built_at, read_at;
    OK(endpoint_try_send, other.endpoint, one.id, 1, &(pinpool_range){"ping", 5}, 1);
    pinpool_message ping = receive(one, PINPOOL_OK);
    FAILS(PINPOOL_TOO_LARGE, "max_fragment", endpoint_fragment, one.endpoint, 4 * MIB, &lease);
    OK(endpoint_fragment, one.endpoint, 3000, &lease);
    CHECK(lease.size == 3000);
    memset(lease.data, 'x', 3000);
    OK(region_offset, one.region, lease.data, &built_at);

    FAILS(PINPOOL_INVALID_ARGUMENT, "fragment's end", endpoint_send_fragment, one.endpoint, other.id, 2, &lease, 3001);
    FAILS(PINPOOL_INVALID_ARGUMENT, "another endpoint", endpoint_send_fragment, other.endpoint, one.id, 2, &lease, 3000);
    FAILS(PINPOOL_PEER_GONE, "", endpoint_send_fragment, one.endpoint, other.id + 2, 2, &lease, 3000);
    FAILS(PINPOOL_NOT_ALLOCATED, "holds nothing", endpoint_send_fragment, one.endpoint, other.id, 2, &empty, 0);
    OK(endpoint_send_fragment, one.endpoint, other.id, 2, &lease, 2000);
    FAILS(PINPOOL_NOT_ALLOCATED, "holds nothing", lease_release, &lease, 1);
    CHECK(!strcmp(ping.data, "ping"));

    pinpool_message message = receive(other, PINPOOL_OK);
    OK(region_offset, other.region, message.data, &read_at);
    CHECK(message.tag == 2 && message.size == 2000 && ((char *)message.data)[1999] == 'x' && read_at == built_at);
    /* More than there are, so each must come back. */
    for (int i = 0; i < 1000; i++) {
        OK(endpoint_fragment, one.endpoint, 3000, &lease);
        OK(lease_release, &lease, 1);
    }
    OK(endpoint_fragment, one.endpoint, 3000, &lease);
    leave(one);
    leave(other);
    OK(lease_release, &lease, 1);
}

TEST(a_send_that_is_only_tried_is_refused_where_another_is_queued)
{
    struct seat one = sit_in_new(NULL), other = sit_beside(one);
    size_t sent = 0, queued;
    pinpool_range parts[] = {{&sent, sizeof sent}, {"tail", 4}};
    while (!pinpool_endpoint_try_send(one.endpoint, other.id, 0, parts, 1 + sent % 2, NULL))
        sent++;
    FAILS(PINPOOL_WOULD_BLOCK, "full", endpoint_try_send, one.endpoint, other.id, 0, parts, 2);
    OK(endpoint_pending, one.endpoint, other.id, &queued);
    CHECK(sent > 100 && queued == 0);
    OK(endpoint_send, one.endpoint, other.id, 0, parts, 1 + sent % 2);
    OK(endpoint_pending, one.endpoint, other.id, &queued);
    CHECK(queued == 1);
    for (size_t i = 0; i <= sent; i++) {
        OK(endpoint_progress, one.endpoint);
        pinpool_message message = receive(other, PINPOOL_OK);
        CHECK(message.size == sizeof i + i % 2 * 4 && !memcmp(message.data, &i, sizeof i));
    }
    OK(endpoint_pending, one.endpoint, other.id, &queued);
    CHECK(queued == 0);
    leave(one);
    leave(other);
}

struct search {
    const char *wanted;
    int found, others, result;
};

static int note_leftover(void *context, const char *path, uint64_t size)
{
    struct search *search = context;
    ++*(!strcmp(path, search->wanted) && size == 16 * MIB ? &search->found : &search->others);
    return search->result;
}

TEST(only_the_region_of_a_dead_process_is_listed_and_removed)
{
    char folder[] = "/tmp/pinpool-capi-XXXXXX", dead[64], live[64], foreign[64], name[64], named[96];
    CHECK(mkdtemp(folder));
    snprintf(dead, sizeof dead, "%s/dead", folder);
    snprintf(live, sizeof live, "%s/live", folder);
    snprintf(foreign, sizeof foreign, "%s/foreign", folder);
    snprintf(name, sizeof name, "capi-leftover-%d", getpid());
    snprintf(named, sizeof named, "/dev/shm/pinpool-%s", name);
    int child = fork();
    if (!child) {
        sit_in_new(dead);
        sit_in_new(name);
        raise(SIGKILL);
    }
    CHECK(waitpid(child, NULL, 0) == child && !fclose(fopen(foreign, "w")));
    struct seat seat = sit_in_new(live);

    struct search search = {.wanted = dead}, by_name = {.wanted = named};
    OK(leftover_list, folder, note_leftover, &search);
    OK(leftover_list, NULL, note_leftover, &by_name);
    CHECK(search.found == 1 && search.others == 0 && by_name.found == 1);
    search.result = EBUSY;
    FAILS(PINPOOL_BUSY, "callback", leftover_list, folder, note_leftover, &search);
    FAILS(PINPOOL_INVALID_ARGUMENT, "NULL", leftover_list, folder, NULL, NULL);

    FAILS(PINPOOL_BUSY, "in use", leftover_remove, live);
    FAILS(PINPOOL_NOT_FOUND, "foreign", leftover_remove, foreign);
    FAILS(PINPOOL_INVALID_ARGUMENT, "NULL", leftover_remove, NULL);
    OK(leftover_remove, named);
    OK(leftover_remove, dead);
    FAILS(PINPOOL_NOT_FOUND, "dead", leftover_remove, dead);
    leave(seat);
    CHECK(access(named, F_OK) && !unlink(foreign) && !rmdir(folder));
    FAILS(PINPOOL_NOT_FOUND, folder, leftover_list, folder, note_leftover, &search);
}

TEST(offsets_and_areas_mean_the_same_in_every_mapping)
{
    struct seat seat = sit_in_new(NULL);
    pinpool_pool *pool = pool_on(seat.region);
    pinpool_region *other;
    void *block, *there, *area;
    uint64_t offset;
    int fd;
    OK(region_fd, seat.region, &fd);
    OK(region_open_fd, fd, &other);
    OK(pool_alloc, pool, 6, 0, &block);
    OK(region_offset, seat.region, memcpy(block, "hello", 6), &offset);
    OK(region_area, seat.region, "root", 8, &area);
    memcpy(area, &offset, 8);

    OK(region_area, other, "root", 8, &area);
    OK(region_address, other, *(uint64_t *)area, 6, &there);
    CHECK(there != block && !strcmp(there, "hello"));
    pinpool_region_stats stats = {.struct_size = sizeof stats};
    OK(region_get_stats, other, &stats);
    CHECK((char *)stats.base + offset == there && stats.seats == 4 && stats.size == 16 * MIB);
    CHECK(pinpool_region_address(other, offset, SIZE_MAX, &there, NULL) != PINPOOL_OK && !there);
    OK(pool_free, pool, block);
    OK(destroy, pool);
    OK(destroy, other);
    leave(seat);
}

TEST(a_buffered_send_is_a_copy_and_the_descriptor_wakes_its_receiver)
{
    struct seat from = sit_in_new(NULL), to = sit_beside(from);
    pinpool_send_buffer *buffer;
    pinpool_message message;
    char *memory = malloc(MIB), text[64];
    struct pollfd ready = {.fd = -1, .events = POLLIN};
    while (ready.fd < 0) {
        FAILS(PINPOOL_WOULD_BLOCK, "", endpoint_recv, to.endpoint, &message);
        OK(endpoint_arm, to.endpoint, &ready.fd);
    }
    OK(send_buffer_create, NULL, &buffer);
    OK(send_buffer_attach, buffer, memory, MIB);
    for (int i = 0; i < 1000; i++)
        OK(endpoint_send_buffered, from.endpoint, buffer, to.id, 1, &(pinpool_range){memset(text, i, 64), 64}, 1);
    pinpool_endpoint_stats stats = {.struct_size = sizeof stats};
    OK(endpoint_get_stats, from.endpoint, &stats);
    CHECK(stats.pending > 0 && poll(&ready, 1, 200000) == 1);
    for (int i = 0; i < 1000; i++) {
        while (pinpool_endpoint_recv(to.endpoint, &message, NULL) == PINPOOL_WOULD_BLOCK)
            OK(endpoint_progress, from.endpoint);
        CHECK(message.size == 64 && !memcmp(message.data, memset(text, i, 64), 64));
    }
    OK(endpoint_remove_peer, from.endpoint, to.id);
    FAILS(PINPOOL_PEER_GONE, "", endpoint_send, from.endpoint, to.id, 0, NULL, 0);
    OK(endpoint_add_peer, from.endpoint, to.id);
    OK(destroy, buffer);
    free(memory);
    leave(from);
    leave(to);
}

TEST(a_forked_child_destroys_what_it_inherited_and_the_parent_keeps_its_seat)
{
    struct seat first = sit_in_new(NULL), second = sit_beside(first);
    int child = fork();
    if (!child) {
        leave(first);
        leave(second);
        _exit(0);
    }
    join(child);
    OK(endpoint_send, first.endpoint, second.id, 3, NULL, 0);
    CHECK(receive(second, PINPOOL_OK).tag == 3);
    leave(first);
    leave(second);
}

static void ignore(int number)
{
    (void)number;
}

TEST(a_signal_interrupts_a_flush_that_sets_messages_aside)
{
    static char bytes[8 * MIB];
    struct seat peer = sit_in_new(NULL), seat;
    OK(region_reopen, peer.region, &seat.region);
    OK(endpoint_create, seat.region, OPTIONS(pinpool_endpoint_options, .max_set_aside = 1, .interruptible = 1), &seat.endpoint);
    OK(endpoint_id, seat.endpoint, &seat.id);
    OK(endpoint_send, peer.endpoint, seat.id, 1, &(pinpool_range){bytes, 1000}, 1);
    OK(endpoint_send, peer.endpoint, seat.id, 2, &(pinpool_range){bytes, 1000}, 1);
    OK(endpoint_send, seat.endpoint, peer.id, 0, &(pinpool_range){bytes, sizeof bytes}, 1);

    struct sigaction action = {.sa_handler = ignore, .sa_flags = SA_RESTART};
    struct itimerval often = {{0, 20000}, {0, 20000}}, never = {{0, 0}, {0, 0}}, old;
    CHECK(sigaction(SIGALRM, &action, NULL) == 0 && setitimer(ITIMER_REAL, &often, &old) == 0);
    FAILS(PINPOOL_INTERRUPTED, "signal", endpoint_flush, seat.endpoint, -1);
    CHECK(setitimer(ITIMER_REAL, &never, NULL) == 0 && signal(SIGALRM, SIG_DFL) != SIG_ERR);
    CHECK(setitimer(ITIMER_REAL, &old, NULL) == 0);

    pinpool_endpoint_stats stats = {.struct_size = sizeof stats};
    OK(endpoint_get_stats, seat.endpoint, &stats);
    CHECK(stats.set_aside_bytes >= 1000 && stats.set_aside_bytes < 2000);
    CHECK(receive(seat, PINPOOL_OK).tag == 1 && receive(seat, PINPOOL_OK).tag == 2);
    leave(seat);
    leave(peer);
}

static void note_file(void *context, const char *path)
{
    snprintf(context, 256, "%s", path);
}

TEST(a_checkpoint_and_a_restart_move_everything_to_a_new_device)
{
    char folder[] = "/tmp/pinpool-capi-XXXXXX", path[256], noted[256] = "";
    CHECK(mkdtemp(folder));
    snprintf(path, sizeof path, "%s/region", folder);
    struct seat seat = sit_in_new(path);
    struct nic old, new;
    pinpool_cache *cache;
    pinpool_lease lease;
    pinpool_key before, after;
    void *block;
    nic_open(&old, NULL, 0);
    nic_open(&new, NULL, 0);
    pinpool_pool *pool = pool_with(&old, NULL);
    OK(cache_create, OPTIONS(pinpool_cache_options, .registrars = &old.registrar, .registrar_count = 1, .flags = PINPOOL_EXPLICIT), &cache);
    OK(pool_alloc, pool, 6, 0, &block);
    OK(pool_key, pool, memcpy(block, "saved", 6), 0, &before);
    OK(region_sync, seat.region);
    void *parts[] = {seat.region, pool, seat.endpoint, cache, seat.endpoint};

    FAILS(PINPOOL_WRONG_STATE, "checkpoint", notify, parts, 5, PINPOOL_CONTINUE, NULL, NULL);
    FAILS(PINPOOL_INVALID_ARGUMENT, "no such event", notify, parts, 5, 0, NULL, NULL);
    OK(cache_acquire, cache, path, 8, 0, 0, &lease);
    FAILS(PINPOOL_BUSY, "still held", notify, parts, 5, PINPOOL_CHECKPOINT, NULL, NULL);
    FAILS(PINPOOL_BUSY, "in use", registrar_replace, old.registrar, new.registrar);
    CHECK(old.deregistered == 0);
    OK(lease_release, &lease, 1);

    OK(notify, parts, 5, PINPOOL_CHECKPOINT, note_file, noted);
    CHECK(!strcmp(noted, path) && old.registered == old.deregistered);
    OK(registrar_replace, old.registrar, NULL);
    CHECK(old.destroyed == 1);
    OK(registrar_replace, old.registrar, new.registrar);
    OK(notify, parts, 5, PINPOOL_RESTART, NULL, NULL);
    OK(pool_key, pool, block, 0, &after);
    CHECK(after.generation != before.generation && new.registered == 1 && !strcmp(block, "saved"));

    struct seat peer = sit_in_new(NULL);
    pinpool_region *fresh;
    OK(region_reopen, peer.region, &fresh);
    OK(endpoint_rejoin, seat.endpoint, fresh);
    OK(endpoint_send, seat.endpoint, peer.id, 5, NULL, 0);
    CHECK(receive(peer, PINPOOL_OK).tag == 5);

    /* This frees the block too. */
    OK(notify, parts + 1, 3, PINPOOL_TERMINATE, NULL, NULL);
    CHECK(new.deregistered == 1);
    OK(destroy, pool);
    OK(destroy, cache);
    OK(destroy, fresh);
    leave(seat);
    leave(peer);
    nic_close(&old);
    nic_close(&new);
    CHECK(unlink(path) == 0 && rmdir(folder) == 0);
}
