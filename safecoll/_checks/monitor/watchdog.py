"""One rank's part in the checks that need talking.

A healthy rank only publishes its windows, reads its neighbours', and asks for the next inquiry.
`step()` never waits for a peer, and does not know of torch: a thread calls it, or a simulation.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping

from safecoll._checks.detectors.evidence import Answer, Dispute, Statement, Wait
from safecoll._checks.detectors.report import Report, as_users_see_it
from safecoll._checks.monitor import delivery
from safecoll._checks.monitor.channel import Channel
from safecoll._checks.monitor.comparison import Comparison, dispute_of
from safecoll._checks.monitor.departures import Departures
from safecoll._checks.monitor.examiner import Examiner
from safecoll._checks.monitor.gate import Gate
from safecoll._checks.monitor.gatekeeper import Gatekeeper
from safecoll._checks.monitor.inquiries import Inquiries
from safecoll._checks.monitor.losses import Losses
from safecoll._checks.monitor.messages import Inquiry, Verdict
from safecoll._checks.monitor.pace import Pace
from safecoll._checks.monitor.policy import Stop
from safecoll._checks.monitor.stalls import Stalls
from safecoll._checks.monitor.testimony import Testimony
from safecoll._checks.monitor.verdicts import Verdicts, end_frozen_ranks
from safecoll._checks.monitor.waits import Waits, broken_call
from safecoll._checks.record import snapshot
from safecoll._checks.record.events import Conflict, Issued, Ranges, from_ranges
from safecoll._checks.record.fingerprint import Fingerprint
from safecoll._checks.record.ledger import Ledger
from safecoll._config import settings

_GIVE_UP_SECONDS = 8.0
# A wait shorter than this is ordinary, and is left out of reports.
_BRIEF_SECONDS = 0.15


class Watchdog:
    def __init__(
        self, channel: Channel, first_inquiry: int = 0, find_restart: Callable[[], object] = object
    ) -> None:
        self.channel, self.rank = channel, channel.board.rank
        self.pace, self.departures = Pace(channel.size, self.rank), Departures(channel)
        self.examiners: dict[str, Examiner] = {}
        self.inquiries = Inquiries(
            channel, self.pace, self.departures, self.examiners, first_inquiry
        )
        self.waits, self.verdicts, self._stalls = Waits(), Verdicts(self.rank), Stalls()
        self.losses = Losses(self.rank, channel.size, self.pace, self.verdicts)
        self.testimony = Testimony(self.rank, channel.size, self.waits, lambda: self.ledgers)
        self.last: Ledger | None = None
        self.wake = threading.Event()
        self.has_stopped = self.is_leaving = False
        self._find_restart, self._everyone = find_restart, [(0, channel.size - 1)]
        self._groups: dict[str, Comparison] = {}
        self._retired: dict[str, float | None] = {}
        self._uncounted: set[str] = set()
        self._conflicts: dict[Ledger, Conflict] = {}
        self._started: float | None = None
        self._calls_when_cut_off: int | None = None
        self._settled = threading.Condition()
        self._askers: list[Ledger] = []
        self._onlookers: list[Ledger] = []
        self._steps = 0
        self._stated_waits: tuple[dict[object, Wait], dict[object, Wait]] = {}, {}
        self.gatekeeper = self._new_gatekeeper()

    @property
    def is_busy(self) -> bool:
        return bool(self.inquiries.current or self._conflicts or self.losses.broken)

    @property
    def groups(self) -> list[Comparison]:
        return list(self._groups.values())

    @property
    def ledgers(self) -> list[Ledger]:
        return [group.ledger for group in self.groups]

    def adopt(self, ledger: Ledger) -> None:
        with self._settled:
            self._groups[ledger.key] = Comparison(ledger, self.channel)
            ledger.is_compared = ledger.key not in self._uncounted
            held = self.verdicts.final_for(ledger.key)
            stop = held and self.verdicts.stop(held, [ledger], [ledger])
        if stop:
            stop.start()

    def retire(self, ledger: Ledger) -> None:
        """Drop a destroyed group's ledger, after its last calls have been published."""
        ledger.withdraw()
        self._retired[ledger.key] = None

    def start_afresh(self) -> None:
        """The channel now leads to other peers."""
        self.departures = Departures(self.channel)
        self.inquiries = Inquiries(self.channel, self.pace, self.departures, self.examiners, 0)
        self.gatekeeper = self._new_gatekeeper()
        for ledger in self.ledgers:
            self._groups[ledger.key] = Comparison(ledger, self.channel)
            ledger.is_disputed = ledger in self._conflicts

    def _new_gatekeeper(self) -> Gatekeeper:
        return Gatekeeper(self, Gate(self.channel, self.pace, self.departures.has_left))

    # On a program's thread

    def group_of(self, ledger: Ledger) -> Comparison | None:
        return self._groups.get(ledger.key)

    def live_groups(self) -> list[Comparison]:
        return [group for key, group in self._groups.copy().items() if key not in self._retired]

    def look_for_a_restart(self) -> None:
        self._find_restart()

    def warn_of_junk(self, error: Exception) -> None:
        message = "the watchdog could not use what a peer published, and carries on."
        self.channel.warnings.once("watchdog", message, repr(error))

    def warn_of_tags(self, ledger: Ledger, ours: Issued, theirs: tuple[Fingerprint, str]) -> None:
        halves = (ours.call, ours.event.site), theirs
        pair = " meets ".join(f"{as_users_see_it(c, ledger.members)} ({at})" for c, at in halves)
        message = f"on rank {self.rank}, {pair}. NCCL ignores tags, and pairs transfers by order."
        self.channel.warnings.once(f"tags {ledger.key} {ours.event.site}", message)

    def suspect_a_loss(self, ledger: Ledger, peers: Ranges) -> None:
        self.losses.broken[ledger] = broken_call(ledger, peers)
        self.wake.set()

    def ask_who_is_lost(self, ledger: Ledger, peers: Ranges) -> None:
        if not self.verdicts.loss_of(peers, self.departures.known):
            self.suspect_a_loss(ledger, peers)
            self.dispute(ledger, None)
        if not ledger.error and (held := self.verdicts.loss_of(peers, self.departures.known)):
            # Without the store, only closed connections tell the group's other hosts.
            is_cut_off = self.channel.store.failure and peers == ledger.ranges
            if is_cut_off and (stop := self.verdicts.stop_only(held, [ledger], [ledger])):
                stop.start()
            held.raise_error()

    def dispute(self, ledger: Ledger, conflict: Conflict | None, is_asking: bool = True) -> None:
        """Without a conflict, it asks whether a peer has one. An asker is sure to get the error."""

        def is_settled() -> bool:
            is_open = self._steps < fresh or ledger.is_disputed or ledger in self.losses.broken
            return bool(ledger.error) or self.has_stopped or not is_open

        with self._settled:
            if conflict:
                self._conflicts.setdefault(ledger, conflict)
                ledger.is_disputed = True
            fresh = self._steps + 2  # A step already under way may have read too early.
            waiters = self._askers if is_asking else self._onlookers
            waiters.append(ledger)
            try:
                self.wake.set()
                patience = _GIVE_UP_SECONDS + 2 * (self.pace.news_seconds - 1)
                if self._settled.wait_for(is_settled, patience) or not conflict:
                    return
                # The watchdog is stuck, in a log handler perhaps.
                if conflict.is_certain and (found := dispute_of(ledger, conflict)):
                    inquiry = Inquiry(self.rank, found.members, found)
                    self._conclude(0, inquiry, self.inquiries.judge(inquiry, {}, (), None))
            finally:
                waiters.remove(ledger)

    def stop(self) -> None:
        with self._settled:
            self.has_stopped = True
            self._settled.notify_all()

    # On the watchdog's

    def step(self, now: float, *, at_once: bool = False) -> None:
        ledgers, board = self.ledgers, self.channel.board
        self._started = now if self._started is None else self._started
        self.pace.advance(now, sum(not ledger.is_on_one_host for ledger in ledgers))
        # At first, give this host's ranks time to appear on the board.
        may_use_the_store = at_once or now - self._started >= 1
        is_due = at_once or (may_use_the_store and self.pace.is_time_for_news())
        try:
            board.refresh()
            self.waits.observe(now, ledgers, self.last)
            if board.folder:
                where, is_waiting = self.testimony.where(), self.waits.is_in_a_call()
                board.write_note(snapshot.new_note(self.channel.size, where, is_waiting))
            self.departures.look(now, ledgers)
            if is_due:
                self._find_restart()
                self._ask_about_the_awaited(now)
            if may_use_the_store:
                self._exchange_windows(now, at_once)
        finally:  # A window that cannot be read must not hold up an inquiry.
            try:
                self._follow_inquiries(
                    now, from_store=is_due or bool(self._askers or self._onlookers)
                )
            finally:
                with self._settled:
                    self._steps += 1
                    self._settled.notify_all()
                    if any(not each.is_disputed for each in self._askers) and not self.is_busy:
                        self.wake.set()

    def _exchange_windows(self, now: float, at_once: bool) -> None:
        shared = [g for g in self.groups if len(g.ledger.members) > 1 and g.ledger.is_compared]
        for group in shared:
            ledger = group.ledger
            publishes, reads = self.pace.turns(ledger.key, ledger.index, len(ledger.members))
            if publishes or at_once or (self.pace.publishes_at_a_pause and group.has_paused()):
                group.publish()
            if ledger.is_disputed:
                continue
            is_turn = reads or at_once
            conflict = group.find_conflict(both_ways=not self.pace.is_slowed) if is_turn else None
            if conflict := conflict or group.sum_splits(is_turn):
                self._conflicts.setdefault(ledger, conflict)
                ledger.is_disputed = True
        for key, since in list(self._retired.items()):
            self._retired[key] = since = now if since is None else since
            # It stays this long for peers that have yet to read it.
            if now - since >= 2 * self.pace.window_seconds + 1 and not self.is_busy:
                self.testimony.remember(self._groups[key].ledger)
                self._groups.pop(key).erase()
                self.gatekeeper.gate.forget(key)
                del self._retired[key]

        # A store that has gone matters only if calls go on: its rank may simply have finished.
        calls = sum(group.ledger.count for group in shared if not group.ledger.is_on_one_host)
        if not self.channel.store.failure:
            self._calls_when_cut_off = None
        elif self._calls_when_cut_off is None:
            self._calls_when_cut_off = calls
        elif calls > self._calls_when_cut_off:
            self.channel.warn_of_the_store()

    def _real(self, waits: Mapping[object, Wait]) -> dict[object, Wait]:
        """Without those that are known to be for nobody."""
        return {identity: wait for identity, wait in waits.items() if self._is_real(wait)}

    def _is_real(self, wait: Wait) -> bool:
        if wait.kind == "call" or (wait.kind == "unseen" and wait.needs):
            return True
        if wait.is_behind or (wait.kind == "device" and self.waits.positions):
            return True
        lag = self.pace.window_seconds + 1.5  # A neighbour's count takes this long to be read.
        group = self._groups.get(wait.needs[0].key) if wait.needs else None
        return group is not None and group.is_ahead() and wait.seconds >= lag

    def _ask_about_the_awaited(self, now: float) -> None:
        if self.channel.spans_hosts:
            for wait in self._real(self.waits.lasting(now, self.pace.window_seconds)).values():
                for need in wait.needs[:1]:
                    self.departures.ask_about(_around(from_ranges(need.ranks), self.rank))

    def _follow_inquiries(self, now: float, from_store: bool) -> None:
        inquiries = self.inquiries
        inquiries.join_next(now, self._own_inquiry(now), from_store)
        if not (inquiry := inquiries.current):
            return
        verdict: Verdict | None = Verdict(self.rank, None)  # If it fails, the inquiry ends.
        try:
            disputed = self._disputed_group(inquiry)
            if inquiries.wants_a_statement:
                inquiries.state(
                    self._statement(inquiry, disputed.ledger if disputed else None, now)
                )
            if inquiry.is_into_a_loss and self._conflicts:  # The mismatch may be its cause.
                verdict = inquiries.put_off()
            else:
                verdict = inquiries.take_part(now, disputed)
        finally:
            if verdict:
                inquiries.current = None
                self._conclude(now, inquiry, verdict)
                self.wake.set()

    def _own_inquiry(self, now: float) -> Inquiry | None:
        """The most urgent."""
        gone, ledgers = self.departures.known, {each.key: each for each in self.ledgers}
        waits = self.waits.lasting(now, 0).values() if gone else ()
        is_lost = self.verdicts.follow_losses(now, waits, gone, ledgers, self._askers)
        for ledger in self.losses.cut_off_by_a_death(now, gone, ledgers.values()):
            self.suspect_a_loss(ledger, ledger.ranges)
        questions = [each.question(now, self.is_leaving) for each in list(self.examiners.values())]
        may_warn = self._stalls.due(now, self._real(self.waits.lasting(now, settings.patience)))
        for ledger, conflict in list(self._conflicts.items()):
            if dispute := dispute_of(ledger, conflict):
                return Inquiry(self.rank, dispute.members, dispute)
            del self._conflicts[ledger]  # Taken back or forgotten since.
            ledger.is_disputed = False
        if inquiry := self.losses.due(now, gone, is_lost):
            return inquiry
        if question := next(filter(None, questions), None):
            return Inquiry(self.rank, self._everyone, question=question)
        return None if may_warn is None else Inquiry(self.rank, self._everyone, may_warn=may_warn)

    def _disputed_group(self, inquiry: Inquiry) -> Comparison | None:
        return self._groups.get(inquiry.dispute.key) if inquiry.dispute else None

    def _statement(self, inquiry: Inquiry, ledger: Ledger | None, now: float) -> Statement:
        if question := inquiry.question:
            examiner = self.examiners.get(question.topic)
            answer = examiner.answer(question) if examiner else Answer()
            return self.testimony.of_answer(answer, self.last)
        if inquiry.dispute:
            if ledger and (not inquiry.dispute.route or self.rank in inquiry.dispute.calls):
                ledger.is_disputed = True
            return self.testimony.of_dispute(inquiry.dispute, ledger)
        brief = 0 if inquiry.is_into_a_loss else min(_BRIEF_SECONDS, settings.patience)
        real = self._real(waits := self.waits.lasting(now, brief))
        self._stated_waits = (
            waits,
            {k: w for k, w in real.items() if w.seconds >= settings.patience},
        )
        # A large job's ranks leave out a group's latest call unless it may matter.
        says_all = self.testimony.says_all or inquiry.is_into_a_loss or self.departures.known
        told = [w for key, w in waits.items() if w.kind != "ahead" or key in real or says_all]
        return self.testimony.of_waits(told, self.waits.has_other_threads(now, brief), self.last)

    def _conclude(self, now: float, inquiry: Inquiry, verdict: Verdict) -> None:
        report, is_author = verdict.report, verdict.author == self.rank
        if report and not (report.is_about_the_checks or self.verdicts.has_heard_of(report)):
            delivery.hand_over(report)
        with self._settled:
            stop, is_news = (
                self._apply(now, inquiry, report, is_author) if report else (None, False)
            )
            if group := self._disputed_group(inquiry):
                self._conflicts.pop(group.ledger, None)
                group.ledger.is_disputed = False
            if inquiry.is_into_a_loss:
                self.losses.note_verdict(now, inquiry, verdict)
            self._settled.notify_all()
        if question := inquiry.question:
            if examiner := self.examiners.get(question.topic):
                examiner.conclude(now, question, report)
        elif not (inquiry.dispute or inquiry.is_into_a_loss):
            self._stalls.note_verdict(
                now, *self._stated_waits, verdict, inquiry.may_warn, is_author
            )
        if stop:
            stop.start()
        if report and is_news:
            delivery.announce(report)
        if report:
            end_frozen_ranks(report, self.channel.board)

    def _apply(
        self, now: float, inquiry: Inquiry, report: Report, is_author: bool
    ) -> tuple[Stop | None, bool]:
        """Returns what is to be started, and whether this rank is to log the report."""
        if (dispute := inquiry.dispute) and report.is_about_the_checks:
            return None, self._stop_comparing(dispute, report) and is_author
        if not report.is_fatal:
            return None, is_author
        for departure in report.gone:
            self.departures.confirm(departure)
        if not (held := self.verdicts.hold(report, now)) or report.kind == "lost_rank":
            return None, False
        stop = self.verdicts.stop(held, self.ledgers, self._askers)
        # A member that has yet to use the group hears of it, and no other rank.
        return stop, bool(dispute and not stop)

    def _stop_comparing(self, dispute: Dispute, report: Report) -> bool:
        """Returns whether that is news."""
        key, group = dispute.key, self._groups.get(dispute.key)
        if report.kind == "uncounted":
            is_news = key not in self._uncounted
            self._uncounted.add(key)
            if group:
                group.ledger.is_compared = False
            return is_news
        if group and dispute.route and group.ledger.transfers:
            group.ledger.transfers.stop_pairing()
        return group is not None and (bool(dispute.route) or group.distrust(dispute.accused))


def _around(ranks: list[int], own: int) -> set[int]:
    """A rank's two neighbours among them, so that each is asked about by some rank."""
    at = ranks.index(own) if own in ranks else 0
    return {ranks[(at + step) % len(ranks)] for step in (-1, 0, 1)} - {own}
