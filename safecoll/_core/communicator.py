"""The one place that launches a call and waits for it."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from safecoll._core.backends.backend import MAX_TAG, NO_DTYPES, Backend
from safecoll._core.backends.gloo import Gloo
from safecoll._core.backends.transport import Transport
from safecoll._core.buffers.layout import tensors_in, with_aliases
from safecoll._core.buffers.specs import TensorSpec
from safecoll._core.buffers.staging import NOTHING_STAGED, Stage
from safecoll._core.buffers.work import RegisteredWork
from safecoll._core.observer import Description, observer_of
from safecoll._core.settings import settings
from safecoll._core.signals import Postponed, is_interruption
from safecoll._faults.alarm import raise_unraised, unraised
from safecoll._torch import devices, groups
from safecoll._torch.coalescing import queues
from safecoll._torch.compiler import run_uncompiled_after_graph_break
from safecoll._torch.dispatcher import dispatch_modes, is_jit_tracing, is_transforming
from safecoll._torch.groups import default_group_or_none, registers_works
from safecoll._torch.operations import BARRIER, P2P, Step
from safecoll._torch.owners import waits_for_peers


@dataclass(slots=True)
class Staged:
    """What a call off the fast path adds: all of its steps, its copies, and perhaps a transport."""

    steps: Sequence[Step]
    stage: Stage = NOTHING_STAGED
    transport: Transport | None = None


class Communicator:
    """One group's way to send the tensors of one device type. Any thread may use it.

    It never changes. When the settings or the observer do, a new one takes its place, so a call
    that has begun is not affected.
    """

    def __init__(self, group: Any, backend: Backend) -> None:
        self.revision = None if backend.is_resizable else settings.revision
        self.backend = backend
        self.size: int = group.size()
        self.rank: int = group.rank()
        self.group_ranks = groups.group_ranks(group)
        self.observer = observer_of(group, backend.device_type)
        self.transport = backend.transport(group, self.observer)
        self.alarm = self.transport.alarm
        # By op: the dtypes of the fast path.
        self.safe_dtypes = NO_DTYPES if settings.audit else backend.native_dtypes
        self._tells_of_waits = False
        if self.observer:
            self.alarm = self.observer.alarm
            self._tells_of_waits = self.observer.follows_every_wait
            if self.observer.wants_stages:
                self.safe_dtypes = NO_DTYPES

    def peer(self, global_rank: object, group_rank: object) -> int | None:
        """The group rank named by exactly one of the two; None if it needs a closer look."""
        if group_rank is None:
            if type(global_rank) is int and self.group_ranks:
                return self.group_ranks.get(global_rank)
        elif global_rank is None and type(group_rank) is int and 0 <= group_rank < self.size:
            return group_rank
        return None

    def partner(self, global_rank: object, group_rank: object, tag: object) -> int | None:
        """Return the group rank of a p2p peer, unless that needs a closer look."""
        if type(tag) is not int or not 0 <= tag <= MAX_TAG:
            return None
        peer = self.peer(global_rank, group_rank)
        if peer == self.rank:
            return None
        return peer

    @run_uncompiled_after_graph_break
    @waits_for_peers
    def send(
        self,
        step: Step,
        subject: TensorSpec | Description | None,
        async_op: bool,
        staged: Staged | None = None,
        kept: Stage | None = None,
    ) -> Any:
        """Launch one call, and wait for it or return its handle. `signals.py` explains the rest.

        `subject` is for the observer. Without one, the transport tells the observer. `kept` is for
        the work of a call that is not staged.
        """
        alarm = self.alarm
        work = None
        works: list[Any] = []
        try:
            if alarm is not None:
                alarm.is_attended = True
            if self.observer is not None and subject is not None:
                self.observer.before(step, subject, async_op, sys._getframe(1))
            elif unraised:
                raise_unraised()
            if staged is not None:
                work = self._finish(works, staged, async_op)
            elif async_op:
                step.buffers = with_aliases(step.buffers)
                self.transport.launch(works, step, async_op)
                work = self.work_for(works, step, kept)
            else:
                self.transport.launch(works, step, async_op)
                if works[0]:
                    works[0].wait()
        except Postponed as interruption:
            with contextlib.suppress(RuntimeError):
                self._finish(works, staged or Staged([step]), async_op)
            raise interruption.error from interruption.error.__cause__
        except BaseException as error:
            if works and is_interruption(error):
                with contextlib.suppress(RuntimeError):  # The handler's error is the one to raise.
                    if async_op and staged is None:
                        self.work_for(works, step, kept)
                    else:
                        self._finish(works, staged or Staged([step]), async_op)
            elif self.observer is not None:
                self.observer.failed(step, error, was_sent=bool(works))
            raise
        finally:
            if alarm is not None:
                alarm.is_attended = False
        if self._tells_of_waits and not async_op:
            self._tell_of_the_wait(step)
        if alarm is not None and alarm.error:  # An abort may have ended it as if with success.
            alarm.raise_error()
        if unraised and step.operation is BARRIER and not async_op:
            raise_unraised()  # What follows a barrier trusts the calls before it.
        return work

    def _tell_of_the_wait(self, step: Step) -> None:
        if self.observer and step.operation not in P2P:  # See `note_waited_p2p`.
            self.observer.after_wait()

    @waits_for_peers
    def _finish(self, works: list[Any], staged: Staged, async_op: bool) -> Any:
        """Launch, wait and copy back, starting from wherever an interrupted attempt left off."""
        first = staged.steps[0]
        stage = staged.stage
        is_resumed = bool(works)
        is_p2p = first.operation in P2P
        stage.prepare()
        if self.alarm and not works:  # An abort may have ended a wait for the device.
            self.alarm.raise_error()
        if async_op and first.operation is not BARRIER and stage.must_copy_back:
            with self.backend.launching(first, stage):
                self._launch_the_rest(works, staged, async_op)
        else:
            self._launch_the_rest(works, staged, async_op)
        if async_op and any(works):
            return self.work_for(works, first, stage)
        for work in works:
            # A second wait for one of Gloo's p2p calls would hang.
            if work and not (is_resumed and is_p2p and work.is_completed()):
                work.wait()
        if self.backend.pending_copies and not is_p2p:
            self.backend.finish_copies()
        stage.copy_back()
        return None

    def _launch_the_rest(self, works: list[Any], staged: Staged, async_op: bool) -> None:
        transport = staged.transport or self.transport
        for step in staged.steps[len(works) :]:
            if async_op and not is_intercepted():
                step.buffers = with_aliases(step.buffers)
            if registers_works():  # `wait_tensor` must find our work, and not those inside it.
                with groups.not_registering():
                    transport.launch(works, step, async_op)
            else:
                transport.launch(works, step, async_op)

    def work_for(self, works: Sequence[Any], step: Step, stage: Stage | None) -> Any:
        """What an async call returns."""
        work = self.backend.work_for(works, step, stage, is_observed=self.observer is not None)
        if self.observer:
            work = self.observer.handed_out(work, step, stage)
        if not registers_works():
            return work
        if stage and stage.results:
            return RegisteredWork(work, stage.results)
        return RegisteredWork(work, tensors_in(step.buffers[:1]))

    def note_waited_p2p(self, tensor: Tensor) -> None:
        """Note a synchronous send or receive, which on a device may still be unfinished."""
        self.backend.note_waited_p2p(tensor)
        if self.observer:
            self.observer.after_wait()


_communicators: dict[int, dict[str, Communicator]] = {}


def communicator_of(group: Any, device_type: str) -> Communicator:
    known = _communicators.get(id(group))
    if known is None:
        known = _communicators[id(group)] = {}
        weakref.finalize(group, _forget_for_good, id(group)).atexit = False
    found = known.get(device_type)
    if found is None:
        found = Communicator(group, _new_backend(group, device_type))
    elif found.revision is not settings.revision:
        found = Communicator(group, found.backend)
    known[device_type] = found
    return found


def _new_backend(group: Any, device_type: str) -> Backend:
    name = groups.backend_name(group, device_type)
    if name == "gloo":
        return Gloo(group, device_type)
    if not devices.accelerator(device_type):
        return Backend(group, device_type)
    from safecoll._core.backends.nccl import Nccl
    from safecoll._core.backends.queued import QueuedBackend

    return (Nccl if "nccl" in name else QueuedBackend)(group, device_type)


def is_intercepted() -> bool:
    """Whether something on this thread has to see a call as one of torch's functions makes it."""
    return is_transforming() or is_jit_tracing() or dispatch_modes() > 0


