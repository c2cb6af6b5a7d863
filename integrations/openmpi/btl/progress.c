/* Messages are delivered from where their senders wrote them. Their bytes last only until the next
 * receive, so one call at a time receives, and one from another thread or from a callback only sends. */
#include "progress.h"
#include "rma.h"
#include "send.h"

#include <time.h>

enum { MOST_AT_ONCE = 64, RARE_NANOSECONDS = 5000, PREFETCHED = 1024 };

/* All under the lock. */
static bool is_receiving;
/* The calls that have found a message since one last found none. */
static unsigned streak;
static bool is_called_rarely;

static __attribute__((cold, noinline)) void report(pinpool_status status, const pinpool_message *message,
                                                   const pinpool_error *error)
{
    /* A rank closes its endpoint only after all have entered MPI_Finalize. */
    if (status == PINPOOL_PEER_GONE && (message->flags & PINPOOL_MESSAGE_LEFT))
        return;
    opal_proc_t *proc = status == PINPOOL_PEER_GONE ? peer_of(message->peer)->proc : NULL;
    if (proc)
        fail(proc, "rank %" PRIu32 " has died", proc->proc_name.vpid);
    fail(NULL, "cannot receive: %s", error->message);
}

static inline __attribute__((always_inline)) void deliver(const pinpool_message *message)
{
    transport.received++;
    if (OPAL_UNLIKELY(message->tag == RMA_TAG)) {
        rma_receive(message);
        return;
    }
    /* The first lines then arrive together, while Open MPI matches the header. */
    for (size_t at = 64; OPAL_UNLIKELY(at < message->size) && at < PREFETCHED; at += 64)
        __builtin_prefetch((char *)message->data + at);
    const mca_btl_active_message_callback_t *handler = &mca_btl_base_active_message_trigger[message->tag];
    if (OPAL_UNLIKELY(message->tag >= MCA_BTL_TAG_MAX || !handler->cbfunc))
        fail(NULL, "nothing takes messages with tag %d", message->tag);
    static mca_btl_base_segment_t segment;
    static mca_btl_base_descriptor_t descriptor = {.des_segments = &segment, .des_segment_count = 1};
    segment.seg_addr.pval = message->data;
    segment.seg_len = message->size;
    handler->cbfunc(&transport.module, message->tag, &descriptor, handler->cbdata);
}

/* Times the gap between two calls, early in a streak and then now and again. */
static __attribute__((noinline)) void time_calls(bool is_second)
{
    static int64_t before;
    struct timespec clock;
    clock_gettime(CLOCK_MONOTONIC, &clock);
    int64_t now = clock.tv_sec * INT64_C(1000000000) + clock.tv_nsec;
    if (is_second)
        is_called_rarely = now - before > RARE_NANOSECONDS;
    before = now;
}

/* A caller that spins most likely waits for the first whole message. Looking for another would cost it a
 * cache miss, and one that came before its receive would be copied aside. But one that polls between
 * stretches of work would fall ever further behind. */
static inline bool wants_more(const pinpool_message *last)
{
    return is_called_rarely || last->tag == RMA_TAG || last->size > transport.module.btl_eager_limit;
}

/* It is compiled twice, which spares a program with one thread the tests around each lock. */
static inline __attribute__((always_inline)) int receive(bool has_threads)
{
    pinpool_message message;
    pinpool_error error;
    int count = 0;
    if (is_receiving)
        return 0;
    is_receiving = true;
    do {
        pinpool_status status = pinpool_endpoint_recv(transport.endpoint, &message, &error);
        if (status == PINPOOL_WOULD_BLOCK) {
            streak = 0;
            is_called_rarely = false;
            break;
        }
        if (count == 0 && OPAL_UNLIKELY(++streak % 64 / 2 == 1))
            time_calls(streak % 2);
        if (has_threads)
            opal_mutex_unlock(&transport.lock);
        if (OPAL_LIKELY(status == PINPOOL_OK))
            deliver(&message);
        else
            report(status, &message, &error);
        if (has_threads)
            opal_mutex_lock(&transport.lock);
    } while (++count < MOST_AT_ONCE && wants_more(&message));
    is_receiving = false;
    return count;
}

static __attribute__((noinline)) int receive_among_threads(void)
{
    /* A thread that only polls would keep senders from the lock. */
    if (opal_mutex_trylock(&transport.lock))
        return 0;
    int count = receive(true);
    opal_mutex_unlock(&transport.lock);
    return count;
}

int progress(void)
{
    int completed = send_progress();
    return completed + (OPAL_UNLIKELY(opal_using_threads()) ? receive_among_threads() : receive(false));
}
