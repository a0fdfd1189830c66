/* A test double for the CUDA runtime and driver, on which a CUDA build of torch starts. Device
 * memory is host memory, and each stream is a thread. No kernel runs: see kernels.py.
 * "The guide" is the CUDA C++ Programming Guide. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "double.h"

#define SUCCEEDS(name) int name() { return 0; }
#define GIVES(name, type, value) int name(type *out) { *out = value; return 0; }

#define INVALID_VALUE 1
#define INVALID_CONTEXT 201
#define NOT_READY 600
#define NOT_SUPPORTED 801
#define NOT_WHILE_CAPTURING 900
#define CAPTURE_INVALIDATED 901
#define CAPTURE_MERGE 904
#define CAPTURE_ISOLATION 905
#define CAPTURED_EVENT 907
#define MAX_DEVICES 8
#define MAX_STREAMS 4096

typedef struct Task {
    void (*run)(void *);
    void *argument;
    Moment earliest;
    struct Task *next;
} Task;

typedef struct {
    Task *first, *last;
    int is_invalid, has_ended;
} Tasks; /* A stream's queue, or a graph. */

typedef struct Stream {
    int device;
    Tasks queue, *graph;
    _Atomic long queued, finished;
    sem_t has_work;
} Stream;

typedef struct {
    Moment moment;
    Tasks *graph;
} Event;

/* The first ones are the devices' default streams. */
static Stream streams[MAX_STREAMS];
static _Atomic int stream_count = MAX_DEVICES, contexts;
static _Thread_local int current, last_error, has_context;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* With CUDA_DEVICE_MAX_CONNECTIONS=1 a device's streams share one queue (the guide, "CUDA
 * Environment Variables"). Its latest wait for an event then holds up all later work. */
static Moment latest_wait[MAX_DEVICES];

static int has_one_queue(void) { return atoi(getenv("CUDA_DEVICE_MAX_CONNECTIONS") ?: "8") == 1; }

/* A runtime call leaves its error for the next launch, and a driver call does not (the guide,
 * "Error Checking"). */
static int fail(int error) { return last_error = error; }

/* What a capture forbids also spoils it (the guide, "Stream Capture", "Invalidation"). */
static int spoil(Tasks *graph, int error) { return graph->is_invalid = 1, fail(error); }

static Stream *stream_of(void *handle) {
    if ((uintptr_t)handle > 2) return handle;
    streams[current].device = current;
    return &streams[current];
}

static void *serve(void *argument) {
    for (Stream *stream = argument;; stream->finished++) {
        while (sem_wait(&stream->has_work)) continue;
        pthread_mutex_lock(&lock);
        Task *task = stream->queue.first;
        if (!(stream->queue.first = task->next)) stream->queue.last = NULL;
        pthread_mutex_unlock(&lock);
        double_reach(task->earliest);
        task->run(task->argument);
        free(task);
    }
}

Moment double_queue(cudaStream_t handle, void (*run)(void *), void *argument) {
    Stream *stream = stream_of(handle);
    Task *task = malloc(sizeof *task);
    pthread_t thread;
    *task = (Task){run, argument, latest_wait[stream->device]};
    pthread_mutex_lock(&lock);
    Tasks *tasks = stream->graph ?: &stream->queue;
    tasks->last = *(tasks->last ? &tasks->last->next : &tasks->first) = task;
    if (!stream->graph) {
        if (!stream->queued++) sem_init(&stream->has_work, 0, 0), pthread_create(&thread, NULL, serve, stream);
        sem_post(&stream->has_work);
    }
    Moment done = {stream, stream->queued};
    pthread_mutex_unlock(&lock);
    return done;
}

static int has_come(Moment moment) { return !moment.stream || moment.stream->finished >= moment.position; }

static Moment end_of(Stream *stream) { return (Moment){stream, stream->queued}; }

void double_reach(Moment moment) {
    for (int pause = 10; !has_come(moment); pause += pause < 1000) usleep(pause);
}

int double_is_capturing(cudaStream_t handle) { return stream_of(handle)->graph != NULL; }

static void sleep_for(void *microseconds) { usleep((intptr_t)microseconds); }

void double_keep_busy(cudaStream_t handle, intptr_t microseconds) {
    double_queue(handle, sleep_for, (void *)microseconds);
}

