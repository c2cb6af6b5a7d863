/* The other ranks in this rank's region. */
#ifndef PINPOOL_BTL_PEERS_H
#define PINPOOL_BTL_PEERS_H

#include "transport.h"

#include <sys/types.h>

/* Open MPI leaves this struct for each btl to define. One lives until peers_close. */
typedef struct mca_btl_base_endpoint_t {
    pinpool_peer id;
    /* Its process id, if the kernel lets this rank copy to and from its memory, and otherwise 0. */
    pid_t pid;
    /* The backlog and the next peer that has one, which send.c keeps. */
    struct send *first, *last;
    struct mca_btl_base_endpoint_t *next_waiting;
    /* NULL unless Open MPI has added it. */
    opal_proc_t *proc;
} peer;

/* Tells the other ranks how to reach this one, and says whether that worked. */
bool peers_open(pinpool_region *region, bool wants_single_copy);
void peers_close(void);

/* The peer with that id, whether or not Open MPI has added it yet. It takes the lock. */
peer *peer_of(pinpool_peer id);

int add_procs(mca_btl_base_module_t *module, size_t count, opal_proc_t **procs, peer **peers, opal_bitmap_t *reachable);
int del_procs(mca_btl_base_module_t *module, size_t count, opal_proc_t **procs, peer **peers);

#endif
