/* Sending. Messages to one peer go in order, and wait in its backlog while its ring is full. */
#ifndef PINPOOL_BTL_SEND_H
#define PINPOOL_BTL_SEND_H

#include "peers.h"

/* These are the module's functions, which btl.h describes. */
mca_btl_base_descriptor_t *send_alloc(mca_btl_base_module_t *module, peer *to, uint8_t order, size_t size, uint32_t flags);
mca_btl_base_descriptor_t *send_prepare(mca_btl_base_module_t *module, peer *to, opal_convertor_t *convertor,
                                        uint8_t order, size_t reserve, size_t *size, uint32_t flags);
int send_free(mca_btl_base_module_t *module, mca_btl_base_descriptor_t *descriptor);
int send_descriptor(mca_btl_base_module_t *module, peer *to, mca_btl_base_descriptor_t *descriptor, mca_btl_base_tag_t tag);
int send_immediate(mca_btl_base_module_t *module, peer *to, opal_convertor_t *convertor, void *header,
                   size_t header_size, size_t payload_size, uint8_t order, uint32_t flags, mca_btl_base_tag_t tag,
                   mca_btl_base_descriptor_t **descriptor);

/* Sends a copy of a short header, and then `body`, which must last until it has gone. */
void send_parts(peer *to, mca_btl_base_tag_t tag, pinpool_range header, pinpool_range body);

/* Sends a short message if it can go at once, and says whether it has. */
bool send_or_skip(peer *to, mca_btl_base_tag_t tag, pinpool_range message);

/* Sends what it can of the backlogs, and returns how many sends that completed. */
int send_progress(void);

void send_close(void);

#endif
