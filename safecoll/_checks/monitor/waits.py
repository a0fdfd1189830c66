"""What this rank's threads and streams wait for, and since when. A call pays nothing for it."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from safecoll._checks.detectors.evidence import TURN, Need, Wait
from safecoll._checks.detectors.report import as_users_see_it
from safecoll._checks.record import fingerprint, site, threads
from safecoll._checks.record.events import Issued, Ranges, Route, to_ranges
from safecoll._checks.record.ledger import Ledger
from safecoll._checks.record.progress import Position, Progress
from safecoll._checks.record.site import Site, line_number
from safecoll._checks.record.threads import Blocked

_TAKING_ALL = ("all_reduce", "all_gather", "reduce_scatter", "barrier", "recv")
_MAX_GUESSES = 16
# After a longer gap between two looks the process was suspended, perhaps with its whole job.
_LONGEST_GAP_SECONDS = 2.0


class _Seen(NamedTuple):
    """A wait as it is observed at every tick, which is cheaper than saying what it is."""

    subject: Blocked | Position | Ledger
    calls: Sequence[Issued]
    is_certain: bool = False
    thread: int | None = None


def counter_of(key: str, route: Route) -> str:
    return f"{key}/{'send' if route[0] else 'recv'}/{route[1]}/{route[2]}"


def latest_on(ledger: Ledger) -> Issued | None:
    event = ledger.event_at(count := ledger.count)
    return Issued(ledger.key, event, count, None, 0) if event else None


def text_of(issued: Issued, ledger: Ledger) -> str:
    return str(as_users_see_it(fingerprint.spelled_out(issued.call), ledger.members))


def need_of(issued: Issued, ledger: Ledger, on_a_stream: bool = False) -> Need:
    call, ranks, counter = issued.call, ledger.ranges, ledger.key
    if issued.route:
        peers = (
            set(range(len(ledger.members))) - {ledger.index} if call.root is None else [call.root]
        )
        ranks = to_ranges(ledger.members[peer] for peer in sorted(peers))
        counter = counter_of(ledger.key, (not issued.route[0], ledger.index, issued.route[2]))
    elif call.members:
        ranks = to_ranges(rank for run in fingerprint.runs_of(call) for rank in run)
    takes_all = call.call in _TAKING_ALL and call.numel != 0
    about = ledger.key, ledger.title, ranks, counter, issued.number, text_of(issued, ledger)
    held = _held_back_by(issued, ledger) if on_a_stream else ()
    return Need(*about, str(issued.event.site), takes_all, ledger.device is not None, held)


def _held_back_by(issued: Issued, ledger: Ledger) -> tuple[tuple[str, int], ...]:
    # Every batch goes through torch's functions, so a call that is inside none of them is alone.
    if not (issued.route and ledger.transfers and issued.call.numel) or issued.event.site.inside:
        return ()
    later = [
        (counter_of(ledger.key, route), number)
        for route, number in ledger.transfers.first_after(issued).items()
        if ledger.has_one_queue or route[1] == issued.peer
    ]
    return tuple(later[-_MAX_GUESSES:])


def broken_call(ledger: Ledger, peers: Ranges) -> Need:
    """The latest that can have lost a connection to one of `peers`."""
    calls = sorted(_latest_calls(ledger, _MAX_GUESSES), key=Issued.position)
    needs = [need_of(call, ledger) for call in reversed(calls)]
    unknown = Need(ledger.key, ledger.title, peers, "?", 0, "a call", str(site.of_caller()))
    return next((need for need in needs if need.ranks == peers), unknown)


class Waits:
    def __init__(self) -> None:
        self.progress: Progress | None = None
        self.positions: list[Position] = []
        self._ledgers: dict[str, Ledger] = {}
        self._looked_at = math.inf
        self._seen: dict[object, tuple[_Seen, float]] = {}

    def observe(self, now: float, ledgers: Sequence[Ledger], last: Ledger | None) -> None:
        self._ledgers = {ledger.key: ledger for ledger in ledgers}
        self.positions = self.progress.positions() if self.progress else []
        missed, self._looked_at = max(now - self._looked_at - _LONGEST_GAP_SECONDS, 0), now
        starts = {identity: since + missed for identity, (_, since) in self._seen.items()}
        self._seen = {key: (seen, starts.get(key, now)) for key, seen in self._look(last)}

    def is_in_a_call(self) -> bool:
        return any(
            isinstance(seen.subject, Blocked) and (seen.is_certain or seen.subject.kind != "torch")
            for seen, _ in self._seen.values()
        )

    def lasting(self, now: float, seconds: float) -> dict[object, Wait]:
        """Each stays under one key for as long as it lasts. Some may be for nobody."""
        return {
            identity: self._described(seen, now - since)
            for identity, (seen, since) in self._seen.items()
            if now - since >= seconds
        }

    def thread(self) -> tuple[int, Blocked] | None:
        """The one that waits, and the main one if several do."""
        found = {s.thread: s.subject for s, _ in self._seen.values() if s.thread}
        chosen = threading.main_thread().ident
        chosen = chosen if chosen in found else next(iter(found), None)
        return (
            (chosen, blocked) if chosen and isinstance(blocked := found[chosen], Blocked) else None
        )

    def has_other_threads(self, now: float, seconds: float) -> bool:
        waiting = [seen.thread for seen, since in self._seen.values() if now - since >= seconds]
        return threads.has_others_than(set(filter(None, waiting)))

    def _look(self, last: Ledger | None) -> Iterator[tuple[object, _Seen]]:
        ledgers = [each for each in self._ledgers.values() if len(each.members) > 1]
        marks = tuple(position.mark for position in self.positions)
        for thread, blocked in threads.blocked().items():
            calls, is_certain = _awaited_by(thread, blocked, ledgers, last)
            # Without a number of its own, a wait is told from the next by everything else.
            names = tuple(call[2:4] + call[:1] for call in calls if call.number)
            rest = None if names and len(names) == len(calls) else (progress_of(ledgers), marks)
            turn, place = threads.turns.get(thread), (blocked.site.identity(), blocked.offset)
            yield (
                (thread, place, (turn and turn.name) or (names, rest)),
                _Seen(blocked, calls, is_certain, thread),
            )
        for position in self.positions:
            if position.awaited or position.unreached:
                ahead = bool(position.unreached), position.is_behind
                yield (
                    (position.mark, len(position.awaited), ahead),
                    _Seen(position, position.awaited),
                )
        for ledger in ledgers:
            is_comparable = ledger.is_compared and not (ledger.error or ledger.has_optional_calls)
            if is_comparable and (latest := latest_on(ledger)):
                yield (ledger.key, latest.number), _Seen(ledger, [latest])

    def _needs(self, calls: Sequence[Issued], on_a_stream: bool = False) -> tuple[Need, ...]:
        known = [(call, self._ledgers.get(call.key)) for call in calls]
        return tuple(need_of(call, ledger, on_a_stream) for call, ledger in known if ledger)

    def _described(self, seen: _Seen, seconds: float) -> Wait:
        subject, needs = seen.subject, self._needs(seen.calls, isinstance(seen.subject, Position))
        where = needs[0].site if needs else ""
        if isinstance(subject, Ledger):
            return Wait("ahead", needs, where, seconds)
        if isinstance(subject, Position):
            # A send or a broadcast may have ended without its peers, and no later mark shows that.
            is_certain = all(need.takes_all for need in needs)
            unreached = next(iter(self._needs(subject.unreached[:1])), None)
            return Wait("stream", needs, where, seconds, is_certain, unreached, subject.is_behind)
        where = str(subject.site)
        if subject.kind == "turn" and (turn := threads.turns.get(seen.thread or 0)):
            need = Need(TURN, "", to_ranges(turn.ranks), turn.name, 1, turn.helper, where, True)
            return Wait("call", (need,), where, seconds, True)
        if subject.kind == "device":
            return Wait("device", (), where, seconds, True)
        is_call = subject.kind == "call" or (subject.kind == "wait" and seen.is_certain)
        return Wait("call" if is_call else "unseen", needs, where, seconds, seen.is_certain)


def progress_of(ledgers: Sequence[Ledger]) -> int:
    return sum(each.count + (each.transfers.total if each.transfers else 0) for each in ledgers)


def _awaited_by(
    thread: int, blocked: Blocked, ledgers: Sequence[Ledger], last: Ledger | None
) -> tuple[list[Issued], bool]:
    """The calls that the thread may be waiting for, and whether it surely waits for that one."""
    if blocked.kind in ("turn", "device"):
        return [], False
    issued, has_timeout = threads.awaited_by(thread) if blocked.kind == "call" else (None, False)
    if issued:
        return [Issued(*issued)], not has_timeout
    latest = {ledger: _latest_calls(ledger, 1) for ledger in ledgers}
    line = _line_of(blocked.site)
    own = [call for calls in latest.values() for call in calls if _line_of(call.event.site) == line]
    if last and len(threads.callers) == 1:
        own = sorted((c for c in own if c.key == last.key), key=Issued.position)[-1:] or own
    if own or blocked.kind != "wait":
        # Other work of torch's may be computing, but a backward pass ends by waiting for its calls.
        is_waiting = blocked.kind != "torch" or str(blocked.site).endswith("backward")
        return own, len(own) == 1 and is_waiting and line is not None and not has_timeout
    guesses = [call for ledger in ledgers for call in _latest_calls(ledger, _MAX_GUESSES)]
    return [call for call in guesses if call.event.fingerprint.call != "new_group"][
        :_MAX_GUESSES
    ], False


def _latest_calls(ledger: Ledger, transfers: int) -> list[Issued]:
    recent = ledger.transfers.last(transfers) if ledger.transfers else []
    return [*recent, *filter(None, [latest_on(ledger)])]


def _line_of(where: Site) -> tuple[int, int] | None:
    place = where.user or where.package
    return (id(place[0]), line_number(place)) if place else None