/* Devices */

GIVES(cudaGetDeviceCount, int, *(getenv("CUDA_VISIBLE_DEVICES") ?: "all") ? atoi(getenv("CUDA_DOUBLE_DEVICES")) : 0)
GIVES(cudaGetDevice, int, current)
GIVES(cudaDriverGetVersion, int, 13020)
GIVES(cudaDeviceCanAccessPeer, int, 0)
GIVES(cudaDeviceGetAttribute, int, 0)

/* The structure begins with a name of 256 bytes and a UUID of 16. */
int cudaGetDeviceProperties(char *properties, int device) {
    return strcpy(properties, "test double"), memset(properties + 256, device + 1, 16), 0;
}

int cudaGetDeviceProperties_v2(char *properties, int device) {
    return cudaGetDeviceProperties(properties, device);
}

int cudaSetDevice(int device) { return has_context = 1, contexts |= 1 << (current = device), 0; }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    return *flags = 0, *is_active = contexts >> device & 1, 0;
}

int cudaDeviceSynchronize(void) {
    for (int index = 0; index < stream_count; index++) {
        if (streams[index].device != current) continue;
        if (streams[index].graph) return spoil(streams[index].graph, NOT_WHILE_CAPTURING);
        double_reach(end_of(&streams[index]));
    }
    return 0;
}

/* A kernel that kernels.py does not stand in for must fail, not be skipped. */
int cudaLaunchKernel() { return last_error = NOT_SUPPORTED; }
int cudaLaunchKernelExC() { return last_error = NOT_SUPPORTED; }
int __cudaLaunchKernel() { return last_error = NOT_SUPPORTED; }
int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
    int error = last_error;
    return last_error = 0, error;
}

/* Streams and events */

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -1, 0; }
int cudaStreamCreateWithFlags(Stream **made) { return (*made = &streams[stream_count++])->device = current, 0; }
int cudaStreamCreateWithPriority(Stream **made) { return cudaStreamCreateWithFlags(made); }
int cuStreamCreate(Stream **made) { return has_context ? cudaStreamCreateWithFlags(made) : INVALID_CONTEXT; }
SUCCEEDS(cudaStreamDestroy)

int cudaStreamQuery(void *handle) {
    Stream *stream = stream_of(handle);
    has_context = 1;
    return stream->graph ? spoil(stream->graph, NOT_WHILE_CAPTURING) : has_come(end_of(stream)) ? 0 : NOT_READY;
}

int cudaStreamSynchronize(void *handle) {
    Stream *stream = stream_of(handle);
    has_context = 1;
    return stream->graph ? spoil(stream->graph, NOT_WHILE_CAPTURING) : (double_reach(end_of(stream)), 0);
}

/* A stand-in for a kernel runs on the host once this has returned. */
int double_take_turn(void *handle) {
    return double_reach(latest_wait[stream_of(handle)->device]), cudaStreamSynchronize(handle);
}

GIVES(cudaEventCreateWithFlags, Event *, calloc(1, sizeof(Event)))
GIVES(cudaEventElapsedTime, float, 0)
int cudaEventDestroy(Event *event) { return free(event), 0; }

/* An event that a capture recorded has no state (cudaErrorCapturedEvent in driver_types.h). */
int cudaEventQuery(Event *event) { return event->graph ? fail(CAPTURED_EVENT) : has_come(event->moment) ? 0 : NOT_READY; }
int cudaEventSynchronize(Event *event) { return event->graph ? fail(CAPTURED_EVENT) : (double_reach(event->moment), 0); }

int cudaEventRecord(Event *event, void *handle) {
    return *event = (Event){end_of(stream_of(handle)), stream_of(handle)->graph}, 0;
}

int cudaEventRecordWithFlags(Event *event, void *handle, unsigned is_external) {
    cudaEventRecord(event, handle);
    if (is_external) event->graph = NULL;
    return 0;
}

static void wait_for(void *moment) { double_reach(*(Moment *)moment), free(moment); }

/* No dependency may cross a capture's boundary (the guide, "Stream Capture", "Cross-stream
 * Dependencies and Events" and "Prohibited and Unhandled Operations"). */
