/* What the parts of the test doubles for CUDA and libnccl share. */
#include <nccl.h>

#define MAX_RANKS 8

/* The moment at which a stream has finished so many tasks. */
typedef struct {
    struct Stream *stream;
    long position;
} Moment;

/* From cuda.c. A task runs on its stream's thread, or at each replay if it is captured. */
Moment double_queue(cudaStream_t stream, void (*task)(void *), void *argument);
void double_reach(Moment moment);
int double_is_capturing(cudaStream_t stream);
int cudaGetDevice(int *device);

struct ncclComm {
    char name[3 * NCCL_UNIQUE_ID_BYTES];
    int rank, size, device, splits;
    int pids[MAX_RANKS];
    _Atomic int is_aborted, is_freed, async_error;
    Moment last_launch;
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
    double premultiplier;
} Call;

/* From libnccl.c. */
extern int double_misses_deaths;

/* From wire.c. */
size_t width_of(int dtype);
void wire_send(const Call *call);
void wire_receive(const Call *call);
void wire_finish(const Call *call);
