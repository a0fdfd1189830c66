"""Puts what this rank knows of itself into statements."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence

from safecoll._checks.exchange.channel import Channel
from safecoll._checks.exchange.evidence import (
    NO_COUNTS,
    Counts,
    Departure,
    Dispute,
    PastCall,
    PastCalls,
    Statement,
    Wait,
)
from safecoll._checks.exchange.parting import Frame
from safecoll._checks.mismatch import unused
from safecoll._checks.record import blocking, blocks, fingerprint, snapshot
from safecoll._checks.record.call_log import CallLog
from safecoll._checks.record.events import Issued, Route, indexed
from safecoll._checks.record.wording import as_users_see_it, shown
from safecoll._checks.watchdog.inbox import Refusal
from safecoll._checks.watchdog.registry import Registry
from safecoll._checks.watchdog.waits import Waits, counter_of, progress_of, text_of
from safecoll._faults import site, stacks, stop
from safecoll._faults.report import EVERY_GROUP, MAX_DESCRIBED_RANKS, RankInfo
from safecoll._faults.site import Where
from safecoll._faults.stacks import Stack
from safecoll._faults.text import cut
from safecoll._torch import frames

_MAX_COUNTERS = 256
_LAST_CALLS = 8
_HISTORY = 256
# In a large job only these ranks, and those that a report may be about, say all that they know.
_TALKATIVE_RANKS = 8


class StatusBuilder:
    """Builds this rank's statements.

    The watchdog's thread uses it. `info` only reads, so any thread may call that.
    """

    def __init__(self, channel: Channel, waits: Waits, registry: Registry) -> None:
        self._rank = channel.board.rank
        self._waits = waits
        self._registry = registry
        self.says_all = channel.size <= MAX_DESCRIBED_RANKS or self._rank < _TALKATIVE_RANKS
        self.refusal: Refusal | None = None
        self._retired = Counts({}, {}, (), is_complete=True)

    def remember(self, call_log: CallLog) -> None:
        """Its group is destroyed, but a peer may still hold it and ask."""
        self._retired = _joined(self._retired, [call_log])

    def where(self) -> Where:
        waiting = self._waits.thread()
        if waiting:
            return waiting.site.text()
        return site.of_main_thread().text()

    def of_waits(self, waits: Sequence[Wait], has_other_threads: bool) -> Statement:
        is_waiting = any(wait.kind == "call" for wait in waits)
        counts = self._counts(self._registry.call_logs)
        said = self._statement(counts, self._registry.latest, is_wanted=not is_waiting)
        if not is_waiting:
            said = said._replace(unused=unused.parameters(self._registry.call_logs))
        return said._replace(waits=tuple(waits), has_other_threads=has_other_threads)

    def of_answer(self, answer: str | None) -> Statement:
        said = self._statement(NO_COUNTS, self._registry.latest, is_wanted=False)
        return said._replace(answer=answer)

    def of_dispute(self, dispute: Dispute, call_log: CallLog | None) -> Statement:
        is_party = self._rank in dispute.calls
        counts = self._counts([call_log] if call_log else [], is_all=False)
        said = self._statement(counts, call_log, is_wanted=is_party)
        if not call_log:
            return said
        if dispute.route:
            own = None
            if is_party:
                own = self._own_half(dispute, dispute.route, call_log)
            if own:
                return said._replace(call=own.call, where=own.event.origin.text)
            return said
        said = said._replace(may_have_replayed=self._may_have_replayed(dispute, call_log))
        event = call_log.event_at(dispute.number)
        if not event:
            return said
        if is_party or self.says_all:
            said = said._replace(history=_history(call_log, dispute.number))
        if said.where.line != event.origin.text.line:  # It has gone on since.
            said = said._replace(frames=())
        said = said._replace(unused=unused.parameters(self._registry.call_logs))
        name = fingerprint.spelled_out(event.fingerprint).name
        return said._replace(where=event.origin.text, call=event.fingerprint, whole_name=name)

    def _own_half(self, dispute: Dispute, route: Route, call_log: CallLog) -> Issued | None:
        if self._rank == dispute.accused:
            route = Route(not route.is_send, call_log.members.index(dispute.accuser), route.tag)
        transfers = call_log.transfers
        if not transfers:
            return None
        return transfers.find(route, dispute.number) or transfers.wildcard_for(
            route, dispute.number
        )

    def _may_have_replayed(self, dispute: Dispute, call_log: CallLog) -> bool:
        return any(
            not fingerprint.difference(own, call_log.index, call, call_log.members.index(rank))
            for rank, (call, _) in dispute.calls.items()
            if rank != self._rank
            for own in list(call_log.replayable)
        )

    def departure(self, departure: Departure) -> Departure:
        """With the rest filled in."""
        return departure._replace(
            info=self._info(self._registry.latest, _LAST_CALLS // 2, ()),
            counts=self._counts(self._registry.call_logs),
            refusal=self._refusal(),
            unused=unused.parameters(self._registry.call_logs) if departure.exception else (),
        )

    def info(self, last: CallLog | None) -> RankInfo:
        return self._info(last, _LAST_CALLS, self._stack())

    def _stack(self) -> Stack:
        """That of the thread which waits, or else of the main thread."""
        waiting = self._waits.thread()
        return stacks.of_thread(waiting.ident if waiting else None)

    def _info(self, last: CallLog | None, calls: int, stack: Stack) -> RankInfo:
        """Calls are in order within a group, and those of the group `last` come last."""
        told = []
        for call_log in sorted(self._registry.call_logs, key=lambda each: each is last):
            told += _last_calls(call_log, calls if call_log is last else 1)
        lines = blocking.lines_of(stack)
        return RankInfo(snapshot.host(), os.getpid(), tuple(told[-2 * calls :]), lines)

    def _statement(self, counts: Counts, last: CallLog | None, is_wanted: bool) -> Statement:
        error = blocking.first_of(stacks.exception_of_the_main_thread())
        exception = None
        if error and not stop.is_due_to_a_peer(error):
            exception = blocking.describe(error)
        info = RankInfo(snapshot.host(), os.getpid())
        said = Statement(self._rank, self.where(), info, counts, self._refusal(), exception)
        stack = self._stack()
        if is_wanted or exception or self.says_all:
            said = said._replace(
                info=self._info(last, _LAST_CALLS, stack), frames=_frames_in(stack)
            )
        is_loading = any(frames.is_waiting_for_a_worker(code) for code, _ in stack)
        return said._replace(is_loading=is_loading)

    def _refusal(self) -> str | None:
        """The error of this rank's latest call, if it was refused."""
        if self.refusal and self.refusal.calls == progress_of(self._registry.call_logs):
            return self.refusal.text
        return None

    def _counts(self, call_logs: Sequence[CallLog], is_all: bool = True) -> Counts:
        counts = _joined(self._retired if is_all else Counts({}, {}), call_logs)
        if is_all:  # Open wildcards have yet to be counted. They leave no doubt about a pair.
            unsure = [f"{e.key}/" for e in call_logs if e.transfers and e.transfers.wildcards]
            counts = counts._replace(doubtful=(*counts.doubtful, *unsure))
        if self._registry.has_an_unobserved_group:
            counts = counts._replace(doubtful=(*counts.doubtful, EVERY_GROUP))
        counts.made.update(dict.fromkeys(blocking.latest_turn, 1))
        for call in (call for position in self._waits.positions for call in position.unreached):
            counter = counter_of(call.key, call.route) if call.route else call.key
            counts.reached[counter] = min(counts.reached.get(counter, call.number), call.number - 1)
        return counts


