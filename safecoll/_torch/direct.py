"""What the direct path needs of torch's NCCL backends: their communicator, and news of changes."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple, SupportsInt

from safecoll._torch import VERSION, features, groups, hooks
from safecoll._torch.changes import Changes, Listener, for_the_direct_path
from safecoll._torch.nccl import (
    OF_BLOCKING_WAITS,
    ONE_DEVICE_BACKENDS,
    is_set,
    setting_against_ending,
)

_NAN_CHECK = "TORCH_DIST_NAN_CHECK"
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
SHOWS_COMMUNICATOR = VERSION >= (2, 8)
LIBRARY_THAT_CALLS_NCCL = "libtorch_cuda.so"


class Internals(NamedTuple):
    """What the direct path reads of a backend."""

    # The current device's, or 0 if there is none. After an abort, some backends raise instead.
    communicator: Callable[[], int]
    calls_so_far: Callable[[], int]
    # Set where `communicator` may give one that torch's watchdog is freeing. It then gives no 0.
    error: Callable[[], SupportsInt] | None


def internals(group: Any) -> Internals:
    """Return what the direct path needs, or raise OSError, saying why it must not be used."""
    backend = groups.backend_of(group, "cuda")
    name = groups.backend_name(group, "cuda")
    if not SHOWS_COMMUNICATOR:
        raise OSError("torch before 2.8 does not show its communicator")
    if not features.DIRECT_PATH.works:
        raise OSError(features.DIRECT_PATH.problem)
    if groups.known_timeout(group, "cuda") is None:
        raise OSError(f"this torch's {name} backend does not show its timeout")
    if type(backend).__name__ == "_ProcessGroupWrapper":
        raise OSError("TORCH_DISTRIBUTED_DEBUG is DETAIL")
    for variable in OF_THE_NCCL_BACKEND:
        if is_set(variable):
            raise OSError(f"{variable} is set")
    if name not in ("nccl", *ONE_DEVICE_BACKENDS) or not hasattr(backend, "_comm_ptr"):
        raise OSError(f"this torch's {name} backend does not show its communicator")
    error = backend.get_error if name in ONE_DEVICE_BACKENDS else None
    return Internals(backend._comm_ptr, backend._get_sequence_number_for_group, error)


def has_failed(backend: Any) -> bool:
    """Torch says so before its watchdog frees the communicator."""
    return bool(int(backend.get_error()))


def loss_by_going_direct(group: Any) -> str | None:
    """What the user has asked of torch's backend that a direct call would not give."""
    setting = setting_against_ending()
    if setting:
        return f"{setting} forbids ending the process"
    config = getattr(groups.backend_of(group, "cuda").options, "config", None)
    is_blocking = os.environ.get("NCCL_COMM_BLOCKING", getattr(config, "blocking", 1)) not in (
        0,
        "0",
    )
    if not is_blocking or is_set("TORCH_NCCL_USE_COMM_NONBLOCKING"):
        return "the communicator is non-blocking"
    return next((f"{name} is set" for name in OF_THE_RECORDER if is_set(name)), None)


def seconds_left_after_an_error(backend_name: str) -> float:
    """How long torch's watchdog lets a process live after NCCL has failed, as measured."""
    if backend_name in ONE_DEVICE_BACKENDS:
        return 15.0
    return 60.0


# By group: the seconds by which its timeout was extended before anything else listened for that.
early_extensions: weakref.WeakKeyDictionary[Any, float] = weakref.WeakKeyDictionary()


def listen(*, are_groups_new: bool) -> None:
    """From now on, hear what a group's first direct call will have to know."""
    if not for_the_direct_path:
        for_the_direct_path.listen({"_add_ephemeral_timeout": _note_early_extension})
        hooks.follow(for_the_direct_path)
    if are_groups_new:
        hooks.note_that_groups_are_new()


def _note_early_extension(call: Callable[[], Any], owner: object, timeout: Any, *_: object) -> Any:
    for group in groups.served_by(owner, "cuda"):
        early_extensions[group] = early_extensions.get(group, 0) + seconds_in(timeout)
    return call()


def seconds_in(timeout: timedelta | float) -> float:
    if isinstance(timeout, timedelta):
        return timeout.total_seconds()
    return timeout


def follow_lives(
    changes: Changes, ending: Listener, new_timeout: Listener, extension: Listener
) -> None:
    """Hear what frees a group's communicator or changes its timeout."""
    changes.listen(
        dict.fromkeys(("abort", "_abort", "shutdown", "_shutdown", "shrink"), ending)
        | dict.fromkeys(("set_timeout", "_set_default_timeout"), new_timeout)
        | {"_add_ephemeral_timeout": extension}
    )
