// A fake libcuda.so.1, written from the documented contract of the driver API.
//
// Where that contract leaves room, the fake takes the awkward choice: a device pointer differs from
// its host pointer, the CPU cannot touch device memory, allocations are barely aligned, freed
// addresses come back, and a context that ends takes its memory and pins with it.
//
// This file has the state and the contexts, and includes the other parts.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#ifdef CHECK_AGAINST_HEADER
#include <cuda.h>
#else
typedef unsigned CUresult, CUdevice_attribute, CUpointer_attribute, CUmemRangeHandleType;
typedef unsigned CUstreamCaptureMode, CUstreamCaptureStatus;
typedef unsigned long long CUmemGenericAllocationHandle;
typedef void CUmemAllocationProp, CUmemAccessDesc, *CUgraph, *CUmodule, *CUfunction;
typedef int CUdevice;
typedef uintptr_t CUdeviceptr;
typedef struct CUctx_st *CUcontext;
typedef struct CUevent_st *CUevent;
typedef struct CUstream_st *CUstream;
#endif

enum { OK, VALUE, MEMORY, UNSTARTED, NO_DEVICE = 100, BAD_DEVICE, CONTEXT = 201, NOT_FOUND = 500 };
enum { PENDING = 600, PINNED = 712, NOT_PINNED, UNSUPPORTED = 801 };
enum { FORBIDDEN = 900, SPOILED, CAPTURED = 907, RELAXED = 2, SYNC_MEMOPS = 0x80 };
enum { PORTABLE = 1, DEVICEMAP = 2, READ_ONLY = 8 };
// GPU 0 has every feature, and GPU 1 has none that is optional.
enum { GPUS = 2, SKEW = 256, MAX_DEPTH = 16, CAPACITY = 1 << 30 };
enum kind { PIN, HOST, DEVICE, MANAGED, CHUNK };

struct CUctx_st { int device, users; unsigned flags; };
struct range {
    struct range *next;
    enum kind kind;
    uintptr_t start;
    size_t len;
    unsigned flags;
    unsigned long long id;
    CUcontext context;
    // What the GPU sees, or for a pin, what it sees of the pages that the process has since lost.
    char *bytes;
    // For each page of a read-only pin, whether it got the shared zero page.
    unsigned char *zeroed;
    int is_synchronous;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pid_t owner;
static struct CUctx_st primary[GPUS] = {{0, 0, 0}, {1, 0, 0}};
static struct range *ranges;
static unsigned long long last_id;
static int events;
// The stream that is being captured, in the global mode.
static CUstream capturing;
static int is_spoiled;
static __thread CUstreamCaptureMode capture_mode;
static struct timespec kernel_end;
static struct { char name[64]; int countdown; CUresult code; } fault;
static __thread CUcontext stack[MAX_DEPTH];
static __thread int depth;

static void unlock(int *unused) { (void)unused; pthread_mutex_unlock(&lock); }
#define LOCKED __attribute__((cleanup(unlock))) int guard = pthread_mutex_lock(&lock)
#define CURRENT (depth ? stack[depth - 1] : NULL)
#define STARTED LOCKED; CUresult refusal = refuse(__func__); if (refusal) return refusal
#define IN_CONTEXT STARTED; if (!CURRENT || !CURRENT->users) return CONTEXT
#define NOT_IN_CAPTURE if (capturing && capture_mode != RELAXED) return is_spoiled = 1, FORBIDDEN

static void wait_for_kernel(void) { clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &kernel_end, NULL); }

static CUresult refuse(const char *function) {
    // A real driver's call from a forked child may act on the parent's objects.
    if (owner && owner != getpid()) abort();
    if (!owner) return UNSTARTED;
    return fault.countdown && !strcmp(fault.name, function) && !--fault.countdown ? fault.code : OK;
}

#include "memory.c"
#include "streams.c"