@run_uncompiled_after_graph_break
def for_safe(group: Any, spec: TensorSpec, op: str | None = None) -> Communicator | None:
    """Return the communicator, if its backend can take such a tensor and op as they are."""
    if not spec.is_safe or queues or dispatch_modes():
        return None
    if group is None:
        group = default_group_or_none()
    try:
        found = _communicators[id(group)][spec.device_type]
    except KeyError:
        found = None
    if found is None or found.revision is not settings.revision:
        if not groups.is_group(group):
            return None
        found = communicator_of(group, spec.device_type)
    if spec.dtype not in found.safe_dtypes[op] or found.backend.pending_copies:
        return None
    if op == "AVG" and spec.is_tracked and found.backend.averages_in_place:
        return None
    return found


def finish_all_copies() -> None:
    for known in list(_communicators.values()):
        for communicator in list(known.values()):
            communicator.backend.finish_copies()


def forget(group: Any) -> None:
    """Release what a destroyed group had, even if the program still holds the group."""
    _release(id(group))


def forget_all() -> None:
    for group_id in list(_communicators):
        _release(group_id)


def _forget_for_good(group_id: int) -> None:
    _release(group_id)
    _communicators.pop(group_id, None)


def _release(group_id: int) -> None:
    known = _communicators.get(group_id, {})
    for communicator in list(known.values()):
        communicator.backend.close()
    known.clear()
