/* What docs/c-api.md takes for granted. */
#include <pinpool.h>

extern pinpool_error error;
extern pinpool_cache *cache;
extern pinpool_key key;
extern pinpool_endpoint *endpoint;
extern pinpool_message message;
extern struct request { pinpool_lease lease; } *request;
extern char *data;
extern size_t size;
extern void (*handlers[256])(uint64_t peer, const void *data, size_t size);
int fail(const pinpool_error *error);
char *min(char *a, char *b);
void post(const char *at, size_t size, uint64_t key);
void forget(uint64_t peer);
