/* What the parts of the btl share: this rank's endpoint, its lock and its counters. */
#ifndef PINPOOL_BTL_TRANSPORT_H
#define PINPOOL_BTL_TRANSPORT_H

#include "../common.h"

#include "opal/mca/btl/btl.h"
#include "opal/threads/mutex.h"

struct transport {
    pinpool_endpoint *endpoint;
    /* Covers each call on the endpoint, the backlogs and the list of peers. It is never held across a
     * callback into Open MPI, which takes locks of its own and sends. */
    opal_mutex_t lock;
    /* The longest message that is sent whole or not at all. */
    size_t inline_limit;
    mca_btl_base_module_error_cb_fn_t on_error;
    /* Under the lock, but `received` is the receiving thread's, and `single_copy_bytes` is atomic. */
    uint64_t sent, sent_bytes, received, packed_in_place, held_back, single_copy_bytes;
    mca_btl_base_module_t module;
};

extern struct transport transport;

static inline void lock(void)
{
    OPAL_THREAD_LOCK(&transport.lock);
}

static inline void unlock(void)
{
    OPAL_THREAD_UNLOCK(&transport.lock);
}

/* Ends the job, as Open MPI does for any transport's error. `proc` may be NULL. */
_Noreturn void fail(opal_proc_t *proc, const char *format, ...) __attribute__((cold, format(printf, 2, 3)));

#endif
