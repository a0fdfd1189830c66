"""What the frames of a stack say about a call: torch's own, and those that safecoll has marked."""

from __future__ import annotations

import linecache
import os
import sys
import traceback
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

import torch

from safecoll._torch import c10d, features, untyped_torch

_F = TypeVar("_F", bound=Callable[..., Any])

FOLDER = os.path.dirname(torch.__file__) + os.sep
OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DATA_LOADER = os.path.join(FOLDER, "utils", "data", "dataloader.py")
_DDP = os.path.join(FOLDER, "nn", "parallel", "distributed.py")
_OPERATORS = FOLDER + "_ops.py"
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


# The ids of the code of functions that are marked so.
_waiting: set[int] = set()
_standing_for_torch: set[int] = set()


def waits_for_peers(function: _F) -> _F:
    """Mark a function that calls a backend. A thread that is found in it may be blocked there."""
    _waiting.add(id(function.__code__))
    return function


def stands_for_torch(function: _F) -> _F:
    """Mark a function that only wraps some work of torch's, which may or may not be a wait."""
    _standing_for_torch.add(id(function.__code__))
    return function


def is_marked_as_waiting(code: CodeType) -> bool:
    return id(code) in _waiting


def is_torchs_wait_for_peers(code: CodeType) -> bool:
    return code.co_filename.startswith(FOLDER) and code.co_filename.endswith(_WAITING_FILES)


def is_torchs_work(code: CodeType) -> bool:
    return code.co_filename.startswith(FOLDER) or id(code) in _standing_for_torch


def at_the_end_of_the_backward_pass(callback: Callable[[], object]) -> None:
    """Callbacks run in their order, and DDP's waits in one. A callback may add another."""
    untyped_torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_generated(file: str) -> bool:
    cache = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    is_cached = "torchinductor_" in file or bool(cache and file.startswith(os.path.join(cache, "")))
    return is_cached or file.startswith("<eval_with_key>")


def manages_cuda_graphs(code: CodeType) -> bool:
    """Such a frame is under each run of a compiled function that may also be replayed."""
    return "cudagraphify" in code.co_name


def works_left_by(error: BaseException) -> list[Any]:
    """What one of torch's functions had sent when an exception ended it: one work or none.

    Older ones keep no name for the work. Their wait is over by then, which None stands for.
    """
    for frame, line in traceback.walk_tb(error.__traceback__):
        if frame.f_globals is vars(c10d):
            work = frame.f_locals.get("work")
            if work or ".wait(" in linecache.getline(c10d.__file__, line):
                return [work]
    return []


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
    return code.co_filename.endswith(_COMPILERS) and code.co_filename.startswith(FOLDER)


def is_waiting_for_a_worker(code: CodeType) -> bool:
    return code.co_name == "_get_data" and code.co_filename == _DATA_LOADER


def is_of_ddp(code: CodeType) -> bool:
    return code.co_filename == _DDP


def is_preparing_ddps_forward(code: CodeType) -> bool:
    return code.co_name == "_pre_forward" and is_of_ddp(code)


def is_making_a_group(code: CodeType) -> bool:
    return code.co_name == "_new_process_group_helper"


def is_in_a_blocking_transfer() -> bool:
    """Torch's `send` and `recv` start a transfer as its async functions do, and wait at once."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith((OWN_FOLDER, FOLDER)):
        if frame.f_globals is vars(c10d) and frame.f_code.co_name in ("send", "recv"):
            return True
        frame = frame.f_back
    return False


def torch_function_above_the_kernel() -> FrameType | None:
    """Asked by the kernel: the frame of the torch.distributed function that has made the call.

    It is None for other callers, such as DDP and the functional collectives, which keep their work.
    """
    caller: FrameType | None = sys._getframe()
    while caller and caller.f_code.co_filename.startswith(OWN_FOLDER):
        caller = caller.f_back
    if caller and caller.f_globals is vars(c10d):
        return caller
    return None
