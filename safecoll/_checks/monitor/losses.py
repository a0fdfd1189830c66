"""When a closed connection or a missing rank calls for an inquiry."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from safecoll._checks.detectors.evidence import Departure, Need
from safecoll._checks.detectors.lost import MAX_GONE
from safecoll._checks.monitor.messages import Inquiry, Verdict
from safecoll._checks.monitor.pace import Pace
from safecoll._checks.monitor.verdicts import Verdicts
from safecoll._checks.record.events import includes
from safecoll._checks.record.ledger import Ledger

# A call that a dead rank had finished ends well within this time, and torch has noticed that.
_UNFINISHED_SECONDS = 3.0


class Losses:
    def __init__(self, rank: int, size: int, pace: Pace, verdicts: Verdicts) -> None:
        self._rank, self._everyone = rank, [(0, size - 1)]
        self._pace, self._verdicts = pace, verdicts
        # For each ledger, a call that lost a connection and has yet to be inquired into.
        self.broken: dict[Ledger, Need] = {}
        self._put_off_until = self._quiet_until = self._next_look = 0.0
        self._unfinished: dict[Ledger, set[tuple[int, int]]] = {}

    def cut_off_by_a_death(
        self, now: float, gone: Mapping[int, Departure], ledgers: Iterable[Ledger]
    ) -> list[Ledger]:
        """Those with a call that stays unfinished on the device after a member has died.

        The dead rank may have queued the call too. Within a host NCCL then sets no error.
        """
        dead = [rank for rank, each in gone.items() if each.is_final and each.how == "died"]
        if not dead or now < self._next_look:
            return []
        self._next_look = now + _UNFINISHED_SECONDS
        before, self._unfinished = self._unfinished, {}
        for ledger in ledgers:
            if not ledger.error and any(includes(ledger.ranges, rank) for rank in dead):
                self._unfinished[ledger] = {
                    (source, call)
                    for source, unfinished in enumerate(ledger.unfinished_calls)
                    for call in unfinished()
                }
        return [each for each, calls in self._unfinished.items() if calls & before.get(each, set())]

    def due(self, now: float, gone: Mapping[int, Departure], is_needed: bool) -> Inquiry | None:
        """`is_needed` says that this rank waits for one that is gone, and that no report names."""
        for ledger, need in list(self.broken.items()):
            if ledger.error or self._verdicts.loss_of(need.ranks, gone):
                del self.broken[ledger]
        broken = next(((self._rank, need) for need in list(self.broken.values())), None)
        if now < self._put_off_until or not (broken or (is_needed and now >= self._quiet_until)):
            return None
        known = tuple(sorted(gone.values(), key=_is_blameless)[:MAX_GONE])
        return Inquiry(self._rank, self._everyone, None, True, broken, known)

    def note_verdict(self, now: float, inquiry: Inquiry, verdict: Verdict) -> None:
        if verdict.again_in:
            self._put_off_until = now + verdict.again_in
            return
        self._quiet_until = now + (0 if verdict.report else 4 * self._pace.news_seconds)
        asked = inquiry.broken and inquiry.broken[1]
        for ledger, need in list(self.broken.items()):
            if asked and (need.key, need.ranks) == (asked.key, asked.ranks):
                del self.broken[ledger]


def _is_blameless(departure: Departure) -> bool:
    return departure.is_consequence or not (departure.exception or departure.how == "died")
