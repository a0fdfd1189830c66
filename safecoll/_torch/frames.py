"""What the frames of a stack say about a call: torch's own, and those that safecoll has marked."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import CodeType, FrameType

from safecoll._torch import c10d, features, untyped_torch
from safecoll._torch.owners import _F, OWN_FOLDER, TORCH_FOLDER

_DATA_LOADER = os.path.join(TORCH_FOLDER, "utils", "data", "dataloader.py")
_DDP = os.path.join(TORCH_FOLDER, "nn", "parallel", "distributed.py")
_OPERATORS = TORCH_FOLDER + "_ops.py"
# Dynamo, Inductor, which compiles a backward pass at its first run, and the tuning of kernels.
_COMPILERS = ("convert_frame.py", "compile_fx.py", "benchmarking.py")
# Frames in these say how torch got somewhere, not what it was doing.
PLUMBING = ("module.py", "_contextlib.py", "c10d_logger.py", "_ops.py", "eval_frame.py")
# How the names of the functions that run a backward pass end.
BACKWARD = ("backward",)
_WAITING_FILES = ("distributed_c10d.py", "_functional_collectives.py", "distributed.py")
# Its number, or -1 outside one.
current_backward_pass: Callable[[], int] = features.BACKWARD_PASSES.function(
    "torch._C:_current_graph_task_id", fallback=-1
)


# The ids of the code of the functions that `stands_for_torch` has marked.
_standing_for_torch: set[int] = set()


def stands_for_torch(function: _F) -> _F:
    """Mark a function that only wraps some work of torch's, which may or may not be a wait."""
    _standing_for_torch.add(id(function.__code__))
    return function


def is_torchs_wait_for_peers(code: CodeType) -> bool:
    return code.co_filename.startswith(TORCH_FOLDER) and code.co_filename.endswith(_WAITING_FILES)


def is_torchs_work(code: CodeType) -> bool:
    return code.co_filename.startswith(TORCH_FOLDER) or id(code) in _standing_for_torch


def at_the_end_of_the_backward_pass(callback: Callable[[], object]) -> None:
    """Callbacks run in their order, and DDP's waits in one. A callback may add another."""
    untyped_torch.autograd.Variable._execution_engine.queue_callback(callback)


def manages_cuda_graphs(code: CodeType) -> bool:
    """Such a frame is under each run of a compiled function that may also be replayed."""
    return "cudagraphify" in code.co_name


def is_calling_a_module(code: CodeType) -> bool:
    return code.co_name == "_call_impl"


def is_running_a_backward_pass(code: CodeType) -> bool:
    return code.co_name == "_engine_run_backward"


def is_calling_an_operator(code: CodeType) -> bool:
    return code.co_filename == _OPERATORS


def is_of_torch_distributed(code: CodeType) -> bool:
    """Whether it is one of the functions that safecoll's stand for."""
    return code.co_filename == str(c10d.__file__)


def is_compiling(code: CodeType) -> bool:
    return code.co_filename.endswith(_COMPILERS) and code.co_filename.startswith(TORCH_FOLDER)


def is_waiting_for_a_worker(code: CodeType) -> bool:
    return code.co_name == "_get_data" and code.co_filename == _DATA_LOADER


def is_of_ddp(code: CodeType) -> bool:
    return code.co_filename == _DDP


def is_preparing_ddps_forward(code: CodeType) -> bool:
    return code.co_name == "_pre_forward" and is_of_ddp(code)


def is_making_a_group(code: CodeType) -> bool:
    return code.co_name == "_new_process_group_helper"


def is_in_a_blocking_p2p_call() -> bool:
    """Torch's `send` and `recv` start a p2p call as its async functions do, and wait at once."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith((OWN_FOLDER, TORCH_FOLDER)):
        if frame.f_globals is vars(c10d) and frame.f_code.co_name in ("send", "recv"):
            return True
        frame = frame.f_back
    return False


def torch_function_above_the_kernel() -> FrameType | None:
    """Return the frame of the torch.distributed function that has made the kernel's call.

    It is None for other callers, such as DDP and the functional collectives, which keep their work.
    """
    caller: FrameType | None = sys._getframe()
    while caller and caller.f_code.co_filename.startswith(OWN_FOLDER):
        caller = caller.f_back
    if caller and caller.f_globals is vars(c10d):
        return caller
    return None
