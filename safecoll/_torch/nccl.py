"""Torch's NCCL backends."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, Literal

from safecoll._torch import VERSION, c10d, untyped_torch
from safecoll._torch.changes import Changes

OF_BLOCKING_WAITS = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")

PREMULTIPLIES_BFLOAT16 = VERSION >= (2, 14, 1)
# These backends work on the group's bound device, whatever a barrier's `device_ids` say.
ONE_DEVICE_BACKENDS = ("nccl2", "nccl-lazy")
_RETHROWING = "TORCH_NCCL_RETHROW_CUDA_ERRORS"


def list_form(backend_name: str) -> Literal["flat", "broadcasts"] | None:
    """How a backend sends a list all_gather of equal sizes, as seen up to torch 2.16."""
    if VERSION >= (2, 17):
        return None
    if backend_name in ONE_DEVICE_BACKENDS:
        return "broadcasts"
    return "flat"


def version() -> tuple[int, ...]:
    """The version that torch was built with; empty if it has no NCCL."""
    if not c10d.is_nccl_available():
        return ()
    return tuple(untyped_torch.cuda.nccl.version()[:3])


def may_end_the_process() -> bool:
    """Whether torch would end a process over an NCCL error, which the user can forbid."""
    return setting_against_ending() is None


def setting_against_ending() -> str | None:
    name = "NCCL_ASYNC_ERROR_HANDLING"
    if os.environ.get(f"TORCH_{name}", os.environ.get(name, "")).strip() in ("0", "2"):
        return f"TORCH_{name}"
    if os.environ.get(_RETHROWING, "").strip() and not is_set(_RETHROWING):
        return _RETHROWING
    return next(filter(is_set, OF_BLOCKING_WAITS), None)


def follow_aborts(changes: Changes, on_abort: Callable[[object], None]) -> None:
    """Pass on each group or backend that is about to be aborted."""

    def aborting(call: Callable[[], Any], owner: object, *_: object) -> Any:
        on_abort(owner)
        return call()

    changes.listen(dict.fromkeys(("abort", "_abort"), aborting))


def streams_share_one_queue() -> bool:
    """Then a stream that waits holds up the kernels of all others. Megatron asks for this."""
    return os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "").strip() == "1"


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "n", "no", "f", "false")
