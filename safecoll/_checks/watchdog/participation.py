"""This rank's part in one inquiry: it gives its snapshot, and reads or writes the verdict."""

import math
import time

from safecoll._checks import times
from safecoll._checks.exchange.evidence import Evidence, Inquiry, Silence, Snapshot, Verdict
from safecoll._checks.exchange.inquiries import Inquiries
from safecoll._checks.watchdog import this_rank
from safecoll._checks.watchdog.check import Check, Heard
from safecoll._checks.watchdog.monitor import Monitor
from safecoll._faults.ranges import from_ranges

_MAX_LOOKUPS = 16


class Participation:
    """One inquiry, which its opener judges, or any other rank if the opener has died."""

    def __init__(
        self, monitor: Monitor, inquiries: Inquiries, inquiry: Inquiry, check: Check
    ) -> None:
        self.inquiry = inquiry
        self.check = check
        self.began_at = monitor.now
        # What the verdict rests on, if this rank has judged.
        self.evidence: Evidence | None = None
        self._monitor = monitor
        self._inquiries = inquiries
        self._next_look = monitor.now
        self._snapshot: Snapshot | None = None

    def step(self) -> Verdict | None:
        """Return the verdict, or None while the inquiry goes on."""
        monitor = self._monitor
        snapshot = self._answer()
        poll_seconds = monitor.pace.poll_seconds
        later = Verdict(again_in=poll_seconds, author=monitor.rank)
        if any(each.topic in self.check.gives_way_to for each in monitor.requests):
            return self._inquiries.decide(later)
        if monitor.now < self._next_look:
            return None
        is_opener = self.inquiry.opener == monitor.rank
        pause = (poll_seconds - times.SHORTEST_PERIOD) / 2
        self._next_look = monitor.now + min(
            pause, times.SHORTEST_PERIOD if is_opener else poll_seconds
        )
        verdict = self._inquiries.verdict()
        if verdict:
            return verdict
        waited = monitor.now - self.began_at
        if waited > self._inquiries.seconds_kept and self._inquiries.is_erased():
            return later  # It ended while this rank was suspended.
        patience = poll_seconds + times.ANSWERING
        own_turn = patience + times.TAKEOVER + monitor.rank / monitor.channel.size * poll_seconds
        if is_opener or waited > own_turn:
            return self._judge_if_ready(snapshot, waited, is_overdue=waited > patience)
        return None

    def _answer(self) -> Snapshot:
        """Give this rank's snapshot, and again whenever a provisional one has changed."""
        before = self._snapshot
        if before and not before.is_provisional:
            return before
        snapshot = this_rank.take_snapshot(self._monitor, self.inquiry)
        if self.check.extend:
            snapshot = self.check.extend(self._monitor, self.inquiry, snapshot)
        if before and (snapshot.call, snapshot.is_provisional) == (before.call, True):
            return before
        self._snapshot = snapshot
        if self.inquiry.is_asked(self._monitor.rank):
            self._inquiries.answer(snapshot)
        return snapshot

    def _judge_if_ready(self, own: Snapshot, waited: float, is_overdue: bool) -> Verdict | None:
        monitor = self._monitor
        inquiry = self.inquiry
        snapshots = {each.rank: each for each in [*self._inquiries.answers(Snapshot), own]}
        asked = inquiry.panel or from_ranges(inquiry.members or monitor.everyone)
        unheard = [rank for rank in asked if rank not in snapshots]
        if len(unheard) <= _MAX_LOOKUPS:
            monitor.departures.ask_about(unheard)
        is_complete = is_overdue or all(rank in monitor.departures.known for rank in unheard)
        heard = Heard(snapshots, waited, is_overdue, is_complete)
        if not self.check.is_ready(monitor, inquiry, heard):
            return None
        deadline = time.monotonic() + times.ASKING_ABOUT_THE_SILENT
        silent = {rank: self._silence_of(rank, time.monotonic() < deadline) for rank in unheard}
        timeouts = [each.traits.timeout for each in monitor.registry.call_logs]
        self.evidence = Evidence(
            snapshots,
            silent,
            store_has_ended=monitor.channel.store.has_ended_with_rank_0,
            last_stall=monitor.verdicts.warnings.get("stall"),
            shortest_timeout=min(timeouts, default=math.inf),
        )
        return self._inquiries.decide(self._judge(self.evidence))

    def _silence_of(self, rank: int, may_ask: bool) -> Silence:
        silence = self._monitor.departures.silence_of(rank, may_ask)
        dispute = self.inquiry.dispute
        group = self._monitor.registry.get(dispute.key) if dispute else None
        if not (dispute and group):
            return silence
        has_left = may_ask and silence.departure is not None and not silence.is_unchecked
        return silence._replace(call=group.call_of(rank, dispute, has_left))

    def _judge(self, evidence: Evidence) -> Verdict:
        found = self.check.detect(self.inquiry, evidence)
        verdict = found if isinstance(found, Verdict) else Verdict(found)
        report = evidence.completed(verdict.report) if verdict.report else None
        if report and report.kind == "lost_rank" and evidence.store_has_ended:
            # Each host now makes this report by itself, and all must give it the same id.
            report = report._replace(id=self._monitor.channel.job.report_id(report.suspects))
        return verdict._replace(report=report, author=self._monitor.rank)
