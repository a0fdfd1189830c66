"""Under `checks="debug"`: async calls that are never waited for, or whose tensors are written."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from safecoll._checks.record.call_log import CallLog
from safecoll._checks.record.events import Event
from safecoll._checks.watchdog.loop import Watchdog
from safecoll._checks.watchdog.registry import Listener
from safecoll._core.buffers.staging import Stage, StagePlan
from safecoll._core.buffers.work import CheckedWork, Future
from safecoll._core.settings import settings
from safecoll._faults import site
from safecoll._faults.logs import Warnings
from safecoll._torch.groups import NO_TIMEOUT
from safecoll._torch.tensors import owns_plain_memory, untracked_alias, version_of

_warnings = Warnings()
# In the order in which they were made.
_open: weakref.WeakKeyDictionary[WatchedWork, None] = weakref.WeakKeyDictionary()


class WatchedStage(Stage):
    """Notices a write to an async call's tensors.

    Views of one storage share a version, so a part of one is watched by its content.

    The backend then gets copies to write to. On a device that would undo the order of calls, so
    there parts are not watched. Once the program has the work, only its own calls copy back: a
    backend's thread could bury a write that came between its look and its copy.
    """

    _is_held = _is_due = was_written = False

    def watch(self, tensors: Sequence[Tensor]) -> None:
        plain = [t for t in tensors if t.layout is torch.strided and owns_plain_memory(t)]
        self._versions = [(t, version_of(t)) for t in plain if _has_its_own_version(t)]
        self._contents = [(t, _bits(t)) for t in plain if t.is_cpu and not _has_its_own_version(t)]
        self._copies = bool(self._contents)

    def hold(self) -> None:
        with self._lock:
            self._is_held = self._copies

    def release(self) -> None:
        """Take a last look, and from here on be a stage like any other."""
        with self._lock:
            self._look()
            self._versions = []
            self._contents = []
            self._is_held = False
            self.copy_back_if_due()

    @override
    def copy_back(self) -> None:
        with self._lock:
            self._is_due = True
            if not self._is_held:
                self.copy_back_if_due()

    def copy_back_if_due(self) -> None:
        with self._lock:
            if self._is_due and self.must_copy_back:
                self._look()
                super().copy_back()
                self._contents = [(tensor, _bits(tensor)) for tensor, _ in self._contents]

    def _look(self) -> None:
        self.was_written |= any(version_of(t) != before for t, before in self._versions)
        self.was_written |= any(not _bits(t).equal(before) for t, before in self._contents)

    @override
    def absorb(self, other: Stage) -> None:
        super().absorb(other)
        self._versions += other._versions if isinstance(other, WatchedStage) else []

    @override
    def _destination(
        self, tensor: Tensor, name: str, source: Tensor | None, copy: bool = False
    ) -> Tensor:
        return super()._destination(tensor, name, source, copy or self._copies)

    @override
    def _alias(self, tensor: Tensor) -> Tensor:
        """A backend's own writes must not count."""
        buffer = super()._alias(tensor)
        if any(t is buffer for t, _ in self._versions):
            return untracked_alias(buffer)
        return buffer


def _has_its_own_version(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes() and not tensor.is_inference()


def _bits(tensor: Tensor) -> Tensor:
    copy = untracked_alias(tensor).clone(memory_format=torch.contiguous_format)
    return copy.view(-1).view(torch.uint8)


class WatchedWork(CheckedWork):
    """The work of an async call under "debug". The program's threads use it."""

    def __init__(self, work: Any, stage: Stage | None, name: str, queue: object) -> None:
        """Calls with one `queue`, if that is not None, end in order."""
        super().__init__([work])
        self.watched = stage if isinstance(stage, WatchedStage) else None
        self._call = f"{name} at {site.of_caller()}"
        self.queue = queue
        message = f"the handle of the async {self._call} was never waited for."
        self._unwaited = weakref.finalize(self, _warnings.once, self._call, message)
        if self.watched:
            self.watched.hold()
            weakref.finalize(self, self.watched.release).atexit = False
        _open[self] = None

    def land(self, *, is_waited_for: bool) -> None:
        """Stop watching, so that the program may use the call's tensors."""
        _open.pop(self, None)
        if is_waited_for:
            self._unwaited.detach()
        if self.watched:
            self.watched.release()

    @override
    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        self._unwaited.detach()
        if not super().wait(timeout):
            return False
        if self in _open:
            land_queue(self.queue, until=self)
        self.land(is_waited_for=True)
        copy_back_finished()
        if self.watched and self.watched.was_written:
            raise RuntimeError(
                f"a tensor of the async {self._call} was written while the call was in flight. "
                "Call wait() first, or give the call a clone."
            )
        return True

    @override
    def is_completed(self) -> bool:
        is_done = bool(self._works[0].is_completed())
        if is_done:
            self.land(is_waited_for=True)
        return is_done

    @override
    def get_future(self) -> Future:
        self.land(is_waited_for=True)
        return super().get_future()

    @override
    def result(self) -> list[Tensor]:
        self.land(is_waited_for=True)
        return super().result()

    def block_current_stream(self) -> None:
        self.land(is_waited_for=True)
        self._works[0].block_current_stream()


def land_queue(queue: object, until: WatchedWork | None = None) -> None:
    """To wait for a call is to wait for those before it."""
    for work in list(_open) if queue is not None else ():
        if work is until:
            break
        if work.queue is queue:
            work.land(is_waited_for=True)


def copy_back_finished() -> None:
    """Torch's results arrive unasked, and programs that wait for a later call rely on that."""
    for work in list(_open):
        if work.watched:
            work.watched.copy_back_if_due()


def start(watchdog: Watchdog) -> None:
    watchdog.add("in flight", _InFlight())


class _InFlight(Listener):
    """Gives each async call a stage and a work that watch it. It asks no other rank."""

    @override
    def wants_stages(self) -> bool:
        return settings.checks == "debug"

    @override
    def new_stage(
        self, plan: StagePlan, tensors: Sequence[Tensor], async_op: bool, queue: object
    ) -> Stage:
        if async_op:
            watched = WatchedStage(plan)
            watched.watch(tensors)
            return watched
        land_queue(queue)
        stage = Stage(plan)
        stage.after_waiting(copy_back_finished)
        return stage

    @override
    def wrap_work(self, work: Any, stage: Stage | None, name: str, queue: object) -> Any:
        return WatchedWork(work, stage, name, queue)

    @override
    def on_call(self, call_log: CallLog, event: Event, async_op: bool, inputs: Any) -> None:
        for work in list(_open) if event.fingerprint.call == "barrier" else ():
            work.land(is_waited_for=False)
