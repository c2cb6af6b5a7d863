/* An ordinary MPI program, which knows nothing of pinpool. Its arguments name the checks to run. */
#ifndef CHECKS_H
#define CHECKS_H

#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))
#define CHECK(holds) ((holds) ? (void)0 : fail(__FILE__, __LINE__, #holds))

/* Defines a check, which main finds by its name. */
#define TEST(name) \
    static void name(void); \
    __attribute__((constructor)) static void add_##name(void) { add_test(#name, name); } \
    static void name(void)

/* `left` and `right` are the neighbours in a ring. */
extern int rank, ranks, left, right;

void add_test(const char *name, void (*run)(void));
_Noreturn void fail(const char *file, int line, const char *what);

/* Bytes that depend on their place and on the seed. */
char *filled(size_t size, int seed);
bool is_filled(const char *bytes, size_t size, int seed);

/* Lets one rank wait for another with no MPI call, by a file in the working folder. */
void announce(const char *name);
void await(const char *name);

#endif
