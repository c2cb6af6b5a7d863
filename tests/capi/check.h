/* Assertions, and a registrar and a source that count their calls and fail on request. */
#ifndef CHECK_H
#define CHECK_H

#include <pinpool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define SECONDS(n) ((pinpool_timeout)(n) * 1000000000)
#define OPTIONS(type, ...) (&(type){.struct_size = sizeof(type), __VA_ARGS__})

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition, ""))
/* These take a function's name without its prefix, and its arguments but the last. */
#define FAILS(status, text, function, ...) \
    do { \
        pinpool_error error_; \
        expect(__FILE__, __LINE__, pinpool_##function(__VA_ARGS__, &error_), &error_, status, text); \
    } while (0)
#define OK(function, ...) FAILS(PINPOOL_OK, "", function, __VA_ARGS__)

/* Defines a test, which main finds by itself. */
#define TEST(name) \
    static void name(void); \
    __attribute__((constructor)) static void add_##name(void) { add_test(#name, name); } \
    static void name(void)

void add_test(const char *name, void (*run)(void));
_Noreturn void fail(const char *file, int line, const char *what, const char *more);
void expect(const char *file, int line, pinpool_status status, const pinpool_error *error,
            pinpool_status wanted, const char *text);

/* A key's `local` is its registration's number, counted from 1. */
struct nic {
    pinpool_registrar *registrar;
    int registered, deregistered, destroyed;
    /* The errno values for the next calls. */
    int refuse_register, refuse_deregister;
    /* Those of the last registration. */
    pinpool_access access;
    void *last_handle;
};

void nic_open(struct nic *nic, const char *name, size_t max_size);
/* Destroys it, and checks that nothing is left registered. */
void nic_close(struct nic *nic);
int covers(const pinpool_key *key, const void *address, size_t size);
pinpool_pool *pool_with(struct nic *nic, const char *settings);
pinpool_pool_stats pool_stats(pinpool_pool *pool);
char *map(size_t size);
/* Waits for a child, which must have exited with 0. */
void join(int child);

#endif
