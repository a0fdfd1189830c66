"""Torch's NCCL backends."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from safecoll._torch import VERSION, C, groups, untyped_torch

PREMULTIPLIES_BFLOAT16 = VERSION >= (2, 14, 1)
SHOWS_COMMUNICATOR = VERSION >= (2, 8)
# These backends work on the group's bound device, whatever a barrier's `device_ids` say.
ONE_DEVICE_BACKENDS = ("nccl2", "nccl-lazy")
# Each asks for something that only torch's backend does.
_BACKEND_SWITCHES = (
    "TORCH_NCCL_BLOCKING_WAIT",
    "NCCL_BLOCKING_WAIT",
    "TORCH_NCCL_NAN_CHECK",
    "TORCH_DIST_NAN_CHECK",
    "ENABLE_INTRA_NODE_COMM",
)


def list_form(backend_name: str) -> Literal["flat", "broadcasts"] | None:
    """How a backend sends a list all_gather of equal sizes, as seen up to torch 2.16."""
    if VERSION >= (2, 17):
        return None
    return "broadcasts" if backend_name in ONE_DEVICE_BACKENDS else "flat"


class Internals(NamedTuple):
    # The current device's, or 0 if there is none. After an abort, some backends raise instead.
    communicator: Callable[[], int]
    calls_so_far: Callable[[], int]


def internals(group: Any) -> Internals:
    """Raises OSError, saying why, if calls must not go round the group's backend."""
    backend, name = groups.backend_of(group, "cuda"), groups.backend_name(group, "cuda")
    if not SHOWS_COMMUNICATOR:
        raise OSError("torch before 2.8 does not show its communicator")
    if type(backend).__name__ == "_ProcessGroupWrapper":
        raise OSError("TORCH_DISTRIBUTED_DEBUG is DETAIL")
    for variable in _BACKEND_SWITCHES:
        if os.environ.get(variable, "").lower() in ("1", "y", "yes", "t", "true"):
            raise OSError(f"{variable} is set")
    if name not in ("nccl", *ONE_DEVICE_BACKENDS) or not hasattr(backend, "_comm_ptr"):
        raise OSError(f"this torch's {name} backend does not show its communicator")
    return Internals(backend._comm_ptr, backend._get_sequence_number_for_group)


def version() -> tuple[int, ...]:
    """The version that torch was built with; empty if it has no NCCL."""
    return tuple(untyped_torch.cuda.nccl.version()[:3]) if hasattr(C, "_nccl_version") else ()


def may_end_the_process() -> bool:
    """False if the user has asked torch never to do that over an NCCL error."""
    name = "NCCL_ASYNC_ERROR_HANDLING"
    return os.environ.get(f"TORCH_{name}", os.environ.get(name, "")).strip() not in ("0", "2")


class _Estimate(threading.local):
    is_running = False


# Inside `_time_estimator`, NCCL only simulates this thread's calls.
estimate = _Estimate()


def follow(on_batch: Callable[[Any], None]) -> Callable[[], None]:
    """Keep `estimate` true, and pass on the work of each coalesced batch.

    Torch has no hooks for these, so its methods are wrapped. Returns the function that ends this.
    """
    listeners: dict[str, Callable[[Any], None]] = {
        "_start_time_estimate": lambda _: setattr(estimate, "is_running", True),
        "_end_time_estimate": lambda _: setattr(estimate, "is_running", False),
        "_end_coalescing": on_batch,
    }

    def telling(listener: Callable[[Any], None], original: Any) -> Callable[..., Any]:
        def method(*args: Any, **kwargs: Any) -> Any:
            listener(returned := original(*args, **kwargs))
            return returned

        return method

    classes = [kind for kind in vars(C._distributed_c10d).values() if isinstance(kind, type)]
    originals = [(c, name, vars(c)[name]) for c in classes for name in listeners if name in vars(c)]
    for owner, name, _ in originals:
        setattr(owner, name, telling(listeners[name], getattr(owner, name)))

    def restore() -> None:
        for original in originals:
            setattr(*original)

    return restore
