"""Holds a call back on the program's thread, until it is compared or a dispute over it is settled.

Under "warn" nothing here waits or raises, but for the last comparison as the checks end.
"""

import math
import threading
import time
from collections.abc import Callable, Sequence

from safecoll._checks import times
from safecoll._checks.exchange.evidence import Evidence
from safecoll._checks.mismatch import detector
from safecoll._checks.mismatch.answers import Finding, shortest_pause
from safecoll._checks.mismatch.budget import Budget, Hold, longest_hold
from safecoll._checks.mismatch.comparison import dispute_of
from safecoll._checks.mismatch.gate import Gate
from safecoll._checks.mismatch.window import conflicts_of_wildcards
from safecoll._checks.record import ahead
from safecoll._checks.record.call_log import CallLog
from safecoll._checks.record.events import Conflict, RecordedCall
from safecoll._checks.watchdog.inbox import Request, Restart
from safecoll._checks.watchdog.loop import Watchdog
from safecoll._core.settings import settings
from safecoll._core.signals import Postponed, is_interruption
from safecoll._faults import delivery
from safecoll._faults.alarm import unraised
from safecoll._faults.stop import Stop


class Precheck:
    """Makes the program's thread wait for a comparison, or for the watchdog's verdict."""

    def __init__(self, watchdog: Watchdog, find_restart: Callable[[], object] = object) -> None:
        self.inbox = watchdog.inbox
        self.monitor = watchdog.monitor
        self.registry = watchdog.monitor.registry
        self.channel = watchdog.monitor.channel
        self._find_restart = find_restart
        self.budget = Budget(self.monitor.pace, self.channel.store)
        self.gate = self._new_gate()

    def _new_gate(self) -> Gate:
        return Gate(self.channel, self.budget, self.monitor.departures.has_left)

    def find_restart(self, call_log: CallLog) -> None:
        if self.budget.is_paused("barriers"):
            self.channel.shm.refresh()
            return
        with self.budget.hold(call_log.traits.timeout):
            self._find_restart()

    def adopt(self, call_log: CallLog) -> None:
        """A report may have stopped the group before this rank used it."""
        with call_log.asking():
            self.registry.add(call_log)
            if self.monitor.verdicts.final_for(call_log.key):
                self._wait_for(Request(call_log))

    def start_afresh(self) -> None:
        """The channel now leads to other peers."""
        self.registry.start_afresh()
        self.gate = self._new_gate()
        self.inbox.post(Restart())

    # Asking the watchdog

    def raise_if_at_fault(self, request: Request) -> None:
        call_log = request.call_log
        if not call_log.error:
            with call_log.asking():
                self._wait_for(request)
        call_log.raise_error()
        if request.loss and not settings.only_warns:
            request.loss.raise_error()

    def _wait_for(self, request: Request) -> None:
        conflict = request.conflict
        if settings.only_warns:
            if conflict:
                request.conflict = conflict._replace(is_held_back=False)
            self.inbox.post(request)
            return
        self.inbox.post(request)
        slowness = 2 * (self.monitor.pace.poll_seconds - times.SHORTEST_PERIOD)
        is_settled = request.is_settled.wait(times.STUCK_WATCHDOG + slowness)
        if not is_settled and conflict and conflict.is_certain:
            _stop_without_the_watchdog(request.call_log, conflict)

    def pair_wildcards(self, call_log: CallLog) -> None:
        """Raise if a receive from any rank has ended, and differs from the send that it took."""
        for conflict in conflicts_of_wildcards(call_log, self.channel.warnings):
            self.raise_if_at_fault(Request(call_log, conflict))

    # Going through the gate

    def check_new_call(self, call_log: CallLog, p2p: RecordedCall | None, may_wait: bool) -> None:
        """Compare its latest collective, or the p2p call."""
        group = self.registry.get(call_log.key)
        if group:
            check = lambda hold: self.gate.check_new_call(hold, group, p2p)  # noqa: E731
            self._hold(call_log, check, may_wait)

    def check_strictly(self, call_log: CallLog, call: RecordedCall) -> None:
        """Under "strict", compare a call with no wait for a peer, and outside the budget."""
        group = self.registry.get(call_log.key)
        if group and (call_log.is_compared or call.route):
            finding = self._finding_of(lambda: self.gate.check_strictly(group, call))
            if finding:
                conflict = finding.conflict._replace(
                    is_held_back=finding.conflict.number == call.number
                )
                self.raise_if_at_fault(Request(call_log, conflict))

    def announce_wildcards(self, call_log: CallLog) -> None:
        """Other hosts' senders must not wait to see a receive that names its sender only later."""
        group = self.registry.get(call_log.key)
        if group and self.channel.spans_hosts:
            self._hold(call_log, lambda _: self.gate.post(group))

    def check_barrier(self, call_log: CallLog, is_new: bool) -> None:
        """Compare the calls before its latest, which is a barrier."""
        groups = self.registry.live_groups
        for group in groups:
            if group.call_log.p2p_log:
                self.pair_wildcards(group.call_log)
        own = self.registry.get(call_log.key)
        if own:
            self._hold(call_log, lambda hold: self.gate.check_barrier(hold, own, groups, is_new))

    def is_ahead_of_a_peer(self, barrier: CallLog, may_wait: bool) -> bool:
        call_logs = [group.call_log for group in self.registry.live_groups]
        may_wait = may_wait and not settings.only_warns
        return ahead.is_ahead_of_a_peer(barrier, call_logs, self.channel.shm, may_wait)

    def check_before_destroying(self, call_logs: Sequence[CallLog]) -> None:
        """A group other than the default one is ending. What is found is for `raise_unraised`."""
        self._settle_wildcards(call_logs)
        if self.budget.is_paused("barriers"):
            return
        with self.budget.hold(_shortest_timeout(call_logs)) as hold:
            finding = self._compare_last_calls(hold, call_logs)
        self._settle(finding)

    def check_at_the_end(self) -> None:
        """Compare the last calls. Nothing can follow, so it is done even with no budget."""
        call_logs = self.registry.call_logs
        self._settle_wildcards(call_logs)
        seconds = longest_hold(_shortest_timeout(call_logs))
        deadline = time.monotonic() + seconds
        with self.channel.store.until(deadline):
            finding = self._compare_last_calls(Hold(patience=seconds), call_logs)
            if not finding:
                self._wait_for_all_to_check(deadline)
        self._settle(finding)

    def _compare_last_calls(self, hold: Hold, call_logs: Sequence[CallLog]) -> Finding | None:
        # Torch's own `destroy_process_group` may have retired some of them a moment ago.
        groups = [group for group in self.registry.groups if group.call_log in call_logs]
        hold.patience = min(hold.patience, self.monitor.pace.answer_seconds)
        return self._finding_of(lambda: self.gate.check_last_calls(hold, groups))

    def _settle_wildcards(self, call_logs: Sequence[CallLog]) -> None:
        for call_log in call_logs:
            for conflict in conflicts_of_wildcards(call_log, self.channel.warnings):
                self._wait_for(Request(call_log, conflict))

    def _settle(self, finding: Finding | None) -> None:
        if finding:
            self._wait_for(Request(finding.call_log, finding.conflict))

    def _wait_for_all_to_check(self, deadline: float) -> None:
        """A fault shows only between some ranks. They get a moment to find it before this goes."""
        if not (self.channel.spans_hosts and self.channel.shm.latest_key):
            return
        store = self.channel.store
        size = self.channel.size
        deadline = min(deadline, time.monotonic() + self.monitor.pace.answer_seconds)
        pause = max(0.001, shortest_pause(size))
        checked = store.request("add", f"{store.prefix}checked", 1)
        while checked and checked < size and not unraised and time.monotonic() + pause <= deadline:
            time.sleep(pause)
            pause *= 1.5
            checked = store.request("add", f"{store.prefix}checked", 0)

    def _hold(
        self, calling: CallLog, check: Callable[[Hold], Finding | None], may_wait: bool = True
    ) -> None:
        if settings.only_warns:
            return
        try:
            self.registry.is_holding_a_call = True
            with self.budget.hold(calling.traits.timeout) as hold:
                if not may_wait:
                    hold.patience = 0
                finding = self._finding_of(lambda: check(hold))
        except BaseException as error:
            raise Postponed(error) from None
        finally:
            self.registry.is_holding_a_call = False
        if finding:
            call_log, conflict = finding
            is_latest = bool(conflict.p2p) or conflict.number == call_log.count
            conflict = conflict._replace(is_held_back=call_log is calling and is_latest)
            self.raise_if_at_fault(Request(call_log, conflict))

    def _finding_of(self, check: Callable[[], Finding | None]) -> Finding | None:
        """Run a comparison. An error in it is logged, unless a signal handler raised it."""
        try:
            return check()
        except Exception as error:
            if is_interruption(error):
                raise
            self.channel.warn_of(error, "comparison of calls before they are sent")
            return None


def _shortest_timeout(call_logs: Sequence[CallLog]) -> float:
    return min((each.traits.timeout for each in call_logs), default=math.inf)


def _stop_without_the_watchdog(call_log: CallLog, conflict: Conflict) -> None:
    """Stop the job without the watchdog, which is not responding, as in a stuck log handler.

    The peer's call was read from shared memory, and that is proof enough.
    """
    dispute = dispute_of(call_log, conflict)
    evidence = Evidence({}, {})
    report = dispute and detector.detect(dispute, evidence)
    if report and report.is_fatal:
        report = evidence.completed(report)
        delivery.hand_over(report)
        Stop([call_log], report, threading.Event()).start()
