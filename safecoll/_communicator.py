"""A group's backend, transport and ledger. This is the only code that sends."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from safecoll._backends.backend import MAX_TAG, NO_DTYPES, Backend
from safecoll._backends.gloo import Gloo
from safecoll._backends.nccl import Nccl
from safecoll._backends.transport import Transport
from safecoll._buffers import pending
from safecoll._buffers.forms import Form
from safecoll._buffers.queued import finish_copies
from safecoll._buffers.staging import NOTHING_STAGED, Stage
from safecoll._buffers.work import Handle, RegisteredWork
from safecoll._checks.monitor import session
from safecoll._checks.record.alarm import raise_untold, untold
from safecoll._checks.record.fingerprint import Fingerprint
from safecoll._config import settings
from safecoll._errors import Postponed, is_interruption
from safecoll._torch import groups, pytree
from safecoll._torch.coalescing import queues
from safecoll._torch.compiler import run_uncompiled_after_graph_break
from safecoll._torch.dispatcher import dispatch_modes, is_jit_tracing, is_transforming
from safecoll._torch.groups import WORLD, c10d_names, registers_works, world
from safecoll._torch.operations import BARRIER, TRANSFERS, WITH_LISTS, Step


@dataclass(slots=True)
class Staged:
    """What a call off the fast path adds: all of its steps, its copies, and perhaps a transport."""

    steps: Sequence[Step]
    stage: Stage = NOTHING_STAGED
    transport: Transport | None = None


class Communicator:
    """One group's way to send the tensors of one device type.

    It never changes. When the settings or the checks do, a new one takes its place, so a call that
    has begun is not affected.
    """

    def __init__(self, group: Any, backend: Backend) -> None:
        self.revision = None if backend.is_resizable else settings.revision
        self.backend = backend
        self.size: int = group.size()
        self.rank: int = group.rank()
        self.group_ranks = groups.group_ranks(group)
        self.ledger = session.ledger_of(group, backend.device_type)
        self.transport = backend.transport(group, self.ledger)
        self.is_debugged = settings.checks == "debug" and self.ledger is not None
        # Those of the fast path, by op.
        self.safe_dtypes = NO_DTYPES if self.is_debugged else backend.native_dtypes
        if self.ledger and self.ledger.tracer:
            self.safe_dtypes = NO_DTYPES | {None: self.safe_dtypes[None]}

    def peer(self, global_rank: object, group_rank: object) -> int | None:
        """The group rank named by exactly one of the two; None if it needs a closer look."""
        if group_rank is None:
            if type(global_rank) is int and self.group_ranks:
                return self.group_ranks.get(global_rank)
        elif global_rank is None and type(group_rank) is int and 0 <= group_rank < self.size:
            return group_rank
        return None

    def partner(self, global_rank: object, group_rank: object, tag: object) -> int | None:
        """As `peer`, for a send or a receive."""
        if type(tag) is not int or not 0 <= tag <= MAX_TAG:
            return None
        peer = self.peer(global_rank, group_rank)
        return None if peer == self.rank else peer

    @run_uncompiled_after_graph_break
    def send(
        self,
        step: Step,
        subject: Form | Fingerprint | None,
        async_op: bool,
        staged: Staged | None = None,
        kept: Stage | None = None,
    ) -> Any:
        """Record one call, launch it, and wait or return its handle.

        `subject` is its fingerprint, or the form that gives it. None leaves that to the kernel.
        `kept` is for the handle of a call that is not staged.
        """
        ledger, handle = self.ledger, None
        works: list[Any] = []
        receipt = [0]
        try:
            if ledger is not None:
                ledger.is_attended = True
                if subject is not None:
                    ledger.record(subject, step, receipt, async_op)
            if staged is None:
                self.transport.launch(works, step, async_op)
                if async_op:
                    handle = self.handle(works, step, kept, receipt)
                elif works[0]:
                    works[0].wait()
            else:
                handle = self._finish_staged(works, receipt, staged, async_op)
        except Postponed as interruption:
            with contextlib.suppress(RuntimeError):
                self._finish_staged(works, receipt, staged or Staged([step]), async_op)
            raise interruption.error from interruption.error.__cause__
        except BaseException as error:
            if not (works and is_interruption(error)):
                self._undo(error, step, works, receipt)
                raise
            # It finishes, as in torch. The handler's error is the one to raise.
            with contextlib.suppress(RuntimeError):
                if async_op and staged is None:
                    self.handle(works, step, kept, receipt)
                else:
                    self._finish_staged(works, receipt, staged or Staged([step]), async_op)
            raise
        finally:
            if ledger is not None:
                ledger.is_attended = False
        if ledger is not None and ledger.error:  # An abort may have ended it as if with success.
            ledger.raise_error()
        if untold and step[0] is BARRIER and not async_op:  # What follows it may trust those calls.
            raise_untold()
        return handle

    def _finish_staged(
        self, works: list[Any], receipt: list[Any], staged: Staged, async_op: bool
    ) -> Any:
        """It takes up where an earlier attempt left off."""
        steps, stage, is_resumed = staged.steps, staged.stage, bool(works)
        stage.prepare()
        if self.ledger and not works:  # An abort may have ended a wait for the device.
            self.ledger.raise_error()
        launch = (staged.transport or self.transport).launch
        if async_op and steps[0][0] in WITH_LISTS and stage.must_copy_back:
            with self.backend.launching_aside(steps[0], stage):
                _launch_the_rest(launch, works, steps, async_op)
        else:
            _launch_the_rest(launch, works, steps, async_op)
        if async_op and any(works):
            return self.handle(works, steps[0], stage, receipt)
        for work in works:
            # A second wait for one of Gloo's transfers would hang.
            if work and not (is_resumed and steps[0][0] in TRANSFERS and work.is_completed()):
                work.wait()
        if self.backend.pending_copies and steps[0][0] not in TRANSFERS:
            finish_copies(self.backend.pending_copies)
        stage.copy_back()
        return None

    def _undo(self, error: BaseException, step: Step, works: list[Any], receipt: list[Any]) -> None:
        """Take back a call that was not sent, and raise the fault behind a failure, if any."""
        if ledger := self.ledger:
            if not (works or groups.is_connection_loss(error)):
                ledger.retract(receipt)
            is_unexplained = isinstance(error, RuntimeError) and "report" not in vars(error)
            if is_unexplained and not is_interruption(error):
                ledger.explain(error, step[3] if step[0] in TRANSFERS else None)

    def handle(
        self, works: Sequence[Any], step: Step, stage: Stage | None, receipt: Sequence[Any] = (0,)
    ) -> Any:
        handle = self.backend.handle(works, step, stage, (ledger := self.ledger) is not None)
        if ledger and isinstance(handle, Handle):
            handle.ledger, handle.issued = ledger, ledger.issued(step, receipt)
        if self.is_debugged:
            from safecoll._checks.record.in_flight import WatchedWork

            is_queued = ledger and ledger.device and step[0] not in TRANSFERS
            handle = WatchedWork(handle, stage, step[0].kind, ledger if is_queued else None)
        if registers_works():
            written = stage.results if stage and stage.results else pytree.tree_leaves(step[1][0])
            return RegisteredWork(handle, [each for each in written if isinstance(each, Tensor)])
        return handle


def _launch_the_rest(
    launch: Callable[[list[Any], Step, bool], None],
    works: list[Any],
    steps: Sequence[Step],
    async_op: bool,
) -> None:
    for step in steps[len(works) :]:
        if registers_works():  # `wait_tensor` must find the handle, and not the works in it.
            with groups.not_registering():
                launch(works, step, async_op)
        else:
            launch(works, step, async_op)


_communicators: dict[int, dict[str, Communicator]] = {}


def communicator_of(group: Any, device_type: str) -> Communicator:
    known = _communicators.get(id(group))
    if known is None:
        known = _communicators[id(group)] = {}
        weakref.finalize(group, _communicators.pop, id(group), None).atexit = False
    found = known.get(device_type)
    if found is None or found.revision is not settings.revision:
        backend = found.backend if found else _new_backend(group, device_type)
        found = known[device_type] = Communicator(group, backend)
    return found


def _new_backend(group: Any, device_type: str) -> Backend:
    name = groups.backend_name(group, device_type)
    return (Nccl if "nccl" in name else Gloo if name == "gloo" else Backend)(group, device_type)


def is_intercepted() -> bool:
    """Whether something on this thread has to see a call as one of torch's functions makes it."""
    is_traced = is_transforming() or is_jit_tracing() or dispatch_modes() > 0
    return is_traced or c10d_names[WORLD] is not world


