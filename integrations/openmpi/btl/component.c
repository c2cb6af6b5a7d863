/* The btl component for ranks on one machine: its parameters, and its start and end. */
#include "meet.h"
#include "progress.h"
#include "rma.h"
#include "send.h"

#include <stdlib.h>

EXPORTED extern mca_btl_base_component_t mca_btl_pinpool_component;

static size_t region_size, huge_page_size, ring_size, inline_limit, max_fragments, single_copy_min;
static bool wants_single_copy, prints_stats;
static pinpool_region *region;

static int register_error(mca_btl_base_module_t *module, mca_btl_base_module_error_cb_fn_t call)
{
    transport.on_error = call;
    return OPAL_SUCCESS;
}

/* The component's close does the work, since it also follows a start that failed. */
static int finalize(mca_btl_base_module_t *module)
{
    return OPAL_SUCCESS;
}

static void dump(mca_btl_base_module_t *module, peer *to, int verbosity)
{
    SAY("btl", "sent=%" PRIu64 " sent_bytes=%" PRIu64 " received=%" PRIu64 " packed_in_place=%" PRIu64
               " held_back=%" PRIu64 " single_copy_bytes=%" PRIu64,
        transport.sent, transport.sent_bytes, transport.received, transport.packed_in_place, transport.held_back,
        transport.single_copy_bytes);
}

static void add_size(const char *name, const char *meaning, size_t *storage, size_t value)
{
    *storage = value;
    add_parameter(&mca_btl_pinpool_component.btl_version, name, meaning, MCA_BASE_VAR_TYPE_SIZE_T, storage);
}

static int register_parameters(void)
{
    const mca_base_component_t *self = &mca_btl_pinpool_component.btl_version;
    mca_btl_base_module_t *module = &transport.module;
    *module = (mca_btl_base_module_t){
        .btl_component = &mca_btl_pinpool_component,
        /* Above vader's: Open MPI would split traffic between equals. */
        .btl_exclusivity = MCA_BTL_EXCLUSIVITY_HIGH + 1,
        .btl_latency = 1,
        .btl_bandwidth = 40000,
        .btl_flags = MCA_BTL_FLAGS_SEND | MCA_BTL_FLAGS_SEND_INPLACE,
        .btl_add_procs = add_procs,
        .btl_del_procs = del_procs,
        .btl_finalize = finalize,
        .btl_alloc = send_alloc,
        .btl_free = send_free,
        .btl_prepare_src = send_prepare,
        .btl_send = send_descriptor,
        .btl_sendi = send_immediate,
        .btl_dump = dump,
        .btl_register_error = register_error,
    };
    rma_describe(module, &single_copy_min);

    add_size("eager_limit", "The longest message, with Open MPI's header, that is sent before its receive is posted",
             &module->btl_eager_limit, 8192 + 128);
    add_size("max_send_size", "The size of the fragments in which a longer message travels", &module->btl_max_send_size,
             32 << 10);
    add_size("max_fragments", "The most fragments of each of those two sizes that a rank has", &max_fragments, 64);
    add_size("inline_limit", "The longest message to put in the ring itself", &inline_limit, 512);
    add_size("ring_size", "The size of the ring to each peer, or 0 to suit the number of ranks", &ring_size, 0);
    add_size("region_size", "The memory that the ranks on one machine share, or 0 for as much as they can need",
             &region_size, 0);
    add_size("huge_page_size", "2M or 1G to prefer huge pages for the region, or 0", &huge_page_size, 0);
    add_size("single_copy_min", "Messages above the eager limit go in fragments, not in a single copy, if shorter than this",
             &single_copy_min, 0);
    wants_single_copy = true;
    prints_stats = false;
    add_parameter(self, "single_copy", "Whether to let the kernel copy between ranks, where it allows that",
                  MCA_BASE_VAR_TYPE_BOOL, &wants_single_copy);
    add_parameter(self, "exclusivity", "Of the btls that reach a peer, those with the highest are used. vader has 65536",
                  MCA_BASE_VAR_TYPE_UNSIGNED_INT, &module->btl_exclusivity);
    add_parameter(self, "stats", "Print each rank's counters in MPI_Finalize", MCA_BASE_VAR_TYPE_BOOL, &prints_stats);
    return OPAL_SUCCESS;
}

