/* A C program through CMake's static target. */
#include <pinpool.h>
#include <string.h>

int main(void)
{
    pinpool_pool *pool;
    void *block;
    return strcmp(pinpool_version(), VERSION) || pinpool_pool_create(NULL, &pool, NULL) ||
           pinpool_pool_alloc(pool, 64, 0, &block, NULL) || pinpool_pool_free(pool, block, NULL) ||
           pinpool_destroy(pool, NULL);
}
