/* A send completes only once it is wholly in shared memory, so that its receiver never has to wait for
 * the sender's next MPI call. None is refused for lack of room: ob1 would let later messages overtake
 * it, and sorting those out at the receiver takes quadratic time. */
#include "send.h"

#include <stdlib.h>
#include <string.h>

enum {
    /* ob1 sends up to 256 bytes and a header without making a request. */
    SHORT = 288,
    MOST_SPARES = 1024,
    /* MPI_Bsend waits for its receiver only when the backlogs hold this much. */
    MOST_BUFFERED_BYTES = 64 << 20,
};

/* Where a message's first segment is. A second one is always the caller's memory. */
enum place { IN_RECORD, IN_FRAGMENT, ON_HEAP, IN_ENDPOINT };

struct send {
    mca_btl_base_descriptor_t descriptor;
    mca_btl_base_segment_t segments[2];
    struct send *next;
    peer *to;
    /* Its share of `buffered_bytes`. */
    size_t buffered;
    enum place place;
    mca_btl_base_tag_t tag;
    union {
        char bytes[SHORT];
        pinpool_lease fragment;
        void *heap;
    };
};

/* All under the lock. A peer is on the `waiting` list if it has a backlog. */
static struct send *spares;
static size_t spare_count, buffered_bytes;
static peer *waiting;

/* A send with `size` bytes to fill. They are in shared memory if they can go next. */
static inline struct send *new_send(peer *to, size_t size, uint32_t flags)
{
    lock();
    struct send *send = spares;
    if (OPAL_LIKELY(send != NULL)) {
        spares = send->next;
        spare_count--;
    } else {
        send = calloc(1, sizeof *send);
    }
    void *data = NULL;
    if (send && size <= SHORT) {
        send->place = IN_RECORD;
        data = send->bytes;
    } else if (send && !to->first && !pinpool_endpoint_fragment(transport.endpoint, size, &send->fragment, NULL)) {
        send->place = IN_FRAGMENT;
        data = send->fragment.data;
        transport.packed_in_place++;
    } else if (send) {
        send->place = ON_HEAP;
        data = send->heap = malloc(size);
    }
    unlock();
    if (OPAL_UNLIKELY(!data))
        fail(NULL, "there is no memory for a message of %zu bytes", size);
    send->segments[0] = (mca_btl_base_segment_t){.seg_addr.pval = data, .seg_len = size};
    send->segments[1] = (mca_btl_base_segment_t){.seg_len = 0};
    send->descriptor.des_segments = send->segments;
    send->descriptor.des_segment_count = 1;
    send->descriptor.des_cbfunc = NULL;
    send->descriptor.des_flags = flags;
    send->descriptor.order = MCA_BTL_NO_ORDER;
    send->buffered = 0;
    return send;
}

static inline void add_body(struct send *send, const void *data, size_t size)
{
    send->segments[1] = (mca_btl_base_segment_t){.seg_addr.pval = (void *)data, .seg_len = size};
    send->descriptor.des_segment_count = 2;
}

static inline void drop(struct send *send)
{
    if (send->place == IN_FRAGMENT)
        pinpool_lease_release(&send->fragment, 1, NULL);
    else if (send->place == ON_HEAP)
        free(send->heap);
    lock();
    buffered_bytes -= send->buffered;
    if (OPAL_LIKELY(spare_count < MOST_SPARES)) {
        send->next = spares;
        spares = send;
        spare_count++;
    } else {
        free(send);
    }
    unlock();
}

/* Packs up to `size` bytes, and returns how many that was. */
static inline size_t pack(opal_convertor_t *convertor, void *to, size_t size)
{
    struct iovec part = {to, size};
    uint32_t count = 1;
    if (size && opal_convertor_pack(convertor, &part, &count, &size) < 0)
        fail(NULL, "Open MPI cannot pack a message");
    return size;
}

static inline pinpool_status hand_in(struct send *send, pinpool_error *error)
{
    mca_btl_base_segment_t *segments = send->segments;
    if (send->place == IN_FRAGMENT)
        return pinpool_endpoint_send_fragment(transport.endpoint, send->to->id, send->tag, &send->fragment,
                                              segments[0].seg_len, error);
    pinpool_range parts[] = {{segments[0].seg_addr.pval, segments[0].seg_len},
                             {segments[1].seg_addr.pval, segments[1].seg_len}};
    return pinpool_endpoint_try_send(transport.endpoint, send->to->id, send->tag, parts, 2, error);
}

/* Asks again, for the text that the first call was spared. */
static __attribute__((cold, noinline)) pinpool_status hand_in_or_fail(struct send *send)
{
    pinpool_error error;
    pinpool_status status = hand_in(send, &error);
    if (status == PINPOOL_OK || status == PINPOOL_WOULD_BLOCK || status == PINPOOL_PEER_GONE)
        return status;
    unlock();
    fail(send->to->proc, "cannot send: %s%s", error.message,
         status == PINPOOL_EXHAUSTED ? ". Raise btl_pinpool_region_size, or leave it at 0" : "");
}

