/* A test double for libnccl, compiled against the real nccl.h. It records every call, returns
 * scripted results, and queues a task on cuda.c's stream in which wire.c moves the data. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "double.h"

#define MAX_CALLS 1024

Call double_calls[MAX_CALLS];
long double_call_count;
/* Calls that were given a communicator after its abort or destruction had begun. */
_Atomic long double_uses_after_free;
/* If set, a dead peer is no asynchronous error, as over NVLink or shared memory. */
int double_misses_deaths;
/* If set, calls are only recorded. */
int double_is_mute;
/* The results of this thread's next calls, from the last entry to the first. Then the usual one. */
_Thread_local int double_script[64], double_script_length, double_usual_result, double_depth;

/* The calls of one group. They follow their communicator's earlier launch, on whatever stream. */
typedef struct {
    Moment earlier;
    int count, is_captured;
    Call calls[];
} Launch;

static _Thread_local Launch *open_launch;
static _Atomic long launches;
static double premultiplier;

static ncclResult_t scripted(void) {
    return double_script_length ? double_script[--double_script_length] : double_usual_result;
}

static void run(void *argument) {
    Launch *launch = argument;
    double_reach(launch->is_captured ? launch->calls->comm->last_launch : launch->earlier);
    for (int index = 0; index < launch->count; index++) wire_send(&launch->calls[index]);
    for (int index = 0; index < launch->count; index++) wire_receive(&launch->calls[index]);
    for (int index = 0; index < launch->count; index++) wire_finish(&launch->calls[index]);
    if (!launch->is_captured) free(launch);
}

static void end_launch(int runs) {
    Launch *launch = open_launch;
    open_launch = NULL, launches++;
    if (!launch || !runs || double_is_mute) return free(launch);
    ncclComm_t comm = launch->calls->comm;
    int is_captured = launch->is_captured = double_is_capturing(launch->calls->stream);
    launch->earlier = comm->last_launch;
    Moment done = double_queue(launch->calls->stream, run, launch);
    if (!is_captured) comm->last_launch = done;
}

static void note_use_of(ncclComm_t comm) { double_uses_after_free += comm->is_freed; }

static ncclResult_t enqueue(Call call) {
    note_use_of(call.comm);
    call.launch = launches, call.premultiplier = premultiplier;
    double_calls[double_call_count++ % MAX_CALLS] = call;
    ncclResult_t result = scripted();
    if (result != ncclSuccess && result != ncclInProgress) return result;
    int count = open_launch ? open_launch->count : 0;
    open_launch = realloc(open_launch, sizeof(Launch) + (count + 1) * sizeof(Call));
    open_launch->calls[count] = call, open_launch->count = count + 1;
    if (!double_depth) end_launch(1);
    return result;
}

ncclResult_t ncclGroupStart(void) {
    ncclResult_t result = scripted();
    double_depth += result == ncclSuccess;
    return result;
}

ncclResult_t ncclGroupEnd(void) {
    if (!double_depth) return ncclInvalidUsage;
    if (!--double_depth) end_launch(1);
    return scripted();
}

#if NCCL_VERSION_CODE >= 22200
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t *estimate) {
    estimate->estimatedTime = open_launch ? open_launch->count : 0;
    double_depth--, end_launch(0);
    return ncclSuccess;
}
#endif

/* Calls */

ncclResult_t ncclAllReduce(const void *send, void *receive, size_t count, ncclDataType_t dtype,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    return enqueue((Call){"AllReduce", send, receive, count, dtype, op, -1, comm, stream});
}

ncclResult_t ncclReduce(const void *send, void *receive, size_t count, ncclDataType_t dtype,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
    return enqueue((Call){"Reduce", send, receive, count, dtype, op, root, comm, stream});
}

ncclResult_t ncclBroadcast(const void *send, void *receive, size_t count, ncclDataType_t dtype,
                           int root, ncclComm_t comm, cudaStream_t stream) {
    return enqueue((Call){"Broadcast", send, receive, count, dtype, -1, root, comm, stream});
}

ncclResult_t ncclAllGather(const void *send, void *receive, size_t count, ncclDataType_t dtype,
                           ncclComm_t comm, cudaStream_t stream) {
    return enqueue((Call){"AllGather", send, receive, count, dtype, -1, -1, comm, stream});
}

ncclResult_t ncclReduceScatter(const void *send, void *receive, size_t count, ncclDataType_t dtype,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    return enqueue((Call){"ReduceScatter", send, receive, count, dtype, op, -1, comm, stream});
}

ncclResult_t ncclSend(const void *send, size_t count, ncclDataType_t dtype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    return enqueue((Call){"Send", send, NULL, count, dtype, -1, peer, comm, stream});
}

