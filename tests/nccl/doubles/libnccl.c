/* A test double for libnccl, compiled against the real nccl.h. It records every call, returns
 * scripted results, and has wire.c move the data. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "double.h"

#define MAX_CALLS 1024

Call double_calls[MAX_CALLS];
long double_call_count;
/* The results of the next calls, from the last entry to the first. Then the usual one. */
int double_script[64], double_script_length, double_usual_result;
/* Work on this stream runs as late as it may: when it is waited for, or before later work. */
cudaStream_t double_late_stream = (cudaStream_t)-1;
_Atomic long double_launched, double_finished;
/* If set, it is told of each launch, and has another thread finish it. */
void (*double_on_launch)(void);
_Thread_local int double_depth;
double premultiplier;

static Call queue[MAX_CALLS];
static _Atomic long head, tail;

static ncclResult_t scripted(void) {
    return double_script_length ? double_script[--double_script_length] : double_usual_result;
}

ncclResult_t double_finish(long launch) {
    ncclResult_t result = ncclSuccess;
    for (; double_finished < launch; double_finished++) {
        long end = head;
        for (; end < tail && queue[end % MAX_CALLS].launch == double_finished; end++)
            wire_send(&queue[end % MAX_CALLS]);
        for (; head < end; head++) result = wire_receive(&queue[head % MAX_CALLS]) ?: result;
    }
    return result;
}

static ncclResult_t launch(void) {
    double_launched++;
    if (double_on_launch) return double_on_launch(), ncclSuccess;
    if (head < tail && queue[(tail - 1) % MAX_CALLS].stream == double_late_stream)
        return ncclSuccess;
    return double_finish(double_launched);
}

static ncclResult_t enqueue(Call call) {
    call.launch = double_launched;
    double_calls[double_call_count++ % MAX_CALLS] = call;
    ncclResult_t result = scripted();
    if (result != ncclSuccess && result != ncclInProgress) return result;
    while (double_on_launch && tail - head == MAX_CALLS) usleep(50);
    if (call.comm->name[0]) queue[tail % MAX_CALLS] = call, tail++;
    return (double_depth ? ncclSuccess : launch()) ?: result;
}

ncclResult_t ncclGroupStart(void) {
    ncclResult_t result = scripted();
    double_depth += result == ncclSuccess;
    return result;
}

ncclResult_t ncclGroupEnd(void) {
    if (!double_depth) return ncclInvalidUsage;
    return (--double_depth ? ncclSuccess : launch()) ?: scripted();
}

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

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
    *state = scripted();
    return ncclSuccess;
}

ncclResult_t ncclCommCuDevice(const ncclComm_t comm, int *device) {
    *device = comm->device;
    return scripted();
}

ncclResult_t ncclGetVersion(int *version) {
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) {
    return result == ncclInvalidUsage ? "ranks made different NCCL calls" : "a scripted error";
}

const char *ncclGetLastError(ncclComm_t comm) { return "the double's last error"; }

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    comm->is_aborted = 1;
    return ncclSuccess;
}

ncclComm_t double_open(const char *name, int size, int rank, int device) {
    ncclComm_t comm = calloc(1, sizeof *comm);
    snprintf(comm->name, sizeof comm->name, "%s", name);
    comm->rank = rank, comm->size = size, comm->device = device;
    return comm;
}
