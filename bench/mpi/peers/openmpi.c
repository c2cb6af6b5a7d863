/* The program of both subjects. ../src/main.rs describes its kinds of work. */
#include "../../shm/peers/worker.h"
#include <math.h>
#include <mpi.h>

static void put(size_t len) { MPI_Send(source, len, MPI_BYTE, !role, 0, MPI_COMM_WORLD); }

static void get(size_t len) {
    MPI_Recv(sink, len, MPI_BYTE, !role, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void run_messages(uint64_t ops) { messages(ops, put, get); }

enum { OUTSTANDING = 1000, STEP = 50, SMALLEST = 64 };

/* Both ranks draw the same numbers. Each slot has one message outstanding, with the slot as its tag. */
static unsigned short seed[3];
static int lengths[1 << 12], slots[OUTSTANDING], order[OUTSTANDING];

static void buffer_one(int slot) {
    slots[slot] = lengths[nrand48(seed) % (1 << 12)];
    if (!role) MPI_Bsend(source, slots[slot], MPI_BYTE, 1, 1 + slot, MPI_COMM_WORLD);
}

static void receive_one(int slot) {
    if (!role) return;
    sink[slots[slot] - 1] = 0;
    MPI_Recv(sink, slots[slot], MPI_BYTE, 0, 1 + slot, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    CHECK(sink[slots[slot] - 1] == 1);
}

/* The receiver takes STEP messages at random and says so, and the sender replaces them. */
static void run_bsend(uint64_t ops) {
    for (uint64_t done = 0; done < ops; done += STEP) {
        for (int i = 0; i < STEP; i++) {
            int other = i + nrand48(seed) % (OUTSTANDING - i), slot = order[other];
            order[other] = order[i];
            order[i] = slot;
            receive_one(slot);
        }
        role ? put(0) : get(0);
        for (int i = 0; i < STEP; i++) buffer_one(order[i]);
    }
    /* Once vader is out of fragments, its MPI_Bsend waits for the receiver to make an MPI call. */
    MPI_Barrier(MPI_COMM_WORLD);
}

static void serve_bsend(void) {
    double total = 0;
    for (int i = 0; i < 1 << 12; i++) total += lengths[i] = SMALLEST * pow((double)size / SMALLEST, erand48(seed));
    int room = 2 * OUTSTANDING * (total / (1 << 12) + MPI_BSEND_OVERHEAD);
    MPI_Buffer_attach(memset(malloc(room), 0, room), room);
    for (int slot = 0; slot < OUTSTANDING; slot++) buffer_one(order[slot] = slot);
    MPI_Barrier(MPI_COMM_WORLD);
    serve(run_bsend);
    for (int slot = 0; slot < OUTSTANDING; slot++) receive_one(slot);
}

int main(int argc, char **argv) {
    if (argc < 6) return !printf("%d.%d.%d\n", OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION, OMPI_RELEASE_VERSION);
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    start(argv, rank);
    if (!strcmp(argv[2], "bsend"))
        serve_bsend();
    else
        serve(run_messages);
    return MPI_Finalize();
}
