"""Exchanges recent calls with other ranks, and settles the conflicts that anyone finds."""

from dataclasses import dataclass, field

from safecoll._checks import times
from safecoll._checks.exchange.evidence import (
    Dispute,
    Evidence,
    Inquiry,
    PastCall,
    PastCalls,
    Snapshot,
    Verdict,
)
from safecoll._checks.exchange.messages import BadMessage
from safecoll._checks.mismatch import detector
from safecoll._checks.mismatch.comparison import Comparison, dispute_of
from safecoll._checks.record import blocks
from safecoll._checks.record.call_log import CallLog
from safecoll._checks.record.events import Conflict, RecordedCall, Route, indexed
from safecoll._checks.record.fingerprint import as_users_see_it, difference, spelled_out
from safecoll._checks.watchdog import unused
from safecoll._checks.watchdog.check import Check, Heard
from safecoll._checks.watchdog.inbox import Request
from safecoll._checks.watchdog.monitor import Monitor, Outcome
from safecoll._core.settings import settings
from safecoll._faults import delivery
from safecoll._faults.report import Report

# A cause is looked for in so many of a rank's last calls.
_HISTORY = 256


@dataclass
class _Limits:
    # The keys of the groups whose calls cannot be counted, even if this rank has yet to use them.
    uncounted: set[str] = field(default_factory=set)
    # How many calls this rank had made across hosts when the store failed.
    calls_when_cut_off: int | None = None


def suspect(monitor: Monitor) -> Inquiry | None:
    shared = []
    for group in monitor.registry.groups:
        if group.call_log.key in monitor.memory(_Limits).uncounted:
            group.call_log.is_compared = False
        if group.call_log.is_compared and len(group.call_log.members) > 1:
            shared.append(group)
    if monitor.tick.may_use_the_store:
        for group in shared:
            conflict = _exchange(monitor, group)
            if conflict:
                monitor.requests.append(Request(group.call_log, conflict))
        _warn_if_cut_off(monitor, [group.call_log for group in shared])
    for request in monitor.requests:
        dispute = dispute_of(request.call_log, request.conflict) if request.conflict else None
        if dispute:
            return Inquiry(members=dispute.members, dispute=dispute)
        request.conflict = None  # Its call has been taken back or forgotten since.
    return None


def _exchange(monitor: Monitor, group: Comparison) -> Conflict | None:
    call_log = group.call_log
    pace = monitor.pace
    is_hurried = monitor.tick.is_hurried
    publishes, reads = pace.turns(call_log.key, call_log.index, len(call_log.members))
    if publishes or is_hurried or (pace.publishes_at_a_pause and group.has_paused()):
        group.publish()
    if call_log.is_disputed:
        return None
    is_turn = reads or is_hurried
    conflict = _conflict_with_the_dead(monitor, call_log) if settings.only_warns else None
    if is_turn and not conflict:
        conflict = group.find_conflict(both_ways=not pace.is_slowed)
    return conflict or group.sum_splits(is_turn)


def _conflict_with_the_dead(monitor: Monitor, call_log: CallLog) -> Conflict | None:
    """Compare the latest call with those of dead ranks.

    Under "warn" a rank sends a call that it knows to differ, and Gloo may abort it for that.
    """
    ours = call_log.recorded_call(call_log.count)
    if ours is None:
        return None
    ranks = set(monitor.departures.known)
    if monitor.is_leaving:  # It may still be dying.
        ranks.update(monitor.channel.shm.peers)
    for rank in ranks:
        theirs = call_log.call_in_shm(rank, ours.number)
        if theirs and difference(
            ours.call, call_log.index, theirs.fingerprint, call_log.members.index(rank)
        ):
            return Conflict(ours.number, rank, theirs, is_certain=True)
    return None


def _warn_if_cut_off(monitor: Monitor, call_logs: list[CallLog]) -> None:
    """A store that has gone matters only if calls go on: its rank may simply have finished."""
    memory = monitor.memory(_Limits)
    calls = sum(each.count for each in call_logs if not each.is_on_one_host)
    if not monitor.channel.store.failure:
        memory.calls_when_cut_off = None
    elif memory.calls_when_cut_off is None:
        memory.calls_when_cut_off = calls
    elif calls > memory.calls_when_cut_off:
        monitor.channel.warn_of_the_store()


