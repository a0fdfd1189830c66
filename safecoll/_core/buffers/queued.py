"""The works of backends such as NCCL, whose `wait()` blocks a stream and not the host."""

from __future__ import annotations

import itertools
import math
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor
from typing_extensions import override

from safecoll._core.buffers import pending
from safecoll._core.buffers.overlap import Region, overlap, region_of
from safecoll._core.buffers.staging import Stage
from safecoll._core.buffers.work import CheckedWork, Future, SafeWork, when_done
from safecoll._torch import accelerators, groups
from safecoll._torch.accelerators import Accelerator, keep_alive
from safecoll._torch.changes import Changes
from safecoll._torch.groups import NO_TIMEOUT


class PendingCopy(NamedTuple):
    """An async collective's copy-back, which later calls of its group must follow."""

    # Makes the current stream wait for it. The host goes on.
    finish: Callable[[], object]
    has_ended: Callable[[], bool]
    destinations: list[Region | None]
    # CUDA forbids using an event of a graph's capture outside it, and any other event inside it.
    is_captured: bool


# A group's, by the sequence numbers of its calls.
PendingCopies: TypeAlias = dict[int, PendingCopy]

_changes = Changes()
_sequence_numbers = itertools.count()
# The works whose copy-back has not been queued yet, the oldest first.
_deferred: dict[QueuedCopyWork, None] = {}


def finish_copies(copies: PendingCopies, device: Accelerator, before: float = math.inf) -> None:
    is_capturing = device.is_capturing()
    for number, copy in list(copies.items()):
        if number >= before or (is_capturing and not copy.is_captured):
            continue
        if copies.pop(number, None) and copy.is_captured == is_capturing:
            copy.finish()


def finish_copies_to(copies: PendingCopies, device: Accelerator, tensors: Sequence[Tensor]) -> None:
    """A call must see what an earlier one of its group writes, as it would with no copies."""
    regions = [region_of(tensor) for tensor in tensors]
    for number, copy in list(copies.items()):
        if any(overlap(*pair) for pair in itertools.product(regions, copy.destinations)):
            finish_copies(copies, device, before=number + 1)


def finish_deferred_copies(group_id: int | None = None) -> None:
    """Queue those of one group, or of all, on the current stream."""
    for work in list(_deferred):
        if group_id in (None, work.source.group_id):
            work.finish_unasked()


class DeviceWork(SafeWork):
    """Copies back on the stream that first waits. Any other stream then waits for that one."""

    def __init__(
        self, works: Sequence[Any], stage: Stage, accelerator: Accelerator, index: int | None
    ) -> None:
        self._accelerator = accelerator
        self._index = index
        self._origin = accelerator.stream(index)
        self._copied: Any = None
        self._lock = threading.RLock()
        super().__init__(works, stage)

    @override
    def is_completed(self) -> bool:
        return super().is_completed() and (self._copied is None or self._copied.query())

    def block_current_stream(self) -> None:
        for work in self._works:
            work.block_current_stream()
        self._copy_back()

    @override
    def _copy_back(self) -> None:
        stream = self._accelerator.stream(self._index)
        with self._lock:
            if stream != self._origin:
                for tensor in self._stage.tensors:
                    keep_alive(tensor, stream)
            if self._stage.must_copy_back:
                self._stage.copy_back()
                self._copied = stream.record_event()
            elif self._copied is not None:
                stream.wait_event(self._copied)

    @override
    def _new_future(self) -> Future:
        def copy_back() -> None:
            self._copy_back()
            if self._copied is not None:
                self._copied.synchronize()

        return when_done([w.get_future() for w in self._works], copy_back, self._stage.results)


class _Observed(SafeWork):
    """A work that tells its observer when a stream is made to wait for it."""

    _is_p2p = False

    @override
    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        observer = self.observer
        if not (observer and (self._is_p2p or observer.follows_every_wait)):
            return super().wait(timeout)
        try:
            observer.before_wait(self.call_id)
            return super().wait(timeout)
        finally:
            observer.after_wait()


class _Tracked(_Observed):
    """A call that a barrier must not wait for until it is known to need no peer."""

    _accelerator: Accelerator
    _index: int | None
    _noted: pending.Unfinished

    def _let_go_of_the_work(self) -> None:
        """Drop the work, which keeps its tensors alive. A barrier finishes the default stream."""
        if self._accelerator.is_on_default_stream(self._index):
            self._noted.let_go()
        elif not self._accelerator.is_capturing():
            self._noted.is_done = self._accelerator.stream(self._index).record_event().query


