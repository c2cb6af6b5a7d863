/* Which ranks this one can reach, and whose memory it may copy directly. */
#include "peers.h"

#include "opal/mca/hwloc/base/base.h"
#include "opal/mca/pmix/pmix.h"

#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

/* What a rank publishes of itself. */
struct card {
    /* The region's inode. Ranks in different network namespaces end up in different regions. */
    uint64_t region;
    /* Where its owner keeps the card, or 0 if it wants no single copy. */
    uint64_t address;
    pinpool_peer id;
    int32_t pid;
};

static char card_key[] = "btl.pinpool.1";
static struct card own_card;
static peer *known;
static size_t known_count;

bool peers_open(pinpool_region *region, bool wants_single_copy)
{
    int fd, status;
    struct stat file;
    if (pinpool_region_fd(region, &fd, NULL) || fstat(fd, &file) ||
        pinpool_endpoint_id(transport.endpoint, &own_card.id, NULL))
        return false;
    own_card.region = file.st_ino;
    own_card.address = wants_single_copy ? (uintptr_t)&own_card : 0;
    own_card.pid = getpid();
    /* Under Yama only ancestors may copy a process's memory. This admits the launcher's other children. */
    if (wants_single_copy && getppid() > 1)
        prctl(PR_SET_PTRACER, (unsigned long)getppid(), 0, 0, 0);
    known = calloc(opal_process_info.num_local_peers, sizeof *known);
    if (!known)
        return false;
    OPAL_MODEX_SEND_STRING(status, OPAL_PMIX_LOCAL, card_key, &own_card, sizeof own_card);
    return status == OPAL_SUCCESS;
}

void peers_close(void)
{
    free(known);
    known = NULL;
    known_count = 0;
}

peer *peer_of(pinpool_peer id)
{
    size_t index = 0, most = opal_process_info.num_local_peers;
    lock();
    while (index < known_count && known[index].id != id)
        index++;
    if (index == known_count && index < most)
        known[known_count++].id = id;
    unlock();
    if (index == most)
        fail(NULL, "a process that is not of this job has joined its region");
    return &known[index];
}

/* Reading the card back also shows that the process id means the same in this PID namespace. */
static bool can_copy_directly(const struct card *card)
{
    struct card seen;
    struct iovec here = {&seen, sizeof seen}, there = {(void *)(uintptr_t)card->address, sizeof seen};
    return own_card.address && card->address && process_vm_readv(card->pid, &here, 1, &there, 1, 0) == sizeof seen &&
           !memcmp(&seen, card, sizeof seen);
}

/* Fetches the card of another rank in this region. */
static bool fetch_card(opal_proc_t *proc, struct card *card)
{
    if (proc == opal_proc_local_get() || proc->proc_name.jobid != OPAL_PROC_MY_NAME.jobid ||
        !OPAL_PROC_ON_LOCAL_NODE(proc->proc_flags))
        return false;
    int status;
    uint8_t *bytes = NULL;
    size_t size;
    OPAL_MODEX_RECV_STRING(status, card_key, &proc->proc_name, &bytes, &size);
    bool is_whole = status == OPAL_SUCCESS && size == sizeof *card;
    if (is_whole)
        memcpy(card, bytes, size);
    free(bytes);
    return is_whole && card->region == own_card.region;
}

int add_procs(mca_btl_base_module_t *module, size_t count, opal_proc_t **procs, peer **peers, opal_bitmap_t *reachable)
{
    for (size_t i = 0; i < count; i++) {
        struct card card;
        pinpool_error error;
        peers[i] = NULL;
        if (!fetch_card(procs[i], &card))
            continue;
        lock();
        pinpool_status status = pinpool_endpoint_add_peer(transport.endpoint, card.id, &error);
        unlock();
        if (status) {
            SAY("btl", "cannot reach rank %" PRIu32 ": %s", procs[i]->proc_name.vpid, error.message);
            continue;
        }
        peers[i] = peer_of(card.id);
        peers[i]->proc = procs[i];
        peers[i]->pid = can_copy_directly(&card) ? card.pid : 0;
        if (reachable)
            opal_bitmap_set_bit(reachable, (int)i);
    }
    return OPAL_SUCCESS;
}

int del_procs(mca_btl_base_module_t *module, size_t count, opal_proc_t **procs, peer **peers)
{
    for (size_t i = 0; i < count; i++)
        if (peers[i])
            peers[i]->proc = NULL;
    return OPAL_SUCCESS;
}
