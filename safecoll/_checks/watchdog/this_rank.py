"""Takes this rank's snapshot: where it is, which calls it has made, and what it waits for."""

import itertools
import os
from collections.abc import Sequence

from safecoll._checks.exchange.evidence import (
    NO_COUNTS,
    Counts,
    Departure,
    Frame,
    Inquiry,
    Snapshot,
    shown,
)
from safecoll._checks.record import blocking, summary
from safecoll._checks.record.call_log import CallLog
from safecoll._checks.record.events import RecordedCall
from safecoll._checks.watchdog import unused
from safecoll._checks.watchdog.monitor import Monitor
from safecoll._checks.watchdog.waits import counter_of, progress_of, text_of
from safecoll._faults import site, stacks
from safecoll._faults.report import EVERY_GROUP, RankInfo
from safecoll._faults.site import Where
from safecoll._faults.stacks import Stack
from safecoll._faults.stop import is_due_to_a_peer
from safecoll._faults.text import cut
from safecoll._torch import frames

_MAX_COUNTERS = 256
_LAST_CALLS = 8


def take_snapshot(monitor: Monitor, inquiry: Inquiry) -> Snapshot:
    """Describe this rank for an inquiry.

    In a large job, only the ranks that a report may be about include their calls and stack.
    """
    error = blocking.first_of(stacks.exception_of_the_main_thread())
    stack = _stack(monitor)
    snapshot = Snapshot(
        rank=monitor.rank,
        where=where(monitor),
        info=RankInfo(summary.host(), os.getpid()),
        counts=NO_COUNTS,
        refusal=_refusal(monitor),
        exception=blocking.describe(error) if error and not is_due_to_a_peer(error) else None,
        is_loading=any(frames.is_waiting_for_a_worker(code) for code, _ in stack),
    )
    last = monitor.registry.latest
    may_be_named = bool(snapshot.exception)
    if inquiry.dispute:
        group = monitor.registry.get(inquiry.dispute.key)
        last = group.call_log if group else None
        may_be_named |= monitor.rank in inquiry.dispute.calls
        snapshot = snapshot._replace(
            counts=_counts(monitor, Counts({}, {}), [last] if last else [])
        )
    elif inquiry.shortest_wait is not None:
        snapshot = _with_waits(monitor, snapshot, inquiry.shortest_wait)
        may_be_named |= not any(wait.kind == "call" for wait in snapshot.waits)
    if may_be_named or monitor.says_all:
        return snapshot._replace(
            info=_info(monitor, last, _LAST_CALLS, stack), frames=_frames(stack)
        )
    return snapshot


def _with_waits(monitor: Monitor, snapshot: Snapshot, shortest: float) -> Snapshot:
    waits = monitor.waits.lasting(monitor.now, shortest)
    if not (monitor.says_all or monitor.departures.known):  # Leave out calls that may be over.
        real = monitor.real_waits(waits)
        waits = {key: wait for key, wait in waits.items() if wait.kind != "ahead" or key in real}
    is_in_a_call = any(wait.kind == "call" for wait in waits.values())
    return snapshot._replace(
        counts=_counts_of_all_groups(monitor),
        waits=tuple(waits.values()),
        has_other_threads=monitor.waits.has_other_threads(monitor.now, shortest),
        unused=() if is_in_a_call else unused.parameters(monitor.registry.call_logs),
        timed_out=next((each.broken for each in monitor.requests if each.has_timed_out), None),
    )


