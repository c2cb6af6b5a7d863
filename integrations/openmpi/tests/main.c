/* Starts MPI, and runs the checks that are named. */
#include "checks.h"

#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

int rank, ranks, left, right;

static struct {
    const char *name;
    void (*run)(void);
} tests[32];
static int test_count;

void add_test(const char *name, void (*run)(void))
{
    tests[test_count].name = name;
    tests[test_count++].run = run;
}

void fail(const char *file, int line, const char *what)
{
    fprintf(stderr, "%s:%d: failed on rank %d: %s\n", file, line, rank, what);
    exit(1);
}

static char byte_at(size_t at, int seed)
{
    return (char)(at + (at >> 8) * 3 + (at >> 16) * 5 + (at >> 24) + seed * 7);
}

char *filled(size_t size, int seed)
{
    char *bytes = malloc(size + 1);
    CHECK(bytes);
    for (size_t at = 0; at < size; at++)
        bytes[at] = byte_at(at, seed);
    return bytes;
}

bool is_filled(const char *bytes, size_t size, int seed)
{
    for (size_t at = 0; at < size; at++)
        if (bytes[at] != byte_at(at, seed))
            return false;
    return true;
}

void announce(const char *name)
{
    FILE *file = fopen(name, "w");
    CHECK(file && !fclose(file));
}

void await(const char *name)
{
    while (unlink(name))
        usleep(1000);
}

/* As a container's default profile does. */
static void forbid_single_copy(void)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
    };
    CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    CHECK(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT(rules), rules}));
}

TEST(forbid_from_now)
{
    forbid_single_copy();
}

int main(int argc, char **argv)
{
    int wanted = MPI_THREAD_SINGLE, provided, first = 1;
    if (argc > 1 && !strcmp(argv[1], "forbid_from_start")) {
        forbid_single_copy();
        first++;
    }
    for (int i = first; i < argc; i++)
        if (!strcmp(argv[i], "threads"))
            wanted = MPI_THREAD_MULTIPLE;
    MPI_Init_thread(&argc, &argv, wanted, &provided);
    CHECK(provided >= wanted);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    left = (rank + ranks - 1) % ranks;
    right = (rank + 1) % ranks;
    for (int i = first; i < argc; i++) {
        int index = 0;
        while (index < test_count && strcmp(tests[index].name, argv[i]))
            index++;
        CHECK(index < test_count);
        tests[index].run();
        MPI_Barrier(WORLD);
    }
    if (rank == 0)
        puts("all checks passed");
    return MPI_Finalize();
}
