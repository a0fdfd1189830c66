/* What the parts of the libnccl test double share. */
#include <nccl.h>

#define MAX_RANKS 8

struct ncclComm {
    char name[NCCL_UNIQUE_ID_BYTES]; /* Empty for one that has no peers and moves no data. */
    int rank, size, device, splits;
    _Atomic int is_aborted;
    /* Messages so far: of collectives, then of sends and receives. */
    long sent[2][MAX_RANKS], received[2][MAX_RANKS];
};

typedef struct {
    const char *function;
    const void *send;
    void *receive;
    size_t count;
    int dtype, op, peer; /* The peer is a collective's root. -1 where one does not apply. */
    ncclComm_t comm;
    cudaStream_t stream;
    long launch; /* The calls of a group share one. */
} Call;

extern double premultiplier;
extern _Atomic long double_launched;
extern void (*double_on_launch)(void);

ncclResult_t double_finish(long launch);
ncclComm_t double_open(const char *name, int size, int rank, int device);
size_t width_of(int dtype);
void wire_send(const Call *call);
ncclResult_t wire_receive(const Call *call);
