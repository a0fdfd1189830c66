"""What this rank's threads and streams wait for, and since when. A call pays nothing for it."""

import math
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from safecoll._checks import times
from safecoll._checks.exchange.evidence import TURN, AwaitedCall, Wait
from safecoll._checks.record import blocking, fingerprint
from safecoll._checks.record.blocking import Blocked, WorkWait
from safecoll._checks.record.call_log import CallLog
from safecoll._checks.record.events import Position, RecordedCall, Route
from safecoll._checks.record.fingerprint import as_users_see_it
from safecoll._checks.watchdog.registry import Registry
from safecoll._faults import site
from safecoll._faults.ranges import Ranges, to_ranges
from safecoll._faults.site import Site, Where

_TAKING_ALL = ("all_reduce", "all_gather", "reduce_scatter", "barrier", "recv")
_MAX_GUESSES = 16


class _Seen(NamedTuple):
    """A wait as it is observed at every tick, which is cheaper than saying what it is."""

    subject: Blocked | Position | CallLog
    calls: Sequence[RecordedCall]
    is_certain: bool = False
    thread: int | None = None
    # When it began, if that can be told without having seen it begin.
    since: float | None = None


class WaitingThread(NamedTuple):
    """A thread of the program that is blocked, and its line."""

    ident: int
    site: Site


def counter_of(key: str, route: Route) -> str:
    return f"{key}/{'send' if route.is_send else 'recv'}/{route.peer}/{route.tag}"


def text_of(recorded: RecordedCall, call_log: CallLog) -> str:
    return str(as_users_see_it(fingerprint.spelled_out(recorded.call), call_log.members))


def awaited_call_of(
    recorded: RecordedCall, call_log: CallLog, on_a_stream: bool = False
) -> AwaitedCall:
    call = recorded.call
    ranks = call_log.ranges
    counter = call_log.key
    if recorded.route:
        peers = set(range(len(call_log.members))) - {call_log.index}
        if call.root is not None:
            peers = {call.root}
        ranks = to_ranges(call_log.members[peer] for peer in sorted(peers))
        theirs = Route(not recorded.route.is_send, call_log.index, recorded.route.tag)
        counter = counter_of(call_log.key, theirs)
    elif call.members:
        ranks = to_ranges(rank for run in fingerprint.runs_of(call) for rank in run)
    return AwaitedCall(
        key=call_log.key,
        title=call_log.title,
        ranks=ranks,
        counter=counter,
        number=recorded.number,
        call=text_of(recorded, call_log),
        site=recorded.event.origin.text,
        takes_all=call.call in _TAKING_ALL and call.numel != 0,
        is_on_device=call_log.device is not None,
        holds_back=_held_back_by(recorded, call_log) if on_a_stream else (),
        is_of_a_new_group=call.call == "new_group",
    )


def _held_back_by(recorded: RecordedCall, call_log: CallLog) -> tuple[tuple[str, int], ...]:
    # Every batch goes through torch's functions, so a call that is inside none of them is alone.
    if (
        not (recorded.route and call_log.p2p_log and recorded.call.numel)
        or recorded.event.site.inside
    ):
        return ()
    later = [
        (counter_of(call_log.key, route), number)
        for route, number in call_log.p2p_log.first_after(recorded).items()
        if call_log.traits.has_one_queue or route.peer == recorded.peer
    ]
    return tuple(later[-_MAX_GUESSES:])


def broken_call(call_log: CallLog, peers: Ranges) -> AwaitedCall:
    """Return the latest call that can have lost a connection to one of `peers`."""
    calls = sorted(_latest_calls(call_log, _MAX_GUESSES), key=RecordedCall.position)
    awaited_calls = [awaited_call_of(call, call_log) for call in reversed(calls)]
    unknown = AwaitedCall(
        call_log.key, call_log.title, peers, "?", 0, "a call", site.of_caller().text()
    )
    return next((awaited for awaited in awaited_calls if awaited.ranks == peers), unknown)


