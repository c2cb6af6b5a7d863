/* Runs the tests whose names contain the argument, or all of them. */
#include "check.h"

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static struct {
    const char *name;
    void (*run)(void);
} tests[100];
static size_t test_count;

void add_test(const char *name, void (*run)(void))
{
    CHECK(test_count < sizeof tests / sizeof *tests);
    tests[test_count].name = name;
    tests[test_count++].run = run;
}

void fail(const char *file, int line, const char *what, const char *more)
{
    fprintf(stderr, "%s:%d: failed: %s%s\n", file, line, what, more);
    _exit(1);
}

void expect(const char *file, int line, pinpool_status status, const pinpool_error *error,
            pinpool_status wanted, const char *text)
{
    if (status == wanted && (!status || (error->status == status && strstr(error->message, text))))
        return;
    fprintf(stderr, "wanted status %d with '%s'\n", wanted, text);
    fprintf(stderr, "got status %d\n", status);
    fail(file, line, "the call said: ", status ? error->message : "nothing");
}

static int take(int *value)
{
    int old = *value;
    *value = 0;
    return old;
}

static int nic_register(void *context, pinpool_access access, pinpool_key *key)
{
    struct nic *nic = context;
    if (nic->refuse_register)
        return take(&nic->refuse_register);
    nic->access = access;
    key->local = (uint64_t)++nic->registered;
    key->remote = ~key->local;
    /* Valgrind then notices a registration that is undone twice, or never. */
    key->handle = nic->last_handle = malloc(1);
    return 0;
}

static int nic_deregister(void *context, const pinpool_key *key)
{
    struct nic *nic = context;
    if (nic->refuse_deregister)
        return -take(&nic->refuse_deregister);
    CHECK(key->remote == ~key->local && key->size > 0);
    free(key->handle);
    nic->deregistered++;
    return 0;
}

static void nic_destroy(void *context)
{
    ((struct nic *)context)->destroyed++;
}

void nic_open(struct nic *nic, const char *name, size_t max_size)
{
    *nic = (struct nic){0};
    OK(registrar_create,
       OPTIONS(pinpool_registrar_callbacks, .context = nic, .name = name, .max_size = max_size,
               .register_range = nic_register, .deregister_range = nic_deregister,
               .destroy = nic_destroy),
       0, &nic->registrar);
}

void nic_close(struct nic *nic)
{
    OK(destroy, nic->registrar);
    CHECK(nic->registered == nic->deregistered && nic->destroyed == 1);
}

int covers(const pinpool_key *key, const void *address, size_t size)
{
    uintptr_t offset = (uintptr_t)address - (uintptr_t)key->base;
    return offset < key->size && size <= key->size - offset;
}

pinpool_pool *pool_with(struct nic *nic, const char *settings)
{
    pinpool_pool *pool;
    OK(pool_create,
       OPTIONS(pinpool_pool_options, .settings = settings, .registrars = &nic->registrar,
               .registrar_count = 1),
       &pool);
    return pool;
}

pinpool_pool_stats pool_stats(pinpool_pool *pool)
{
    pinpool_pool_stats stats = {.struct_size = sizeof stats};
    OK(pool_get_stats, pool, &stats);
    return stats;
}

char *map(size_t size)
{
    char *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED);
    return memset(memory, 1, size);
}

void join(int child)
{
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

int main(int argc, char **argv)
{
    size_t passed = 0;
    for (size_t i = 0; i < test_count; i++) {
        if (argc > 1 && !strstr(tests[i].name, argv[1]))
            continue;
        alarm(300);
        tests[i].run();
        passed++;
    }
    printf("%s: %zu passed\n", argv[0], passed);
    return passed == 0;
}
