/* Messages are delivered from where their senders wrote them. Their bytes last only until the next
 * receive, so one call at a time receives, and one from another thread or from a callback only sends. */
#include "progress.h"
#include "rma.h"
#include "send.h"

enum { MOST_AT_ONCE = 32 };

/* Under the lock. */
static bool is_receiving;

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

static inline void deliver(const pinpool_message *message)
{
    if (OPAL_UNLIKELY(message->tag == RMA_TAG)) {
        rma_receive(message);
        return;
    }
    const mca_btl_active_message_callback_t *handler = &mca_btl_base_active_message_trigger[message->tag];
    if (OPAL_UNLIKELY(message->tag >= MCA_BTL_TAG_MAX || !handler->cbfunc))
        fail(NULL, "nothing takes messages with tag %d", message->tag);
    static mca_btl_base_segment_t segment;
    static mca_btl_base_descriptor_t descriptor = {.des_segments = &segment, .des_segment_count = 1};
    segment.seg_addr.pval = message->data;
    segment.seg_len = message->size;
    handler->cbfunc(&transport.module, message->tag, &descriptor, handler->cbdata);
}

int progress(void)
{
    pinpool_message message;
    pinpool_error error;
    int count = 0;
    lock();
    if (OPAL_LIKELY(!is_receiving)) {
        is_receiving = true;
        while (count < MOST_AT_ONCE) {
            pinpool_status status = pinpool_endpoint_recv(transport.endpoint, &message, &error);
            if (status == PINPOOL_WOULD_BLOCK)
                break;
            transport.received += status == PINPOOL_OK;
            unlock();
            if (OPAL_LIKELY(status == PINPOOL_OK))
                deliver(&message);
            else
                report(status, &message, &error);
            lock();
            count++;
            /* The caller most likely waited for this message. Looking for another would cost it a cache
             * miss, and one that came before its receive would have to be copied aside. */
            if (message.tag != RMA_TAG && message.size <= transport.module.btl_eager_limit)
                break;
        }
        is_receiving = false;
    }
    unlock();
    return count + send_progress();
}
