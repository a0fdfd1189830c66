"""Exchanges windows of calls with other ranks, and settles the conflicts that anyone finds."""

from __future__ import annotations

from typing_extensions import override

from safecoll._checks import times
from safecoll._checks.exchange.evidence import Dispute, Evidence, Silence, Statement
from safecoll._checks.exchange.messages import BadMessage, Inquiry, Verdict
from safecoll._checks.mismatch import detector
from safecoll._checks.mismatch.comparison import Comparison, dispute_of
from safecoll._checks.record.call_log import CallLog
from safecoll._checks.record.events import Conflict
from safecoll._checks.record.fingerprint import difference
from safecoll._checks.watchdog.check import Answers, Check, Tick
from safecoll._checks.watchdog.inbox import Request
from safecoll._checks.watchdog.monitor import Monitor
from safecoll._core.settings import settings
from safecoll._faults import delivery
from safecoll._faults.report import Report


class MismatchCheck(Check):
    """Compares this rank's calls with its peers', and reports those that differ.

    It alone sets a call log's `is_disputed`.
    """

    def __init__(self, monitor: Monitor) -> None:
        super().__init__(monitor)
        # Those that have yet to get a verdict.
        self._conflicts: dict[CallLog, Conflict] = {}
        # That of the current inquiry.
        self._in_question: CallLog | None = None
        # The keys of the groups whose calls cannot be counted.
        self._uncounted: set[str] = set()
        self._calls_when_cut_off: int | None = None

    @override
    def look(self, tick: Tick) -> None:
        shared = []
        for group in self.monitor.registry.groups:
            if group.call_log.key in self._uncounted:
                group.call_log.is_compared = False
            if group.call_log.is_compared and len(group.call_log.members) > 1:
                shared.append(group)
        if not tick.may_use_the_store:
            return
        for group in shared:
            self._note(group.call_log, self._exchange(group, tick.is_hurried))
        self._warn_if_cut_off([group.call_log for group in shared])

    def _exchange(self, group: Comparison, is_hurried: bool) -> Conflict | None:
        call_log = group.call_log
        pace = self.monitor.pace
        publishes, reads = pace.turns(call_log.key, call_log.index, len(call_log.members))
        if publishes or is_hurried or (pace.publishes_at_a_pause and group.has_paused()):
            group.publish()
        if call_log.is_disputed:
            return None
        is_turn = reads or is_hurried
        conflict = self._conflict_with_the_dead(call_log)
        if is_turn and not conflict:
            conflict = group.find_conflict(both_ways=not pace.is_slowed)
        return conflict or group.sum_splits(is_turn)

    def _conflict_with_the_dead(self, call_log: CallLog) -> Conflict | None:
        """Under "warn" a rank sends a call that it knows to differ, and Gloo may abort it."""
        ours = None
        if settings.only_warns:
            ours = call_log.issued_at(call_log.count)
        if ours is None:
            return None
        ranks = set(self.monitor.departures.known)
        if self.monitor.is_leaving:  # It may still be dying.
            ranks.update(self.monitor.channel.board.peers)
        for rank in ranks:
            theirs = call_log.call_on_the_board(rank, ours.number)
            if theirs and difference(
                ours.call, call_log.index, theirs.fingerprint, call_log.members.index(rank)
            ):
                return Conflict(ours.number, rank, theirs, is_certain=True)
        return None

    def _warn_if_cut_off(self, call_logs: list[CallLog]) -> None:
        """A store that has gone matters only if calls go on: its rank may simply have finished."""
        channel = self.monitor.channel
        calls = sum(each.count for each in call_logs if not each.is_on_one_host)
        if not channel.store.failure:
            self._calls_when_cut_off = None
        elif self._calls_when_cut_off is None:
            self._calls_when_cut_off = calls
        elif calls > self._calls_when_cut_off:
            channel.warn_of_the_store()

    @override
    def hear(self, request: Request) -> None:
        self._note(request.call_log, request.conflict)

    def _note(self, call_log: CallLog, conflict: Conflict | None) -> None:
        if conflict:
            self._conflicts.setdefault(call_log, conflict)
            self._update_flag(call_log)

    def _drop(self, call_log: CallLog) -> None:
        self._conflicts.pop(call_log, None)
        self._update_flag(call_log)

    def _update_flag(self, call_log: CallLog) -> None:
        call_log.is_disputed = call_log in self._conflicts or call_log is self._in_question

    @override
    def is_looking_into(self, call_log: CallLog) -> bool:
        return call_log.is_disputed

    @override
    def is_busy(self) -> bool:
        return bool(self._conflicts)

    @override
    def start_afresh(self) -> None:
        before = self._in_question
        self._in_question = None
        if before:
            self._update_flag(before)

    @override
    def release_callers(self) -> None:
        self.start_afresh()
        for call_log in list(self._conflicts):
            self._drop(call_log)

    @override
    def suspect(self, now: float) -> Inquiry | None:
        for call_log, conflict in list(self._conflicts.items()):
            dispute = dispute_of(call_log, conflict)
            if dispute:
                return Inquiry(self.monitor.rank, dispute.members, dispute=dispute)
            self._drop(call_log)  # Its call has been taken back or forgotten since.
        return None

    @override
    def statement(self, inquiry: Inquiry, now: float) -> Statement:
        dispute = _dispute_in(inquiry)
        group = self.monitor.registry.get(dispute.key)
        call_log = group.call_log if group else None
        if call_log and (not dispute.route or self.monitor.rank in dispute.calls):
            self._in_question = call_log
            self._update_flag(call_log)
        return self.monitor.status.of_dispute(dispute, call_log)

    @override
    def speaks_again(self, inquiry: Inquiry, said: Statement) -> bool:
        """A rank may yet get to the call, and a party may take its own back."""
        return not said.call or self.monitor.rank in _dispute_in(inquiry).calls

    @override
    def is_ripe(self, inquiry: Inquiry, answers: Answers) -> bool:
        dispute = _dispute_in(inquiry)
        if dispute.is_of_a_sum:  # Every rank has made the call, and any two may be the ones.
            return answers.is_complete
        parties = [answers.statements.get(rank) for rank in dispute.calls]
        is_confirmed = all(each and each.call for each in parties)
        if is_confirmed and (dispute.route or answers.waited > times.MAJORITY):
            return True
        if not answers.is_complete:
            return False
        if all(each.call for each in answers.statements.values()):
            return True
        is_clear = detector.has_a_majority(answers.statements) or not is_confirmed
        return is_clear and answers.waited > times.ARRIVAL

    @override
    def of_silent_rank(self, inquiry: Inquiry, rank: int, may_ask: bool) -> Silence:
        silence = super().of_silent_rank(inquiry, rank, may_ask)
        dispute = _dispute_in(inquiry)
        group = self.monitor.registry.get(dispute.key)
        if not group:
            return silence
        has_left = may_ask and silence.departure is not None and not silence.is_unchecked
        return silence._replace(call=group.call_of(rank, dispute, has_left))

    @override
    def judge(self, inquiry: Inquiry, evidence: Evidence) -> Verdict:
        return Verdict(self.monitor.rank, detector.detect(_dispute_in(inquiry), evidence))

    @override
    def conclude(self, now: float, inquiry: Inquiry, verdict: Verdict) -> None:
        dispute = _dispute_in(inquiry)
        group = self.monitor.registry.get(dispute.key)
        report = verdict.report
        try:
            if report and not report.is_fatal:
                is_news = (
                    self._stop_comparing(dispute, report) and verdict.author == self.monitor.rank
                )
            else:  # A member that has yet to use the group gets no error, so it logs the report.
                is_news = self.monitor.act_on(now, verdict)
        finally:
            self._in_question = None
            if group:
                self._drop(group.call_log)
        if report and is_news:
            delivery.announce(report)

    def _stop_comparing(self, dispute: Dispute, report: Report) -> bool:
        """After a report that the ranks could not be compared. Returns whether that is news."""
        group = self.monitor.registry.get(dispute.key)
        if report.kind == detector.UNCOUNTED:
            is_news = dispute.key not in self._uncounted
            self._uncounted.add(dispute.key)
            if group:
                group.call_log.is_compared = False
            return is_news
        if not group:
            return False
        if not dispute.route:
            return group.distrust(dispute.accused)
        if group.call_log.transfers:
            group.call_log.transfers.stop_pairing()
        return True


def _dispute_in(inquiry: Inquiry) -> Dispute:
    if inquiry.dispute is None:
        raise BadMessage("the inquiry has no dispute")
    return inquiry.dispute
