/* MPI_Alloc_mem, buffered sends, and windows. */
#include "checks.h"

#include <stdint.h>

/* It makes 40 allocations, and leaves the last to outlive MPI_Finalize. */
TEST(alloc_mem)
{
    char *blocks[40];
    for (int i = 0; i < COUNT(blocks); i++) {
        MPI_Alloc_mem(3 << i / 2, MPI_INFO_NULL, &blocks[i]);
        CHECK((uintptr_t)blocks[i] % 16 == 0);
        memset(blocks[i], i + rank, 3 << i / 2);
    }
    for (int i = 0; i < COUNT(blocks); i++) {
        int size = 3 << i / 2;
        char *in = malloc(size);
        MPI_Sendrecv(blocks[i], size, MPI_BYTE, right, 0, in, size, MPI_BYTE, left, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK(in[0] == i + left && in[size - 1] == i + left);
        free(in);
        if (i + 1 < COUNT(blocks))
            MPI_Free_mem(blocks[i]);
    }
}

/* The messages are too long to go before their receives, so they all stay in the buffer. */
TEST(bsend_exact_buffer)
{
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (int skew = 0; skew < 9; skew++) {
        int count = skew % 2 ? 25 : 1, room = 0;
        for (int i = 0; i < count; i++)
            room += 20000 + 1001 * i + skew + MPI_BSEND_OVERHEAD;
        char *memory = malloc(room + skew), *detached;
        CHECK(MPI_Buffer_attach(memory + skew, room) == MPI_SUCCESS);
        for (int lap = 0; lap < 2; lap++) {
            for (int i = 0; i < count; i++) {
                char *out = filled(20000 + 1001 * i + skew, rank + i);
                CHECK(MPI_Bsend(out, 20000 + 1001 * i + skew, MPI_BYTE, right, i, WORLD) == MPI_SUCCESS);
                memset(out, 0, 20000);
                free(out);
            }
            MPI_Barrier(WORLD);
            for (int step = 0; step < count; step++) {
                static char in[50000];
                int i = step * 7 % count;
                CHECK(MPI_Recv(in, sizeof in, MPI_BYTE, left, i, WORLD, MPI_STATUS_IGNORE) == MPI_SUCCESS);
                CHECK(is_filled(in, 20000 + 1001 * i + skew, left + i));
            }
            MPI_Barrier(WORLD);
        }
        int size;
        CHECK(MPI_Buffer_detach(&detached, &size) == MPI_SUCCESS && detached == memory + skew && size == room);
        free(memory);
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

TEST(bsend_overflow)
{
    static char memory[30000], out[40000];
    int class;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Buffer_attach(memory, sizeof memory);
    /* Open MPI numbers the message that it refuses, so its communicator is of no more use. */
    MPI_Comm spoiled;
    MPI_Comm_dup(WORLD, &spoiled);
    MPI_Error_class(MPI_Bsend(out, sizeof out, MPI_BYTE, right, 0, spoiled), &class);
    CHECK(class == MPI_ERR_BUFFER);
    MPI_Buffer_detach(&(void *){0}, &(int){0});
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

/* Far more than a ring holds, while the receiver makes no MPI call. */
TEST(bsend_waits_for_no_one)
{
    enum { MESSAGES = 2000, LONGEST = 4000 };
    int room = MESSAGES * (LONGEST + MPI_BSEND_OVERHEAD);
    char *memory = malloc(room), in[LONGEST];
    MPI_Buffer_attach(memory, room);
    if (rank == 1)
        await("buffered");
    for (int i = 0; i < MESSAGES; i++) {
        int size = 1 + i * 37 % LONGEST;
        if (rank == 0) {
            char *out = filled(size, i);
            MPI_Bsend(out, size, MPI_BYTE, 1, 0, WORLD);
            memset(out, 0, size);
            free(out);
        } else if (rank == 1) {
            MPI_Recv(in, size, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
            CHECK(is_filled(in, size, i));
        }
    }
    if (rank == 0)
        announce("buffered");
    MPI_Buffer_detach(&memory, &room);
    free(memory);
}

TEST(window_transfers)
{
    int most = 900000;
    char *exposed = calloc(most + 1, 1), *back = malloc(most);
    MPI_Win window;
    MPI_Win_create(exposed, most + 1, 1, MPI_INFO_NULL, WORLD, &window);
    for (int size = 1; size <= most; size = size * 9 + 5) {
        char *out = filled(size, rank + size);
        MPI_Win_fence(0, window);
        MPI_Put(out, size, MPI_BYTE, right, 1, size, MPI_BYTE, window);
        MPI_Win_fence(0, window);
        CHECK(exposed[0] == 0 && is_filled(exposed + 1, size, left + size));
        MPI_Get(back, size, MPI_BYTE, right, 1, size, MPI_BYTE, window);
        MPI_Win_fence(0, window);
        CHECK(is_filled(back, size, rank + size));
        free(out);
    }
    MPI_Win_free(&window);
    free(exposed);
    free(back);
}

/* It needs the single copy, since the target makes no MPI call. */
TEST(gets_from_a_busy_rank)
{
    int size = 70000;
    char *exposed = filled(size, rank), *back = calloc(size, 1);
    MPI_Win window;
    MPI_Win_create(exposed, size, 1, MPI_INFO_NULL, WORLD, &window);
    if (rank == 0) {
        MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, window);
        await("busy");
        for (int i = 0; i < 1000; i++) {
            MPI_Get(back, size, MPI_BYTE, 1, 0, size, MPI_BYTE, window);
            MPI_Win_flush(1, window);
        }
        MPI_Win_unlock(1, window);
        CHECK(is_filled(back, size, 1));
        announce("got");
    } else if (rank == 1) {
        announce("busy");
        await("got");
    }
    MPI_Win_free(&window);
    free(exposed);
    free(back);
}

/* With that hint, Open MPI leaves single words to the transport's atomic operations. */
TEST(window_atomics)
{
    enum { ROUNDS = 20 };
    for (int is_hinted = 0; is_hinted < 2; is_hinted++) {
        struct words { int64_t sum, bits, most, owner; int32_t narrow, next; } words = {.owner = -1, .next = 7}, seen;
        MPI_Info info;
        MPI_Win window;
        MPI_Info_create(&info);
        MPI_Info_set(info, "acc_single_intrinsic", is_hinted ? "true" : "false");
        MPI_Win_create(&words, sizeof words, 1, info, WORLD, &window);
        MPI_Win_lock_all(0, window);
        int64_t old, tickets = 0, me = rank, bit = 1ll << rank;
        for (int round = 0; round < ROUNDS; round++) {
            MPI_Fetch_and_op(&(int64_t){1}, &old, MPI_INT64_T, 0, 0, MPI_SUM, window);
            MPI_Fetch_and_op(&(int32_t){-1}, &(int32_t){0}, MPI_INT32_T, 0, 32, MPI_SUM, window);
            MPI_Win_flush(0, window);
            tickets += old;
        }
        MPI_Fetch_and_op(&bit, &(int64_t){0}, MPI_INT64_T, 0, 8, MPI_BOR, window);
        MPI_Fetch_and_op(&me, &(int64_t){0}, MPI_INT64_T, 0, 16, MPI_MAX, window);
        MPI_Compare_and_swap(&me, &(int64_t){-1}, &old, MPI_INT64_T, 0, 24, window);
        MPI_Win_flush(0, window);
        int64_t totals[] = {tickets, old == -1}, all = ROUNDS * ranks;
        MPI_Allreduce(MPI_IN_PLACE, totals, 2, MPI_INT64_T, MPI_SUM, WORLD);
        MPI_Get(&seen, sizeof seen, MPI_BYTE, 0, 0, sizeof seen, MPI_BYTE, window);
        MPI_Win_unlock_all(window);
        CHECK(totals[0] == all * (all - 1) / 2 && totals[1] == 1 && (seen.owner == rank) == (old == -1));
        CHECK(seen.sum == all && seen.bits == (1ll << ranks) - 1 && seen.most == ranks - 1);
        CHECK(seen.narrow == -all && seen.next == 7);
        MPI_Win_free(&window);
        MPI_Info_free(&info);
    }
}
