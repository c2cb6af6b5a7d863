/* Point-to-point messages: sizes, datatypes, full rings, threads and deaths. */
#include "checks.h"

#include <pthread.h>
#include <signal.h>
#include <unistd.h>

static void pass_on(MPI_Comm comm, int size, int tag, bool is_synchronous)
{
    char *out = filled(size, rank + size + tag), *in = calloc(size + 1, 1);
    MPI_Request send;
    MPI_Status status;
    int count;
    (is_synchronous ? MPI_Issend : MPI_Isend)(out, size, MPI_BYTE, right, tag, comm, &send);
    MPI_Recv(in, size + 1, MPI_BYTE, left, tag, comm, &status);
    MPI_Wait(&send, MPI_STATUS_IGNORE);
    MPI_Get_count(&status, MPI_BYTE, &count);
    CHECK(count == size && is_filled(in, size, left + size + tag) && in[size] == 0);
    free(out);
    free(in);
}

/* The limits lie near powers of two, less a header. */
TEST(sizes)
{
    static const int offsets[] = {-57, -32, -15, -14, -1, 0, 1, 18, 19, 72, 73};
    for (int size = 0; size < 20; size++)
        pass_on(WORLD, size, 0, size % 2);
    for (int base = 256; base <= 128 << 10; base *= 2)
        for (int i = 0; i < COUNT(offsets); i++)
            pass_on(WORLD, base + offsets[i], 0, i == 4);
    pass_on(WORLD, (3 << 20) + 5, 0, false);
}

TEST(beyond_four_gib)
{
    size_t mib = 1 << 20, count = 4099;
    MPI_Datatype block;
    MPI_Type_contiguous(mib, MPI_BYTE, &block);
    MPI_Type_commit(&block);
    /* Marking one word in each block keeps most of the sender's pages unused. */
    size_t *data = calloc(count, mib), words = mib / sizeof *data;
    CHECK(data);
    if (rank == 0) {
        for (size_t i = 1; i <= count; i++)
            data[i * words - 1] = i;
        MPI_Send(data, count, block, 1, 0, WORLD);
    } else if (rank == 1) {
        MPI_Recv(data, count, block, 0, 0, WORLD, MPI_STATUS_IGNORE);
        for (size_t i = 1; i <= count; i++)
            CHECK(data[i * words - 1] == i);
    }
    MPI_Type_free(&block);
    free(data);
}

/* Runs of three ints, `stride` apart. A stride of 3 has no gaps. */
static void pass_on_strided(MPI_Comm comm, int runs, int out_stride, int in_stride, int tag)
{
    MPI_Datatype types[2];
    int strides[] = {out_stride, in_stride}, *out = malloc(runs * out_stride * sizeof *out),
        *in = calloc(runs * in_stride, sizeof *in);
    for (int i = 0; i < 2; i++) {
        MPI_Type_vector(runs, 3, strides[i], MPI_INT, &types[i]);
        MPI_Type_commit(&types[i]);
    }
    for (int i = 0; i < runs * out_stride; i++)
        out[i] = i % out_stride < 3 ? (i / out_stride * 3 + i % out_stride + 1) * ranks + rank : -1;
    MPI_Sendrecv(out, 1, types[0], right, tag, in, 1, types[1], left, tag, comm, MPI_STATUS_IGNORE);
    for (int i = 0; i < runs * in_stride; i++)
        CHECK(in[i] == (i % in_stride < 3 ? (i / in_stride * 3 + i % in_stride + 1) * ranks + left : 0));
    MPI_Type_free(&types[0]);
    MPI_Type_free(&types[1]);
    free(out);
    free(in);
}

