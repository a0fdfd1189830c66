"""How ranks come to one report.

A rank that suspects something opens an *inquiry* under the next free number. Every rank concerned
appends a *statement*, and the opener turns those into one *verdict* that all of them read.
"""

from __future__ import annotations

import time
from collections.abc import Iterable

from safecoll._checks.detectors import mismatch, stall
from safecoll._checks.detectors.evidence import (
    ENDED,
    UNCHECKED,
    Call,
    Silence,
    Statement,
    from_ranges,
)
from safecoll._checks.monitor.channel import Channel
from safecoll._checks.monitor.messages import Farewell, Inquiry, Verdict
from safecoll._checks.record.ledger import Ledger
from safecoll._config import settings

# The opener waits this long for ranks to reach the disputed call, and this long for any answer.
_ARRIVAL_SECONDS = 1.0
_ANSWER_SECONDS = 2.5
# If the opener has died, the others conclude.
_TAKEOVER_SECONDS = 3.5
_MAX_GAP = 8


class Inquiries:
    def __init__(self, channel: Channel, number: int) -> None:
        self.current: Inquiry | None = None
        self._channel, self._rank, self._number = channel, channel.board.rank, number
        self._opened = 0.0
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
            if found.opener == self._rank:
                self._close_gaps()
            if any(first <= self._rank <= last for first, last in found.members):
                self.current, self._opened, self._stated = found, now, None

    def take_part(self, now: float, statement: Statement, ledger: Ledger | None) -> Verdict | None:
        """None while the inquiry goes on. `ledger` is that of its dispute."""
        assert self.current
        channel, inquiry, prefix = self._channel, self.current, f"inquiry/{self._number - 1}"
        if not self._stated or statement.call != self._stated.call:
            self._stated = statement
            channel.append(f"{prefix}/statements", statement)
        waited = now - self._opened
        may_conclude = inquiry.opener == self._rank
        may_conclude |= waited > _TAKEOVER_SECONDS + self._rank / channel.size
        if (verdict := channel.get(Verdict, f"{prefix}/verdict")) or not may_conclude:
            return verdict

        said = [*channel.appended(Statement, f"{prefix}/statements"), self._stated]
        statements = {each.rank: each for each in said}
        unheard = [rank for rank in from_ranges(inquiry.members) if rank not in statements]
        have_answered = all(channel.board.state_of(rank) in ("left", "dead") for rank in unheard)
        have_arrived = not inquiry.dispute or all(each.call for each in statements.values())
        if waited < _ANSWER_SECONDS and not (
            have_answered and (have_arrived or waited > _ARRIVAL_SECONDS)
        ):
            return None
        verdict = channel.claim(
            f"{prefix}/verdict", self.judge(inquiry, statements, unheard, ledger)
        )
        if verdict.author == self._rank:
            channel.delete(f"{prefix}/statements")
        return verdict

    def judge(
        self,
        inquiry: Inquiry,
        statements: dict[int, Statement],
        unheard: Iterable[int],
        ledger: Ledger | None,
    ) -> Verdict:
        silent, dispute, deadline = {}, inquiry.dispute, time.monotonic() + 0.5
        for rank in unheard:
            # This asks the store about each rank, so it gives up rather than delay a report.
            reason = self._why_silent(rank) if time.monotonic() < deadline else "does not answer"
            call = ledger.call_on_the_board(rank, dispute.number) if ledger and dispute else None
            silent[rank] = Silence(reason, Call(*call) if call else None)
        if dispute:
            return Verdict(self._rank, mismatch.detect(dispute, statements, silent))
        return Verdict(self._rank, stall.detect(settings.stall_after, statements, silent))

    def _why_silent(self, rank: int) -> str:
        channel, state = self._channel, self._channel.board.state_of(rank)
        farewell = channel.get(Farewell, f"left/{rank}")
        if farewell and farewell.refusal:
            return f"refused its arguments and ended: {farewell.refusal}"
        if farewell or state == "left":
            return ENDED
        if state:
            return "does not answer (stopped, or holds the GIL)" if state == "alive" else "has died"
        if channel.store.get(f"joined/{rank}") or channel.store.failure:
            return "does not answer: it has died, or cannot be reached"
        return UNCHECKED

    def _close_gaps(self) -> None:
        """A deleted folder or a failed store may have lost an inquiry that a peer still awaits."""
        channel = self._channel
        for number in range(max(self._number - 1 - _MAX_GAP, 0), self._number - 1):
            channel.claim(f"inquiry/{number}", Inquiry(-1, []))
        if channel.spans_hosts:
            channel.store.put("inquiries", b"%d" % self._number)