def completed(monitor: Monitor, departure: Departure) -> Departure:
    """Add this rank's last calls and its counts to what it publishes as it ends."""
    return departure._replace(
        info=_info(monitor, monitor.registry.latest, _LAST_CALLS // 2, ()),
        counts=_counts_of_all_groups(monitor),
        refusal=_refusal(monitor),
        unused=unused.parameters(monitor.registry.call_logs) if departure.exception else (),
    )


def where(monitor: Monitor) -> Where:
    waiting = monitor.waits.thread()
    return (waiting.site if waiting else site.of_main_thread()).text()


def info(monitor: Monitor, last: CallLog) -> RankInfo:
    """Describe this rank for a report. It only reads, so any thread may call it."""
    return _info(monitor, last, _LAST_CALLS, _stack(monitor))


def _stack(monitor: Monitor) -> Stack:
    """Return the stack of the thread that waits, or else that of the main thread."""
    waiting = monitor.waits.thread()
    return stacks.of_thread(waiting.ident if waiting else None)


def _frames(stack: Stack) -> tuple[Frame, ...]:
    return tuple(
        Frame(str(place), place.is_in_a_package, cut(place.source.strip(), 60))
        for place in reversed(site.path_in(stack))
    )


def _refusal(monitor: Monitor) -> str | None:
    """Return the error of this rank's latest call, if its arguments were refused."""
    refusal = monitor.refusal
    if refusal and refusal.calls == progress_of(monitor.registry.call_logs):
        return refusal.text
    return None


def _info(monitor: Monitor, last: CallLog | None, calls: int, stack: Stack) -> RankInfo:
    """Calls are in order within a group, and those of the group `last` come last."""
    told = []
    for call_log in sorted(monitor.registry.call_logs, key=lambda each: each is last):
        told += _last_calls(call_log, calls if call_log is last else 1)
    lines = blocking.lines_of(stack)
    return RankInfo(summary.host(), os.getpid(), tuple(told[-2 * calls :]), lines)


def _last_calls(call_log: CallLog, most: int) -> list[str]:
    count, events = call_log.recent(call_log.count - most)
    calls = [
        RecordedCall(call_log.key, e, n) for n, e in enumerate(events, count + 1 - len(events))
    ]
    p2p_log = call_log.p2p_log
    if p2p_log:
        calls = sorted([*calls, *p2p_log.last(most)], key=RecordedCall.position)
    told = [shown(text_of(call, call_log), call.event.origin.text) for call in calls[-most:]]
    return [f"{call} on {call_log.title}, {line}" for call, line in told]


def _counts_of_all_groups(monitor: Monitor) -> Counts:
    call_logs = monitor.registry.call_logs
    counts = _counts(monitor, monitor.retired_counts, call_logs)
    # An open receive from any rank has yet to be counted.
    unsure = [f"{e.key}/" for e in call_logs if e.p2p_log and e.p2p_log.wildcards]
    return counts._replace(doubtful=(*counts.doubtful, *unsure))


def _counts(monitor: Monitor, before: Counts, call_logs: Sequence[CallLog]) -> Counts:
    counts = with_counts_of(before, call_logs)
    if monitor.registry.has_an_unobserved_group:
        counts = counts._replace(doubtful=(*counts.doubtful, EVERY_GROUP))
    counts.made.update(dict.fromkeys(blocking.latest_turn, 1))
    for call in (call for position in monitor.waits.positions for call in position.unreached):
        counter = counter_of(call.key, call.route) if call.route else call.key
        counts.reached[counter] = min(counts.reached.get(counter, call.number), call.number - 1)
    return counts


def with_counts_of(before: Counts, call_logs: Sequence[CallLog]) -> Counts:
    made = dict(before.made)
    doubtful = list(before.doubtful)
    routes: dict[str, int] = {}
    for call_log in call_logs:
        made[call_log.key] = call_log.count
        if call_log.replayable or not call_log.is_compared:
            doubtful.append(call_log.key)
        p2p_log = call_log.p2p_log
        if p2p_log:
            counts = all_counts = p2p_log.counts()
            if len(counts) > _MAX_COUNTERS:
                latest = [each.route for each in p2p_log.last(_MAX_COUNTERS) if each.route]
                counts = {route: counts[route] for route in latest if route in counts}
            routes |= {counter_of(call_log.key, route): count for route, count in counts.items()}
            is_whole = len(counts) == len(all_counts) and not p2p_log.is_partial
            if not is_whole:
                doubtful.append(f"{call_log.key}/")
        if call_log.traits.was_used_unchecked:
            doubtful.append(f"{call_log.key}/")
    dropped = max(len(before.made) - _MAX_COUNTERS, 0)
    made = dict(itertools.islice(made.items(), dropped, None)) | routes
    return Counts(made, {}, tuple(doubtful[-_MAX_COUNTERS:]), before.is_complete and not dropped)