CUresult cuInit(unsigned flags) {
    LOCKED;
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (flags) return VALUE;
    if (visible && !*visible) return NO_DEVICE;
    if (getenv("FAKE_CUDA_INIT")) return atoi(getenv("FAKE_CUDA_INIT"));
    if (!owner) owner = getpid();
    return owner == getpid() ? OK : UNSTARTED;
}

CUresult cuDriverGetVersion(int *version) { *version = 13020; return OK; }

CUresult cuGetErrorName(CUresult code, const char **name) {
    *name = (int)code == MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : NULL;
    return *name ? OK : VALUE;
}

CUresult cuDeviceGetCount(int *count) { STARTED; *count = GPUS; return OK; }

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    STARTED;
    if (ordinal < 0 || ordinal >= GPUS) return BAD_DEVICE;
    *device = ordinal;
    return OK;
}

CUresult cuDeviceGetName(char *name, int len, CUdevice device) {
    STARTED;
    snprintf(name, len, "Fake GPU %d", device);
    return OK;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
    STARTED;
    if (which == 88) return *value = 0, OK;
    if (which != 110 && which != 113 && which != 124 && which != 134) return VALUE;
    *value = device == 0 ? 1 : which == 134 ? -1 : 0;
    return OK;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    STARTED;
    (*context = &primary[device])->users++;
    return OK;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
    STARTED;
    *flags = primary[device].flags, *is_active = primary[device].users > 0;
    return OK;
}

static CUresult leave(CUcontext context) {
    if (!context->users) return CONTEXT;
    if (--context->users) return OK;
    context->flags = 0;
    for (struct range **link = &ranges; *link;)
        if ((*link)->context == context) discard(link);
        else link = &(*link)->next;
    return OK;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) { STARTED; return leave(&primary[device]); }

#ifndef CHECK_AGAINST_HEADER // CUDA 13's header no longer declares this version.
CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device) {
    STARTED;
    if (flags || depth == MAX_DEPTH) return VALUE;
    *context = stack[depth++] = malloc(sizeof **context);
    **context = (struct CUctx_st){device, 1, 0};
    return OK;
}
#endif

CUresult cuCtxDestroy_v2(CUcontext context) {
    STARTED;
    if (CURRENT == context) depth--;
    CUresult result = leave(context);
    free(context);
    return result;
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
    STARTED;
    if (!context || !context->users || depth == MAX_DEPTH) return CONTEXT;
    stack[depth++] = context;
    return OK;
}

CUresult cuCtxPopCurrent_v2(CUcontext *context) {
    STARTED;
    if (!depth) return CONTEXT;
    *context = stack[--depth];
    return OK;
}

CUresult cuCtxGetCurrent(CUcontext *context) { STARTED; *context = CURRENT; return OK; }
CUresult cuCtxGetDevice(CUdevice *device) { IN_CONTEXT; *device = CURRENT->device; return OK; }
CUresult cuCtxGetFlags(unsigned *flags) { IN_CONTEXT; *flags = CURRENT->flags; return OK; }
CUresult cuCtxSetFlags(unsigned flags) { IN_CONTEXT; CURRENT->flags = flags; return OK; }

// The rest is for tests to steer and inspect the fake.

// Fails the nth call from now of `function` with `code`.
void fake_fail(const char *function, int nth, unsigned code) {
    LOCKED;
    snprintf(fault.name, sizeof fault.name, "%s", function);
    fault.countdown = nth;
    fault.code = code;
}

void fake_hold_stream(int on) {
    LOCKED;
    held_back = on;
    if (!on) completed = submitted;
}

// The pins, allocations, events and holds on primary contexts that are live.
int fake_live(void) {
    LOCKED;
    int count = events + primary[0].users + primary[1].users;
    for (struct range *r = ranges; r; r = r->next) count++;
    return count;
}

// The flags of the pin or allocation that holds `ptr`, or -1.
int fake_flags(const void *ptr) {
    LOCKED;
    struct range *r = overlapping((uintptr_t)ptr, 1);
    return r ? (int)r->flags : -1;
}
