"""The checks as one group's `Observer`: each call is recorded, and compared before it is sent."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence
from threading import get_ident
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch import Tensor

from safecoll._checks import announcement, times
from safecoll._checks.mismatch.window import conflict_of_pair
from safecoll._checks.precheck import Precheck
from safecoll._checks.record import fingerprint
from safecoll._checks.record.blocking import callers
from safecoll._checks.record.call_log import CallLog
from safecoll._checks.record.events import (
    ANY_RANK,
    Conflict,
    Event,
    PeerCall,
    Receipt,
    RecordedCall,
    Route,
)
from safecoll._checks.record.fingerprint import Fingerprint, as_users_see_it
from safecoll._checks.watchdog import this_rank
from safecoll._checks.watchdog.inbox import Request
from safecoll._checks.watchdog.registry import Listener
from safecoll._checks.watchdog.waits import broken_call
from safecoll._core.buffers.specs import TensorSpec
from safecoll._core.buffers.staging import Stage, StagePlan
from safecoll._core.buffers.work import SafeWork
from safecoll._core.observer import Description
from safecoll._core.settings import STRICT_LEVELS, settings
from safecoll._core.signals import is_interruption
from safecoll._faults import site
from safecoll._faults.alarm import Alarm, raise_unraised, unraised
from safecoll._faults.ranges import to_ranges
from safecoll._torch import failures, observing, sharding
from safecoll._torch import operations as ops
from safecoll._torch.operations import Step

if TYPE_CHECKING:
    from safecoll._nccl.overdue import Account


_MAX_FAMILIAR = 4096


class GroupObserver:
    """Records one group's calls, and compares each before it is sent.

    It runs on the program's threads, apart from the two methods for the deadline.
    """

    def __init__(self, call_log: CallLog, precheck: Precheck) -> None:
        self.call_log = call_log
        self.alarm: Alarm = call_log
        self._precheck = precheck
        self.registry = precheck.registry
        self._events = call_log.history.by_key
        # Each kind of call that has followed another, and the kinds of the latest calls.
        self._familiar: set[tuple[object, ...]] = set()
        self._latest_kind = 0
        self._latest_kinds: dict[Route, int] = {}
        # What the deadline's thread has asked of the watchdog, and when.
        self._failure: tuple[Request, float] | None = None

    @property
    def wants_stages(self) -> bool:
        return self._stager is not None

    @property
    def _stager(self) -> Listener | None:
        return next(
            (each for each in self.registry.listeners.values() if each.wants_stages()), None
        )

    @property
    def follows_every_wait(self) -> bool:
        return bool(self.wait_listeners)

    @property
    def wait_listeners(self) -> list[Listener]:
        if not (self.registry.listeners and self.call_log.progress):
            return []
        return [each for each in self.registry.listeners.values() if each.follows_every_wait()]

    def before(
        self, step: Step, subject: TensorSpec | Description, async_op: bool, caller: FrameType
    ) -> None:
        if not isinstance(subject, TensorSpec):
            self._before_described(step, subject, async_op)
            return
        key = site.key_of(caller.f_back), step.operation, step.op, step.root, subject
        event = self._events.get(key) or self._learn(key, fingerprint.of_safe(step, subject))
        tag = step.tag if event.size_code else 0
        self._record(event, step, async_op, tag, subject.device_index, step.buffers[-1])

    def _before_described(self, step: Step, call: Description, async_op: bool) -> None:
        found = fingerprint.of_description(call, len(self.call_log.members))
        tag = step.tag if found.is_p2p else 0
        gpu = call.tensors[0].device.index if call.tensors else None
        self.record(found, step, async_op, tag, gpu, list(call.inputs or call.tensors))

    def record(
        self,
        call: Fingerprint,
        receipt: Receipt | Step,
        async_op: bool = True,
        tag: int = 0,
        gpu: int | None = None,
        inputs: object = None,
    ) -> None:
        """Count a call that is about to be sent. Raises if a peer's is known to differ."""
        key = site.key_of(sys._getframe(1)), call
        event = self._events.get(key) or self._learn(key, call)
        self._record(event, receipt, async_op, tag, gpu, inputs)

    def _learn(self, key: tuple[Any, ...], call: Fingerprint) -> Event:
        if self.call_log.progress:
            self.call_log.progress.look_at_gpus()
        return self.call_log.learn(key, call)

    def _record(
        self,
        event: Event,
        receipt: Receipt | Step,
        async_op: bool,
        tag: int,
        gpu: int | None,
        inputs: object,
    ) -> None:
        call_log = self.call_log
        if call_log.error or unraised:
            call_log.raise_error()
            raise_unraised()
        if event.origin.site.may_be_replayed:
            call_log.add_replayable(event)
            return
        if event.origin.is_fsdps:
            event = self._with_its_module(event)
        callers.add(get_ident())
        if call_log.device:
            if observing.estimating and get_ident() in observing.estimating:
                return
            # Asking takes two calls into CUDA, and a default stream cannot capture.
            if not call_log.device.is_on_default_stream(gpu) and call_log.device.is_capturing():
                call_log.add_replayable(event)
                return
        if event.size_code:
            self._record_p2p(event, tag, receipt, async_op, gpu)
        else:
            if call_log.count < 2:  # Once a call has finished, every rank has started its checks.
                self._precheck.find_restart(call_log)
            if call_log.add(event, receipt, not async_op, gpu):
                self._compare_neighbours(receipt.call_id, event, async_op)
            if event.needs_more or not call_log.is_on_one_host:
                self._compare_through_the_store(receipt.call_id, event, async_op)
        if call_log.is_disputed or call_log.error:
            self._precheck.raise_if_at_fault(Request(call_log))
        if self.registry.listeners:
            for listener in self.registry.listeners.values():
                listener.on_call(call_log, event, async_op, inputs)

    def _with_its_module(self, event: Event) -> Event:
        """Modules of one size make calls that are alike, from one line."""
        unit = sharding.unit_at_work()
        if unit is None:
            return event
        key = event, unit
        return self._events.get(key) or self.call_log.learn(
            key, fingerprint.for_module(event.fingerprint, unit)
        )

    # Collectives

    def _compare_neighbours(self, number: int, event: Event, async_op: bool) -> None:
        call_log = self.call_log
        for index, theirs in call_log.calls_of_neighbours(number, event):
            differs = fingerprint.difference(
                event.fingerprint, call_log.index, theirs.fingerprint, index
            )
            if differs and call_log.is_compared:
                peer = call_log.members[index]
                conflict = Conflict(number, peer, theirs, is_certain=True, is_held_back=True)
                self._precheck.raise_if_at_fault(Request(call_log, conflict))
        if call_log.unread == number:
            self._precheck.check_new_call(call_log, None, may_wait=not async_op)

    def _compare_through_the_store(self, number: int, event: Event, async_op: bool) -> None:
        previous = self._latest_kind
        self._latest_kind = event.kind
        is_strict = settings.checks in STRICT_LEVELS
        if event.familiar_after == previous and not is_strict:
            return
        call_log = self.call_log
        is_abridged = event.brief is not event.encoded
        is_barrier = event.needs_more and not is_abridged
        is_unseen = is_abridged or not call_log.is_on_one_host
        if event.balance is not None:
            call_log.latest_with_splits = number
        is_new = False
        if is_unseen and is_strict:
            self._precheck.check_strictly(call_log, RecordedCall(call_log.key, event, number))
        if is_unseen:
            is_new = self._is_new(previous, event.kind)
            if not event.needs_more and event.balance is None:
                event.familiar_after = previous
        if is_barrier and not async_op:
            self._precheck.check_barrier(call_log, is_new)
        elif is_new:
            is_blocking = not async_op or event.origin.is_ddps_own
            self._precheck.check_new_call(call_log, None, may_wait=is_blocking)

    def _is_new(self, *succession: object) -> bool:
        """Whether a kind of call has never followed the one before it."""
        if succession in self._familiar:
            return False
        if len(self._familiar) >= _MAX_FAMILIAR:
            self._familiar.clear()
            self._latest_kinds.clear()
        self._familiar.add(succession)
        return True

    # Sends and receives

    def _record_p2p(
        self, event: Event, tag: int, receipt: Receipt | Step, async_op: bool, gpu: int | None
    ) -> None:
        call_log = self.call_log
        if call_log.p2p_log and call_log.p2p_log.wildcards:
            self._precheck.pair_wildcards(call_log)
        theirs = call_log.add_p2p(event, tag, receipt, not async_op, gpu)
        if theirs:
            self._pair(receipt.call_id, theirs)
        if not call_log.is_on_one_host:
            self._pair_through_the_store(receipt.call_id, async_op)

    def _pair(self, ours: RecordedCall, theirs: PeerCall) -> None:
        """Raise if the other half of a p2p call proves to differ."""
        call_log = self.call_log
        assert call_log.p2p_log
        earlier = call_log.p2p_log.earlier_tags(ours)
        conflict = conflict_of_pair(
            call_log, ours, theirs, earlier, self._precheck.channel.warnings
        )
        if conflict:
            conflict = conflict._replace(is_certain=True, is_held_back=True)
            self._precheck.raise_if_at_fault(Request(call_log, conflict))

    def _pair_through_the_store(self, ours: RecordedCall, async_op: bool) -> None:
        call_log = self.call_log
        route = ours.route
        assert route
        if route.peer == ANY_RANK and self._is_new(ANY_RANK):
            self._precheck.announce_wildcards(call_log)
        if not ours.number or call_log.members[route.peer] in self._precheck.channel.shm.peers:
            return
        if settings.checks in STRICT_LEVELS:
            self._precheck.check_strictly(call_log, ours)
            return
        previous = self._latest_kinds.get(route)
        self._latest_kinds[route] = ours.event.kind
        if self._is_new(route, previous, ours.event.kind):
            # A route's first p2p call is new at both of its ends, so the later one will see it.
            self._precheck.check_new_call(call_log, ours, may_wait=not async_op and ours.number > 1)

    # The rest of a call

    def through_dispatcher(
        self, group: Any, unseen: Description | None, works: list[Any], launch: Callable[[], object]
    ) -> None:
        found = None
        if unseen:
            found = fingerprint.of_description(unseen, len(self.call_log.members))
        announcement.around(group, found, works, launch)

    def failed(self, step: Step, error: BaseException, was_sent: bool) -> None:
        if not (was_sent or failures.is_connection_loss(error)):
            self.call_log.retract(step.call_id)
        is_unexplained = isinstance(error, RuntimeError) and "report" not in vars(error)
        if is_unexplained and not is_interruption(error):
            self._explain(error, step.root if step.operation in ops.P2P else None)

    def new_stage(self, plan: StagePlan, tensors: Sequence[Tensor], async_op: bool) -> Stage:
        return (self._stager or Listener()).new_stage(plan, tensors, async_op, self.call_log)

    def handed_out(self, work: Any, step: Step, stage: Stage | None) -> Any:
        if isinstance(work, SafeWork):
            work.observer = self
            work.call_id = self._recorded_call(step)
        stager = self._stager if self.registry.listeners else None
        if not stager:
            return work

        is_queued = self.call_log.device and step.operation not in ops.P2P
        queue = self.call_log if is_queued else None
        return stager.wrap_work(work, stage, step.operation.kind, queue)

    def _recorded_call(self, step: Step) -> RecordedCall | None:
        """Find the record of a call that was just sent. If it has no id, the kernel recorded it."""
        call_log = self.call_log
        if isinstance(step.call_id, RecordedCall):
            return step.call_id
        if step.operation not in ops.P2P:
            return call_log.recorded_call(step.call_id or call_log.count)
        if not call_log.p2p_log:
            return None
        return call_log.p2p_log.latest(step.operation is ops.SEND, step.root, step.tag)

    def before_wait(self, call_id: RecordedCall | None) -> None:
        progress = self.call_log.progress
        if progress and call_id and call_id.route:
            progress.note_wait(call_id)
            return
        for listener in self.wait_listeners:
            listener.before_wait()

    def after_wait(self) -> None:
        call_log = self.call_log
        is_marked = False
        for listener in self.wait_listeners:
            is_marked |= listener.after_wait()
        if call_log.p2p_log:
            if call_log.progress and not is_marked:
                call_log.progress.note_wait(None)
            if call_log.p2p_log.wildcards:
                self._precheck.pair_wildcards(call_log)

    def wait_failed(self, call_id: RecordedCall | None, error: BaseException) -> None:
        self._explain(error, call_id.peer if call_id else None)

    def _explain(self, failure: BaseException, peer: int | None) -> None:
        """A call failed, perhaps for the group rank `peer`. Raise the fault behind that, if any."""
        call_log = self.call_log
        has_timed_out = failures.is_timeout(failure)
        broken = None
        if not call_log.error and (has_timed_out or failures.is_connection_loss(failure)):
            raise_unraised()  # The peer may have left because of that.
            peers = call_log.ranges if peer is None else to_ranges([call_log.members[peer]])
            broken = broken_call(call_log, peers)
        self._precheck.raise_if_at_fault(Request(call_log, None, broken, has_timed_out))

    def is_ahead_of_a_peer(self, may_wait: bool) -> bool:
        if self.registry.progress:
            self.registry.progress.look_at_gpus()
        return self._precheck.is_ahead_of_a_peer(self.call_log, may_wait)

    # For the deadline of direct calls

    def is_explaining_a_failure(self) -> bool:
        call_log = self.call_log
        if call_log.error:
            return False
        if self._failure is None:
            request = Request(call_log, broken=broken_call(call_log, call_log.ranges))
            self._failure = request, time.monotonic()
            self._precheck.inbox.post(request)
        request, asked_at = self._failure
        is_open = not request.is_settled.is_set() or request.loss is not None
        return is_open and time.monotonic() - asked_at < times.EXPLAINING_A_FAILURE

    def account_of(self, kind: str, call_id: Any) -> Account:
        from safecoll._nccl.overdue import Account, Peer

        call_log = self.call_log
        own = this_rank.info(self._precheck.monitor, call_log)
        event = call_log.event_at(call_id or 0)
        if not (event and event.fingerprint.call == kind):
            return Account(kind, own=own)
        peers = {}
        for rank in call_log.members:
            life = self._precheck.channel.shm.state_of(rank)
            if life:
                peers[rank] = Peer(call_log.call_in_shm(rank, call_id) is not None, life)
        call = as_users_see_it(event.fingerprint, call_log.members)
        return Account(str(call), str(event.site), call_id, own, peers)
