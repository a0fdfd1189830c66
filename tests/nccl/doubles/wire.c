/* Moves the libnccl double's data between processes, as files in $NCCL_DOUBLE_FOLDER. Like NCCL it
 * knows only pointers and counts. Calls that do not pair up hang until they are aborted, and so
 * does one that waits for a dead peer, which is usually an asynchronous error too. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "double.h"

#define IS(name) (!strcmp(call->function, name))
#define BUFFER_BYTES (4 << 20)
#define IS_FLOAT(dtype) ((dtype) >= ncclFloat16)

typedef struct {
    char function[16];
    long count, dtype, op, root;
} Header;

size_t width_of(int dtype) {
    switch (dtype) {
        case ncclFloat16: case ncclBfloat16: return 2;
        case ncclInt32: case ncclUint32: case ncclFloat32: return 4;
        case ncclInt64: case ncclUint64: case ncclFloat64: return 8;
        default: return 1;
    }
}

static double load_float(const void *at, int dtype) {
    union { uint32_t bits; float value; } brain = {(uint32_t)*(uint16_t *)at << 16};
    return dtype == ncclFloat16 ? *(_Float16 *)at : dtype == ncclFloat32 ? *(float *)at
         : dtype == ncclFloat64 ? *(double *)at : brain.value;
}

static void store_float(void *at, int dtype, double value) {
    union { float value; uint32_t bits; } brain = {value};
    if (dtype == ncclFloat16) *(_Float16 *)at = value;
    else if (dtype == ncclFloat32) *(float *)at = value;
    else if (dtype == ncclFloat64) *(double *)at = value;
    else *(uint16_t *)at = (brain.bits + 0x7fff + (brain.bits >> 16 & 1)) >> 16;
}

static int64_t load_integer(const void *at, int dtype) {
    return dtype == ncclInt8 ? *(int8_t *)at : dtype == ncclUint8 ? *(uint8_t *)at
         : dtype == ncclInt32 ? *(int32_t *)at : *(int64_t *)at;
}

#define FOLD(op, a, b) \
    (op == ncclProd ? a * b : op == ncclMax ? (a > b ? a : b) : op == ncclMin ? (a < b ? a : b) : a + b)

/* Every partial result is rounded or wrapped to the dtype. An integer mean divides at the end. */
static void fold(const Call *call, char *total, const char *part, int is_last) {
    size_t width = width_of(call->dtype);
    for (size_t at = 0; at < call->count * width; at += width) {
        if (IS_FLOAT(call->dtype)) {
            double a = load_float(total + at, call->dtype), b = load_float(part + at, call->dtype);
            store_float(total + at, call->dtype, FOLD(call->op, a, b));
            continue;
        }
        int64_t a = load_integer(total + at, call->dtype), b = load_integer(part + at, call->dtype);
        int64_t value = FOLD(call->op, a, b);
        memcpy(total + at, &value, width);
        value = load_integer(total + at, call->dtype) / call->comm->size;
        if (is_last && call->op == ncclAvg) memcpy(total + at, &value, width);
    }
}

/* A floating-point mean scales each input first, by a factor that is itself rounded. */
static void scale(const Call *call, char *data, size_t bytes) {
    double factor;
    store_float(&factor, call->dtype, call->op == ncclAvg ? 1.0 / call->comm->size : call->premultiplier);
    factor = load_float(&factor, call->dtype);
    for (size_t at = 0; at < bytes; at += width_of(call->dtype))
        store_float(data + at, call->dtype, load_float(data + at, call->dtype) * factor);
}

static int is_transfer(const Call *call) { return IS("Send") || IS("Recv"); }

/* NCCL treats what it only moves as bytes, and skips a collective of none. */
static Header header_of(const Call *call) {
    Header header = {"", call->count * width_of(call->dtype), call->op < 0 ? 0 : call->dtype,
                     call->op, is_transfer(call) ? 0 : call->peer};
    strcpy(header.function, is_transfer(call) ? "Send" : call->function);
    return header;
}

