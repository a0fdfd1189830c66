"""Puts what this rank knows of itself into statements."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Sequence

from safecoll._checks.detectors.evidence import (
    NO_COUNTS,
    Answer,
    Counts,
    Departure,
    Dispute,
    History,
    Statement,
    Step,
    Wait,
    Witness,
)
from safecoll._checks.detectors.report import MAX_WITNESSES, as_users_see_it, shown
from safecoll._checks.monitor.waits import Waits, counter_of, progress_of, text_of
from safecoll._checks.record import blocks, fingerprint, site, snapshot, threads
from safecoll._checks.record.events import Issued, indexed
from safecoll._checks.record.ledger import Ledger

_MAX_COUNTERS = 256
_LAST_CALLS, _HISTORY = 8, 256
# In a large job only these ranks, and those that a report may be about, say all that they know.
_TALKATIVE_RANKS = 8


class Testimony:
    def __init__(
        self, rank: int, size: int, waits: Waits, ledgers: Callable[[], Sequence[Ledger]]
    ) -> None:
        self._rank, self._waits, self._ledgers = rank, waits, ledgers
        self.says_all = size <= MAX_WITNESSES or rank < _TALKATIVE_RANKS
        self._refused: tuple[str, int] | None = None
        self._retired = Counts({}, {}, (), is_complete=True)

    def note_refusal(self, error: BaseException) -> None:
        text = f"{error} ({site.of_caller()})".replace("\n", " ")
        self._refused = text[:300], progress_of(self._ledgers())

    def remember(self, ledger: Ledger) -> None:
        """Its group is destroyed, but a peer may still hold it and ask."""
        self._retired = _joined(self._retired, [ledger])

    def where(self) -> str:
        waiting = self._waits.thread()
        return str(waiting[1].site if waiting else site.of_main_thread())

    def of_waits(
        self, waits: Sequence[Wait], has_other_threads: bool, last: Ledger | None
    ) -> Statement:
        is_waiting = any(wait.kind == "call" for wait in waits)
        said = self._statement(self._counts(self._ledgers()), last, not is_waiting)
        return said._replace(waits=tuple(waits), has_other_threads=has_other_threads)

    def of_answer(self, answer: Answer | None, last: Ledger | None) -> Statement:
        return self._statement(NO_COUNTS, last, is_wanted=False)._replace(answer=answer)

    def of_dispute(self, dispute: Dispute, ledger: Ledger | None) -> Statement:
        is_party = self._rank in dispute.calls
        said = self._statement(
            self._counts([ledger] if ledger else [], is_all=False), ledger, is_party
        )
        if not ledger or (dispute.route and not is_party):
            return said
        if dispute.route:
            is_send, _, tag = route = dispute.route
            if self._rank == dispute.accused:
                route = not is_send, ledger.members.index(dispute.accuser), tag
            if not (transfers := ledger.transfers):
                return said
            number = dispute.number
            own = transfers.find(route, number) or transfers.wildcard_for(route, number)
            return said._replace(call=own.call, where=str(own.event.site)) if own else said
        may_have_replayed = any(
            not fingerprint.difference(own, ledger.index, call, ledger.members.index(rank))
            for rank, (call, _) in dispute.calls.items()
            if rank != self._rank
            for own in list(ledger.replayable)
        )
        said = said._replace(may_have_replayed=may_have_replayed)
        if not (event := ledger.event_at(dispute.number)):
            return said
        history = _history(ledger, dispute.number) if is_party or self.says_all else None
        name = fingerprint.spelled_out(event.fingerprint).name
        return said._replace(
            where=str(event.site), call=event.fingerprint, whole_name=name, history=history
        )

    def departure(self, departure: Departure, last: Ledger | None) -> Departure:
        """With the rest filled in."""
        witness, counts = self.witness(last, _LAST_CALLS // 2), self._counts(self._ledgers())
        return departure._replace(
            witness=witness._replace(stack=()), counts=counts, refusal=self._refusal()
        )

    def witness(self, last: Ledger | None, calls: int = _LAST_CALLS) -> Witness:
        """Calls are in order within a group, and those of the latest call's group come last."""
        ledgers = sorted(self._ledgers(), key=lambda ledger: ledger is last)
        told = [
            text for each in ledgers for text in _last_calls(each, calls if each is last else 1)
        ]
        waiting = self._waits.thread()
        stack = threads.stack_of(waiting[0] if waiting else None)
        return Witness(snapshot.host(), os.getpid(), tuple(told[-2 * calls :]), stack)

    def _statement(self, counts: Counts, last: Ledger | None, is_wanted: bool) -> Statement:
        error = threads.first_of(threads.handled_by(None))
        exception = (
            threads.describe(error) if error and not threads.is_due_to_a_peer(error) else None
        )
        is_whole = is_wanted or exception or self.says_all
        witness = self.witness(last) if is_whole else Witness(snapshot.host(), os.getpid())
        return Statement(self._rank, self.where(), witness, counts, self._refusal(), exception)

    def _refusal(self) -> str | None:
        """The error of this rank's latest call, if it was refused."""
        text, progress = self._refused or (None, 0)
        return text if progress == progress_of(self._ledgers()) else None

    def _counts(self, ledgers: Sequence[Ledger], is_all: bool = True) -> Counts:
        counts = _joined(self._retired if is_all else Counts({}, {}), ledgers)
        if is_all:  # Open wildcards have yet to be counted. They leave no doubt about a pair.
            unsure = [f"{e.key}/" for e in ledgers if e.transfers and e.transfers.wildcards]
            counts = counts._replace(doubtful=(*counts.doubtful, *unsure))
        counts.made.update(dict.fromkeys(threads.latest_turn, 1))
        for call in (call for position in self._waits.positions for call in position.unreached):
            counter = counter_of(call.key, call.route) if call.route else call.key
            counts.reached[counter] = min(counts.reached.get(counter, call.number), call.number - 1)
        return counts


