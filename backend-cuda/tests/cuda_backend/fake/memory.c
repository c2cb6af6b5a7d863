// The fake's pins, allocations, virtual-memory ranges and copies.

enum { RESERVATIONS = 16, CHUNK_LEN = 2 << 20 };
static struct { uintptr_t start; size_t len; } reservations[RESERVATIONS];
// Mapped host memory appears to the GPU with its top address bit set.
static const uintptr_t MAPPED = ~(UINTPTR_MAX >> 1);
#define PAGE ((size_t)sysconf(_SC_PAGESIZE))

static struct range *overlapping(uintptr_t start, size_t len) {
    for (struct range *r = ranges; r; r = r->next)
        if (start < r->start + r->len && r->start < start + len) return r;
    return NULL;
}

// Whether the bytes lie in `r`, or in it and the chunks that follow it.
static int holds(const struct range *r, uintptr_t start, size_t len) {
    if (!r || start < r->start) return 0;
    size_t room = r->start + r->len - start;
    struct range *next = overlapping(start + room, 1);
    return len <= room || (r->kind == CHUNK && next && next->kind == CHUNK && holds(next, start + room, len - room));
}

static struct range *enter(enum kind kind, uintptr_t start, size_t len, unsigned flags, char *bytes) {
    struct range *r = malloc(sizeof *r);
    *r = (struct range){ranges, kind, start, len, flags, 0, CURRENT, bytes, NULL, 0};
    // Ids are promised to differ, and not to grow.
    r->id = ++last_id * 0x9e3779b1 % (1ull << 32);
    return ranges = r;
}

static void discard(struct range **link) {
    struct range *r = *link;
    if (r->kind == PIN) madvise((char *)(r->start / PAGE * PAGE), r->len + r->start % PAGE, MADV_DODUMP);
    else if (r->kind != CHUNK) munmap((char *)r->start - SKEW, r->len + SKEW);
    if (r->kind != HOST && r->kind != MANAGED) free(r->bytes);
    *link = r->next;
    free(r->zeroed);
    free(r);
}

static CUresult take_back(enum kind kind, uintptr_t start, CUresult otherwise) {
    for (struct range **link = &ranges; *link; link = &(*link)->next)
        if ((*link)->start == start && ((*link)->kind == MANAGED ? DEVICE : (*link)->kind) == kind) {
            wait_for_kernel();
            discard(link);
            return OK;
        }
    return otherwise;
}

static CUresult allocate(enum kind kind, size_t len, unsigned flags, uintptr_t *start) {
    NOT_IN_CAPTURE;
    if (!len) return VALUE;
    if (len > CAPACITY) return MEMORY;
    int rights = kind == DEVICE ? PROT_NONE : PROT_READ | PROT_WRITE;
    char *map = mmap(NULL, len + SKEW, rights, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (map == MAP_FAILED) return MEMORY;
    *start = (uintptr_t)map + SKEW;
    enter(kind, *start, len, flags, kind == DEVICE ? malloc(len) : map + SKEW);
    return OK;
}

// A pin marks its mapping as not to be dumped. A new mapping at the same address lacks the mark.
static int is_still_mapped(uintptr_t at) {
    FILE *maps = fopen("/proc/self/smaps", "r");
    char line[512];
    int is_inside = 0, is_marked = 0;
    while (fgets(line, sizeof line, maps)) {
        unsigned long start, end;
        if (sscanf(line, "%lx-%lx ", &start, &end) == 2) is_inside = start <= at && at < end;
        if (is_inside && !strncmp(line, "VmFlags:", 8)) {
            is_marked = !!strstr(line, " dd");
            break;
        }
    }
    fclose(maps);
    return is_marked;
}

// Moves bytes between `plain` and what the GPU sees at `at`. A pin is found by its address, but
// leads to the pages that it took.
static void move(uintptr_t at, char *plain, size_t len, int is_store) {
    struct range *r = overlapping(at, 1);
    int is_direct = !r || (r->kind == PIN && is_still_mapped(at));
    for (size_t step; len; at += step, plain += step, len -= step) {
        if (r && at == r->start + r->len) r = overlapping(at, 1);
        step = PAGE - at % PAGE < len ? PAGE - at % PAGE : len;
        int is_zeroed = r && r->zeroed && r->zeroed[at / PAGE - r->start / PAGE];
        char *seen = is_direct && !is_zeroed ? (char *)at : r->bytes + (at - r->start);
        memmove(is_store ? seen : plain, is_store ? plain : seen, step);
    }
}

static CUresult copy(CUdeviceptr device, uintptr_t host, size_t len, int to_device) {
    uintptr_t address = device & ~MAPPED;
    struct range *far = overlapping(address, 1), *near = overlapping(host, len);
    if (!holds(far, address, len) || (near && !holds(near, host, len))) return VALUE;
    if ((far->kind <= HOST) != !!(device & MAPPED)) return VALUE;
    struct range *target = to_device ? far : near;
    if (target && target->flags & READ_ONLY) return VALUE;
    char *between = malloc(len);
    move(to_device ? host : address, between, len, 0);
    move(to_device ? address : host, between, len, 1);
    free(between);
    return OK;
}

CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void *from, size_t len) { IN_CONTEXT; return copy(to, (uintptr_t)from, len, 1); }
CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t len) { IN_CONTEXT; return copy(from, (uintptr_t)to, len, 0); }