static int takes_part(const Call *call, int rank) {
    return is_transfer(call) ? rank == call->peer : call->count > 0;
}

/* Read once, because a test may change the environment while a stream's thread runs. */
static char folder[512];
__attribute__((constructor)) static void find_folder(void) {
    snprintf(folder, sizeof folder, "%s", getenv("NCCL_DOUBLE_FOLDER") ?: "");
}

static void next_path(char *path, const Call *call, int from, int to, long *number) {
    sprintf(path, "%s/%s-%d-%d-%d-%ld", folder, call->comm->name,
            is_transfer(call), from, to, (*number)++);
}

void wire_send(const Call *call) {
    ncclComm_t comm = call->comm;
    Header header = header_of(call);
    size_t bytes = IS("Broadcast") && comm->rank != call->peer ? 0 : header.count;
    char path[1024], draft[1040];
    for (int rank = 0; rank < comm->size && !IS("Recv"); rank++) {
        if (!takes_part(call, rank)) continue;
        char *data = malloc(bytes + 8);
        memcpy(data, (char *)call->send + (IS("ReduceScatter") ? rank * bytes : 0), bytes);
        if (call->op >= ncclAvg && IS_FLOAT(call->dtype)) scale(call, data, bytes);
        next_path(path, call, comm->rank, rank, &comm->sent[is_transfer(call)][rank]);
        sprintf(draft, "%s.draft", path);
        FILE *file = fopen(draft, "wb");
        fwrite(&header, sizeof header, 1, file);
        fwrite(data, 1, bytes, file);
        fclose(file);
        rename(draft, path);
        free(data);
    }
}

static int has_died(int pid) {
    char path[32], target[8];
    sprintf(path, "/proc/%d/exe", pid);
    return pid && readlink(path, target, sizeof target) < 0;
}

void wire_receive(const Call *call) {
    ncclComm_t comm = call->comm;
    Header ours = header_of(call), theirs;
    char path[1024];
    for (int rank = 0; rank < comm->size && !IS("Send"); rank++) {
        if (!takes_part(call, rank)) continue;
        next_path(path, call, rank, comm->rank, &comm->received[is_transfer(call)][rank]);
        FILE *file;
        for (int pause = 20; !(file = fopen(path, "rb")); pause += pause < 1000) {
            if (comm->is_aborted) return; /* An aborted kernel just ends. */
            if (pause == 200 || (pause == 1000 && !(rand() % 50)))
                if (!double_misses_deaths && has_died(comm->pids[rank]) && access(path, F_OK))
                    comm->async_error = ncclRemoteError;
            usleep(pause);
        }
        unlink(path);
        if (!fread(&theirs, sizeof theirs, 1, file) || memcmp(&ours, &theirs, sizeof ours)) {
            fclose(file);
            fprintf(stderr, "libnccl double: ranks made different calls\n");
            while (!comm->is_aborted) usleep(1000);
            return;
        }
        char *data = malloc(ours.count + 8);
        size_t bytes = fread(data, 1, ours.count, file);
        fclose(file);
        if (IS("Reduce") && comm->rank != call->peer) bytes = 0;
        if (call->op < 0 || !rank || !bytes)
            memcpy((char *)call->receive + (IS("AllGather") ? rank * bytes : 0), data, bytes);
        else
            fold(call, call->receive, data, rank == comm->size - 1);
        free(data);
    }
}

/* A send that does not fit in NCCL's buffer ends only when its receive has begun. */
void wire_finish(const Call *call) {
    if (!IS("Send") || header_of(call).count <= BUFFER_BYTES) return;
    char path[1024];
    long last = call->comm->sent[1][call->peer] - 1;
    next_path(path, call, call->comm->rank, call->peer, &last);
    while (!access(path, F_OK) && !call->comm->is_aborted) usleep(200);
}
