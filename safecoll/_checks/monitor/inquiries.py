"""How ranks come to one report.

A rank that suspects something opens an *inquiry* under the next free number. Every rank concerned
appends a *statement*, and the opener turns those into one *verdict* that all of them read.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping

from safecoll._checks.detectors import deadlock, lost, mismatch, stall
from safecoll._checks.detectors.evidence import Evidence, Statement
from safecoll._checks.detectors.graph import Graph
from safecoll._checks.detectors.report import Report, new_id
from safecoll._checks.monitor.channel import Channel
from safecoll._checks.monitor.comparison import Comparison
from safecoll._checks.monitor.departures import Departures
from safecoll._checks.monitor.examiner import Examiner
from safecoll._checks.monitor.messages import Inquiry, Verdict
from safecoll._checks.monitor.pace import Pace
from safecoll._checks.record.events import from_ranges, includes
from safecoll._config import settings

# The opener waits this long for ranks to reach the disputed call, and longer without a majority.
_ARRIVAL_SECONDS, _MAJORITY_SECONDS = 1.0, 3.0
# It waits this long for answers, after the time that news takes; less if a rank is surely lost.
_ANSWER_SECONDS, _LOST_SECONDS = 1.5, 0.6
# If the opener has died, the others conclude this much later.
_TAKEOVER_SECONDS = 1.5
# No warning is given of a deadlock that is this close to being an error.
_SOON_SECONDS = 2.0
_MAX_GAP, _MAX_LOOKUPS = 8, 16


class Inquiries:
    def __init__(
        self,
        channel: Channel,
        pace: Pace,
        departures: Departures,
        examiners: Mapping[str, Examiner],
        number: int,
    ) -> None:
        self.current: Inquiry | None = None
        self._channel, self._pace, self._departures = channel, pace, departures
        self._examiners = examiners
        self._rank, self._number = channel.board.rank, number
        self._opened = self._next_look = 0.0
        self._stated: Statement | None = None

    def join_next(self, now: float, own: Inquiry | None, from_store: bool) -> None:
        """Find the next inquiry that concerns this rank. If there is none, open `own`."""
        channel = self._channel
        while self.current is None:
            key, self._number = f"inquiry/{self._number}", self._number + 1
            found = (
                channel.claim(key, own) if own else channel.get(Inquiry, key, from_store=from_store)
            )
            if found is None:
                self._number -= 1
                return
            for departure in found.gone:
                self._departures.note(departure)
            if found.opener == self._rank:
                self._close_gaps()
                own = None
            if includes(found.members, self._rank):
                self.current, self._stated = found, None
                self._opened = self._next_look = now

    @property
    def wants_a_statement(self) -> bool:
        """In a dispute, a rank speaks again when it gets to the call."""
        assert self.current
        if self._stated and self.current.question:
            return self._stated.answer is None
        dispute = self.current.dispute
        return not self._stated or bool(
            dispute and (not self._stated.call or self._rank in dispute.calls)
        )

    def state(self, statement: Statement) -> None:
        if not self._stated or (statement.call, statement.answer) != (
            self._stated.call,
            self._stated.answer,
        ):
            self._stated = statement
            self._channel.append(f"inquiry/{self._number - 1}/statements", statement)

    def take_part(self, now: float, group: Comparison | None) -> Verdict | None:
        """None while the inquiry goes on. `group` is that of its dispute."""
        assert self.current and self._stated
        channel, inquiry, prefix = self._channel, self.current, f"inquiry/{self._number - 1}"
        if now < self._next_look:
            return None
        waited, news = now - self._opened, self._pace.news_seconds
        is_opener, patience = inquiry.opener == self._rank, news + _ANSWER_SECONDS
        self._next_look = now + min((news - 1) / 2, 1 if is_opener else news)
        takes_over = waited > patience + _TAKEOVER_SECONDS + self._rank / channel.size * news
        if (verdict := channel.get(Verdict, f"{prefix}/verdict")) or not (is_opener or takes_over):
            return verdict

        said = [*channel.appended(Statement, f"{prefix}/statements"), self._stated]
        statements = {each.rank: each for each in said}
        unheard = [rank for rank in from_ranges(inquiry.members) if rank not in statements]
        self._departures.ask_about(unheard if len(unheard) <= _MAX_LOOKUPS else [])
        if not self._is_ripe(inquiry, statements, unheard, waited, patience):
            return None
        verdict = channel.claim(
            f"{prefix}/verdict", self.judge(inquiry, statements, unheard, group)
        )
        if verdict.author == self._rank:
            channel.delete(f"{prefix}/statements")
        return verdict

    def put_off(self) -> Verdict:
        """Make way for a more urgent inquiry, unless this one has its verdict already."""
        own = Verdict(self._rank, None, again_in=self._pace.news_seconds)
        return self._channel.claim(f"inquiry/{self._number - 1}/verdict", own)

    def _is_ripe(
        self,
        inquiry: Inquiry,
        statements: dict[int, Statement],
        unheard: list[int],
        waited: float,
        patience: float,
    ) -> bool:
        gone, dispute = self._departures.known, inquiry.dispute
        have_answered = all(rank in gone for rank in unheard) or waited > patience
        if inquiry.question:
            is_whole = all(each.answer is not None for each in statements.values())
            return have_answered and (is_whole or waited > _MAJORITY_SECONDS)
        if not dispute:
            if not (inquiry.is_into_a_loss and gone):
                return have_answered
            if not self._channel.spans_hosts:
                return have_answered or waited > _LOST_SECONDS
            # Gloo aborts a rank that is sent too much. The survivors' windows may show who sent it.
            has_died = any(each.how == "died" for each in list(gone.values()))
            return waited > patience if has_died else have_answered
        if dispute.is_of_a_sum:  # Every rank has made the call, and any two may be the ones.
            return have_answered
        parties = [statements.get(rank) for rank in dispute.calls]
        is_confirmed = all(each and each.call for each in parties)
        if is_confirmed and (dispute.route or waited > _MAJORITY_SECONDS):
            return True
        have_arrived = all(each.call for each in statements.values())
        is_clear = mismatch.has_a_majority(statements) or not is_confirmed
        return have_answered and (have_arrived or (is_clear and waited > _ARRIVAL_SECONDS))

    def judge(
        self,
        inquiry: Inquiry,
        statements: dict[int, Statement],
        unheard: Iterable[int],
        group: Comparison | None,
    ) -> Verdict:
        silent, dispute, deadline = {}, inquiry.dispute, time.monotonic() + 0.5
        for rank in unheard:
            # This asks the store about each rank, so it gives up rather than delay a report.
            may_ask = time.monotonic() < deadline
            silent[rank] = silence = self._departures.silence_of(rank, may_ask)
            if group and dispute:
                has_left = may_ask and silence.departure is not None and not silence.is_unchecked
                silent[rank] = silence._replace(call=group.call_of(rank, dispute, has_left))
        evidence = Evidence(statements, silent)
        if question := inquiry.question:
            examiner = self._examiners.get(question.topic)
            report, again_in = examiner.judge(question, evidence) if examiner else None, None
        elif dispute:
            report, again_in = mismatch.detect(dispute, evidence), None
        else:
            report, again_in = self._judge_waits(inquiry, Graph(evidence))
        report = report and report._replace(id=new_id()).with_witnesses(evidence)
        return Verdict(self._rank, report, again_in)

    def _judge_waits(self, inquiry: Inquiry, graph: Graph) -> tuple[Report | None, float | None]:
        store = self._channel.store
        has_ended = store.is_served_by_rank_0 and store.failure is not None
        if (report := lost.detect(graph, inquiry.broken, has_ended)) or inquiry.is_into_a_loss:
            return report, None
        patience, remaining = settings.patience, None
        if found := deadlock.detect(graph):
            if (remaining := patience - found[1]) <= 0:
                return found[0], None
            if remaining < _SOON_SECONDS:
                return None, remaining
        report = stall.detect(graph, patience, settings.fail_after)
        return report if report and (inquiry.may_warn or report.is_fatal) else None, remaining

    def _close_gaps(self) -> None:
        """A deleted folder or a failed store may have lost an inquiry that a peer still awaits."""
        channel = self._channel
        for number in range(max(self._number - 1 - _MAX_GAP, 0), self._number - 1):
            channel.claim(f"inquiry/{number}", Inquiry(-1, []))
        if channel.spans_hosts:
            channel.store.put("inquiries", b"%d" % self._number)