/* Moves a send on, under the lock, and says whether it is complete. */
static inline bool advance(struct send *send)
{
    if (send->place != IN_ENDPOINT) {
        pinpool_status status = hand_in(send, NULL);
        if (OPAL_UNLIKELY(status && status != PINPOOL_WOULD_BLOCK))
            status = hand_in_or_fail(send);
        /* A send to a peer that is gone is dropped. Receiving reports its death. */
        if (OPAL_UNLIKELY(status))
            return status == PINPOOL_PEER_GONE;
        size_t size = send->segments[0].seg_len + send->segments[1].seg_len;
        transport.sent++;
        transport.sent_bytes += size;
        if (send->place == IN_RECORD && size <= transport.inline_limit)
            return true;
        if (send->place == ON_HEAP)
            free(send->heap);
        send->place = IN_ENDPOINT;
    }
    size_t queued;
    pinpool_endpoint_pending(transport.endpoint, send->to->id, &queued, NULL);
    return queued == 0;
}

static inline void complete(struct send *send)
{
    mca_btl_base_descriptor_t *descriptor = &send->descriptor;
    uint32_t flags = descriptor->des_flags;
    if ((flags & MCA_BTL_DES_SEND_ALWAYS_CALLBACK) && descriptor->des_cbfunc)
        descriptor->des_cbfunc(&transport.module, send->to, descriptor, OPAL_SUCCESS);
    if (flags & MCA_BTL_DES_FLAGS_BTL_OWNERSHIP)
        drop(send);
}

static void hold_back(struct send *send)
{
    peer *to = send->to;
    send->descriptor.des_flags |= MCA_BTL_DES_SEND_ALWAYS_CALLBACK;
    send->next = NULL;
    if (to->first) {
        to->last->next = send;
    } else {
        to->first = send;
        to->next_waiting = waiting;
        __atomic_store_n(&waiting, to, __ATOMIC_RELAXED);
    }
    to->last = send;
    transport.held_back++;
}

/* Returns 1 if the send is complete and its callback will not be called, and otherwise 0. */
static inline int submit(struct send *send, peer *to, mca_btl_base_tag_t tag)
{
    send->to = to;
    send->tag = tag;
    lock();
    buffered_bytes += send->buffered;
    bool is_complete = !to->first && advance(send);
    if (OPAL_UNLIKELY(!is_complete))
        hold_back(send);
    unlock();
    if (OPAL_UNLIKELY(!is_complete))
        return 0;
    bool calls_back = send->descriptor.des_flags & MCA_BTL_DES_SEND_ALWAYS_CALLBACK;
    complete(send);
    return !calls_back;
}

static __attribute__((noinline)) int drain_backlogs(void)
{
    struct send *done = NULL, **end = &done;
    lock();
    for (peer **link = &waiting, *to; (to = *link);) {
        while (to->first && advance(to->first)) {
            *end = to->first;
            end = &to->first->next;
            to->first = to->first->next;
        }
        if (to->first)
            link = &to->next_waiting;
        else
            __atomic_store_n(link, to->next_waiting, __ATOMIC_RELAXED);
    }
    *end = NULL;
    unlock();
    int count = 0;
    for (struct send *next; done; done = next, count++) {
        next = done->next;
        complete(done);
    }
    return count;
}

int send_progress(void)
{
    return OPAL_UNLIKELY(__atomic_load_n(&waiting, __ATOMIC_RELAXED) != NULL) ? drain_backlogs() : 0;
}

mca_btl_base_descriptor_t *send_alloc(mca_btl_base_module_t *module, peer *to, uint8_t order, size_t size, uint32_t flags)
{
    return &new_send(to, size, flags)->descriptor;
}

mca_btl_base_descriptor_t *send_prepare(mca_btl_base_module_t *module, peer *to, opal_convertor_t *convertor,
                                        uint8_t order, size_t reserve, size_t *size, uint32_t flags)
{
    struct send *send;
    if (OPAL_LIKELY(reserve <= SHORT && !opal_convertor_need_buffers(convertor))) {
        void *data;
        opal_convertor_get_current_pointer(convertor, &data);
        send = new_send(to, reserve, flags);
        add_body(send, data, *size);
    } else {
        send = new_send(to, reserve + *size, flags);
        *size = pack(convertor, (char *)send->segments[0].seg_addr.pval + reserve, *size);
        send->segments[0].seg_len = reserve + *size;
    }
    return &send->descriptor;
}

int send_free(mca_btl_base_module_t *module, mca_btl_base_descriptor_t *descriptor)
{
    drop((struct send *)descriptor);
    return OPAL_SUCCESS;
}

