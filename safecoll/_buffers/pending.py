"""Calls in flight that a barrier, or the end of the process, has to know of."""

from __future__ import annotations

import atexit
import collections
import contextlib
import functools
import math
import os
import time
from collections.abc import Callable

from safecoll._torch import groups
from safecoll._torch.devices import Accelerator

EXIT_GRACE_SECONDS = 10.0


class DeviceTransfer:
    """A send or a receive on a device. Its `is_done` may be swapped for one that holds less."""

    def __init__(self, is_done: Callable[[], bool]) -> None:
        self.is_done = is_done


_transfers: collections.deque[DeviceTransfer] = collections.deque()


def note_transfer(device: Accelerator, is_done: Callable[[], bool]) -> DeviceTransfer:
    transfer = DeviceTransfer(is_done)
    if not device.is_capturing():  # A capture runs nothing, and forbids asking.
        _drop_finished(2)
        _transfers.append(transfer)
    return transfer


def has_unfinished_transfers() -> bool:
    if _transfers:
        _drop_finished(len(_transfers))
    return bool(_transfers)


def _drop_finished(most: int) -> None:
    for _ in range(min(most, len(_transfers))):
        with contextlib.suppress(IndexError, RuntimeError):  # A failed one is over too.
            if not (transfer := _transfers.popleft()).is_done():
                _transfers.append(transfer)


# For each callback that a backend's thread has yet to run: what makes it run at once.
_callbacks: dict[object, Callable[[], object]] = {}


def note_callback(key: object, abort: Callable[[], object]) -> None:
    _callbacks[key] = abort
    _wait_at_exit()


def forget_callback(key: object, _: object) -> None:
    _callbacks.pop(key, None)


@functools.cache
def _wait_at_exit() -> None:
    atexit.register(_outlast_callbacks)


def outlast_callbacks_of(abort: Callable[[], object], _backend: object) -> None:
    """Keep a backend alive for them. Older torch holds the GIL while it waits for its calls."""
    while abort in list(_callbacks.values()):
        time.sleep(0.005)


def _outlast_callbacks() -> None:
    """A callback that ran while Python shuts down would abort the process."""
    _wait_for_callbacks(math.inf if groups.GLOO_FINISHES_CALLS_AT_EXIT else EXIT_GRACE_SECONDS)
    for abort in set(_callbacks.values()):
        abort()
    _wait_for_callbacks(1)
    time.sleep(0.05)  # The last one's thread needs the GIL once more, to let go of it.


def _wait_for_callbacks(seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while _callbacks and time.monotonic() < deadline:
        time.sleep(0.005)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_callbacks.clear)
