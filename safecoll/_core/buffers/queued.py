"""The handles of backends such as NCCL, whose `wait()` blocks a stream and not the host."""

from __future__ import annotations

import itertools
import math
import sys
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor
from typing_extensions import override

from safecoll._core.buffers import pending
from safecoll._core.buffers.overlap import Region, overlap, region_of
from safecoll._core.buffers.staging import Stage
from safecoll._core.buffers.work import CheckedWork, DeviceHandle, Future, Handle, when_done
from safecoll._torch import groups
from safecoll._torch.devices import Accelerator
from safecoll._torch.groups import NO_TIMEOUT


class PendingCopy(NamedTuple):
    """An async collective's copy-back, which later calls of its group must follow."""

    # Makes the current stream wait for it. The host goes on.
    finish: Callable[[], object]
    has_ended: Callable[[], bool]
    destinations: list[Region | None]


# A group's, by tickets that are in the order of its calls.
PendingCopies: TypeAlias = dict[int, PendingCopy]

_tickets = itertools.count()


def finish_copies(copies: PendingCopies, before: float = math.inf) -> None:
    for ticket in list(copies):
        if ticket < before:
            copy = copies.pop(ticket, None)
            if copy:
                copy.finish()


def finish_copies_to(copies: PendingCopies, tensors: Sequence[Tensor]) -> None:
    """A call must see what an earlier one of its group writes, as it would with no copies."""
    regions = [region_of(tensor) for tensor in tensors]
    for ticket, copy in list(copies.items()):
        if any(overlap(*pair) for pair in itertools.product(regions, copy.destinations)):
            finish_copies(copies, before=ticket + 1)


class _Observed(Handle):
    """Its observer is told when a stream is made to wait for it."""

    _is_a_transfer = False

    @override
    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        observer = self.observer
        if not (observer and (self._is_a_transfer or observer.follows_every_wait)):
            return super().wait(timeout)
        try:
            observer.before_wait(self.ticket)
            return super().wait(timeout)
        finally:
            observer.after_wait()


class _Tracked(_Observed):
    """A call that a barrier must not wait for until it is known to need no peer."""

    _accelerator: Accelerator
    _index: int | None
    _noted: pending.Unfinished

    def _let_go_of_the_work(self) -> None:
        """It would keep its tensors alive. A barrier finishes the default stream in any case."""
        if self._accelerator.is_on_default_stream(self._index):
            self._noted.is_done = lambda: True
        elif not self._accelerator.is_capturing():
            self._noted.is_done = self._accelerator.stream(self._index).record_event().query


class QueuedWork(CheckedWork, _Tracked):
    """A collective on safe tensors."""

    def __init__(self, works: Sequence[Any], accelerator: Accelerator, group_id: int) -> None:
        super().__init__(works)
        self._accelerator = accelerator
        self._index = None
        self._noted = pending.note_collective(accelerator, group_id, works[0].is_completed)

    @override
    def _copy_back(self) -> None:
        self._let_go_of_the_work()

    @override
    def is_completed(self) -> bool:
        return bool(self._works[0].is_completed())

    def block_current_stream(self) -> None:
        self._works[0].block_current_stream()


class _QueuedHandle(DeviceHandle):
    """It copies back on a side stream if it is given one, and otherwise at the first wait."""

    def copy_back_on(self, stream: Any, blocks_host: bool) -> None:
        """Queue it at once behind the call. `blocks_host` says that the work's `wait()` would."""
        with self._accelerator.on_stream(stream):
            for work in self._works:
                groups.make_stream_wait(work) if blocks_host else work.wait()
            DeviceHandle._copy_back(self)

    def __del__(self) -> None:
        if self._stage.must_copy_back and not sys.is_finalizing():
            self.get_future()  # On a spare stream, so that the call holds up no other.

    @override
    def _new_future(self) -> Future:
        # NCCL's own are complete at once too, but some are null and some hold a false error.
        done = self._accelerator.completed_future(self._index)
        return when_done([done], lambda: Handle.wait(self), self._stage.results)


class QueuedCollective(_QueuedHandle, _Tracked):
    """An async collective that has a stage."""

    _ticket = -1
    _others: PendingCopies | None = None

    def join(self, others: PendingCopies, group_id: int) -> None:
        """NCCL runs a group's collectives in order, so programs wait on the last handle alone."""
        accelerator = self._accelerator
        index = self._index
        copied = self._copied
        self._ticket = next(_tickets)
        self._others = others
        if copied is None:
            is_done = self._works[-1].is_completed
        else:
            is_done = copied.query
        self._noted = pending.note_collective(accelerator, group_id, is_done)
        for ticket, copy in [] if accelerator.is_capturing() else list(others.items())[:2]:
            if copy.has_ended():
                others.pop(ticket, None)
        if copied is None and not self._stage.must_copy_back:
            return
        reference = weakref.ref(self)

        def finish() -> None:
            if copied is not None:
                accelerator.stream(index).wait_event(copied)
            elif handle := reference():
                Handle.wait(handle)

        def has_ended() -> bool:
            if copied is None:
                return reference() is None
            return bool(copied.query())

        others[self._ticket] = PendingCopy(
            finish, has_ended, [*map(region_of, self._stage.results)]
        )

    @override
    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        is_done = super().wait(timeout)
        if is_done and self._others is not None:
            self._others.pop(self._ticket, None)
            finish_copies(self._others, before=self._ticket)
            self._let_go_of_the_work()
        return is_done


class QueuedTransfer(_QueuedHandle, _Observed):
    """A send, a receive or a batch of them, which a barrier must not wait for."""

    _is_a_transfer = True

    def __init__(
        self, works: Sequence[Any], stage: Stage, accelerator: Accelerator, index: int | None
    ) -> None:
        self._noted = pending.note_transfer(accelerator, works[-1].is_completed)
        super().__init__(works, stage, accelerator, index)

    @override
    def _copy_back(self) -> None:
        if not self._accelerator.is_capturing():  # The work would keep its tensors alive.
            self._noted.is_done = self._accelerator.stream(self._index).record_event().query
        super()._copy_back()
