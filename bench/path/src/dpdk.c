/* The packet cases on DPDK's mempool. Each loop is whole here, so that DPDK's calls are inlined. */
#include <rte_eal.h>
#include <rte_errno.h>
#include <rte_mempool.h>
#include <rte_version.h>
#include <stdatomic.h>

/* The first two are as in packets.rs and pipeline.rs. */
enum { BURST = 32, SLOTS = 16, CACHE = 256 };

#define KEEP(value) __asm__ volatile("" : : "r"(value) : "memory")

/* As `Ring` in pipeline.rs. */
struct ring {
    _Alignas(128) void *slots[SLOTS][BURST];
    _Alignas(128) atomic_size_t written;
    _Alignas(128) atomic_size_t read;
};

static _Noreturn void fail(const char *what)
{
    fprintf(stderr, "DPDK: %s: %s\n", what, rte_strerror(rte_errno));
    exit(1);
}

const char *dpdk_version(void)
{
    return rte_version();
}

/* Makes the calling thread lcore 0, on `cpu`. */
void dpdk_start(unsigned cpu)
{
    char lcores[32];
    snprintf(lcores, sizeof lcores, "--lcores=0@%u", cpu);
    char *arguments[] = {"bench", lcores, "--no-huge", "--no-pci", "--no-shconf", "--no-telemetry",
                         "-m", "128", "--log-level=error"};
    if (rte_eal_init(RTE_DIM(arguments), arguments) < 0)
        fail("cannot start");
}

/* No case has two threads that take or two that give, so the pool gets its fastest ring. */
struct rte_mempool *dpdk_pool(unsigned size, unsigned count)
{
    struct rte_mempool *pool = rte_mempool_create("packets", count, size, CACHE, 0, NULL, NULL, NULL, NULL,
                                                  SOCKET_ID_ANY, RTE_MEMPOOL_F_SP_PUT | RTE_MEMPOOL_F_SC_GET);
    if (!pool)
        fail("cannot create a mempool");
    return pool;
}

void dpdk_pairs(struct rte_mempool *pool, uint64_t ops)
{
    while (ops--) {
        void *packet;
        if (unlikely(rte_mempool_get(pool, &packet)))
            fail("the mempool is empty");
        KEEP(packet);
        rte_mempool_put(pool, packet);
    }
}

void dpdk_bursts(struct rte_mempool *pool, uint64_t bursts)
{
    struct rte_mempool_cache *cache = rte_mempool_default_cache(pool, 0);
    _Alignas(64) void *packets[BURST];
    while (bursts--) {
        if (unlikely(rte_mempool_generic_get(pool, packets, BURST, cache)))
            fail("the mempool is empty");
        KEEP(packets);
        rte_mempool_generic_put(pool, packets, BURST, cache);
    }
}

void dpdk_produce(struct rte_mempool *pool, struct ring *ring, size_t bursts)
{
    struct rte_mempool_cache *cache = rte_mempool_default_cache(pool, 1);
    for (size_t burst = 0, read = 0; burst < bursts; burst++) {
        while (burst - read == SLOTS)
            read = atomic_load_explicit(&ring->read, memory_order_acquire);
        if (unlikely(rte_mempool_generic_get(pool, ring->slots[burst % SLOTS], BURST, cache)))
            fail("the mempool is empty");
        atomic_store_explicit(&ring->written, burst + 1, memory_order_release);
    }
}

void dpdk_consume(struct rte_mempool *pool, struct ring *ring, size_t bursts)
{
    struct rte_mempool_cache *cache = rte_mempool_default_cache(pool, 0);
    for (size_t burst = 0, written = 0; burst < bursts; burst++) {
        while (written == burst)
            written = atomic_load_explicit(&ring->written, memory_order_acquire);
        rte_mempool_generic_put(pool, ring->slots[burst % SLOTS], BURST, cache);
        atomic_store_explicit(&ring->read, burst + 1, memory_order_release);
    }
}
