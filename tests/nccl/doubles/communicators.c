/* The rest of the libnccl double, for use with cuda.c: what only torch's own NCCL backends call,
 * and a thread that stands for the GPU, so that a call returns before it has run. */
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "double.h"

int cudaGetDevice(int *device), cudaDeviceSynchronize(void);

static sem_t has_work;

static void wake_the_gpu(void) { sem_post(&has_work); }

static void *be_the_gpu(void *unused) {
    do sem_wait(&has_work);
    while (double_finish(double_launched) == ncclSuccess);
    fprintf(stderr, "libnccl double: %s\n", ncclGetErrorString(ncclInvalidUsage));
    _exit(ncclInvalidUsage);
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    static _Atomic int made;
    memset(id, 0, sizeof *id);
    sprintf(id->internal, "%d.%d", getpid(), made++);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
    int device;
    pthread_t thread;
    if (!double_on_launch) {
        sem_init(&has_work, 0, 0);
        pthread_create(&thread, NULL, be_the_gpu, NULL);
        double_on_launch = wake_the_gpu;
    }
    cudaGetDevice(&device);
    *comm = double_open(id.internal, size, rank, device);
    return ncclSuccess;
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t *comm,
                           ncclConfig_t *config) {
    int own[2] = {color, key}, all[MAX_RANKS][2], size = 0, rank = 0;
    char name[2 * NCCL_UNIQUE_ID_BYTES];
    ncclResult_t result = ncclAllGather(own, all, 2, ncclInt32, parent, NULL);
    cudaDeviceSynchronize();
    for (int peer = 0; peer < parent->size; peer++) {
        size += all[peer][0] == color;
        rank += all[peer][0] == color && all[peer][1] < key + (peer < parent->rank);
    }
    sprintf(name, "%s.%d.%d", parent->name, parent->splits++, color);
    *comm = color == NCCL_SPLIT_NOCOLOR ? NULL : double_open(name, size, rank, parent->device);
    return result;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) { return cudaDeviceSynchronize(); }

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return cudaDeviceSynchronize(); }

ncclResult_t ncclCommCount(const ncclComm_t comm, int *size) {
    *size = comm->size;
    return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank) {
    *rank = comm->rank;
    return ncclSuccess;
}

ncclResult_t ncclCommRegister(const ncclComm_t comm, void *buffer, size_t size, void **handle) {
    *handle = buffer;
    return ncclSuccess;
}

ncclResult_t ncclCommDeregister(const ncclComm_t comm, void *handle) { return ncclSuccess; }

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
