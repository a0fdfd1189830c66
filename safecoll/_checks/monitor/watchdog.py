"""One rank's part in the checks that need talking.

A healthy rank only publishes its windows, reads two neighbours', and asks for the next inquiry.
`step()` never waits for a peer, and does not know of torch: a thread calls it, or a simulation.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from safecoll._checks.detectors.evidence import Call, Dispute, Statement, to_ranges
from safecoll._checks.detectors.report import Report, as_users_see_it
from safecoll._checks.monitor import policy
from safecoll._checks.monitor.channel import Channel
from safecoll._checks.monitor.comparison import Comparison
from safecoll._checks.monitor.inquiries import Inquiries
from safecoll._checks.monitor.messages import Inquiry, Verdict
from safecoll._checks.monitor.waits import Waits
from safecoll._checks.record import site
from safecoll._checks.record.board import Lane
from safecoll._checks.record.fingerprint import difference
from safecoll._checks.record.ledger import Conflict, Event, Ledger

STORE_SECONDS = 1.0
_GIVE_UP_SECONDS = 8.0
# A destroyed group's window stays this long, for peers that have yet to read it.
_RETIREMENT_SECONDS = 2.0


class Watchdog:
    def __init__(
        self, channel: Channel, first_inquiry: int = 0, find_restart: Callable[[], object] = object
    ) -> None:
        self.channel, self.rank = channel, channel.board.rank
        self.inquiries, self.waits = Inquiries(channel, first_inquiry), Waits()
        self.last: Ledger | None = None
        self.stops: list[policy.Stop] = []
        self.wake = threading.Event()
        self.has_stopped = False
        self.concluded_at: float | None = None
        self._find_restart = find_restart
        self._groups: dict[str, Comparison] = {}
        self._retired: dict[str, float | None] = {}
        self._conflicts: dict[Ledger, Conflict] = {}
        # By key: what ended the comparing of a group, which this rank may not have used yet.
        self._final_reports: dict[str, Report] = {}
        self._next_exchange: float | None = None
        self._calls_when_cut_off: int | None = None
        self._settled = threading.Condition()
        self._askers: list[Ledger] = []
        self._steps = 0

    @property
    def is_busy(self) -> bool:
        return bool(self.inquiries.current or self._conflicts)

    @property
    def groups(self) -> list[Comparison]:
        return list(self._groups.values())

    def adopt(self, ledger: Ledger) -> None:
        with self._settled:
            self._groups[ledger.key] = Comparison(ledger, self.channel)
            report = self._final_reports.get(ledger.key)
        if report and (stop := self._enforce(report, ledger)):
            stop.start()

    def retire(self, ledger: Ledger) -> None:
        """Drop a destroyed group's ledger, after its last calls have been published."""
        ledger.write_to(Lane())
        self.channel.board.close_lane(ledger.lane_key)
        self._retired[ledger.key] = None

    def start_afresh(self) -> None:
        """The channel now leads to other peers."""
        self.inquiries = Inquiries(self.channel, 0)
        for group in self.groups:
            self._groups[group.ledger.key] = Comparison(group.ledger, self.channel)
            group.ledger.is_disputed = group.ledger in self._conflicts

    # On a program's thread

    def look_for_a_restart(self) -> None:
        self._find_restart()

    def compare_across_hosts(self, ledger: Ledger, number: int, event: Event) -> None:
        if ledger.is_compared and (group := self._groups.get(ledger.key)):
            group.compare_before_sending(number, event)

    def dispute(self, ledger: Ledger, conflict: Conflict | None) -> None:
        """Without a conflict, it asks whether a peer has one."""
        with self._settled:
            if conflict:
                self._conflicts.setdefault(ledger, conflict)
                ledger.is_disputed = True
            fresh = self._steps + 2  # A step already under way may have read too early.
            self._askers.append(ledger)
            try:
                self.wake.set()
                is_settled = self._settled.wait_for(
                    lambda: (
                        ledger.error
                        or self.has_stopped
                        or (self._steps >= fresh and not ledger.is_disputed)
                    ),
                    _GIVE_UP_SECONDS,
                )
                if conflict and not is_settled:  # The watchdog is stuck, in a log handler perhaps.
                    inquiry = self._inquiry_into(ledger, conflict)
                    if conflict.is_certain and inquiry:
                        self._conclude(inquiry, self.inquiries.judge(inquiry, {}, (), ledger))
            finally:
                self._askers.remove(ledger)

    def stop(self) -> None:
        with self._settled:
            self.has_stopped = True
            self._settled.notify_all()

    # On the watchdog's

    def step(self, now: float, *, at_once: bool = False) -> None:
        self.channel.board.refresh()
        if self._next_exchange is None:  # Give this host's ranks time to appear on the board.
            self._next_exchange = now + STORE_SECONDS
        is_due = at_once or now >= self._next_exchange
        try:
            if is_due:
                self._next_exchange = now + STORE_SECONDS
                self._find_restart()
                self._exchange_windows(now)
        finally:  # A window that cannot be read must not hold up an inquiry.
            try:
                self._follow_inquiries(now, from_store=is_due or bool(self._askers))
            finally:
                with self._settled:
                    self._steps += 1
                    self._settled.notify_all()
                    if any(not ledger.is_disputed for ledger in self._askers):
                        self.wake.set()

    def _exchange_windows(self, now: float) -> None:
        shared = [g for g in self.groups if len(g.ledger.members) > 1 and g.ledger.is_compared]
        for group in shared:
            group.publish()
            if not group.ledger.is_disputed and (conflict := group.find_conflict()):
                self._conflicts.setdefault(group.ledger, conflict)
                group.ledger.is_disputed = True
        for key, since in list(self._retired.items()):
            self._retired[key] = since = now if since is None else since
            if now - since >= _RETIREMENT_SECONDS and not self.is_busy:
                self._groups.pop(key).erase()
                del self._retired[key]

        # A store that has gone matters only if calls go on: its rank may simply have finished.
        calls = sum(group.ledger.count for group in shared if not group.ledger.is_on_one_host)
        if not self.channel.store.failure:
            self._calls_when_cut_off = None
        elif self._calls_when_cut_off is None:
            self._calls_when_cut_off = calls
        elif calls > self._calls_when_cut_off:
            self.channel.warn_of_the_store()

    def _follow_inquiries(self, now: float, from_store: bool) -> None:
        inquiries, own = self.inquiries, None
        if self.waits.observe(now, self.groups):
            own = Inquiry(self.rank, [(0, self.channel.size - 1)])
        for ledger, conflict in list(self._conflicts.items()):
            if about_it := self._inquiry_into(ledger, conflict):
                own = about_it
            else:  # Taken back or forgotten since.
                del self._conflicts[ledger]
                ledger.is_disputed = False
        inquiries.join_next(now, own, from_store)
        if not (inquiry := inquiries.current):
            return
        verdict: Verdict | None = Verdict(self.rank, None)  # If it fails, the inquiry ends.
        try:
            disputed = self._ledger_of(inquiry)
            verdict = inquiries.take_part(now, self._statement(inquiry, disputed, now), disputed)
        finally:
            if verdict:
                inquiries.current = None
                self._conclude(inquiry, verdict)

    def _ledger_of(self, inquiry: Inquiry) -> Ledger | None:
        group = self._groups.get(inquiry.dispute.key) if inquiry.dispute else None
        return group.ledger if group else None

    def _inquiry_into(self, ledger: Ledger, conflict: Conflict) -> Inquiry | None:
        number, peer, theirs, their_site, is_certain = conflict
        ours, before = ledger.event_at(number), ledger.event_at(number - 1)
        if not ours or ledger.error or not ledger.is_compared:
            return None
        calls = {self.rank: Call(ours.fingerprint, str(ours.site)), peer: Call(theirs, their_site)}
        agreed = before and f"{as_users_see_it(before.fingerprint, ledger.members)}, {before.site}"
        members = to_ranges(ledger.members)
        about = ledger.key, ledger.title, members, number
        dispute = Dispute(*about, self.rank, peer, calls, is_certain, agreed or None)
        return Inquiry(self.rank, members, dispute)

    def _statement(self, inquiry: Inquiry, ledger: Ledger | None, now: float) -> Statement:
        if not (dispute := inquiry.dispute):
            return self.waits.statement(self.rank, now, self.groups, self.last)
        refusal = self.waits.refusal(self.groups)
        if not ledger:
            return Statement(self.rank, str(site.of_main_thread()), refusal, {})
        ledger.is_disputed = True
        event = ledger.event_at(dispute.number)
        may_have_replayed = any(
            not difference(own, ledger.index, call.fingerprint, ledger.members.index(rank))
            for rank, call in dispute.calls.items()
            if rank != self.rank
            for own in list(ledger.replayable)
        )
        where, counts = (
            str(event.site if event else site.of_main_thread()),
            {ledger.key: ledger.count},
        )
        call = event.fingerprint if event else None
        return Statement(self.rank, where, refusal, counts, call, may_have_replayed)

    def _conclude(self, inquiry: Inquiry, verdict: Verdict) -> None:
        dispute, (author, report) = inquiry.dispute, verdict
        is_news, stop = author == self.rank, None
        with self._settled:
            ledger = self._ledger_of(inquiry)
            if dispute and report and report.kind == "unconfirmed":
                is_news &= bool(ledger) and self._groups[dispute.key].distrust(dispute.accused)
            elif dispute and report:
                is_first = self._final_reports.setdefault(dispute.key, report) is report
                stop = self._enforce(report, ledger) if is_first and ledger else None
                is_news = is_first and (is_news if report.kind == "uncounted" else not ledger)
            if ledger:
                self._conflicts.pop(ledger, None)
                ledger.is_disputed = False
            self._settled.notify_all()
        if stop:
            stop.start()
        if report and is_news:
            policy.announce(report)

    def _enforce(self, report: Report, ledger: Ledger) -> policy.Stop | None:
        ledger.is_compared = False
        if report.kind != "mismatch":
            return None
        ledger.error, self.concluded_at = report.error(), time.monotonic()
        # Read after the error is set: a caller looks for that after it has cleared the flag.
        self.stops.append(policy.Stop(ledger, report, ledger.is_attended or ledger in self._askers))
        return self.stops[-1]
