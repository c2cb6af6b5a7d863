/* The kernel copies between processes where it allows that. Otherwise, and for atomic operations, the
 * target does the work when it next makes progress. Ranks trust each other's addresses, as in ob1.
 *
 * The target of a long get is as a rule a sender with nothing to do but wait, so it is offered the second
 * half to copy. Whichever rank first clears the offer's word in the region copies that half. */
#include "rma.h"
#include "send.h"

#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>

typedef mca_btl_base_registration_handle_t handle;

/* Whom to tell when an operation is done. */
struct completion {
    mca_btl_base_rdma_completion_fn_t call;
    void *local;
    handle *local_handle;
    void *context, *data;
    /* How many parts are under way besides the last. It is atomic. */
    int other_parts;
};

enum kind {
    /* The body goes to `address`. The last piece of a put or a get has a `completion`. */
    PUT,
    GOT,
    /* Asks for `size` bytes at `address` to be put at `reply_address`, as GOT or directly before DONE. */
    GET,
    /* A GET for whoever takes `operand` out of the offer word whose index is `compare`. */
    OFFER,
    /* These answer with DONE, whose `operand` is the `size` bytes that were at `address`. */
    ATOMIC,
    COMPARE_AND_SWAP,
    DONE,
};

struct request {
    uint32_t kind, operation;
    uint64_t address, size, reply_address, operand, compare;
    /* An address in the rank that started the operation. */
    uint64_t completion;
};

/* Below this, the two messages and the second system call cost what sharing the copy saves. */
enum { SHORTEST_SHARED = 64 << 10 };

/* Each rank's offer, or 0. An offer's number is never used again, so a late answer to it takes nothing. */
static struct { _Alignas(128) uint64_t word; } *offers;
static size_t offer_count;
static uint64_t last_offer;

static const size_t *single_copy_min;

static inline void *pointer(uint64_t address)
{
    return (void *)(uintptr_t)address;
}

static void post(peer *to, struct request request)
{
    send_parts(to, RMA_TAG, (pinpool_range){&request, sizeof request}, (pinpool_range){NULL, 0});
}

static void post_bytes(peer *to, enum kind kind, uint64_t address, const char *data, size_t size, uint64_t completion)
{
    size_t most = transport.module.btl_max_send_size - sizeof(struct request), done = 0;
    do {
        size_t piece = size - done < most ? size - done : most;
        struct request request = {kind, .address = address + done, .completion = done + piece == size ? completion : 0};
        send_parts(to, RMA_TAG, (pinpool_range){&request, sizeof request}, (pinpool_range){data + done, piece});
        done += piece;
    } while (done < size);
}

static int finish(peer *other, struct completion completion)
{
    completion.call(&transport.module, other, completion.local, completion.local_handle, completion.context,
                    completion.data, OPAL_SUCCESS);
    return OPAL_SUCCESS;
}

static uint64_t keep(struct completion completion)
{
    struct completion *kept = malloc(sizeof *kept);
    if (!kept)
        fail(NULL, "there is no memory for a one-sided operation");
    *kept = completion;
    return (uintptr_t)kept;
}

static void finish_part(peer *other, uint64_t kept)
{
    struct completion *completion = pointer(kept);
    if (__atomic_fetch_sub(&completion->other_parts, 1, __ATOMIC_ACQ_REL) == 0) {
        finish(other, *completion);
        free(completion);
    }
}

/* Says whether it copied everything. It cannot for memory that a driver has mapped, for example. A
 * NULL peer is how osc names this rank itself. */
static bool copy_directly(peer *other, enum kind kind, char *local, uint64_t remote, size_t size)
{
    if (!other) {
        memmove(kind == PUT ? pointer(remote) : local, kind == PUT ? local : pointer(remote), size);
        return true;
    }
    if (!other->pid)
        return false;
    /* One call moves less than 2 GiB. */
    for (size_t done = 0; done < size;) {
        struct iovec here = {local + done, size - done}, there = {pointer(remote + done), size - done};
        ssize_t moved = (kind == PUT ? process_vm_writev : process_vm_readv)(other->pid, &here, 1, &there, 1, 0);
        if (moved <= 0)
            return false;
        done += moved;
    }
    __atomic_fetch_add(&transport.single_copy_bytes, size, __ATOMIC_RELAXED);
    return true;
}

static int put(mca_btl_base_module_t *module, peer *to, void *local, uint64_t remote, handle *local_handle,
               handle *remote_handle, size_t size, int flags, int order, mca_btl_base_rdma_completion_fn_t call,
               void *context, void *data)
{
    struct completion completion = {call, local, local_handle, context, data, 0};
    if (copy_directly(to, PUT, local, remote, size))
        return finish(to, completion);
    post_bytes(to, PUT, remote, local, size, keep(completion));
    return OPAL_SUCCESS;
}

