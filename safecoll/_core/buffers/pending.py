"""Calls that may be waiting for a peer on a device, which a barrier has to know of."""

from __future__ import annotations

import collections
import contextlib
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from safecoll._torch import groups

if TYPE_CHECKING:
    from safecoll._torch.accelerators import Accelerator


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


_p2p_ops: collections.deque[Unfinished] = collections.deque()
# By the id of a group: its latest async collective, which ends after the earlier ones.
_collectives: dict[int, Unfinished] = {}


def note_p2p(device: Accelerator, source: Source, is_done: Callable[[], bool]) -> Unfinished:
    p2p = Unfinished(source, is_done)
    if not device.is_capturing():  # A capture runs nothing, and forbids asking.
        _drop_finished(2)
        _p2p_ops.append(p2p)
    return p2p


def note_collective(device: Accelerator, source: Source, is_done: Callable[[], bool]) -> Unfinished:
    collective = Unfinished(source, is_done)
    if not device.is_capturing():
        _collectives[source.group_id] = collective
    return collective


def forget_group(group_id: int) -> None:
    for call in (*_collectives.copy().values(), *_p2p_ops.copy()):
        if call.source.group_id == group_id:
            call.let_go()
            _collectives.pop(call.source.group_id, None)
            with contextlib.suppress(ValueError):
                _p2p_ops.remove(call)


def has_p2p() -> bool:
    return bool(_p2p_ops)


def may_wait_for_a_peer(meeting: int | None) -> bool:
    """Whether a call is unfinished that a peer may make only after a barrier of `meeting`."""
    if _p2p_ops:
        _drop_finished(len(_p2p_ops))
    for group_id, collective in _collectives.copy().items():
        if collective.has_ended() and _collectives.get(group_id) is collective:
            _collectives.pop(group_id, None)
    return bool(_p2p_ops or _collectives.keys() - {meeting})


def _drop_finished(most: int) -> None:
    for _ in range(min(most, len(_p2p_ops))):
        with contextlib.suppress(IndexError):
            p2p = _p2p_ops.popleft()
            if not p2p.has_ended():
                _p2p_ops.append(p2p)
