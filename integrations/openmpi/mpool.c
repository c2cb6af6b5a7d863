/* The mpool component, which serves MPI_Alloc_mem from a pool. */
#include "common.h"

#include "opal/mca/mpool/mpool.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

EXPORTED extern mca_mpool_base_component_t mca_mpool_pinpool_component;

/* pinpool reads the values, so they have the same forms here as in its settings text. */
static struct {
    const char *name, *meaning;
    char *value;
} settings[] = {
    {"sub_allocator", "How segments are divided: bucket or basic", NULL},
    {"limit", "The most bytes that the pool of one rank holds. Past that, Open MPI uses malloc", NULL},
    {"segment_size", "How much the pool maps at a time", NULL},
    {"huge_size", "The size from which a block gets a mapping of its own, released with the block", NULL},
    {"thread_cache_size", "The most free bytes that each thread keeps", NULL},
    {"idle_limit", "The idle bytes above which the pool trims itself", NULL},
    {"prefault", "Whether to fault pages in when they are mapped", NULL},
    {"prefault_threads", "How many threads may share that work", NULL},
    {"huge_pages", "system, off, on, or prefer: or require: with transparent, 2M or 1G", NULL},
    {"numa", "off, local, prefer:NODE, bind:NODES or interleave:NODES", NULL},
    {"numa_best_effort", "Whether to use memory that cannot be placed as numa says", NULL},
};
enum { SETTING_COUNT = sizeof settings / sizeof *settings };

static int priority;
static bool prints_stats;
static pinpool_pool *pool;
static uint64_t refusals;

static void *allocate(mca_mpool_base_module_t *module, size_t size, size_t align, uint32_t flags)
{
    void *block;
    pinpool_error error;
    /* Open MPI asks for a pointer's alignment, and programs count on what malloc gives. */
    if (pinpool_pool_alloc(pool, size, align < 16 ? 16 : align, &block, &error) &&
        __atomic_fetch_add(&refusals, 1, __ATOMIC_RELAXED) == 0)
        SAY("mpool", "%s. What the pool refuses is left to malloc", error.message);
    return block;
}

static void *reallocate(mca_mpool_base_module_t *module, void *block, size_t size)
{
    if (!block)
        return allocate(module, size, 0, 0);
    return pinpool_pool_realloc(pool, &block, size, NULL) ? NULL : block;
}

static void release(mca_mpool_base_module_t *module, void *block)
{
    pinpool_error error;
    if (block && pinpool_pool_free(pool, block, &error))
        SAY("mpool", "%s", error.message);
}

static mca_mpool_base_module_t module = {
    .mpool_component = &mca_mpool_pinpool_component,
    .mpool_alloc = allocate,
    .mpool_realloc = reallocate,
    .mpool_free = release,
    .flags = MCA_MPOOL_FLAGS_MPI_ALLOC_MEM,
    .mpool_allocation_unit = 1,
    .mpool_name = "pinpool",
};

/* Hints such as page_size=2M are for other components. */
static int query(const char *hints, int *rank, mca_mpool_base_module_t **chosen)
{
    bool is_named = hints && strstr(hints, "mpool=pinpool");
    if (!is_named && hints && *hints)
        return OPAL_ERR_NOT_FOUND;
    *rank = is_named ? 100 : priority;
    *chosen = &module;
    return OPAL_SUCCESS;
}

static int register_parameters(void)
{
    const mca_base_component_t *self = &mca_mpool_pinpool_component.mpool_version;
    priority = 60;
    prints_stats = false;
    add_parameter(self, "priority", "It serves MPI_Alloc_mem if this is above 50", MCA_BASE_VAR_TYPE_INT, &priority);
    add_parameter(self, "stats", "Print each rank's counters in MPI_Finalize", MCA_BASE_VAR_TYPE_BOOL, &prints_stats);
    for (int i = 0; i < SETTING_COUNT; i++) {
        settings[i].value = "default";
        add_parameter(self, settings[i].name, settings[i].meaning, MCA_BASE_VAR_TYPE_STRING, &settings[i].value);
    }
    return OPAL_SUCCESS;
}

static int open_pool(void)
{
    char *text;
    size_t size;
    FILE *stream = open_memstream(&text, &size);
    if (!stream)
        return OPAL_ERR_OUT_OF_RESOURCE;
    for (int i = 0; i < SETTING_COUNT; i++)
        if (settings[i].value && *settings[i].value)
            fprintf(stream, "%s=%s\n", settings[i].name, settings[i].value);
    if (fclose(stream))
        return OPAL_ERR_OUT_OF_RESOURCE;

    pinpool_error error;
    pinpool_pool_options options = {.struct_size = sizeof options, .settings = text, .flags = PINPOOL_LAZY};
    pinpool_status status = pinpool_pool_create(&options, &pool, &error);
    free(text);
    if (status)
        SAY("mpool", "%s. See the mpool_pinpool_* parameters. MPI_Alloc_mem is left to Open MPI", error.message);
    return status ? OPAL_ERR_NOT_AVAILABLE : OPAL_SUCCESS;
}

static int close_pool(void)
{
    pinpool_pool_stats stats = {.struct_size = sizeof stats};
    if (prints_stats && !pinpool_pool_get_stats(pool, &stats, NULL))
        SAY("mpool", "allocations=%" PRIu64 " frees=%" PRIu64 " refused=%" PRIu64 " peak_bytes=%zu fallbacks=%zu",
            stats.allocations, stats.frees, refusals, stats.peak_bytes, stats.fallbacks);
    /* This is refused while the program still has blocks, which then stay valid until it exits. */
    pinpool_destroy(pool, NULL);
    pool = NULL;
    return OPAL_SUCCESS;
}

mca_mpool_base_component_t mca_mpool_pinpool_component = {
    .mpool_version = {
        MCA_MPOOL_BASE_VERSION_3_0_0,
        COMPONENT_NAME_AND_VERSION,
        .mca_open_component = open_pool,
        .mca_close_component = close_pool,
        .mca_register_component_params = register_parameters,
    },
    .mpool_query = query,
};