static bool swap_offer(size_t index, uint64_t from, uint64_t to)
{
    return __atomic_compare_exchange_n(&offers[index].word, &from, to, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
}

static void get_part(peer *from, struct request part)
{
    part.kind = GET;
    if (copy_directly(from, GET, pointer(part.reply_address), part.address, part.size))
        finish_part(from, part.completion);
    else
        post(from, part);
}

static int get(mca_btl_base_module_t *module, peer *from, void *local, uint64_t remote, handle *local_handle,
               handle *remote_handle, size_t size, int flags, int order, mca_btl_base_rdma_completion_fn_t call,
               void *context, void *data)
{
    size_t own = (size_t)opal_process_info.my_local_rank % offer_count;
    uint64_t offer = 0;
    if (size >= SHORTEST_SHARED && from && from->pid)
        offer = __atomic_add_fetch(&last_offer, 1, __ATOMIC_RELAXED);
    /* Another thread may have an offer out. */
    bool is_shared = offer && swap_offer(own, 0, offer);
    struct request first = {GET, .address = remote, .size = size, .reply_address = (uintptr_t)local,
                            .completion = keep((struct completion){call, local, local_handle, context, data, is_shared})};
    if (!is_shared) {
        get_part(from, first);
        return OPAL_SUCCESS;
    }
    /* The halves share no page of the destination. */
    first.size = size / 2 - (first.reply_address + size / 2) % 4096;
    struct request second = {OFFER, .address = remote + first.size, .size = size - first.size,
                             .reply_address = first.reply_address + first.size, .operand = offer, .compare = own,
                             .completion = first.completion};
    /* Offers to a rank that is not listening would otherwise pile up in its backlog. */
    send_or_skip(from, RMA_TAG, (pinpool_range){&second, sizeof second});
    get_part(from, first);
    if (swap_offer(own, offer, 0))
        get_part(from, second);
    return OPAL_SUCCESS;
}

static void answer_get(peer *to, const struct request *request)
{
    if (copy_directly(to, PUT, pointer(request->address), request->reply_address, request->size))
        post(to, (struct request){DONE, .completion = request->completion});
    else
        post_bytes(to, GOT, request->reply_address, pointer(request->address), request->size, request->completion);
}

static int64_t widen(uint64_t value, size_t size)
{
    return size == 4 ? (int32_t)value : (int64_t)value;
}

static int64_t combine(const struct request *request, int64_t old)
{
    int64_t operand = widen(request->operand, request->size);
    if (request->kind == COMPARE_AND_SWAP)
        return old == widen(request->compare, request->size) ? operand : old;
    switch ((mca_btl_base_atomic_op_t)request->operation) {
    case MCA_BTL_ATOMIC_ADD: return (uint64_t)old + (uint64_t)operand;
    case MCA_BTL_ATOMIC_AND: return old & operand;
    case MCA_BTL_ATOMIC_OR: return old | operand;
    case MCA_BTL_ATOMIC_XOR: return old ^ operand;
    case MCA_BTL_ATOMIC_LAND: return old && operand;
    case MCA_BTL_ATOMIC_LOR: return old || operand;
    case MCA_BTL_ATOMIC_LXOR: return !old != !operand;
    case MCA_BTL_ATOMIC_SWAP: return operand;
    case MCA_BTL_ATOMIC_MIN: return operand < old ? operand : old;
    case MCA_BTL_ATOMIC_MAX: return operand > old ? operand : old;
    default: fail(NULL, "there is no atomic operation %" PRIu32, request->operation);
    }
}

/* Returns the old value. The processor's own atomics are used, since osc uses them on the same words. */
static uint64_t apply(const struct request *request)
{
    if (request->size == 4) {
        int32_t *word = pointer(request->address), old = __atomic_load_n(word, __ATOMIC_RELAXED);
        while (!__atomic_compare_exchange_n(word, &old, combine(request, old), true, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED)) {}
        return old;
    }
    int64_t *word = pointer(request->address), old = __atomic_load_n(word, __ATOMIC_RELAXED);
    while (!__atomic_compare_exchange_n(word, &old, combine(request, old), true, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED)) {}
    return old;
}

static void store_result(void *local, uint64_t result, size_t size)
{
    if (size == 4)
        memcpy(local, &(uint32_t){result}, size);
    else if (size == 8)
        memcpy(local, &result, size);
}

static int start_atomic(peer *target, struct request request, int flags, struct completion completion)
{
    request.size = flags & MCA_BTL_ATOMIC_FLAG_32BIT ? 4 : 8;
    if (!target) {
        store_result(completion.local, apply(&request), request.size);
        return finish(target, completion);
    }
    request.completion = keep(completion);
    post(target, request);
    return OPAL_SUCCESS;
}

static int fetch_and_op(mca_btl_base_module_t *module, peer *target, void *local, uint64_t remote, handle *local_handle,
                        handle *remote_handle, mca_btl_base_atomic_op_t operation, uint64_t operand, int flags,
                        int order, mca_btl_base_rdma_completion_fn_t call, void *context, void *data)
{
    return start_atomic(target, (struct request){ATOMIC, operation, remote, .operand = operand}, flags,
                        (struct completion){call, local, local_handle, context, data, 0});
}

static int compare_and_swap(mca_btl_base_module_t *module, peer *target, void *local, uint64_t remote,
                            handle *local_handle, handle *remote_handle, uint64_t compare, uint64_t value, int flags,
                            int order, mca_btl_base_rdma_completion_fn_t call, void *context, void *data)
{
    struct request request = {COMPARE_AND_SWAP, .address = remote, .operand = value, .compare = compare};
    return start_atomic(target, request, flags, (struct completion){call, local, local_handle, context, data, 0});
}

void rma_receive(const pinpool_message *message)
{
    struct request request;
    peer *from = peer_of(message->peer);
    if (message->size < sizeof request)
        fail(from->proc, "a one-sided request is cut short");
    memcpy(&request, message->data, sizeof request);
    switch ((enum kind)request.kind) {
    case PUT:
    case GOT:
        memcpy(pointer(request.address), (char *)message->data + sizeof request, message->size - sizeof request);
        if (request.completion && request.kind == PUT)
            post(from, (struct request){DONE, .completion = request.completion});
        else if (request.completion)
            finish_part(from, request.completion);
        break;
    case GET:
        answer_get(from, &request);
        break;
    case OFFER:
        if (from->pid && request.compare < offer_count && swap_offer(request.compare, request.operand, 0))
            answer_get(from, &request);
        break;
    case ATOMIC:
    case COMPARE_AND_SWAP:
        post(from, (struct request){DONE, .size = request.size, .operand = apply(&request), .completion = request.completion});
        break;
    case DONE:
        store_result(((struct completion *)pointer(request.completion))->local, request.operand, request.size);
        finish_part(from, request.completion);
        break;
    }
}

/* Nothing needs registering. But ob1 registers a long message, for remote reads alone, before it offers
 * it for a get, and sends it in fragments if that is refused. So this is where the choice is made. */
static handle *register_memory(mca_btl_base_module_t *module, peer *to, void *base, size_t size, uint32_t flags)
{
    static uint64_t token;
    bool is_message = flags == MCA_BTL_REG_FLAG_REMOTE_READ && to && to != MCA_BTL_ENDPOINT_ANY;
    return is_message && (!to->pid || size < *single_copy_min) ? NULL : (handle *)&token;
}

static int deregister_memory(mca_btl_base_module_t *module, handle *registration)
{
    return OPAL_SUCCESS;
}

pinpool_status rma_open(pinpool_region *region, size_t ranks, pinpool_error *error)
{
    void *area;
    pinpool_status status = pinpool_region_area(region, "offers", (ranks + 1) * sizeof *offers, &area, error);
    offers = pointer(((uintptr_t)area + sizeof *offers - 1) / sizeof *offers * sizeof *offers);
    offer_count = ranks;
    /* Numbers then differ between ranks too. */
    last_offer = (uint64_t)OPAL_PROC_MY_NAME.vpid << 44;
    return status;
}

void rma_describe(mca_btl_base_module_t *module, const size_t *least)
{
    single_copy_min = least;
    module->btl_flags |= MCA_BTL_FLAGS_RDMA | MCA_BTL_FLAGS_ATOMIC_FOPS;
    module->btl_atomic_flags = MCA_BTL_ATOMIC_SUPPORTS_ADD | MCA_BTL_ATOMIC_SUPPORTS_AND | MCA_BTL_ATOMIC_SUPPORTS_OR |
                               MCA_BTL_ATOMIC_SUPPORTS_XOR | MCA_BTL_ATOMIC_SUPPORTS_LAND | MCA_BTL_ATOMIC_SUPPORTS_LOR |
                               MCA_BTL_ATOMIC_SUPPORTS_LXOR | MCA_BTL_ATOMIC_SUPPORTS_SWAP | MCA_BTL_ATOMIC_SUPPORTS_MIN |
                               MCA_BTL_ATOMIC_SUPPORTS_MAX | MCA_BTL_ATOMIC_SUPPORTS_32BIT |
                               MCA_BTL_ATOMIC_SUPPORTS_CSWAP | MCA_BTL_ATOMIC_SUPPORTS_GLOB;
    module->btl_put = put;
    module->btl_get = get;
    module->btl_atomic_fop = fetch_and_op;
    module->btl_atomic_cswap = compare_and_swap;
    module->btl_register_mem = register_memory;
    module->btl_deregister_mem = deregister_memory;
    module->btl_put_limit = module->btl_get_limit = SIZE_MAX;
    module->btl_put_local_registration_threshold = module->btl_get_local_registration_threshold = SIZE_MAX;
    /* A message that is not offered for a get is not to come as a pipeline of puts either. */
    module->btl_min_rdma_pipeline_size = module->btl_rdma_pipeline_frag_size = SIZE_MAX;
}
