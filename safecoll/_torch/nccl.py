"""Torch's NCCL backends."""

from __future__ import annotations

import functools
import json
import os
import threading
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Literal, NamedTuple, SupportsInt

from safecoll._torch import (
    VERSION,
    c10d,
    c10d_bindings,
    features,
    groups,
    hooks,
    switches,
    untyped_torch,
)
from safecoll._torch.changes import Changes, Listener
from safecoll._torch.switches import is_set

PREMULTIPLIES_BFLOAT16 = VERSION >= (2, 14, 1)
SHOWS_COMMUNICATOR = VERSION >= (2, 8)
# These backends work on the group's bound device, whatever a barrier's `device_ids` say.
ONE_DEVICE_BACKENDS = ("nccl2", "nccl-lazy")
_RETHROWING = "TORCH_NCCL_RETHROW_CUDA_ERRORS"
LIBRARY_THAT_CALLS_NCCL = "libtorch_cuda.so"


def list_form(backend_name: str) -> Literal["flat", "broadcasts"] | None:
    """How a backend sends a list all_gather of equal sizes, as seen up to torch 2.16."""
    if VERSION >= (2, 17):
        return None
    if backend_name in ONE_DEVICE_BACKENDS:
        return "broadcasts"
    return "flat"


def has_one_queue(group: Any, backend_name: str) -> bool:
    """Whether unbatched transfers share the group's communicator. Otherwise each pair has one."""
    is_eager = VERSION >= (2, 8) and getattr(group, "bound_device_id", None) is not None
    return backend_name == "nccl2" or (backend_name == "nccl" and is_eager)


class Internals(NamedTuple):
    """What the direct path reads of a backend."""

    # The current device's, or 0 if there is none. After an abort, some backends raise instead.
    communicator: Callable[[], int]
    calls_so_far: Callable[[], int]
    # Set where `communicator` may give one that torch's watchdog is freeing. It then gives no 0.
    error: Callable[[], SupportsInt] | None


def internals(group: Any) -> Internals:
    """Raises OSError, saying why, if calls must not go round the group's backend."""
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
    for variable in switches.OF_THE_NCCL_BACKEND:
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
    return next((f"{name} is set" for name in switches.OF_THE_RECORDER if is_set(name)), None)


def version() -> tuple[int, ...]:
    """The version that torch was built with; empty if it has no NCCL."""
    if not c10d.is_nccl_available():
        return ()
    return tuple(untyped_torch.cuda.nccl.version()[:3])


def may_end_the_process() -> bool:
    """False if the user has asked torch never to do that over an NCCL error."""
    return setting_against_ending() is None


def setting_against_ending() -> str | None:
    name = "NCCL_ASYNC_ERROR_HANDLING"
    if os.environ.get(f"TORCH_{name}", os.environ.get(name, "")).strip() in ("0", "2"):
        return f"TORCH_{name}"
    if os.environ.get(_RETHROWING, "").strip() and not is_set(_RETHROWING):
        return _RETHROWING
    return next(filter(is_set, switches.OF_BLOCKING_WAITS), None)


def seconds_left_after_an_error(backend_name: str) -> float:
    """How long torch's watchdog lets a process live after NCCL has failed, as measured."""
    if backend_name in ONE_DEVICE_BACKENDS:
        return 15.0
    return 60.0


def unfinished_collectives(group: Any) -> set[int]:
    """The flight recorder's numbers of those on the group. It lags by up to a second."""
    name = groups.backend_name(group, "cuda")
    try:
        if name in ONE_DEVICE_BACKENDS:
            dump = c10d_bindings._dump_fr_trace_json(True, True, name)
        else:
            dump = c10d_bindings._dump_nccl_trace_json(True, True)
    except (AttributeError, TypeError, RuntimeError):
        return set()
    return {
        entry["record_id"]
        for entry in json.loads(dump).get("entries", ())
        if entry["process_group"][0] == group.group_name and not entry["is_p2p"]
    }


# The threads inside `_time_estimator`, whose calls NCCL only simulates.
estimating: set[int] = set()


def follow_estimates(changes: Changes) -> None:
    """Keep `estimating` up to date."""

    def note(change: Callable[[int], None], call: Callable[[], Any], *_: object) -> Any:
        returned = call()
        change(threading.get_ident())
        return returned

    start, end = (functools.partial(note, each) for each in (estimating.add, estimating.discard))
    changes.listen({"_start_time_estimate": start, "_end_time_estimate": end})


def follow_aborts(changes: Changes, on_abort: Callable[[object], None]) -> None:
    """Pass on each group or backend that is about to be aborted."""

    def aborting(call: Callable[[], Any], owner: object, *_: object) -> Any:
        on_abort(owner)
        return call()

    changes.listen(dict.fromkeys(("abort", "_abort"), aborting))


# By group: the seconds by which its timeout was extended before anything else listened for that.
early_extensions: weakref.WeakKeyDictionary[Any, float] = weakref.WeakKeyDictionary()


changes_for_the_direct_path = Changes()


def listen_for_the_direct_path(*, are_groups_new: bool) -> None:
    """From now on, hear what a group's first direct call will have to know."""
    if not features.DIRECT_PATH.is_there:
        return
    if not changes_for_the_direct_path:
        changes_for_the_direct_path.listen({"_add_ephemeral_timeout": _note_early_extension})
        hooks.follow(changes_for_the_direct_path)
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
