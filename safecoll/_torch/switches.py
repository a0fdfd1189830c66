"""Variables by which a user asks torch for something that a shortcut would not give."""

from __future__ import annotations

import os

_NAN_CHECK = "TORCH_DIST_NAN_CHECK"
OF_BLOCKING_WAITS = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
OF_THE_NCCL_BACKEND = (
    *(*OF_BLOCKING_WAITS, "TORCH_NCCL_NAN_CHECK", _NAN_CHECK),
    "ENABLE_INTRA_NODE_COMM",
)
# Each shows that someone reads torch's own record of calls.
OF_THE_RECORDER = (
    *("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_NCCL_DUMP_ON_TIMEOUT"),
    *("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"),
    *("TORCH_NCCL_DEBUG_INFO_PIPE_FILE", "TORCH_NCCL_DESYNC_DEBUG", "NCCL_DESYNC_DEBUG"),
    *("TORCH_NCCL_ENABLE_TIMING", "KINETO_USE_DAEMON"),
)


def streams_share_one_queue() -> bool:
    """Then a stream that waits holds up the kernels of all others. Megatron asks for this."""
    return os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "").strip() == "1"


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "n", "no", "f", "false")
