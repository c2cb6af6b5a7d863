/* Puts, gets and atomic operations on another rank's memory, for long messages and for windows. */
#ifndef PINPOOL_BTL_RMA_H
#define PINPOOL_BTL_RMA_H

#include "peers.h"

/* In the range that btl.h keeps for btls. */
enum { RMA_TAG = MCA_BTL_TAG_BTL + 16 };

/* Gives the module its functions. ob1 gets a message in one copy if it has at least `single_copy_min`
 * bytes, and the kernel allows that. */
void rma_describe(mca_btl_base_module_t *module, const size_t *single_copy_min);

pinpool_status rma_open(pinpool_region *region, size_t ranks, pinpool_error *error);

/* Handles a message that carries RMA_TAG. */
void rma_receive(const pinpool_message *message);

#endif