int cudaStreamWaitEvent(void *handle, Event *event, unsigned is_external) {
    Stream *stream = stream_of(handle);
    if (event->graph) {
        if (event->graph->has_ended) return fail(CAPTURED_EVENT);
        if (stream->graph && stream->graph != event->graph) return spoil(stream->graph, CAPTURE_MERGE);
        return stream->graph = event->graph, 0; /* It joins the capture. */
    }
    if (stream->graph) return event->moment.stream && !is_external ? spoil(stream->graph, CAPTURE_ISOLATION) : 0;
    if (has_come(event->moment)) return 0;
    Moment passed = double_queue(handle, wait_for, memcpy(malloc(sizeof(Moment)), &event->moment, sizeof(Moment)));
    if (has_one_queue()) latest_wait[stream->device] = passed;
    return 0;
}

/* Graphs. A replay runs the captured tasks in order, and holds the host until they are done. */

SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
SUCCEEDS(cudaUserObjectCreate)
SUCCEEDS(cudaUserObjectRelease)
SUCCEEDS(cudaGraphRetainUserObject)
SUCCEEDS(cudaGraphDestroy)
SUCCEEDS(cudaGraphExecDestroy)
int cudaStreamBeginCapture(void *handle) { return stream_of(handle)->graph = calloc(1, sizeof(Tasks)), 0; }
int cudaStreamIsCapturing(void *handle, int *status) { return *status = double_is_capturing(handle), 0; }
int cudaGraphGetNodes(Tasks *graph, void *nodes, size_t *count) { return *count = !nodes && graph->first, 0; }
int cudaGraphInstantiateWithFlags(Tasks **made, Tasks *graph) { return *made = graph, 0; }
int cudaGraphInstantiate(Tasks **made, Tasks *graph) { return *made = graph, 0; }

int cudaStreamGetCaptureInfo(void *handle, int *status, Tasks **id, Tasks **graph) {
    if (id) *id = stream_of(handle)->graph;
    if (graph) *graph = stream_of(handle)->graph;
    return cudaStreamIsCapturing(handle, status);
}

int cudaStreamGetCaptureInfo_v2(void *handle, int *status, Tasks **id, Tasks **graph) {
    return cudaStreamGetCaptureInfo(handle, status, id, graph);
}

int cudaStreamEndCapture(void *handle, Tasks **graph) {
    *graph = stream_of(handle)->graph;
    for (int index = 0; index < stream_count; index++)
        if (streams[index].graph == *graph) streams[index].graph = NULL;
    (*graph)->has_ended = 1;
    return (*graph)->is_invalid ? fail(CAPTURE_INVALIDATED) : 0;
}

int cudaGraphLaunch(Tasks *graph, void *handle) {
    cudaStreamSynchronize(handle);
    for (Task *task = graph->first; task; task = task->next) task->run(task->argument);
    return 0;
}

/* Memory */

int cudaMalloc(void **memory, size_t bytes) { return contexts |= 1 << current, posix_memalign(memory, 512, bytes) ? 2 : 0; }
int cudaFree(void *memory) { return cudaDeviceSynchronize(), free(memory), 0; }

/* A forked child does not have pinned memory: the driver marks it MADV_DONTFORK. */
static int pin(void *memory, size_t bytes) { return madvise(memory, bytes, MADV_DONTFORK) ? INVALID_VALUE : 0; }

int cudaHostAlloc(void **memory, size_t bytes) {
    return pin(*memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), bytes);
}

int cudaFreeHost(void *memory) { return cudaDeviceSynchronize(); }

/* A device finds registered memory at another address than the host, as under WSL2
 * (cuMemHostGetDevicePointer in cuda.h). */
#define DEVICE_BIT ((uintptr_t)1 << 60)
static struct { uintptr_t start, bytes; } registered[256];
static _Atomic int registered_count;
/* If not 0, what a registration returns. */
int double_register_result;

static int is_registered(uintptr_t address) {
    for (int index = 0; index < registered_count; index++)
        if (address - registered[index].start < registered[index].bytes) return 1;
    return 0;
}

int cuMemHostRegister_v2(void *memory, size_t bytes) {
    if (!has_context || double_register_result) return double_register_result ?: INVALID_CONTEXT;
    int index = registered_count++;
    registered[index].start = (uintptr_t)memory, registered[index].bytes = bytes;
    return pin(memory, bytes);
}