CUresult cuMemHostRegister_v2(void *host, size_t len, unsigned flags) {
    IN_CONTEXT;
    NOT_IN_CAPTURE;
    if (!host || !len || flags & ~(PORTABLE | DEVICEMAP | READ_ONLY)) return VALUE;
    if (flags & READ_ONLY && CURRENT->device) return UNSUPPORTED;
    struct range *r = overlapping((uintptr_t)host, len);
    if (r) return r->kind == PIN ? PINNED : VALUE;
    char *first = (char *)host - (uintptr_t)host % PAGE;
    size_t whole = (char *)host + len - first, pages = (whole + PAGE - 1) / PAGE;
    unsigned char *zeroed = NULL;
    if (flags & READ_ONLY && !mincore(first, whole, zeroed = malloc(pages)))
        for (size_t i = 0; i < pages; i++) zeroed[i] = !(zeroed[i] & 1);
    if (madvise(first, whole, zeroed ? MADV_POPULATE_READ : MADV_POPULATE_WRITE)) return free(zeroed), VALUE;
    madvise(first, whole, MADV_DONTDUMP);
    enter(PIN, (uintptr_t)host, len, flags, memcpy(malloc(len), host, len))->zeroed = zeroed;
    return OK;
}

CUresult cuMemHostUnregister(void *host) { IN_CONTEXT; NOT_IN_CAPTURE; return take_back(PIN, (uintptr_t)host, NOT_PINNED); }

CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr *device, void *host, unsigned flags) {
    IN_CONTEXT;
    struct range *r = overlapping((uintptr_t)host, 1);
    if (flags || !r || r->kind > HOST || !(r->flags & DEVICEMAP)) return VALUE;
    if (r->context != CURRENT && !(r->flags & PORTABLE)) return VALUE;
    *device = (uintptr_t)host | MAPPED;
    return OK;
}

CUresult cuMemHostAlloc(void **host, size_t len, unsigned flags) { IN_CONTEXT; return allocate(HOST, len, flags, (uintptr_t *)host); }
CUresult cuMemFreeHost(void *host) { IN_CONTEXT; NOT_IN_CAPTURE; return take_back(HOST, (uintptr_t)host, VALUE); }
CUresult cuMemAlloc_v2(CUdeviceptr *device, size_t len) { IN_CONTEXT; return allocate(DEVICE, len, 0, (uintptr_t *)device); }
CUresult cuMemFree_v2(CUdeviceptr device) { IN_CONTEXT; NOT_IN_CAPTURE; return take_back(DEVICE, device, VALUE); }

CUresult cuMemAllocManaged(CUdeviceptr *device, size_t len, unsigned flags) {
    IN_CONTEXT;
    return allocate(MANAGED, len, flags, (uintptr_t *)device);
}

static int reservation(uintptr_t at) {
    for (int i = 0; i < RESERVATIONS; i++)
        if (at - reservations[i].start < reservations[i].len) return i;
    return -1;
}