/* The limits keep the region's size from overflowing, and leave room for any header. */
static bool check(const char *name, size_t value, size_t least, size_t most)
{
    if (value < least || value > most)
        SAY("btl", "btl_pinpool_%s is %zu, and must be from %zu to %zu", name, value, least, most);
    return least <= value && value <= most;
}

/* A rank's rings take about 1 MiB together, until they are as small as they can be. */
static size_t fitting_ring(size_t ranks)
{
    size_t size = 32 << 10;
    while (size > 4 << 10 && size * (ranks - 1) > 1 << 20)
        size /= 2;
    return size;
}

/* Room for every ring and fragment at once, and for the tables. */
static size_t fitting_region(size_t ranks, const pinpool_endpoint_options *options, size_t chunk)
{
    double rings = (double)(ranks - 1) * ((options->ring_size + chunk - 1) / chunk * chunk);
    double fragments = (double)options->max_fragments * (options->eager_limit + options->max_fragment + chunk / 2);
    double size = ranks * (rings + fragments) * 1.125 + (1 << 20);
    return size < (double)(SIZE_MAX / 2) ? (size_t)size : SIZE_MAX / 2;
}

static bool start(void)
{
    mca_btl_base_module_t *module = &transport.module;
    size_t ranks = opal_process_info.num_local_peers + 1, chunk = 4096;
    if (!check("eager_limit", module->btl_eager_limit, 256, 1 << 30) ||
        !check("max_send_size", module->btl_max_send_size, module->btl_eager_limit, 1 << 30) ||
        !check("max_fragments", max_fragments, 8, 1 << 16) || (ring_size && !check("ring_size", ring_size, 4 << 10, 256 << 20)))
        return false;
    module->btl_rndv_eager_limit = module->btl_eager_limit;

    pinpool_endpoint_options options = {
        .struct_size = sizeof options,
        .ring_size = ring_size ? ring_size : fitting_ring(ranks),
        .inline_limit = inline_limit,
        .eager_limit = module->btl_eager_limit,
        .max_fragment = module->btl_max_send_size,
        .max_fragments = max_fragments,
    };
    region = meet(&(pinpool_region_options){
        .struct_size = sizeof(pinpool_region_options),
        .size = region_size ? region_size : fitting_region(ranks, &options, chunk),
        .seats = ranks,
        .chunk_size = chunk,
        .huge_page_size = huge_page_size,
    });
    if (!region)
        return false;

    pinpool_error error;
    pinpool_endpoint_stats limits = {.struct_size = sizeof limits};
    if (rma_open(region, ranks, &error) || pinpool_endpoint_create(region, &options, &transport.endpoint, &error) ||
        pinpool_endpoint_get_stats(transport.endpoint, &limits, &error)) {
        SAY("btl", "%s. See the btl_pinpool_* parameters", error.message);
        return false;
    }
    transport.inline_limit = limits.inline_limit;
    return peers_open(region, wants_single_copy);
}

static mca_btl_base_module_t **init(int *count, bool has_progress_threads, bool has_mpi_threads)
{
    *count = 0;
    if (opal_process_info.num_local_peers < 1 || !start())
        return NULL;
    mca_btl_base_module_t **modules = malloc(sizeof *modules);
    if (modules)
        modules[(*count)++] = &transport.module;
    return modules;
}

static int close_component(void)
{
    if (prints_stats && transport.endpoint)
        dump(&transport.module, NULL, 0);
    send_close();
    peers_close();
    meet_end();
    pinpool_destroy(transport.endpoint, NULL);
    pinpool_destroy(region, NULL);
    transport.endpoint = NULL;
    region = NULL;
    return OPAL_SUCCESS;
}

mca_btl_base_component_t mca_btl_pinpool_component = {
    .btl_version = {
        MCA_BTL_BASE_VERSION_3_1_0,
        COMPONENT_NAME_AND_VERSION,
        .mca_close_component = close_component,
        .mca_register_component_params = register_parameters,
    },
    .btl_init = init,
    .btl_progress = progress,
};