def _frames_in(stack: Stack) -> tuple[Frame, ...]:
    return tuple(
        Frame(str(place), place.is_in_a_package, cut(place.source.strip(), 60))
        for place in reversed(site.path_in(stack))
    )


def _joined(before: Counts, call_logs: Sequence[CallLog]) -> Counts:
    made = dict(before.made)
    doubtful = list(before.doubtful)
    routes: dict[str, int] = {}
    for call_log in call_logs:
        made[call_log.key] = call_log.count
        if call_log.replayable or not call_log.is_compared:
            doubtful.append(call_log.key)
        transfers = call_log.transfers
        if transfers:
            counts = all_counts = transfers.counts()
            if len(counts) > _MAX_COUNTERS:
                latest = [each.route for each in transfers.last(_MAX_COUNTERS) if each.route]
                counts = {route: counts[route] for route in latest if route in counts}
            routes |= {counter_of(call_log.key, route): count for route, count in counts.items()}
            is_whole = len(counts) == len(all_counts) and not transfers.is_partial
            if not is_whole:
                doubtful.append(f"{call_log.key}/")
        if call_log.traits.was_used_unchecked:
            doubtful.append(f"{call_log.key}/")
    dropped = max(len(before.made) - _MAX_COUNTERS, 0)
    made = dict(itertools.islice(made.items(), dropped, None)) | routes
    return Counts(made, {}, tuple(doubtful[-_MAX_COUNTERS:]), before.is_complete and not dropped)


def _last_calls(call_log: CallLog, most: int) -> list[str]:
    count, events = call_log.recent(call_log.count - most)
    calls = [Issued(call_log.key, e, n) for n, e in enumerate(events, count + 1 - len(events))]
    transfers = call_log.transfers
    if transfers:
        calls = sorted([*calls, *transfers.last(most)], key=Issued.position)
    told = [shown(text_of(call, call_log), call.event.origin.text) for call in calls[-most:]]
    return [f"{call} on {call_log.title}, {line}" for call, line in told]


def _history(call_log: CallLog, number: int) -> PastCalls:
    numbers = range(max(number - _HISTORY, 0) + 1, number + 1)
    distinct, order = indexed([event for event in map(call_log.event_at, numbers) if event])
    steps = [
        PastCall(
            str(as_users_see_it(event.fingerprint, call_log.members)),
            event.origin.text,
            blocks.lines_of(event.origin.path),
            blocks.around(event.origin.path),
            event.origin.thread,
            event.origin.is_fsdps or event.site.is_in_a_hook,
        )
        for event in distinct
    ]
    return PastCalls(steps, order)