int send_descriptor(mca_btl_base_module_t *module, peer *to, mca_btl_base_descriptor_t *descriptor, mca_btl_base_tag_t tag)
{
    return submit((struct send *)descriptor, to, tag);
}

void send_parts(peer *to, mca_btl_base_tag_t tag, pinpool_range header, pinpool_range body)
{
    struct send *send = new_send(to, header.size, MCA_BTL_DES_FLAGS_BTL_OWNERSHIP);
    memcpy(send->segments[0].seg_addr.pval, header.data, header.size);
    add_body(send, body.data, body.size);
    submit(send, to, tag);
}

/* Any failure is left for a descriptor to meet again, and to report. */
static inline bool try_send(peer *to, mca_btl_base_tag_t tag, pinpool_range header, pinpool_range body)
{
    pinpool_range parts[] = {header, body};
    lock();
    bool is_sent = !to->first && !pinpool_endpoint_try_send(transport.endpoint, to->id, tag, parts, 2, NULL);
    if (OPAL_LIKELY(is_sent)) {
        transport.sent++;
        transport.sent_bytes += header.size + body.size;
    }
    unlock();
    return is_sent;
}

bool send_or_skip(peer *to, mca_btl_base_tag_t tag, pinpool_range message)
{
    return message.size <= transport.inline_limit && try_send(to, tag, message, (pinpool_range){NULL, 0});
}

/* With MCA_BTL_FLAGS_SEND_INPLACE, ob1 asks for a descriptor only for a message that is empty or
 * buffered. A buffered send must not wait for its receiver, so a copy joins the backlog. */
static __attribute__((noinline)) int send_buffered(peer *to, opal_convertor_t *convertor, pinpool_range header,
                                                   size_t payload_size, uint32_t flags, mca_btl_base_tag_t tag,
                                                   mca_btl_base_descriptor_t **descriptor)
{
    /* A loop of buffered sends makes no other progress. */
    send_progress();
    size_t size = header.size + payload_size;
    if (payload_size && !opal_convertor_need_buffers(convertor)) {
        void *data;
        opal_convertor_get_current_pointer(convertor, &data);
        if (try_send(to, tag, header, (pinpool_range){data, payload_size}))
            return OPAL_SUCCESS;
    }
    struct send *send = new_send(to, size, flags);
    lock();
    bool may_copy = payload_size && buffered_bytes < MOST_BUFFERED_BYTES;
    unlock();
    if (!may_copy) {
        *descriptor = &send->descriptor;
        return OPAL_ERR_RESOURCE_BUSY;
    }
    char *bytes = send->segments[0].seg_addr.pval;
    memcpy(bytes, header.data, header.size);
    pack(convertor, bytes + header.size, payload_size);
    send->descriptor.des_flags |= MCA_BTL_DES_FLAGS_BTL_OWNERSHIP;
    send->buffered = sizeof *send + size;
    submit(send, to, tag);
    return OPAL_SUCCESS;
}

static __attribute__((noinline)) int pack_and_try(peer *to, opal_convertor_t *convertor, pinpool_range header,
                                                  size_t payload_size, mca_btl_base_tag_t tag)
{
    char bytes[SHORT];
    return payload_size <= SHORT && try_send(to, tag, header, (pinpool_range){bytes, pack(convertor, bytes, payload_size)})
               ? OPAL_SUCCESS
               : OPAL_ERR_RESOURCE_BUSY;
}

int send_immediate(mca_btl_base_module_t *module, peer *to, opal_convertor_t *convertor, void *header,
                   size_t header_size, size_t payload_size, uint8_t order, uint32_t flags, mca_btl_base_tag_t tag,
                   mca_btl_base_descriptor_t **descriptor)
{
    pinpool_range first = {header, header_size};
    if (OPAL_UNLIKELY(descriptor != NULL))
        return send_buffered(to, convertor, first, payload_size, flags, tag, descriptor);
    if (OPAL_UNLIKELY(header_size + payload_size > transport.inline_limit))
        return OPAL_ERR_RESOURCE_BUSY;
    void *data = NULL;
    /* The convertor of an empty message is not initialised. */
    if (OPAL_LIKELY(payload_size)) {
        if (OPAL_UNLIKELY(opal_convertor_need_buffers(convertor)))
            return pack_and_try(to, convertor, first, payload_size, tag);
        opal_convertor_get_current_pointer(convertor, &data);
    }
    return try_send(to, tag, first, (pinpool_range){data, payload_size}) ? OPAL_SUCCESS : OPAL_ERR_RESOURCE_BUSY;
}

void send_close(void)
{
    for (; waiting; waiting = waiting->next_waiting)
        for (struct send *send; (send = waiting->first); drop(send))
            waiting->first = send->next;
    for (struct send *send; (send = spares); free(send))
        spares = send->next;
    spare_count = 0;
}
