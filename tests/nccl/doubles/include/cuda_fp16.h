/* Older versions of nccl.h have bfloat16 only if CUDA says that it does. */
#define __CUDA_BF16_TYPES_EXIST__
