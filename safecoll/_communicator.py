"""A group's backend, transport and ledger. This is the only code that sends."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from safecoll._backends.backend import NO_DTYPES, Backend
from safecoll._backends.gloo import Gloo
from safecoll._backends.nccl import Nccl
from safecoll._backends.transport import Transport
from safecoll._buffers.layout import PLAIN_TYPES, is_tracked
from safecoll._buffers.staging import Stage
from safecoll._buffers.work import Handle, RegisteredWork, finish_copies
from safecoll._checks.monitor import session
from safecoll._checks.record.fingerprint import Fingerprint
from safecoll._config import settings
from safecoll._errors import is_interruption
from safecoll._torch import groups, pytree
from safecoll._torch.coalescing import queues
from safecoll._torch.dispatcher import dispatch_modes, has_torch_function, is_transforming
from safecoll._torch.groups import WORLD, c10d_names, registers_works, world
from safecoll._torch.operations import TRANSFERS, Step

_AS_USUAL = contextlib.nullcontext()


class Staged(NamedTuple):
    """What a call off the fast path adds: all of its steps, its copies, and perhaps a transport."""

    steps: Sequence[Step]
    stage: Stage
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

    def send(
        self,
        step: Step,
        subject: Tensor | Fingerprint | None,
        async_op: bool,
        staged: Staged | None = None,
    ) -> Any:
        """Record one call, launch it, and wait or return its handle.

        `subject` is its fingerprint, or the tensor that gives it. None leaves that to the kernel.
        """
        ledger, handle = self.ledger, None
        works: list[Any] = []
        try:
            if ledger is not None:
                ledger.is_attended, receipt = True, [0]
                if subject is not None:
                    ledger.record(subject, step, receipt, async_op)
            if staged is None:
                self.transport.launch(works, step, async_op)
                if async_op:
                    handle = self.handle(works, step, None)
                elif works[0]:
                    works[0].wait()
            else:
                handle = self._finish_staged(works, staged, async_op)
        except BaseException as error:
            self._undo(error, step, works, receipt if ledger else [], staged, async_op)
            raise
        if ledger is not None:
            ledger.is_attended = False
            if ledger.error:  # An abort may have ended the call as if it had succeeded.
                ledger.raise_error()
        return handle

    def _finish_staged(self, works: list[Any], staged: Staged, async_op: bool) -> Any:
        """It takes up where an earlier attempt left off."""
        (steps, stage, transport), is_resumed = staged, bool(works)
        stage.prepare()
        if self.ledger and not works:  # An abort may have ended a wait for the device.
            self.ledger.raise_error()
        # `wait_tensor` must find the handle, and not the works inside it.
        with groups.not_registering() if registers_works() else _AS_USUAL:
            for step in steps[len(works) :]:
                (transport or self.transport).launch(works, step, async_op)
        if async_op and any(works):
            return self.handle(works, steps[0], stage)
        for work in filter(None, works):
            # A second wait for one of Gloo's transfers would hang.
            if not (steps[0][0] in TRANSFERS and is_resumed and work.is_completed()):
                work.wait()
        if self.backend.pending_copies and steps[0][0] not in TRANSFERS:
            finish_copies(self.backend.pending_copies)
        stage.copy_back()
        return None

    def _undo(
        self,
        error: BaseException,
        step: Step,
        works: list[Any],
        receipt: list[Any],
        staged: Staged | None,
        async_op: bool,
    ) -> None:
        """Take back a call that was not sent. One that a signal cut into finishes, as in torch."""
        ledger = self.ledger
        try:
            if ledger and not (works or groups.is_connection_loss(error)):
                ledger.retract(receipt)
            if not is_interruption(error):
                if ledger and isinstance(error, RuntimeError) and "report" not in vars(error):
                    ledger.explain(error, step[3] if step[0] in TRANSFERS else None)
            elif works and staged:
                with contextlib.suppress(RuntimeError):  # The handler's is the one to raise.
                    self._finish_staged(works, staged, async_op)
        finally:
            if ledger:
                ledger.is_attended = False

    def handle(self, works: Sequence[Any], step: Step, stage: Stage | None) -> Any:
        handle = self.backend.handle(works, step, stage, self.ledger is not None)
        if self.ledger and isinstance(handle, Handle):
            handle.ledger, handle.issued = self.ledger, self.ledger.latest(step)
        if self.is_debugged:
            from safecoll._checks.record.in_flight import WatchedWork

            is_queued = self.ledger and self.ledger.device and step[0] not in TRANSFERS
            handle = WatchedWork(handle, stage, step[0].kind, self.ledger if is_queued else None)
        if registers_works():
            written = stage.results if stage and stage.results else pytree.tree_leaves(step[1][0])
            return RegisteredWork(handle, [each for each in written if isinstance(each, Tensor)])
        return handle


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
    return c10d_names[WORLD] is not world or is_transforming() or bool(dispatch_modes())


def for_safe_tensor(
    group: Any, tensor: Any, op: str | None = None, any_strides: bool = False
) -> Communicator | None:
    """None unless the backend can take `tensor`, and reduce into it with `op`, with no help.

    Every fast path starts here, with cold caches, where each look at a tensor costs 0.5 µs.
    """
    if type(tensor) not in PLAIN_TYPES or has_torch_function(tensor):
        return None
    try:
        if not (any_strides or tensor.is_contiguous()) or tensor.is_neg():
            return None
    except RuntimeError:  # Compressed sparse tensors cannot answer.
        return None
    if queues or c10d_names[WORLD] is not world or is_transforming() or dispatch_modes():
        return None
    if group is None:
        group = world._default_pg
    if tensor.is_cuda:
        device_type = "cuda"
    elif tensor.is_mkldnn:
        return None
    else:
        device_type = "cpu" if tensor.is_cpu else tensor.device.type
    try:
        found = _communicators[id(group)][device_type]
    except KeyError:
        if not groups.is_group(group):
            return None
        found = communicator_of(group, device_type)
    if found.revision is not settings.revision:
        found = communicator_of(group, device_type)
    backend = found.backend
    # No native dtype is complex, so there is no conj bit to test.
    if tensor.dtype not in found.safe_dtypes[op] or backend.pending_copies:
        return None
    return None if op == "AVG" and backend.averages_in_place and is_tracked(tensor) else found


def finish_all_copies() -> None:
    for known in list(_communicators.values()):
        for communicator in list(known.values()):
            if copies := communicator.backend.pending_copies:
                finish_copies(copies)


def forget(group: Any) -> None:
    """Release what a destroyed group had, even if the program still holds the group."""
    _communicators.get(id(group), {}).clear()
    if session.current:
        session.current.forget(id(group))


def forget_all() -> None:
    for known in list(_communicators.values()):
        known.clear()