class QueuedWork(CheckedWork, _Tracked):
    """A collective on safe tensors."""

    def __init__(
        self, works: Sequence[Any], device: Accelerator, index: int | None, source: pending.Source
    ) -> None:
        super().__init__(works)
        self._accelerator = device
        self._index = index
        self._noted = pending.note_collective(device, source, works[0].is_completed)

    @override
    def _copy_back(self) -> None:
        self._let_go_of_the_work()

    @override
    def is_completed(self) -> bool:
        is_done = bool(self._works[0].is_completed())
        if is_done:
            self._noted.let_go()
        return is_done

    def block_current_stream(self) -> None:
        self._works[0].block_current_stream()


class QueuedCopyWork(DeviceWork):
    """A work that copies back on a side stream if it is given one, or else at the first wait."""

    def __init__(
        self,
        works: Sequence[Any],
        stage: Stage,
        device: Accelerator,
        index: int | None,
        source: pending.Source,
    ) -> None:
        self.source = source
        super().__init__(works, stage, device, index)

    def track(self, copies: PendingCopies) -> None:
        """Let barriers and later calls know of it. `copies` are those of its group."""

    def copy_back_on(self, stream: Any, blocks_host: bool) -> None:
        """Queue it at once behind the call. `blocks_host` says that the work's `wait()` would."""
        with self._accelerator.on_stream(stream):
            for work in self._works:
                groups.make_stream_wait(work) if blocks_host else work.wait()
            DeviceWork._copy_back(self)

    def defer(self) -> None:
        """Copy back when the program waits for this call, a later one or the whole device."""
        for earlier in list(_deferred)[:2]:
            if not earlier.source.is_live or earlier.is_completed():
                earlier.finish_unasked()
        if not _changes:
            accelerators.before_synchronizing(_changes, finish_deferred_copies)
        _deferred[self] = None

    def finish_unasked(self) -> None:
        if self.source.is_live:
            SafeWork.wait(self)
        else:  # Its call has ended with its group, and its work must not be touched.
            self._copy_back()

    @override
    def _copy_back(self) -> None:
        super()._copy_back()
        if self in _deferred:
            _deferred.pop(self, None)
            if not _deferred:
                _changes.undo()

    def __del__(self) -> None:
        if self._stage.must_copy_back and self.source.is_live and not sys.is_finalizing():
            self.get_future()  # On a spare stream, so that the call holds up no other.

    @override
    def _new_future(self) -> Future:
        # NCCL's own are complete at once too, but some are null and some hold a false error.
        done = self._accelerator.completed_future(self._index)
        return when_done([done], lambda: SafeWork.wait(self), self._stage.results)


class QueuedCollective(QueuedCopyWork, _Tracked):
    """An async collective that has a stage."""

    _sequence_number = -1
    _others: PendingCopies | None = None

    @override
    def track(self, copies: PendingCopies) -> None:
        """NCCL runs a group's collectives in order, so programs wait on the last work alone."""
        accelerator = self._accelerator
        index = self._index
        copied = self._copied
        is_captured = accelerator.is_capturing()
        self._sequence_number = next(_sequence_numbers)
        self._others = copies
        is_done = self._works[-1].is_completed if copied is None else copied.query
        self._noted = pending.note_collective(accelerator, self.source, is_done)
        for number, copy in [] if is_captured else list(copies.items())[:2]:
            if copy.is_captured or copy.has_ended():
                copies.pop(number, None)
        if copied is None and not self._stage.must_copy_back:
            return
        reference = weakref.ref(self)

        def finish() -> None:
            if copied is not None:
                accelerator.stream(index).wait_event(copied)
            elif work := reference():
                work.finish_unasked()

        def has_ended() -> bool:
            if copied is None:
                return reference() is None
            return bool(copied.query())

        destinations = [*map(region_of, self._stage.results)]
        copies[self._sequence_number] = PendingCopy(finish, has_ended, destinations, is_captured)

    @override
    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        is_done = super().wait(timeout)
        if is_done and self._others is not None:
            self._others.pop(self._sequence_number, None)
            finish_copies(self._others, self._accelerator, before=self._sequence_number)
            self._let_go_of_the_work()
        return is_done

    @override
    def _new_future(self) -> Future:
        if self._others is not None and self._accelerator.is_capturing():
            # A capture has to wait for the future, and a later capture must not meet this entry.
            self._others.pop(self._sequence_number, None)
        return super()._new_future()


class QueuedP2P(QueuedCopyWork, _Observed):
    """A send, a receive or a batch of them, which a barrier must not wait for."""

    _is_p2p = True
    _noted: pending.Unfinished | None = None

    @override
    def track(self, copies: PendingCopies) -> None:
        is_done = self._works[-1].is_completed if self._copied is None else self._copied.query
        self._noted = pending.note_p2p(self._accelerator, self.source, is_done)

    @override
    def _copy_back(self) -> None:
        if self._noted and not self._accelerator.is_capturing():
            # The work would keep its tensors alive.
            self._noted.is_done = self._accelerator.stream(self._index).record_event().query
        super()._copy_back()
