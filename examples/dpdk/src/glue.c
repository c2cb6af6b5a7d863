/* DPDK's side: one port, external memory, and mbufs that point into it. Failures are -errno. */
#define ALLOW_EXPERIMENTAL_API /* for rte_dev_dma_map */
#include <rte_dev.h>
#include <rte_eal.h>
#include <rte_errno.h>
#include <rte_ethdev.h>
#include <rte_mbuf.h>
#include <unistd.h>

enum { PORT = 0, MBUFS = 1023, DESCRIPTORS = 1024 };

/* An mbuf's private area: which packet it has on loan. */
struct loan {
    struct rte_mbuf_ext_shared_info info;
    uint64_t id;
};

static struct rte_device *device;
static struct rte_mempool *mbufs;

/* The ids of the packets that DPDK is done with. */
static uint64_t finished[MBUFS];
static unsigned finished_count, on_loan;

/* Starts a net_ring port, which receives what it sends. It needs no huge pages and no privilege. */
int glue_start(void)
{
    static char *arguments[] = {"dpdk-packets", "--no-huge", "--no-pci", "--no-shconf", "--no-telemetry",
                                "-m", "64", "--iova-mode=va", "--vdev=net_ring0", "--log-level=error"};
    if (rte_eal_init(RTE_DIM(arguments), arguments) < 0)
        return -rte_errno;
    /* These mbufs have no room for data. */
    mbufs = rte_pktmbuf_pool_create("mbufs", MBUFS, 0, sizeof(struct loan), 0, SOCKET_ID_ANY);
    if (!mbufs)
        return -rte_errno;
    struct rte_eth_conf conf = {0};
    struct rte_eth_dev_info info;
    int code;
    if ((code = rte_eth_dev_info_get(PORT, &info)) || (code = rte_eth_dev_configure(PORT, 1, 1, &conf)) ||
        (code = rte_eth_tx_queue_setup(PORT, 0, DESCRIPTORS, SOCKET_ID_ANY, NULL)))
        return code;
    device = info.device;
    /* A receive queue wants mbufs with room, though this driver takes none from it. */
    struct rte_mempool *unused = rte_pktmbuf_pool_create("unused", 1, 0, 0, RTE_MBUF_DEFAULT_BUF_SIZE, SOCKET_ID_ANY);
    if (!unused)
        return -rte_errno;
    code = rte_eth_rx_queue_setup(PORT, 0, DESCRIPTORS, SOCKET_ID_ANY, NULL, unused);
    return code ? code : rte_eth_dev_start(PORT);
}

size_t glue_page_size(void)
{
    return sysconf(_SC_PAGESIZE);
}

/* Makes whole pages known to DPDK and to the port's device, and sets their device address. */
int glue_register(void *start, size_t len, uint64_t *iova)
{
    size_t page = glue_page_size(), pages = len / page;
    rte_iova_t *table = calloc(pages, sizeof *table);
    if (!table)
        return -ENOMEM;
    *iova = (uintptr_t)start; /* as --iova-mode=va asks */
    for (size_t n = 0; n < pages; n++)
        table[n] = *iova + n * page;
    int code = rte_extmem_register(start, len, table, pages, page) ? -rte_errno : 0;
    free(table);
    if (!code && rte_dev_dma_map(device, start, *iova, len)) {
        code = -rte_errno;
        rte_extmem_unregister(start, len);
    }
    return code;
}

int glue_deregister(void *start, size_t len, uint64_t iova)
{
    return rte_dev_dma_unmap(device, start, iova, len) || rte_extmem_unregister(start, len) ? -rte_errno : 0;
}

/* The device address that DPDK has for a byte of external memory, or else 0. */
uint64_t glue_iova_of(const void *address)
{
    const struct rte_memseg_list *list = rte_mem_virt2memseg_list(address);
    const struct rte_memseg *page = list && list->external ? rte_mem_virt2memseg(address, list) : NULL;
    return page ? page->iova + RTE_PTR_DIFF(address, page->addr) : 0;
}

static void finish(void *address, void *loan)
{
    (void)address;
    finished[finished_count++] = ((struct loan *)loan)->id;
}

/* A packet's bytes, as `Frame` in port.rs. */
struct frame {
    void *data;
    uint64_t iova, id;
    uint16_t len;
};

/* Sends a burst with no copy. After success each id comes back once from glue_finished, even that
 * of a frame which a full queue dropped. */
int glue_send(const struct frame *frames, uint16_t count)
{
    struct rte_mbuf *burst[MBUFS];
    if (!count)
        return 0;
    if (count > MBUFS - on_loan || rte_pktmbuf_alloc_bulk(mbufs, burst, count))
        return -ENOBUFS;
    on_loan += count;
    for (uint16_t n = 0; n < count; n++) {
        struct loan *loan = rte_mbuf_to_priv(burst[n]);
        *loan = (struct loan){.info = {.free_cb = finish, .fcb_opaque = loan, .refcnt = 1}, .id = frames[n].id};
        rte_pktmbuf_attach_extbuf(burst[n], frames[n].data, frames[n].iova, frames[n].len, &loan->info);
        burst[n]->pkt_len = burst[n]->data_len = frames[n].len;
    }
    uint16_t sent = rte_eth_tx_burst(PORT, 0, burst, count);
    rte_pktmbuf_free_bulk(burst + sent, count - sent);
    return 0;
}

/* Shows each of up to `most` frames to `inspect`, frees them, and returns how many they were. */
uint16_t glue_receive(uint16_t most, void (*inspect)(void *, const uint8_t *, size_t, uint64_t), void *context)
{
    struct rte_mbuf *burst[MBUFS];
    uint16_t count = rte_eth_rx_burst(PORT, 0, burst, most < MBUFS ? most : MBUFS);
    for (uint16_t n = 0; n < count; n++)
        inspect(context, rte_pktmbuf_mtod(burst[n], uint8_t *), burst[n]->data_len, rte_mbuf_data_iova(burst[n]));
    rte_pktmbuf_free_bulk(burst, count);
    return count;
}

bool glue_finished(uint64_t *id)
{
    if (!finished_count)
        return false;
    on_loan--;
    *id = finished[--finished_count];
    return true;
}
