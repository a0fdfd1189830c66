"""How ranks come to one report.

A rank that suspects something opens an *inquiry* under the next free number. Every rank concerned
appends a *statement*, and the opener turns those into one *verdict* that all of them read.
"""

from __future__ import annotations

import collections
import time

from safecoll._checks import times
from safecoll._checks.exchange.evidence import Evidence, Statement
from safecoll._checks.exchange.messages import Inquiry, Verdict
from safecoll._checks.watchdog.check import Answers, Check
from safecoll._checks.watchdog.monitor import Monitor
from safecoll._faults.ranges import from_ranges, includes

# The key of the number of inquiries that have been opened.
_COUNT = "inquiries"
_MAX_LOOKUPS = 16


class Inquiries:
    """This rank's part in them, one at a time. It belongs to the watchdog's thread."""

    def __init__(self, monitor: Monitor, number: int) -> None:
        self.current: Inquiry | None = None
        self._monitor = monitor
        self._channel = monitor.channel
        self._rank = monitor.rank
        # That of the next one.
        self._number = number
        self._joined_at = 0.0
        self._next_look = 0.0
        self._said: Statement | None = None
        self._has_written = False
        # The key of each finished inquiry that this rank is to erase, and when.
        self._finished: collections.deque[tuple[str, float]] = collections.deque()

    @property
    def _seconds_kept(self) -> float:
        """For how long a finished inquiry stays, so that every rank can read it."""
        return 3 * self._monitor.pace.news_seconds + times.READING_A_VERDICT

    def join_next(self, now: float, own: Inquiry | None, from_store: bool) -> None:
        """Find the next inquiry that concerns this rank. If there is none, open `own`."""
        if self.current:
            return
        opened = self._channel.count(_COUNT, from_store=from_store or own is not None)
        while not self.current:
            key = f"inquiry/{self._number}"
            is_known = self._number < opened
            self._number += 1  # First, so that one which cannot be read is passed over.
            if own and not is_known:
                found: Inquiry | None = self._channel.claim(key, own)
                self._channel.raise_count(_COUNT, self._number)
            else:
                found = self._channel.get(Inquiry, key, from_store=is_known)
            if found is None and is_known:  # It has been erased, or was lost with its folder.
                continue
            if found is None:
                self._number -= 1
                return
            for departure in found.gone:
                self._monitor.departures.note(departure)
            self._has_written = own is not None and not is_known
            if found.opener == self._rank:
                own = None
            if includes(found.members, self._rank):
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
            self._said = said
            if self.current.is_asked(self._rank):
                self._channel.append(self._key_of("statements"), said)
                self._has_written = True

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
        if waited > self._seconds_kept and not self._channel.get(Inquiry, self._key):
            return Verdict(self._rank, again_in=news)  # It ended while this rank was suspended.
        patience = news + times.ANSWERING
        own_turn = patience + times.TAKEOVER + self._rank / self._channel.size * news
        if is_opener or waited > own_turn:
            return self._judge_if_ripe(check, self.current, waited, waited > patience)
        return None

    def put_off(self) -> Verdict:
        """Make way for a more urgent inquiry, unless this one has its verdict already."""
        return self._claim(Verdict(self._rank, again_in=self._monitor.pace.news_seconds))

    def end(self, now: float, verdict: Verdict) -> None:
        """A fault's verdict stays, for a rank that is suspended now and must yet get the error."""
        if self._has_written and not (verdict.report and verdict.report.is_fatal):
            self._finished.append((self._key, now + self._seconds_kept))
        self.current = None
        self._said = None

    def erase_finished(self, now: float) -> None:
        while self._finished and self._finished[0][1] <= now:
            key, _ = self._finished.popleft()
            for each in (key, f"{key}/statements", f"{key}/verdict"):
                self._channel.delete(each)

    @property
    def _key(self) -> str:
        return f"inquiry/{self._number - 1}"

    def _key_of(self, part: str) -> str:
        return f"{self._key}/{part}"

    def _claim(self, own: Verdict) -> Verdict:
        self._has_written = True
        return self._channel.claim(self._key_of("verdict"), own)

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
        return self._claim(own)
