/* A libibverbs with one device, for what Soft-RoCE cannot show. It has on-demand paging and dma-buf,
 * and like EFA it has no atomics. It touches no memory. */
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdlib.h>

static struct ibv_device device = {.name = "fake0"};
static struct ibv_device *devices[] = {&device, NULL};

struct ibv_device **ibv_get_device_list(int *count)
{
    *count = 1;
    return devices;
}

void ibv_free_device_list(struct ibv_device **list) {}

__be64 ibv_get_device_guid(struct ibv_device *device) { return 1; }

static int query(struct ibv_context *context, const struct ibv_query_device_ex_input *input,
                 struct ibv_device_attr_ex *attributes, size_t size)
{
    attributes->orig_attr.max_mr_size = UINT64_MAX;
    attributes->orig_attr.max_mr = 1000;
    attributes->odp_caps.general_caps = IBV_ODP_SUPPORT;
    return 0;
}

static struct verbs_context extended = {
    .query_device_ex = query,
    .sz = sizeof extended,
    .context = {.device = &device, .abi_compat = __VERBS_ABI_IS_EXTENDED},
};
static struct ibv_pd domain = {.context = &extended.context};

struct ibv_context *ibv_open_device(struct ibv_device *device) { return &extended.context; }

int ibv_close_device(struct ibv_context *context) { return 0; }

/* The default version is a later one, which a caller with today's declarations must not get. */
__attribute__((symver("ibv_alloc_pd@@IBVERBS_2.0"))) void later_alloc_pd(void) { abort(); }

__attribute__((symver("ibv_alloc_pd@IBVERBS_1.1"))) struct ibv_pd *alloc_pd(struct ibv_context *context)
{
    return &domain;
}

int ibv_dealloc_pd(struct ibv_pd *pd) { return 0; }

#if RELEASE >= 28
static struct ibv_mr *region(int error, size_t length, unsigned access)
{
    errno = access & IBV_ACCESS_REMOTE_ATOMIC ? EOPNOTSUPP : error;
    if (errno)
        return NULL;
    struct ibv_mr *mr = calloc(1, sizeof *mr);
    mr->length = length;
    return mr;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned access)
{
    return region(0, length, access);
}
#endif

#if RELEASE >= 34
/* The local key tells a test which descriptor arrived. */
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd, int access)
{
    struct ibv_mr *mr = region(fd < 0 ? EBADF : 0, length, access);
    if (mr)
        mr->lkey = fd;
    return mr;
}
#endif

int ibv_dereg_mr(struct ibv_mr *mr)
{
    free(mr);
    return 0;
}