def _joined(before: Counts, ledgers: Sequence[Ledger]) -> Counts:
    made, doubtful = dict(before.made), list(before.doubtful)
    routes: dict[str, int] = {}
    for ledger in ledgers:
        made[ledger.key] = ledger.count
        doubtful += [ledger.key] * bool(ledger.replayable or not ledger.is_compared)
        if transfers := ledger.transfers:
            counts = all_counts = transfers.counts()
            if len(counts) > _MAX_COUNTERS:
                latest = [each.route for each in transfers.last(_MAX_COUNTERS) if each.route]
                counts = {route: counts[route] for route in latest if route in counts}
            routes |= {counter_of(ledger.key, route): count for route, count in counts.items()}
            is_whole = len(counts) == len(all_counts) and not transfers.is_partial
            doubtful += [f"{ledger.key}/"] * (not is_whole)
        doubtful += [f"{ledger.key}/"] * ledger.was_used_unchecked
    dropped = max(len(before.made) - _MAX_COUNTERS, 0)
    made = dict(itertools.islice(made.items(), dropped, None)) | routes
    return Counts(made, {}, tuple(doubtful[-_MAX_COUNTERS:]), before.is_complete and not dropped)


def _last_calls(ledger: Ledger, most: int) -> list[str]:
    count, events = ledger.recent(ledger.count - most)
    calls = [
        Issued(ledger.key, e, n, None, 0) for n, e in enumerate(events, count + 1 - len(events))
    ]
    if transfers := ledger.transfers:
        calls = sorted([*calls, *transfers.last(most)], key=Issued.position)
    told = [shown(text_of(call, ledger), str(call.event.site)) for call in calls[-most:]]
    return [f"{call} on {ledger.title}, {line}" for call, line in told]


def _history(ledger: Ledger, number: int) -> History:
    numbers = range(max(number - _HISTORY, 0) + 1, number + 1)
    distinct, order = indexed([event for event in map(ledger.event_at, numbers) if event])
    steps = [
        Step(
            str(as_users_see_it(event.fingerprint, ledger.members)),
            str(event.site),
            tuple(map(blocks.line_of, event.origin.path)),
            blocks.around(event.origin.path),
        )
        for event in distinct
    ]
    return History(steps, order)