@run_uncompiled_after_graph_break
def for_safe(group: Any, form: Form, op: str | None = None) -> Communicator | None:
    """None unless the backend can take such a tensor as it is, and reduce it with `op`."""
    if not form.is_safe or queues or c10d_names[WORLD] is not world or dispatch_modes():
        return None
    if group is None:
        group = world._default_pg
    try:
        found = _communicators[id(group)][form.device_type]
    except KeyError:
        if not groups.is_group(group):
            return None
        found = communicator_of(group, form.device_type)
    if found.revision is not settings.revision:
        found = communicator_of(group, form.device_type)
    if form.dtype not in found.safe_dtypes[op] or found.backend.pending_copies:
        return None
    return None if form.is_tracked and op == "AVG" and found.backend.averages_in_place else found


def finish_all_copies() -> None:
    for known in list(_communicators.values()):
        for communicator in list(known.values()):
            if copies := communicator.backend.pending_copies:
                finish_copies(copies)


def forget(group: Any) -> None:
    """Release what a destroyed group had, even if the program still holds the group."""
    _communicators.get(id(group), {}).clear()
    pending.forget_group(id(group))
    if session.current:
        session.current.forget(id(group))


def forget_all() -> None:
    for known in list(_communicators.values()):
        known.clear()
    pending.forget_all_groups()