TEST(datatypes)
{
    for (int runs = 1; runs < 400000; runs = runs * 3 + 1) {
        pass_on_strided(WORLD, runs, 5, 4, 0);
        pass_on_strided(WORLD, runs, 3, 7, 0);
        pass_on_strided(WORLD, runs, 4, 3, 0);
    }
    /* It has no gaps, but does not start at the buffer's address. */
    for (int size = 8; size < 1 << 20; size *= 6) {
        MPI_Datatype shifted;
        MPI_Type_create_hindexed(1, &size, &(MPI_Aint){100}, MPI_BYTE, &shifted);
        MPI_Type_commit(&shifted);
        char *out = calloc(size + 100, 1), *in = malloc(size), *bytes = filled(size, rank);
        memcpy(out + 100, bytes, size);
        MPI_Sendrecv(out, 1, shifted, right, 0, in, size, MPI_BYTE, left, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK(is_filled(in, size, left));
        MPI_Type_free(&shifted);
        free(out);
        free(in);
        free(bytes);
    }
}

TEST(all_to_all)
{
    for (int size = 1; size < 100000; size *= 15) {
        char *out = malloc(ranks * size), *in = malloc(ranks * size);
        MPI_Request *requests = malloc(2 * ranks * sizeof *requests);
        for (int other = 0; other < ranks; other++) {
            memset(out + other * size, rank * 3 + other, size);
            MPI_Irecv(in + other * size, size, MPI_BYTE, other, 0, WORLD, &requests[other]);
            MPI_Isend(out + other * size, size, MPI_BYTE, other, 0, WORLD, &requests[ranks + other]);
        }
        MPI_Waitall(2 * ranks, requests, MPI_STATUSES_IGNORE);
        for (int at = 0; at < ranks * size; at++)
            CHECK(in[at] == (char)(at / size * 3 + rank));
        free(out);
        free(in);
        free(requests);
    }
}

/* More than Open MPI's sequence numbers can count, all started before any is received. */
TEST(flood)
{
    enum { MESSAGES = 70000, LONGEST = 3000 };
    char *out = filled(LONGEST, rank), in[LONGEST];
    MPI_Request *sends = malloc(MESSAGES * sizeof *sends);
    for (int i = 0; i < MESSAGES; i++)
        MPI_Isend(out, i % 100 ? i % 40 : i / 100 * 4, MPI_BYTE, right, i % 1000, WORLD, &sends[i]);
    for (int i = 0, count; i < MESSAGES; i++) {
        MPI_Status status;
        MPI_Recv(in, LONGEST, MPI_BYTE, left, MPI_ANY_TAG, WORLD, &status);
        MPI_Get_count(&status, MPI_BYTE, &count);
        CHECK(status.MPI_TAG == i % 1000 && count == (i % 100 ? i % 40 : i / 100 * 4) && is_filled(in, count, left));
    }
    MPI_Waitall(MESSAGES, sends, MPI_STATUSES_IGNORE);
    free(sends);
    free(out);
}

/* The sender fills its ring while the receiver is away. What it is then told is complete must arrive
 * though it makes no further MPI call. */
TEST(complete_means_on_its_way)
{
    enum { SMALL = 3000 };
    static MPI_Request sends[SMALL];
    static char out[8000], in[8000];
    MPI_Datatype gapped;
    MPI_Type_vector(2000, 1, 2, MPI_BYTE, &gapped);
    MPI_Type_commit(&gapped);
    for (int shape = 0; shape < 3; shape++) {
        int complete = 0, is_done = true;
        if (rank == 0) {
            await("away");
            for (int i = 0; i < SMALL && is_done; i++) {
                if (shape == 2 && i >= 40)
                    MPI_Isend(out, 1, gapped, 1, 0, WORLD, &sends[i]);
                else
                    MPI_Isend(out, shape == 1 ? 4000 : shape == 2 ? 256 : 8, MPI_BYTE, 1, 0, WORLD, &sends[i]);
                MPI_Test(&sends[i], &is_done, MPI_STATUS_IGNORE);
                complete += is_done;
            }
            FILE *note = fopen("count", "w");
            CHECK(!is_done && note && fprintf(note, "%d", complete) > 0 && !fclose(note));
            announce("full");
            await("received");
            MPI_Wait(&sends[complete], MPI_STATUS_IGNORE);
        } else if (rank == 1) {
            announce("away");
            await("full");
            FILE *note = fopen("count", "r");
            CHECK(note && fscanf(note, "%d", &complete) == 1 && !fclose(note) && !unlink("count"));
            for (int i = 0; i <= complete; i++) {
                if (i == complete)
                    announce("received");
                MPI_Recv(in, sizeof in, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
            }
        }
        MPI_Barrier(WORLD);
    }
    MPI_Type_free(&gapped);
}

/* A rank that polls between stretches of work must not get just one message each time. */
TEST(rare_polls_keep_up)
{
    enum { MESSAGES = 200 };
    MPI_Request receives[MESSAGES];
    int values[MESSAGES], polls = 0;
    if (rank == 0) {
        await("posted");
        for (int i = 0; i < MESSAGES; i++)
            MPI_Send(&i, 1, MPI_INT, 1, 0, WORLD);
        announce("sent");
    } else if (rank == 1) {
        for (int i = 0; i < MESSAGES; i++)
            MPI_Irecv(&values[i], 1, MPI_INT, 0, 0, WORLD, &receives[i]);
        announce("posted");
        await("sent");
        for (int is_done = false; !is_done; polls++, usleep(100))
            MPI_Testall(MESSAGES, receives, &is_done, MPI_STATUSES_IGNORE);
        CHECK(polls < MESSAGES / 2 && values[MESSAGES - 1] == MESSAGES - 1);
    }
}

static void *converse(void *argument)
{
    int tag = (int)(size_t)argument;
    unsigned seed = tag;
    for (int round = 0; round < 60; round++) {
        pass_on(WORLD, rand_r(&seed) % (4 << rand_r(&seed) % 16), tag, round % 7 == 0);
        pass_on_strided(WORLD, 1 + rand_r(&seed) % (1 << rand_r(&seed) % 13), 4, 5, tag);
        int out[50], in[50];
        MPI_Request requests[100];
        for (int i = 0; i < 50; i++) {
            out[i] = round * 50 + i + tag;
            MPI_Irecv(&in[i], 1, MPI_INT, left, tag, WORLD, &requests[i]);
            MPI_Isend(&out[i], 1, MPI_INT, right, tag, WORLD, &requests[50 + i]);
        }
        MPI_Waitall(100, requests, MPI_STATUSES_IGNORE);
        CHECK(!memcmp(in, out, sizeof in));
    }
    return NULL;
}

TEST(threads)
{
    pthread_t team[4];
    for (int i = 0; i < COUNT(team); i++)
        CHECK(!pthread_create(&team[i], NULL, converse, (void *)(size_t)i));
    for (int i = 0; i < COUNT(team); i++)
        CHECK(!pthread_join(team[i], NULL));
}

/* The others wait for a message that never comes. */
TEST(rank_1_dies)
{
    pass_on(WORLD, 100000, 0, false);
    MPI_Barrier(WORLD);
    if (rank == 1)
        raise(SIGKILL);
    MPI_Recv(NULL, 0, MPI_BYTE, 1, 1, WORLD, MPI_STATUS_IGNORE);
}

/* Each rank prints its process id, and waits to be killed. */
TEST(wait_to_be_killed)
{
    pass_on(WORLD, 100000, 0, false);
    printf("pid %d\n", getpid());
    fflush(stdout);
    pause();
}
