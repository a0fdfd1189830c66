/* A test double for the CUDA runtime and driver, on which a CUDA build of torch starts. Device
 * memory is host memory. All streams are one, which only the libnccl double's calls queue on: any
 * other work first waits for those. No kernel runs: see kernels.py. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SUCCEEDS(name) int name() { return 0; }
#define GIVES(name, type, value) int name(type *out) { *out = value; return 0; }

#define NOT_READY 600
#define NOT_SUPPORTED 801

extern _Atomic long double_launched, double_finished;
static _Thread_local int current;
static _Atomic int contexts;
static _Atomic intptr_t handles = 0x1000;

static int device_count(void) { return atoi(getenv("CUDA_DOUBLE_DEVICES") ?: "1"); }

GIVES(cudaGetDeviceCount, int, device_count())
GIVES(cudaGetDevice, int, current)
GIVES(cudaDriverGetVersion, int, 13020)
GIVES(cudaStreamCreateWithFlags, intptr_t, handles += 16)
GIVES(cudaStreamCreateWithPriority, intptr_t, handles += 16)
GIVES(cudaEventCreateWithFlags, long *, calloc(1, sizeof(long)))
GIVES(cudaEventElapsedTime, float, 0)
GIVES(cudaDeviceCanAccessPeer, int, 0)
GIVES(cudaDeviceGetAttribute, int, 0)

SUCCEEDS(cudaGetDeviceProperties)
SUCCEEDS(cudaGetDeviceProperties_v2)
SUCCEEDS(cudaStreamDestroy)
SUCCEEDS(cudaStreamWaitEvent)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)

static int wait_for(long launch) {
    while (double_finished < launch) usleep(20);
    return 0;
}

int cudaDeviceSynchronize(void) { return wait_for(double_launched); }
int cudaStreamSynchronize() { return cudaDeviceSynchronize(); }
int cudaStreamQuery() { return double_finished < double_launched ? NOT_READY : 0; }
int cudaEventSynchronize(long *event) { return wait_for(*event); }
int cudaEventQuery(long *event) { return double_finished < *event ? NOT_READY : 0; }
int cudaEventRecord(long *event) { return *event = double_launched, 0; }
int cudaEventRecordWithFlags(long *event) { return cudaEventRecord(event); }
int cudaEventDestroy(long *event) { return free(event), 0; }

/* A kernel that kernels.py does not stand in for must fail, not be skipped. */
static _Thread_local int last_error;
int cudaLaunchKernel() { return last_error = NOT_SUPPORTED; }
int cudaLaunchKernelExC() { return last_error = NOT_SUPPORTED; }
int __cudaLaunchKernel() { return last_error = NOT_SUPPORTED; }
int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
    int error = last_error;
    last_error = 0;
    return error;
}

int cudaSetDevice(int device) {
    contexts |= 1 << (current = device);
    return 0;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    *flags = 0, *is_active = contexts >> device & 1;
    return 0;
}

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0, *greatest = -1;
    return 0;
}

int cudaStreamIsCapturing(void *stream, int *status) { return *status = 0; }
int cudaStreamGetCaptureInfo(void *stream, int *status) { return *status = 0; }
int cudaStreamGetCaptureInfo_v2(void *stream, int *status) { return *status = 0; }

int cudaMalloc(void **memory, size_t bytes) {
    contexts |= 1 << current;
    return posix_memalign(memory, 512, bytes) ? 2 : 0;
}

int cudaHostAlloc(void **memory, size_t bytes) { return posix_memalign(memory, 512, bytes) ? 2 : 0; }

int cudaFree(void *memory) {
    cudaDeviceSynchronize();
    free(memory);
    return 0;
}

int cudaFreeHost(void *memory) { return cudaFree(memory); }

int cudaMemcpyAsync(void *to, const void *from, size_t bytes) {
    cudaDeviceSynchronize();
    memmove(to, from, bytes);
    return 0;
}

int cudaMemsetAsync(void *memory, int value, size_t bytes) {
    cudaDeviceSynchronize();
    memset(memory, value, bytes);
    return 0;
}
