/* Each setting is applied or reported. */
#include "check.h"

#include <errno.h>
#include <stddef.h>

#define UNPLACED (PINPOOL_FELL_BACK_SETTING | PINPOOL_FELL_BACK_UNBOUND)

/* Checks that a pool works, and what it reports. */
static void reports(pinpool_source *source, const char *settings, pinpool_flags flags, size_t bits, const char *text)
{
    pinpool_pool *pool;
    void *block;
    OK(pool_create, OPTIONS(pinpool_pool_options, .source = source, .settings = settings, .flags = flags), &pool);
    OK(pool_alloc, pool, 100, 0, &block);
    CHECK(pool_stats(pool).fallbacks == bits);
    FAILS(bits ? PINPOOL_UNSUPPORTED : PINPOOL_OK, text, check_settings, pool);
    OK(pool_free, pool, block);
    OK(destroy, pool);
}

static int give_all(void *memory, size_t *size, size_t align, void **address)
{
    *address = memory;
    return *size <= 2 * MIB && align <= 4096 ? 0 : ENOMEM;
}

TEST(a_setting_that_the_given_source_lacks_is_reported_and_the_pool_works)
{
    static _Alignas(4096) char memory[2 * MIB];
    pinpool_source *source;
    OK(source_create, OPTIONS(pinpool_source_callbacks, .context = memory, .acquire = give_all), 0, &source);
    reports(source, "limit=1M numa=off prefault=no idle_timeout=never", 0, 0, "");
    reports(source, "numa=bind:1", 0, UNPLACED, "numa=bind:1; for numa, the source");
    reports(source, "huge_pages=require:2M", 0, PINPOOL_FELL_BACK_SETTING | PINPOOL_FELL_BACK_SMALL_PAGES,
            "pinpool_source_mmap");
    reports(source, "idle_limit=0 prefault=on", 0, PINPOOL_FELL_BACK_SETTING, "prefault=yes idle_limit=0");
    CHECK(setenv("PINPOOL_NUMA", "bind:1", 1) == 0);
    reports(source, NULL, 0, 0, "");
    reports(source, NULL, PINPOOL_ENVIRONMENT, UNPLACED, "numa=bind:1");
    unsetenv("PINPOOL_NUMA");
    OK(destroy, source);

    OK(source_mmap, "prefault=on", 0, &source);
    reports(source, "prefault=yes", 0, 0, "");
    reports(source, "prefault=no", 0, PINPOOL_FELL_BACK_SETTING, "prefault=no");
    OK(destroy, source);
}

TEST(text_for_another_kind_of_handle_is_reported_and_a_variable_is_not)
{
    pinpool_source *source;
    pinpool_cache *cache;
    pinpool_cache_stats stats = {.struct_size = sizeof stats};
    reports(NULL, "cache_max_bytes=1M", 0, PINPOOL_FELL_BACK_SETTING, "another kind");
    reports(NULL, "sub_allocator=buddy,basic", 0, PINPOOL_FELL_BACK_SUB_ALLOCATOR, "no sub-allocator buddy");
    CHECK(setenv("PINPOOL_CACHE_MAX_BYTES", "1M", 1) == 0);
    reports(NULL, "idle_timeout=250ms", PINPOOL_ENVIRONMENT, 0, "");
    unsetenv("PINPOOL_CACHE_MAX_BYTES");

    OK(source_mmap, "limit=1G", 0, &source);
    FAILS(PINPOOL_UNSUPPORTED, "limit=1G", check_settings, source);
    reports(source, NULL, 0, PINPOOL_FELL_BACK_SETTING, "given to the source");
    reports(source, "limit=1G", 0, 0, "");
    OK(destroy, source);

    OK(cache_create, OPTIONS(pinpool_cache_options, .settings = "limit=1M", .flags = PINPOOL_EXPLICIT), &cache);
    OK(cache_get_stats, cache, &stats);
    CHECK(stats.fallbacks == PINPOOL_FELL_BACK_SETTING);
    FAILS(PINPOOL_UNSUPPORTED, "limit=1M", check_settings, cache);
    OK(destroy, cache);
    FAILS(PINPOOL_INVALID_ARGUMENT, "takes no settings", check_settings, cache);
}

TEST(a_registry_takes_settings_for_its_pools_and_its_default_source)
{
    pinpool_registry *registry;
    pinpool_source *source;
    pinpool_registry_stats stats = {.struct_size = sizeof stats};
    void *block;
    size_t size;
    CHECK(setenv("PINPOOL_LIMIT", "1M", 1) == 0);
    OK(registry_create,
       OPTIONS(pinpool_registry_options, .segment_size = 512 * KIB, .flags = PINPOOL_ENVIRONMENT,
               .settings = "limit=1G segment_size=256K numa=bind:1023 numa_best_effort=on"),
       &registry);
    unsetenv("PINPOOL_LIMIT");
    FAILS(PINPOOL_TOO_LARGE, "1 MiB", registry_alloc, registry, 2 * MIB, 0, NULL, 0, &block);
    OK(registry_alloc, registry, 100, 0, NULL, 0, &block);
    OK(registry_usable_size, registry, block, &size);
    OK(registry_get_stats, registry, &stats);
    CHECK(size == 100 && stats.held_bytes == 256 * KIB && stats.fallbacks == PINPOOL_FELL_BACK_UNBOUND);
    OK(check_settings, registry);
    OK(registry_free, registry, block);
    FAILS(PINPOOL_NOT_ALLOCATED, "", registry_usable_size, registry, block, &size);

    OK(source_mmap, NULL, 0, &source);
    OK(registry_add, registry, "mmap", source, PINPOOL_DEFAULT);
    FAILS(PINPOOL_UNSUPPORTED, "numa=bind:1023", check_settings, registry);
    OK(destroy, source);
    OK(destroy, registry);
    FAILS(PINPOOL_INVALID_ARGUMENT, "idle_timeout", registry_create,
          OPTIONS(pinpool_registry_options, .settings = "idle_timeout=10"), &registry);
}

TEST(options_of_the_first_release_end_before_the_later_fields)
{
    pinpool_registry *registry;
    pinpool_cache *cache;
    pinpool_registry_options for_registry = {offsetof(pinpool_registry_options, settings), .settings = "junk"};
    pinpool_cache_options for_cache = {offsetof(pinpool_cache_options, registries), .flags = PINPOOL_EXPLICIT,
                                       .registry_count = 7};
    CHECK(for_registry.struct_size == 3 * sizeof(size_t) + 8 && for_cache.struct_size == 7 * sizeof(size_t) + 8);
    OK(registry_create, &for_registry, &registry);
    OK(cache_create, &for_cache, &cache);
    OK(destroy, registry);
    OK(destroy, cache);
}
