"""Looks into closed connections and missing ranks, and stops the groups that need a lost rank."""

from dataclasses import dataclass, field

from safecoll._checks import times
from safecoll._checks.exchange.evidence import (
    TURN,
    AwaitedCall,
    BrokenCall,
    Departure,
    Inquiry,
    Wait,
)
from safecoll._checks.lost_rank import detector
from safecoll._checks.record.call_log import CallLog
from safecoll._checks.watchdog.check import Check, Heard
from safecoll._checks.watchdog.inbox import Request
from safecoll._checks.watchdog.monitor import Monitor, Outcome
from safecoll._checks.watchdog.verdicts import Fault
from safecoll._checks.watchdog.waits import broken_call
from safecoll._core.settings import settings
from safecoll._faults import delivery
from safecoll._faults.alarm import Alarm
from safecoll._faults.ranges import Ranges, from_ranges, includes, to_ranges


@dataclass
class _DeviceCalls:
    """The calls that were unfinished on the device at the latest look, after a rank had died."""

    by_call_log: dict[CallLog, set[object]] = field(default_factory=dict)
    next_look: float = 0.0


def suspect(monitor: Monitor) -> Inquiry | None:
    if monitor.tick.is_time_to_poll and monitor.channel.spans_hosts:
        _ask_about_awaited_ranks(monitor)
    gone = monitor.departures.known
    is_needed = bool(gone) and _stop_what_needs_the_lost(monitor)
    for call_log in _cut_off_by_a_death(monitor):
        monitor.requests.append(Request(call_log, broken=broken_call(call_log, call_log.ranges)))
    broken = None
    for request in monitor.requests:
        if request.broken and _loss_of(monitor, request.broken.ranks):
            _reply(monitor, request)
        elif request.broken and not (broken or request.call_log.error):
            broken = BrokenCall(monitor.rank, request.broken)
    if not (broken or is_needed) or _is_too_soon(monitor, is_urgent=broken is not None):
        return None
    known = tuple(sorted(gone.values(), key=_is_blameless)[: detector.MAX_GONE])
    return Inquiry(broken=broken, gone=known, shortest_wait=0.0)


def _is_too_soon(monitor: Monitor, is_urgent: bool) -> bool:
    last = monitor.outcomes.get(CHECK.topic)
    if last is None or last.verdict.report:
        return False
    pause = 0 if is_urgent else 4 * monitor.pace.poll_seconds
    return monitor.now < last.ended_at + (last.verdict.again_in or pause)


def _is_blameless(departure: Departure) -> bool:
    return departure.is_consequence or not (departure.exception or departure.how == "died")


def _ask_about_awaited_ranks(monitor: Monitor) -> None:
    lasting = monitor.waits.lasting(monitor.now, monitor.pace.window_seconds)
    for wait in monitor.real_waits(lasting).values():
        for awaited in wait.awaited_calls[:1]:
            monitor.departures.ask_about(_around(from_ranges(awaited.ranks), monitor.rank))
    # It may also be waiting for a send or a receive, which only a look at its stack would show.
    call_log = monitor.registry.latest
    is_quiet = monitor.now - monitor.activity.called_at >= monitor.pace.window_seconds
    if is_quiet and call_log and call_log.p2p_log:
        peers = {each.peer for each in call_log.p2p_log.last(2) if each.after == call_log.count}
        monitor.departures.ask_about(call_log.members[each] for each in peers if each is not None)


def _around(ranks: list[int], own: int) -> set[int]:
    """Return a rank's two neighbours among `ranks`, so that some rank asks about each."""
    at = ranks.index(own) if own in ranks else 0
    return {ranks[(at + step) % len(ranks)] for step in (-1, 0, 1)} - {own}


def _loss_of(monitor: Monitor, ranks: Ranges) -> Fault | None:
    """Return the report of one of these ranks' end, or of the fault that ended one."""
    gone = monitor.departures.known
    earlier = [each.after.id for r, each in gone.items() if each.after and includes(ranks, r)]
    for fault in monitor.verdicts.losses:
        if fault.report.id in earlier or any(includes(ranks, rank) for rank in fault.gone):
            return fault
    return None


