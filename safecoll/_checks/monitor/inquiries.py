"""How ranks come to one report.

A rank that suspects something opens an *inquiry* under the next free number. Every rank concerned
appends a *statement*, and the opener turns those into one *verdict* that all of them read.
"""

from __future__ import annotations

import time

from safecoll._checks import times
from safecoll._checks.detectors.evidence import Evidence, Statement
from safecoll._checks.exchange.messages import Inquiry, Verdict
from safecoll._checks.monitor.check import Answers, Check
from safecoll._checks.monitor.monitor import Monitor
from safecoll._checks.monitor.states import InquiryState, moved
from safecoll._faults.ranges import from_ranges, includes

_MAX_GAP = 8
_MAX_LOOKUPS = 16


class Inquiries:
    """This rank's part in them, one at a time. It belongs to the watchdog's thread."""

    def __init__(self, monitor: Monitor, number: int) -> None:
        self.state = InquiryState.NONE
        self.current: Inquiry | None = None
        self._monitor = monitor
        self._channel = monitor.channel
        self._rank = monitor.rank
        # That of the next one.
        self._number = number
        self._joined_at = 0.0
        self._next_look = 0.0
        self._said: Statement | None = None

    def join_next(self, now: float, own: Inquiry | None, from_store: bool) -> None:
        """Find the next inquiry that concerns this rank. If there is none, open `own`."""
        while self.state is InquiryState.NONE:
            key = f"inquiry/{self._number}"
            self._number += 1  # First, so that one which cannot be read is passed over.
            if own:
                found: Inquiry | None = self._channel.claim(key, own)
            else:
                found = self._channel.get(Inquiry, key, from_store=from_store)
            if found is None:
                self._number -= 1
                return
            for departure in found.gone:
                self._monitor.departures.note(departure)
            if found.opener == self._rank:
                self._close_gaps()
                own = None
            if includes(found.members, self._rank):
                self.state = moved(self.state, InquiryState.JOINED)
                self.current = found
                self._joined_at = self._next_look = now

    def speak(self, now: float, check: Check) -> None:
        """Give a statement, if one is owed or there is more to say."""
        assert self.current
        before = self._said
        if before and not check.speaks_again(self.current, before):
            return
        said = check.statement(self.current, now)
        if before is None or said.call != before.call or said.answer != before.answer:
            self.state = moved(self.state, InquiryState.STATED)
            self._said = said
            if self.current.is_asked(self._rank):
                self._channel.append(self._key_of("statements"), said)

    def verdict(self, now: float, check: Check) -> Verdict | None:
        """None while the inquiry goes on."""
        assert self.current
        if now < self._next_look:
            return None
        news = self._monitor.pace.news_seconds
        is_opener = self.current.opener == self._rank
        pause = (news - times.SHORTEST_PERIOD) / 2
        self._next_look = now + min(pause, times.SHORTEST_PERIOD if is_opener else news)
        verdict = self._channel.get(Verdict, self._key_of("verdict"))
        if verdict:
            return verdict
        waited = now - self._joined_at
        patience = news + times.ANSWERING
        own_turn = patience + times.TAKEOVER + self._rank / self._channel.size * news
        if is_opener or waited > own_turn:
            return self._judge_if_ripe(check, self.current, waited, waited > patience)
        return None

    def put_off(self) -> Verdict:
        """Make way for a more urgent inquiry, unless this one has its verdict already."""
        own = Verdict(self._rank, again_in=self._monitor.pace.news_seconds)
        return self._channel.claim(self._key_of("verdict"), own)

    def end(self) -> None:
        self.state = moved(self.state, InquiryState.NONE)
        self.current = None
        self._said = None

    def _key_of(self, part: str) -> str:
        return f"inquiry/{self._number - 1}/{part}"

    def _judge_if_ripe(
        self, check: Check, inquiry: Inquiry, waited: float, is_overdue: bool
    ) -> Verdict | None:
        assert self._said
        departures = self._monitor.departures
        said = [*self._channel.appended(Statement, self._key_of("statements")), self._said]
        statements = {each.rank: each for each in said}
        asked = inquiry.panel or from_ranges(inquiry.members)
        unheard = [rank for rank in asked if rank not in statements]
        if len(unheard) <= _MAX_LOOKUPS:
            departures.ask_about(unheard)
        is_complete = is_overdue or all(rank in departures.known for rank in unheard)
        if not check.is_ripe(inquiry, Answers(statements, waited, is_overdue, is_complete)):
            return None
        deadline = time.monotonic() + times.ASKING_ABOUT_THE_SILENT
        silent = {
            rank: check.of_silent_rank(inquiry, rank, may_ask=time.monotonic() < deadline)
            for rank in unheard
        }
        evidence = Evidence(statements, silent)
        own = check.judge(inquiry, evidence)
        if own.report:
            report = evidence.completed(own.report)
            if self._channel.store.has_ended_with_rank_0 and report.kind == "lost_rank":
                report = report._replace(id=self._channel.report_id(report.suspects))
            own = own._replace(report=report)
        verdict = self._channel.claim(self._key_of("verdict"), own)
        if verdict.author == self._rank:
            self._channel.delete(self._key_of("statements"))
        return verdict

    def _close_gaps(self) -> None:
        """A deleted folder or a failed store may have lost an inquiry that a peer still awaits."""
        for number in range(max(self._number - 1 - _MAX_GAP, 0), self._number - 1):
            self._channel.claim(f"inquiry/{number}", Inquiry(-1, []))
        if self._channel.spans_hosts:
            self._channel.store.put("inquiries", b"%d" % self._number)
