/* One of a subject's two processes, started as: PROGRAM FOLDER KIND SIZE CPU0 CPU1 [ROLE].
 * It reads a number of operations from its socket in FOLDER, runs them, and answers with the
 * nanoseconds for each. The same for Rust is in bench/harness/src/worker.rs. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#define CHECK(holds) \
    do { \
        if (!(holds)) { \
            fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #holds); \
            exit(1); \
        } \
    } while (0)

static const char *folder;
static int role, is_ping_pong;
static size_t size;
/* What messages are copied from and to. */
static char *source, *sink;

static inline void start(char **argv, int which) {
    folder = argv[1];
    is_ping_pong = !strcmp(argv[2], "latency");
    size = strtoul(argv[3], NULL, 10);
    role = which;
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(atoi(argv[4 + role]), &cpus);
    CHECK(!sched_setaffinity(0, sizeof cpus, &cpus));
    source = (char *)memset(aligned_alloc(4096, size + 4096), 1, size + 8);
    sink = (char *)memset(aligned_alloc(4096, size + 4096), 0, size + 8);
}

/* Gives the other process `mine`, and returns what it gave. */
static inline void *exchange(const void *mine, size_t len) {
    char draft[256], path[256];
    snprintf(draft, sizeof draft, "%s/draft-%d", folder, role);
    snprintf(path, sizeof path, "%s/address-%d", folder, role);
    FILE *file = fopen(draft, "w");
    CHECK(file && fwrite(mine, 1, len, file) == len && !fclose(file) && !rename(draft, path));
    snprintf(path, sizeof path, "%s/address-%d", folder, !role);
    while (!(file = fopen(path, "r"))) usleep(1000);
    void *theirs = malloc(1 << 16);
    CHECK(fread(theirs, 1, 1 << 16, file) > 0);
    fclose(file);
    return theirs;
}

/* Runs rounds until the socket closes. One untimed operation first brings the two into step. */
static inline void serve(void (*round)(uint64_t ops)) {
    struct sockaddr_un address = {AF_UNIX, ""};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/%d", folder, role);
    int line = socket(AF_UNIX, SOCK_STREAM, 0);
    CHECK(!connect(line, (struct sockaddr *)&address, sizeof address));
    for (uint64_t ops; recv(line, &ops, sizeof ops, MSG_WAITALL) == sizeof ops;) {
        struct timespec from, to;
        round(1);
        clock_gettime(CLOCK_MONOTONIC, &from);
        round(ops);
        clock_gettime(CLOCK_MONOTONIC, &to);
        double each = ((to.tv_sec - from.tv_sec) * 1e9 + (to.tv_nsec - from.tv_nsec)) / ops;
        CHECK(write(line, &each, sizeof each) == sizeof each);
    }
}

/* A round of messages: there and back each time, or one way with an answer at the end. */
static inline __attribute__((always_inline)) void
messages(uint64_t ops, void (*put)(size_t len), void (*get)(size_t len)) {
    sink[size - 1] = 0;
    for (uint64_t op = 0; op < ops; op++) {
        role ? get(size) : put(size);
        if (is_ping_pong) role ? put(size) : get(size);
    }
    if (!is_ping_pong) role ? put(8) : get(8);
    CHECK(sink[size - 1] == 1 || !(role || is_ping_pong));
}
