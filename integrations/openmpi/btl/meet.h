/* How the ranks on one machine come to share a region that has no file. */
#ifndef PINPOOL_BTL_MEET_H
#define PINPOOL_BTL_MEET_H

#include <pinpool.h>

/* The first rank to call it creates the region, and the others open that one. After a failure it has
 * said why, and returns NULL. */
pinpool_region *meet(const pinpool_region_options *options);

/* Stops offering the region. Call it before destroying that. */
void meet_end(void);

#endif