class Waits:
    """What this rank's threads and streams are waiting for.

    The watchdog's thread looks at them at every step, but at stacks only when it has cause.
    """

    def __init__(self) -> None:
        self.positions: list[Position] = []
        self.has_read_stacks = False
        # Whether the process was suspended between the last two steps.
        self.was_suspended = False
        self._call_logs: dict[str, CallLog] = {}
        self._looked_at = math.inf
        self._seen: dict[object, tuple[_Seen, float]] = {}
        # By key: how many calls the group has made, and since when.
        self._counts: dict[str, tuple[int, float]] = {}
        self._started_at: float | None = None
        self._resumed_at = -math.inf

    def note_calls(self, now: float, registry: Registry) -> None:
        """Note which groups have made calls since the last step."""
        self._call_logs = {call_log.key: call_log for call_log in registry.call_logs}
        missed = max(now - self._looked_at - times.LONGEST_GAP, 0)  # The process was suspended.
        self._looked_at = now
        self.was_suspended = missed > 0
        if self._started_at is None:
            self._started_at = now
        if missed:
            self._resumed_at = now - times.LONGEST_GAP
            self._seen = {key: (seen, since + missed) for key, (seen, since) in self._seen.items()}
        before = self._counts
        self._counts = {}
        for key, call_log in self._call_logs.items():
            count = progress_of([call_log])
            known, since = before.get(key, (None, now))
            self._counts[key] = count, since + missed if count == known else now

    def seconds_without_progress(self, now: float) -> float:
        """Since the rank's last call, or since a thread entered a call or a wait that it is in."""
        moved = {key: since for key, (_, since) in self._counts.items()}
        starts = [max(moved.values(), default=self._started_at or now)]
        starts += [since for key, since in moved.items() if self._call_logs[key].is_attended]
        starts += [each.since for each in blocking.work_waits().values()]
        return now - min(starts)

    def observe(self, now: float, registry: Registry, *, reads_stacks: bool) -> None:
        if registry.progress:
            self.positions = registry.progress.positions()
        else:
            self.positions = []
        before = self._seen
        self._seen = {
            key: (seen, before[key][1] if key in before else self._start_of(seen, now))
            for key, seen in self._look(registry.latest, reads_stacks)
        }
        self.has_read_stacks = reads_stacks

    def _start_of(self, seen: _Seen, now: float) -> float:
        if seen.since is None or self.has_read_stacks:
            return now
        return min(seen.since, now)

    def is_in_a_call(self) -> bool:
        if not self.has_read_stacks:
            is_attended = any(each.is_attended for each in self._call_logs.values())
            return is_attended or bool(blocking.turns or blocking.work_waits())
        return any(
            isinstance(seen.subject, Blocked) and (seen.is_certain or seen.subject.kind != "torch")
            for seen, _ in self._seen.values()
        )

    def lasting(self, now: float, seconds: float) -> dict[object, Wait]:
        """Return the waits that have lasted so long, each under a key that it keeps until it ends.

        Some of them may turn out to be for nobody.
        """
        return {
            identity: self._described(seen, now - since)
            for identity, (seen, since) in self._seen.items()
            if now - since >= seconds
        }

    def thread(self) -> WaitingThread | None:
        """Return the thread that waits, or the main one if several do."""
        found = [
            WaitingThread(seen.thread, seen.subject.site)
            for seen, _ in self._seen.values()
            if seen.thread and isinstance(seen.subject, Blocked)
        ]
        main = threading.main_thread().ident
        return min(found, key=lambda each: each.ident != main, default=None)

    def has_other_threads(self, now: float, seconds: float) -> bool:
        waiting = [seen.thread for seen, since in self._seen.values() if now - since >= seconds]
        return blocking.has_others_than(set(filter(None, waiting)))

    def _since(
        self, blocked: Blocked, calls: list[RecordedCall], work_wait: WorkWait | None
    ) -> float | None:
        """A blocking call has waited since it was made, and so has a backward pass for its last."""
        if work_wait:
            return max(work_wait.since, self._resumed_at)
        if len(calls) == 1 and blocked.kind in ("call", "torch") and calls[0].key in self._counts:
            return self._counts[calls[0].key][1]
        return None

    def _look(self, last: CallLog | None, reads_stacks: bool) -> Iterator[tuple[object, _Seen]]:
        call_logs = [each for each in self._call_logs.values() if len(each.members) > 1]
        marks = tuple(position.mark for position in self.positions)
        waiting = blocking.blocked() if reads_stacks else {}
        work_waits = blocking.work_waits()
        for thread, blocked in (waiting | blocking.in_turns()).items():
            work_wait = work_waits.get(thread) if blocked.kind == "call" else None
            calls, is_certain = _awaited_by(work_wait, blocked, call_logs, last)
            # Without a number of its own, a wait is told from the next by everything else.
            names = tuple((call.key, call.route, call.number) for call in calls if call.number)
            if names and len(names) == len(calls):
                rest = None
            else:
                rest = (progress_of(call_logs), marks)
            turn = blocking.turns.get(thread)
            place = (blocked.site.identity(), blocked.offset)
            yield (
                (thread, place, turn.turn.name if turn else (names, rest)),
                _Seen(blocked, calls, is_certain, thread, self._since(blocked, calls, work_wait)),
            )
        for position in self.positions:
            if position.awaited or position.unreached:
                ahead = bool(position.unreached), position.is_behind
                yield (
                    (position.mark, len(position.awaited), ahead),
                    _Seen(position, position.awaited),
                )
        for call_log in call_logs:
            is_comparable = call_log.is_compared and not (
                call_log.error or call_log.traits.has_optional_calls
            )
            if is_comparable:
                latest = call_log.recorded_call(call_log.count)
                if latest:
                    yield (call_log.key, latest.number), _Seen(call_log, [latest])

    def _awaited_calls(
        self, calls: Sequence[RecordedCall], on_a_stream: bool = False
    ) -> tuple[AwaitedCall, ...]:
        known = [(call, self._call_logs.get(call.key)) for call in calls]
        return tuple(
            awaited_call_of(call, call_log, on_a_stream) for call, call_log in known if call_log
        )

    def _described(self, seen: _Seen, seconds: float) -> Wait:
        subject = seen.subject
        awaited_calls = self._awaited_calls(seen.calls, isinstance(seen.subject, Position))
        where = awaited_calls[0].site if awaited_calls else Where("")
        if isinstance(subject, CallLog):
            return Wait("ahead", awaited_calls, where, seconds)
        if isinstance(subject, Position):
            # A send or a broadcast may have ended without its peers, and no later mark shows that.
            is_certain = all(awaited.takes_all for awaited in awaited_calls)
            unreached = next(iter(self._awaited_calls(subject.unreached[:1])), None)
            return Wait(
                "stream", awaited_calls, where, seconds, is_certain, unreached, subject.is_behind
            )
        where = subject.site.text()
        if subject.kind == "turn":
            waiting = blocking.turns.get(seen.thread or 0)
            if waiting:
                turn = waiting.turn
                awaited = AwaitedCall(
                    TURN, "", to_ranges(turn.ranks), turn.name, 1, turn.helper, where, True
                )
                return Wait("call", (awaited,), where, seconds, True)
        if subject.kind == "device":
            return Wait("device", (), where, seconds, True)
        is_call = subject.kind == "call" or (subject.kind == "wait" and seen.is_certain)
        return Wait("call" if is_call else "unseen", awaited_calls, where, seconds, seen.is_certain)