int cudaHostRegister(void *memory, size_t bytes) {
    has_context = 1;
    int error = cuMemHostRegister_v2(memory, bytes);
    return error ? fail(error) : 0;
}

int cuMemHostGetDevicePointer_v2(uintptr_t *found, uintptr_t address) {
    return !has_context ? INVALID_CONTEXT : is_registered(address) ? (*found = address | DEVICE_BIT, 0) : INVALID_VALUE;
}

typedef struct {
    void *to;
    const void *from;
    size_t bytes;
} Copy;

static void copy(void *argument) {
    Copy *given = argument;
    memmove(given->to, given->from, given->bytes);
}

int cudaMemcpyAsync(void *to, const void *from, size_t bytes, int kind, void *handle) {
    Copy now = {to, from, bytes};
    if (double_is_capturing(handle)) double_queue(handle, copy, memcpy(malloc(sizeof now), &now, sizeof now));
    else double_take_turn(handle), copy(&now);
    return 0;
}

int cudaMemcpy(void *to, const void *from, size_t bytes) { return cudaMemcpyAsync(to, from, bytes, 0, NULL); }

int cudaMemsetAsync(void *memory, int value, size_t bytes, void *handle) {
    return double_take_turn(handle) ?: (memset(memory, value, bytes), 0);
}

/* The one kernel that is queued here, since it must not need the GIL. Strides are in bytes. */
typedef struct {
    char *to;
    const char *from;
    long width, dims, sizes[16], to_strides[16], from_strides[16];
} StridedCopy;

static void copy_from(const StridedCopy *given, char *to, const char *from, int dim) {
    if (dim == given->dims) memmove(to, from, given->width);
    for (long at = 0; dim < given->dims && at < given->sizes[dim]; at++)
        copy_from(given, to + at * given->to_strides[dim], from + at * given->from_strides[dim], dim + 1);
}

static void copy_strided(void *argument) {
    StridedCopy *given = argument;
    copy_from(given, given->to, given->from, 0), free(given);
}

void double_queue_copy(cudaStream_t handle, const StridedCopy *given) {
    double_queue(handle, copy_strided, memcpy(malloc(sizeof *given), given, sizeof *given));
}

/* Marks */

/* If not 0, what a write returns instead of being queued; -1 loses it and returns success. */
int double_mark_result;

typedef struct {
    uint32_t *word, value;
    int is_captured;
} Mark;

static void land(void *argument) {
    Mark *mark = argument;
    *mark->word = mark->value;
    if (!mark->is_captured) free(mark);
}

int cuStreamWriteValue32_v2(void *handle, uintptr_t address, uint32_t value, unsigned flags) {
    uint32_t *word = (uint32_t *)(address & ~DEVICE_BIT);
    Stream *stream = stream_of(handle);
    Mark mark = {word, value, double_is_capturing(handle)};
    if (!has_context || flags) return flags ? INVALID_VALUE : INVALID_CONTEXT;
    if (!(address & DEVICE_BIT) && is_registered(address)) return INVALID_VALUE;
    if (double_mark_result) return double_mark_result < 0 ? 0 : double_mark_result;
    if (!mark.is_captured && has_come(end_of(stream)) && has_come(latest_wait[stream->device])) *word = value;
    else double_queue(handle, land, memcpy(malloc(sizeof mark), &mark, sizeof mark));
    return 0;
}

/* Tracing. The compiler calls these two around every function of this file. */

#define UNTRACED __attribute__((no_instrument_function))
#define MAX_TRACED 4096

struct { const char *function; long thread; } double_traced[MAX_TRACED];
_Atomic int double_traced_count;
int double_is_tracing;
static _Thread_local int depth;

UNTRACED void __cyg_profile_func_enter(void *function, void *caller) {
    Dl_info about;
    if (depth++ || !double_is_tracing || !dladdr(function, &about)) return;
    if (strncmp(about.dli_sname ?: "", "cu", 2)) return;
    int index = double_traced_count++ % MAX_TRACED;
    double_traced[index].function = about.dli_sname, double_traced[index].thread = gettid();
}

UNTRACED void __cyg_profile_func_exit(void *function, void *caller) { depth--; }