def _reply(monitor: Monitor, request: Request) -> None:
    """Tell a caller whose connection broke which loss is behind that, if any."""
    call_log = request.call_log
    broken = request.broken
    if not broken or call_log.error or call_log.is_disputed:  # A mismatch is the better error.
        return
    request.broken = None
    request.loss = _loss_of(monitor, broken.ranks)
    # Without the store, only closed connections tell the group's other hosts.
    if request.loss and monitor.channel.store.failure and broken.ranks == call_log.ranges:
        monitor.verdicts.stop(request.loss, [call_log])
    elif request.loss and settings.only_warns:
        delivery.announce(request.loss.report)


def _stop_what_needs_the_lost(monitor: Monitor) -> bool:
    """Stop the groups that wait for a lost rank.

    It returns whether this rank waits for one that is gone, and that no report names yet.
    """
    is_unreported = False
    for wait in monitor.waits.lasting(monitor.now, 0).values():
        for awaited in wait.awaited_calls:
            alarm = _alarm_of(monitor, awaited)
            if alarm is None or alarm.error:
                continue
            ranks = detector.lost_to(wait, awaited, monitor.departures.known)
            fault = _loss_of(monitor, to_ranges(ranks)) or _loss_during(monitor, wait, awaited)
            if fault:
                _free(monitor, wait, awaited, alarm, fault)
            elif ranks:
                is_unreported = True
    return is_unreported


def _alarm_of(monitor: Monitor, awaited: AwaitedCall) -> Alarm | None:
    if awaited.key == TURN:
        return monitor.registry.outside_groups
    group = monitor.registry.get(awaited.key)
    return group.call_log if group else None


def _loss_during(monitor: Monitor, wait: Wait, awaited: AwaitedCall) -> Fault | None:
    """A rank may have been lost in the middle of a call that it had made."""
    if not awaited.is_collective or (wait.kind == "ahead" and not awaited.is_on_device):
        return None
    return next((each for each in monitor.verdicts.losses if awaited.key in each.report.keys), None)


def _free(monitor: Monitor, wait: Wait, awaited: AwaitedCall, alarm: Alarm, fault: Fault) -> None:
    """An abort closes all of a Gloo group's connections, so Gloo first gets time to raise."""
    has_had_time = monitor.now - fault.since >= times.GLOO_RAISING
    is_stuck = has_had_time and wait.kind != "ahead" and wait.seconds >= times.GLOO_RAISING
    if awaited.is_on_device or awaited.key == TURN or is_stuck:
        monitor.verdicts.stop(fault, [alarm])
    elif has_had_time and not alarm.is_attended:
        monitor.verdicts.tell(fault)


def _cut_off_by_a_death(monitor: Monitor) -> list[CallLog]:
    """Return the groups with a call that stays unfinished on the device after a member has died.

    The dead rank may have queued the call too. Within a host NCCL then sets no error.
    """
    gone = monitor.departures.known
    dead = [rank for rank, each in gone.items() if each.is_final and each.how == "died"]
    calls = monitor.memory(_DeviceCalls)
    if not dead or monitor.now < calls.next_look:
        return []
    calls.next_look = monitor.now + times.UNFINISHED_CALL
    before = calls.by_call_log
    calls.by_call_log = {
        call_log: call_log.traits.unfinished_calls()
        for call_log in monitor.registry.call_logs
        if not call_log.error and any(includes(call_log.ranges, rank) for rank in dead)
    }
    return [each for each, now in calls.by_call_log.items() if now & before.get(each, set())]


def is_ready(monitor: Monitor, inquiry: Inquiry, heard: Heard) -> bool:
    gone = monitor.departures.known
    if gone and not monitor.channel.spans_hosts:
        return heard.is_complete or heard.waited > times.ANSWERING_OF_A_LOSS
    # Gloo aborts a rank that is sent too much. The calls of the others may show who sent it.
    if any(each.how == "died" for each in gone.values()):
        return heard.is_overdue
    return heard.is_complete


def conclude(monitor: Monitor, outcome: Outcome) -> None:
    if outcome.verdict.again_in or not outcome.inquiry.broken:
        return
    asked = outcome.inquiry.broken.awaited
    for request in monitor.requests:
        if request.broken and (request.broken.key, request.broken.ranks) == (
            asked.key,
            asked.ranks,
        ):
            _reply(monitor, request)


# A mismatch may be what ended the rank.
CHECK = Check(
    "loss", suspect, detector.detect, None, is_ready, conclude, gives_way_to=("mismatch",)
)