CUresult cuMemAddressReserve(CUdeviceptr *start, size_t len, size_t align, CUdeviceptr hint, unsigned long long flags) {
    STARTED;
    if (align || hint || flags || len % CHUNK_LEN) return VALUE;
    for (int i = 0; i < RESERVATIONS; i++)
        if (!reservations[i].len) {
            *start = reservations[i].start = (uintptr_t)mmap(NULL, len, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            reservations[i].len = len;
            return OK;
        }
    return MEMORY;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t len) {
    STARTED;
    if (reservation(start) < 0 || overlapping(start, len)) return VALUE;
    reservations[reservation(start)].len = 0;
    return munmap((void *)start, len) ? VALUE : OK;
}

// A handle is its length, since the tests map each one once.
CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t len, const CUmemAllocationProp *what, unsigned long long flags) {
    STARTED;
    *handle = len;
    return what && !flags && len % CHUNK_LEN == 0 ? OK : VALUE;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { STARTED; return handle ? OK : VALUE; }

CUresult cuMemMap(CUdeviceptr start, size_t len, size_t offset, CUmemGenericAllocationHandle handle, unsigned long long flags) {
    IN_CONTEXT;
    if (offset || flags || handle != len || reservation(start) < 0 || overlapping(start, len)) return VALUE;
    enter(CHUNK, start, len, 0, malloc(len));
    return OK;
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t len, const CUmemAccessDesc *rights, size_t count) {
    STARTED;
    return rights && count && holds(overlapping(start, 1), start, len) ? OK : VALUE;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t len) { STARTED; return len ? take_back(CHUNK, start, VALUE) : VALUE; }

CUresult cuMemGetAddressRange_v2(CUdeviceptr *start, size_t *len, CUdeviceptr ptr) {
    IN_CONTEXT;
    struct range *r = overlapping(ptr, 1);
    if (!r || (r->kind > HOST && r->context->device != CURRENT->device)) return NOT_FOUND;
    *start = r->start, *len = r->len;
    return OK;
}

CUresult cuMemGetHandleForAddressRange(void *handle, CUdeviceptr start, size_t len,
                                       CUmemRangeHandleType type, unsigned long long flags) {
    IN_CONTEXT;
    struct range *r = overlapping(start, 1);
    if (CURRENT->device) return UNSUPPORTED;
    if (type != 1 || flags || (start | len) % PAGE) return VALUE;
    if (!holds(r, start, len) || (r->kind != DEVICE && r->kind != CHUNK)) return VALUE;
    return (*(int *)handle = memfd_create("fake-dmabuf", MFD_CLOEXEC)) < 0 ? MEMORY : OK;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *which, void **values, CUdeviceptr ptr) {
    STARTED;
    struct range none = {0}, *found = overlapping(ptr, 1), *r = found ? found : &none;
    int reserved = reservation(ptr);
    for (unsigned i = 0; i < count; i++) switch ((int)which[i]) {
        case 1: *(CUcontext *)values[i] = r->kind == CHUNK ? NULL : r->context; break;
        case 2: *(unsigned *)values[i] = !found ? 0 : r->kind <= HOST ? 1 : 2; break;
        case 6: *(unsigned *)values[i] = r->is_synchronous; break;
        case 7: *(unsigned long long *)values[i] = r->id; break;
        case 8: *(unsigned *)values[i] = r->kind == MANAGED; break;
        case 9: *(int *)values[i] = found ? r->context->device : -2; break;
        case 11: *(CUdeviceptr *)values[i] = reserved < 0 ? r->start : reservations[reserved].start; break;
        case 12: *(size_t *)values[i] = reserved < 0 ? r->len : reservations[reserved].len; break;
        default: return VALUE;
    }
    return OK;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute which, CUdeviceptr ptr) {
    STARTED;
    struct range *r = overlapping(ptr, 1);
    if (!value || which != 6 || !r) return VALUE;
    if (r->kind == CHUNK) return UNSUPPORTED;
    r->is_synchronous = *(const unsigned *)value;
    return OK;
}