ncclResult_t ncclRecv(void *receive, size_t count, ncclDataType_t dtype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    return enqueue((Call){"Recv", NULL, receive, count, dtype, -1, peer, comm, stream});
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t dtype,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
    premultiplier = dtype == ncclFloat64 ? *(double *)scalar : *(float *)scalar;
    *op = ncclNumOps;
    return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) { return ncclSuccess; }

ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t dtype, int root, ncclComm_t comm,
                       cudaStream_t stream) {
    return ncclBroadcast(buffer, buffer, count, dtype, root, comm, stream);
}

/* NCCL builds these two from sends and receives. */

ncclResult_t ncclAlltoAll(const void *send, void *receive, size_t count, ncclDataType_t dtype,
                          ncclComm_t comm, cudaStream_t stream) {
    size_t bytes = count * width_of(dtype);
    ncclGroupStart();
    for (int peer = 0; peer < comm->size; peer++) {
        ncclSend((char *)send + peer * bytes, count, dtype, peer, comm, stream);
        ncclRecv((char *)receive + peer * bytes, count, dtype, peer, comm, stream);
    }
    return ncclGroupEnd();
}

ncclResult_t ncclGather(const void *send, void *receive, size_t count, ncclDataType_t dtype,
                        int root, ncclComm_t comm, cudaStream_t stream) {
    ncclGroupStart();
    ncclSend(send, count, dtype, root, comm, stream);
    for (int peer = 0; peer < comm->size && comm->rank == root; peer++)
        ncclRecv((char *)receive + peer * count * width_of(dtype), count, dtype, peer, comm, stream);
    return ncclGroupEnd();
}

/* Communicators */

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    static _Atomic int made;
    memset(id, 0, sizeof *id);
    sprintf(id->internal, "%d.%d", getpid(), made++);
    return ncclSuccess;
}

/* Every rank gives `bytes` and gets everyone's, on the host. */
static void meet(ncclComm_t comm, const void *own, void *all, size_t bytes) {
    Call call = {"AllGather", own, all, bytes, ncclUint8, -1, -1, comm};
    double_reach(comm->last_launch);
    wire_send(&call), wire_receive(&call);
}

/* It blocks until all ranks have come, and nobody has the communicator to abort it meanwhile. */
static ncclComm_t connect(const char *name, int size, int rank, int device) {
    ncclComm_t comm = calloc(1, sizeof *comm);
    int own = getpid(), all[MAX_RANKS];
    strcpy(comm->name, name);
    comm->rank = rank, comm->size = size, comm->device = device;
    meet(comm, &own, all, sizeof own);
    memcpy(comm->pids, all, sizeof all);
    return comm;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
    int device;
    cudaGetDevice(&device);
    *comm = connect(id.internal, size, rank, device);
    return ncclSuccess;
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t *comm,
                           ncclConfig_t *config) {
    int own[2] = {color, key}, all[MAX_RANKS][2], size = 0, rank = 0;
    char name[sizeof parent->name + 32];
    meet(parent, own, all, sizeof own);
    for (int peer = 0; peer < parent->size; peer++) {
        size += all[peer][0] == color;
        rank += all[peer][0] == color && all[peer][1] < key + (peer < parent->rank);
    }
    sprintf(name, "%s.%d.%d", parent->name, parent->splits++, color);
    *comm = color == NCCL_SPLIT_NOCOLOR ? NULL : connect(name, size, rank, parent->device);
    return ncclSuccess;
}

/* Its kernels end as if they had succeeded. */
ncclResult_t ncclCommAbort(ncclComm_t comm) {
    if (!comm) return ncclSuccess;
    comm->is_aborted = comm->is_freed = 1;
    return usleep(300000), ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) { return double_reach(comm->last_launch), ncclSuccess; }
ncclResult_t ncclCommDestroy(ncclComm_t comm) { return comm->is_freed = 1, ncclCommFinalize(comm); }
ncclResult_t ncclCommCount(const ncclComm_t comm, int *size) { return *size = comm->size, ncclSuccess; }
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank) { return *rank = comm->rank, ncclSuccess; }
ncclResult_t ncclCommCuDevice(const ncclComm_t comm, int *device) { return *device = comm->device, scripted(); }
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
    note_use_of(comm);
    return *state = comm->async_error ?: scripted(), ncclSuccess;
}
ncclResult_t ncclCommDeregister(const ncclComm_t comm, void *handle) { return ncclSuccess; }

ncclResult_t ncclCommRegister(const ncclComm_t comm, void *buffer, size_t size, void **handle) {
    return *handle = buffer, ncclSuccess;
}

ncclResult_t ncclGetVersion(int *version) { return *version = NCCL_VERSION_CODE, ncclSuccess; }
const char *ncclGetErrorString(ncclResult_t result) { return "a scripted error"; }
const char *ncclGetLastError(ncclComm_t comm) { return "the double's last error"; }
