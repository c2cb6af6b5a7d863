/* The allocator component, which places MPI_Bsend's messages in the attached buffer.
 * Open MPI makes a module for each attachment, and calls it under its own lock. */
#include "common.h"

#include "mpi.h"
#include "opal/mca/allocator/allocator.h"

#include <stdlib.h>

EXPORTED extern mca_allocator_base_component_t mca_allocator_pinpool_component;

/* Precedes each message. A lease is too large to fit in MPI_BSEND_OVERHEAD itself. */
struct prefix {
    _Alignas(16) pinpool_lease *lease;
};

/* Open MPI drops up to a pointer's size from the buffer, to align it. */
_Static_assert(PINPOOL_BSEND_OVERHEAD + sizeof(struct prefix) + sizeof(void *) <= MPI_BSEND_OVERHEAD,
               "a buffer that is sized by MPI_BSEND_OVERHEAD must hold its messages");

struct attachment {
    mca_allocator_base_module_t module;
    mca_allocator_base_component_segment_alloc_fn_t take_memory;
    pinpool_send_buffer *buffer;
    bool has_memory;
};

static char *placement;
static bool prints_stats;
/* Over the attachments that have ended. */
static pinpool_send_buffer_stats totals;

/* Open MPI has no memory to give while it makes the module, so the first send asks. */
static bool attach(struct attachment *self)
{
    pinpool_error error;
    size_t size = 1;
    void *memory = self->take_memory(self->module.alc_context, &size);
    if (!memory)
        return false;
    self->has_memory = !pinpool_send_buffer_attach(self->buffer, memory, size, &error);
    if (!self->has_memory)
        SAY("allocator", "%s", error.message);
    return self->has_memory;
}

static void *allocate(mca_allocator_base_module_t *module, size_t size, size_t align)
{
    struct attachment *self = (struct attachment *)module;
    if (align > _Alignof(struct prefix) || size > SIZE_MAX / 2 || (!self->has_memory && !attach(self)))
        return NULL;
    pinpool_lease *lease = malloc(sizeof *lease);
    /* No progress is made here, since a completion would need the lock that the caller holds. */
    if (!lease || pinpool_send_buffer_pack(self->buffer, NULL, sizeof(struct prefix) + size, NULL, NULL, lease, NULL)) {
        free(lease);
        return NULL;
    }
    struct prefix *prefix = lease->data;
    prefix->lease = lease;
    return prefix + 1;
}

static void release(mca_allocator_base_module_t *module, void *message)
{
    pinpool_lease *lease = ((struct prefix *)message - 1)->lease;
    pinpool_lease_release(lease, 1, NULL);
    free(lease);
}

/* A message keeps its size. */
static void *reallocate(mca_allocator_base_module_t *module, void *message, size_t size)
{
    return NULL;
}

/* The attached buffer cannot shrink. */
static int compact(mca_allocator_base_module_t *module)
{
    return OPAL_SUCCESS;
}

static int finalize(mca_allocator_base_module_t *module)
{
    struct attachment *self = (struct attachment *)module;
    pinpool_send_buffer_stats stats = {.struct_size = sizeof stats};
    pinpool_send_buffer_get_stats(self->buffer, &stats, NULL);
    totals.messages += stats.messages;
    totals.refused += stats.refused;
    if (stats.peak_bytes > totals.peak_bytes)
        totals.peak_bytes = stats.peak_bytes;
    pinpool_status status = pinpool_destroy(self->buffer, NULL);
    free(self);
    return status ? OPAL_ERROR : OPAL_SUCCESS;
}

static mca_allocator_base_module_t *create(bool has_threads, mca_allocator_base_component_segment_alloc_fn_t take_memory,
                                           mca_allocator_base_component_segment_free_fn_t return_memory, void *context)
{
    /* Open MPI's other users of an allocator lend it many segments, and take them back. */
    if (return_memory) {
        SAY("allocator", "it serves only MPI_Bsend. Name it in pml_base_bsend_allocator alone");
        return NULL;
    }
    pinpool_error error;
    pinpool_send_buffer *buffer;
    pinpool_send_buffer_options options = {.struct_size = sizeof options, .sub_allocator = placement};
    if (pinpool_send_buffer_create(&options, &buffer, &error)) {
        SAY("allocator", "%s. See allocator_pinpool_sub_allocator", error.message);
        return NULL;
    }
    struct attachment *self = malloc(sizeof *self);
    if (!self) {
        pinpool_destroy(buffer, NULL);
        return NULL;
    }
    *self = (struct attachment){{allocate, reallocate, release, compact, finalize, context}, take_memory, buffer, false};
    return &self->module;
}

static int register_parameters(void)
{
    const mca_base_component_t *self = &mca_allocator_pinpool_component.allocator_version;
    placement = "queue";
    prints_stats = false;
    add_parameter(self, "sub_allocator",
                  "How messages are placed: queue, basic or bucket. Only queue keeps within MPI_BSEND_OVERHEAD",
                  MCA_BASE_VAR_TYPE_STRING, &placement);
    add_parameter(self, "stats", "Print each rank's counters in MPI_Finalize", MCA_BASE_VAR_TYPE_BOOL, &prints_stats);
    return OPAL_SUCCESS;
}

static int print_stats(void)
{
    if (prints_stats)
        SAY("allocator", "messages=%" PRIu64 " refused=%" PRIu64 " peak_bytes=%zu", totals.messages, totals.refused,
            totals.peak_bytes);
    return OPAL_SUCCESS;
}

mca_allocator_base_component_t mca_allocator_pinpool_component = {
    .allocator_version = {
        MCA_ALLOCATOR_BASE_VERSION_2_0_0,
        COMPONENT_NAME_AND_VERSION,
        .mca_close_component = print_stats,
        .mca_register_component_params = register_parameters,
    },
    .allocator_init = create,
};
