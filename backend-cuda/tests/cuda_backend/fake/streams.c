// The fake's streams, events, captures and kernels. All streams share one queue, which finishes at
// once unless it is held back.

struct CUevent_st { unsigned long after; int is_captured; };
static unsigned long submitted, completed;
static int held_back;

CUresult cuCtxSynchronize(void) { IN_CONTEXT; wait_for_kernel(); completed = submitted; return OK; }
CUresult cuStreamCreate(CUstream *stream, unsigned flags) { IN_CONTEXT; *stream = malloc(1 + flags); return OK; }
CUresult cuStreamDestroy_v2(CUstream stream) { IN_CONTEXT; free(stream); return OK; }

CUresult cuMemAllocAsync(CUdeviceptr *device, size_t len, CUstream stream) { return stream ? cuMemAlloc_v2(device, len) : VALUE; }
CUresult cuMemFreeAsync(CUdeviceptr device, CUstream stream) { return stream ? cuMemFree_v2(device) : VALUE; }

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    STARTED;
    CUstreamCaptureMode old = capture_mode;
    capture_mode = *mode, *mode = old;
    return OK;
}

CUresult cuStreamBeginCapture_v2(CUstream stream, CUstreamCaptureMode mode) {
    IN_CONTEXT;
    if (!stream || mode || capturing) return VALUE;
    capturing = stream, is_spoiled = 0;
    return OK;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    IN_CONTEXT;
    *status = stream && stream == capturing ? 1 + is_spoiled : 0;
    return OK;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    IN_CONTEXT;
    if (stream != capturing) return VALUE;
    capturing = NULL, *graph = NULL;
    return is_spoiled ? SPOILED : OK;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    IN_CONTEXT;
    if (flags > 7) return VALUE;
    *event = calloc(1, sizeof **event);
    events++;
    return OK;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    IN_CONTEXT;
    *event = (struct CUevent_st){++submitted, stream && stream == capturing};
    if (!held_back) completed = submitted;
    return OK;
}

CUresult cuEventQuery(CUevent event) {
    STARTED;
    NOT_IN_CAPTURE;
    if (event->is_captured) return is_spoiled = 1, CAPTURED;
    return event->after <= completed ? OK : PENDING;
}

CUresult cuEventDestroy_v2(CUevent event) { STARTED; free(event); events--; return OK; }

CUresult cuEventSynchronize(CUevent event) {
    STARTED;
    NOT_IN_CAPTURE;
    if (completed < event->after) completed = event->after;
    return OK;
}

// The only kernel is the tests' `spin`, which runs for the nanoseconds that it is given.
CUresult cuModuleLoadData(CUmodule *module, const void *text) { IN_CONTEXT; *module = (CUmodule)text; return OK; }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    IN_CONTEXT;
    *function = (CUfunction)module;
    return strcmp(name, "spin") ? NOT_FOUND : OK;
}

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                        unsigned bz, unsigned shared, CUstream stream, void **arguments, void **extra) {
    IN_CONTEXT;
    if (!function || gx * gy * gz * bx * by * bz != 1 || shared || !stream || extra) return VALUE;
    clock_gettime(CLOCK_MONOTONIC, &kernel_end);
    uint64_t end = kernel_end.tv_nsec + *(uint64_t *)arguments[0];
    kernel_end.tv_sec += end / 1000000000, kernel_end.tv_nsec = end % 1000000000;
    return OK;
}
