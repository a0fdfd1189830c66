"""Calls in flight that a barrier, or the end of the process, has to know of."""

from __future__ import annotations

import collections
import contextlib
import math
import os
import time
import weakref
from collections.abc import Callable
from typing import Any

from safecoll._faults import exiting
from safecoll._torch import groups
from safecoll._torch.devices import Accelerator

EXIT_GRACE_SECONDS = 10.0


class Source:
    """The group that a call belongs to. A work must not be touched once that has ended."""

    __slots__ = ("_backend", "_group", "_was_registered", "group_id")

    def __init__(self, group: Any, backend: object = None) -> None:
        self.group_id = id(group)
        self._group = weakref.ref(group)
        self._was_registered = groups.is_registered(group)
        self._backend = backend  # An unfinished work points to it, and does not keep it alive.

    @property
    def is_live(self) -> bool:
        group = self._group()
        return group is not None and groups.is_registered(group) == self._was_registered


class Unfinished:
    """A call on a device that may wait for a peer. `is_done` may be swapped, to hold less."""

    __slots__ = ("is_done", "source")

    def __init__(self, source: Source, is_done: Callable[[], bool]) -> None:
        self.is_done = is_done
        self.source = source

    def has_ended(self) -> bool:
        try:
            return not self.source.is_live or self.is_done()
        except RuntimeError:  # A failed one is over too.
            return True

    def let_go(self) -> None:
        self.is_done = lambda: True


_transfers: collections.deque[Unfinished] = collections.deque()
# By the id of a group: its latest async collective, which ends after the earlier ones.
_collectives: dict[int, Unfinished] = {}


def note_transfer(device: Accelerator, source: Source, is_done: Callable[[], bool]) -> Unfinished:
    transfer = Unfinished(source, is_done)
    if not device.is_capturing():  # A capture runs nothing, and forbids asking.
        _drop_finished(2)
        _transfers.append(transfer)
    return transfer


def note_collective(device: Accelerator, source: Source, is_done: Callable[[], bool]) -> Unfinished:
    collective = Unfinished(source, is_done)
    if not device.is_capturing():
        _collectives[source.group_id] = collective
    return collective


def forget_group(group_id: int | None) -> None:
    """The group is ending. None stands for all groups."""
    for call in (*_collectives.copy().values(), *_transfers.copy()):
        if group_id in (None, call.source.group_id):
            call.let_go()
            _collectives.pop(call.source.group_id, None)
            with contextlib.suppress(ValueError):
                _transfers.remove(call)


def has_transfers() -> bool:
    return bool(_transfers)


def may_wait_for_a_peer(meeting: int | None) -> bool:
    """Whether a call is unfinished that a peer may make only after a barrier of `meeting`."""
    if _transfers:
        _drop_finished(len(_transfers))
    for group_id, collective in _collectives.copy().items():
        if collective.has_ended() and _collectives.get(group_id) is collective:
            _collectives.pop(group_id, None)
    return bool(_transfers or _collectives.keys() - {meeting})


def _drop_finished(most: int) -> None:
    for _ in range(min(most, len(_transfers))):
        with contextlib.suppress(IndexError):
            transfer = _transfers.popleft()
            if not transfer.has_ended():
                _transfers.append(transfer)


# For each callback that a backend's thread has yet to run: what makes it run at once.
_callbacks: dict[object, Callable[[], object]] = {}


def note_callback(key: object, abort: Callable[[], object]) -> None:
    _callbacks[key] = abort
    exiting.before_shutdown(_outlast_callbacks)


def forget_callback(key: object, _: object) -> None:
    _callbacks.pop(key, None)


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
