/* The allocate and free pair as a C program writes it, with its key read and every result checked. */
#include <pinpool.h>
#include <stdio.h>
#include <stdlib.h>

#define KEEP(block) __asm__ volatile("" : : "r"(block) : "memory")

static int give_key(void *context, pinpool_access access, pinpool_key *key)
{
    (void)context, (void)access;
    key->local = (uintptr_t)key->base >> 12;
    return 0;
}

static int take_key(void *context, const pinpool_key *key)
{
    (void)context, (void)key;
    return 0;
}

static _Noreturn void fail(const char *why)
{
    fprintf(stderr, "%s\n", why);
    exit(1);
}

pinpool_pool *c_pool(void)
{
    pinpool_error error;
    pinpool_registrar *registrar;
    pinpool_pool *pool;
    pinpool_registrar_callbacks callbacks = {
        .struct_size = sizeof callbacks, .register_range = give_key, .deregister_range = take_key};
    pinpool_pool_options options = {.struct_size = sizeof options, .registrars = &registrar, .registrar_count = 1};
    if (pinpool_registrar_create(&callbacks, 0, &registrar, &error) || pinpool_pool_create(&options, &pool, &error))
        fail(error.message);
    return pool;
}

void c_pool_pairs(pinpool_pool *pool, uint64_t ops)
{
    pinpool_error error;
    while (ops--) {
        void *block;
        pinpool_key key;
        if (pinpool_pool_alloc(pool, 64, 0, &block, &error) || pinpool_pool_key(pool, block, 0, &key, &error))
            fail(error.message);
        KEEP(key.local);
        KEEP(block);
        if (pinpool_pool_free(pool, block, &error))
            fail(error.message);
    }
}

void c_malloc_pairs(uint64_t ops)
{
    while (ops--) {
        void *block = malloc(64);
        if (!block)
            fail("malloc failed");
        KEEP(block);
        free(block);
    }
}
