/* Receiving, and the periodic work of the btl. */
#ifndef PINPOOL_BTL_PROGRESS_H
#define PINPOOL_BTL_PROGRESS_H

/* Returns how many messages it delivered and sends it completed. */
int progress(void);

#endif