def extend(monitor: Monitor, inquiry: Inquiry, snapshot: Snapshot) -> Snapshot:
    """Add this rank's form of the disputed call, and the calls that led to it."""
    dispute = _dispute_in(inquiry)
    group = monitor.registry.get(dispute.key)
    is_party = monitor.rank in dispute.calls
    if group and not dispute.route:
        snapshot = _with_the_collective(monitor, snapshot, dispute, group.call_log)
    elif group and dispute.route and is_party:
        own = _own_half(monitor.rank, dispute, dispute.route, group.call_log)
        if own:
            snapshot = snapshot._replace(call=own.call, where=own.event.origin.text)
    # A rank may yet get to the call, and a party may take its own back.
    return snapshot._replace(is_provisional=is_party or not snapshot.call)


def _with_the_collective(
    monitor: Monitor, snapshot: Snapshot, dispute: Dispute, call_log: CallLog
) -> Snapshot:
    may_have_replayed = any(
        not difference(own, call_log.index, call, call_log.members.index(rank))
        for rank, (call, _) in dispute.calls.items()
        if rank != monitor.rank
        for own in list(call_log.replayable)
    )
    snapshot = snapshot._replace(may_have_replayed=may_have_replayed)
    event = call_log.event_at(dispute.number)
    if not event:
        return snapshot
    if monitor.rank in dispute.calls or monitor.says_all:
        snapshot = snapshot._replace(history=_history(call_log, dispute.number))
    if snapshot.where.line != event.origin.text.line:  # It has gone on since.
        snapshot = snapshot._replace(frames=())
    return snapshot._replace(
        where=event.origin.text,
        call=event.fingerprint,
        whole_name=spelled_out(event.fingerprint).name,
        unused=unused.parameters(monitor.registry.call_logs),
    )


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


def _own_half(rank: int, dispute: Dispute, route: Route, call_log: CallLog) -> RecordedCall | None:
    if rank == dispute.accused:
        route = Route(not route.is_send, call_log.members.index(dispute.accuser), route.tag)
    p2p_log = call_log.p2p_log
    if not p2p_log:
        return None
    return p2p_log.find(route, dispute.number) or p2p_log.wildcard_for(route, dispute.number)


def is_ready(monitor: Monitor, inquiry: Inquiry, heard: Heard) -> bool:
    dispute = _dispute_in(inquiry)
    if dispute.is_of_a_sum:  # Every rank has made the call, and any two may be the ones.
        return heard.is_complete
    parties = [heard.snapshots.get(rank) for rank in dispute.calls]
    is_confirmed = all(each and each.call for each in parties)
    if is_confirmed and (dispute.route or heard.waited > times.MAJORITY):
        return True
    if not heard.is_complete:
        return False
    if all(each.call for each in heard.snapshots.values()):
        return True
    is_clear = detector.has_a_majority(heard.snapshots) or not is_confirmed
    return is_clear and heard.waited > times.ARRIVAL


def detect(inquiry: Inquiry, evidence: Evidence) -> Verdict:
    report = detector.detect(_dispute_in(inquiry), evidence)
    return Verdict(report, is_caveat=report is not None and not report.is_fatal)


def conclude(monitor: Monitor, outcome: Outcome) -> None:
    dispute = _dispute_in(outcome.inquiry)
    verdict = outcome.verdict
    for request in monitor.requests:
        if request.call_log.key == dispute.key:
            request.conflict = None
    if verdict.report and verdict.is_caveat:
        is_new = _stop_comparing(monitor, dispute, verdict.report)
        if is_new and verdict.author == monitor.rank:
            delivery.announce(verdict.report)


def _stop_comparing(monitor: Monitor, dispute: Dispute, report: Report) -> bool:
    """Act on a report that the ranks could not be compared, and return whether it is new."""
    group = monitor.registry.get(dispute.key)
    if report.kind == detector.UNCOUNTED:
        uncounted = monitor.memory(_Limits).uncounted
        is_new = dispute.key not in uncounted
        uncounted.add(dispute.key)
        if group:
            group.call_log.is_compared = False
        return is_new
    if not group:
        return False
    if not dispute.route:
        return group.distrust(dispute.accused)
    if group.call_log.p2p_log:
        group.call_log.p2p_log.stop_pairing()
    return True


def _dispute_in(inquiry: Inquiry) -> Dispute:
    if inquiry.dispute is None:
        raise BadMessage("the inquiry has no dispute")
    return inquiry.dispute


CHECK = Check("mismatch", suspect, detect, extend, is_ready, conclude)