def progress_of(call_logs: Sequence[CallLog]) -> int:
    return sum(each.count + (each.p2p_log.total if each.p2p_log else 0) for each in call_logs)


def _awaited_by(
    work_wait: WorkWait | None, blocked: Blocked, call_logs: Sequence[CallLog], last: CallLog | None
) -> tuple[list[RecordedCall], bool]:
    """The calls that the thread may be waiting for, and whether it surely waits for that one."""
    if blocked.kind in ("turn", "device"):
        return [], False
    has_timeout = bool(work_wait and work_wait.timeout)
    if work_wait and work_wait.call:
        return [work_wait.call], not has_timeout
    latest = {call_log: _latest_calls(call_log, 1) for call_log in call_logs}
    line = _line_of(blocked.site)
    own = [call for calls in latest.values() for call in calls if _line_of(call.event.site) == line]
    if last and len(blocking.callers) == 1:
        own = sorted((c for c in own if c.key == last.key), key=RecordedCall.position)[-1:] or own
    if own or blocked.kind != "wait":
        # Other work of torch's may be computing, but a backward pass ends by waiting for its calls.
        is_waiting = blocked.kind != "torch" or blocked.site.text().is_in_a_backward_pass
        return own, len(own) == 1 and is_waiting and line is not None and not has_timeout
    guesses = [call for call_log in call_logs for call in _latest_calls(call_log, _MAX_GUESSES)]
    return [call for call in guesses if call.event.fingerprint.call != "new_group"][
        :_MAX_GUESSES
    ], False


def _latest_calls(call_log: CallLog, p2p_log: int) -> list[RecordedCall]:
    if call_log.p2p_log:
        recent = call_log.p2p_log.last(p2p_log)
    else:
        recent = []
    return [*recent, *filter(None, [call_log.recorded_call(call_log.count)])]


def _line_of(where: Site) -> tuple[int, int] | None:
    place = where.user or where.package
    if not place:
        return None
    return (id(place.code), place.line_number)
