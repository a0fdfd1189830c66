"""Looks into this rank's long waits. One may turn out to be a loss, a deadlock, or only a stall."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from safecoll._checks import times
from safecoll._checks.exchange.evidence import Evidence, Inquiry, Verdict, Wait
from safecoll._checks.lost_rank.detector import detect_loss
from safecoll._checks.stall import deadlock, detector
from safecoll._checks.watchdog.check import Check
from safecoll._checks.watchdog.graph import Graph
from safecoll._checks.watchdog.monitor import Monitor, Outcome
from safecoll._core.settings import settings
from safecoll._faults.logs import is_silenced, say


@dataclass
class _LongWaits:
    """Keeps one wait from being looked into at every step. Waits are known by their keys."""

    # The long waits that an inquiry has looked into, and those that were past `fail_after` then.
    covered: set[object] = field(default_factory=set)
    covered_as_fatal: set[object] = field(default_factory=set)
    # Every wait of this rank's at the latest warning, however short it was then.
    warned: set[object] = field(default_factory=set)
    # The pause between two warnings, which doubles, and when the current one ends.
    interval: float = 0.0
    quiet_until: float = 0.0
    # When each wait began: those that were last long, and those whose end this rank is to log.
    latest: dict[object, float] = field(default_factory=dict)
    reported: dict[object, float] = field(default_factory=dict)


def suspect(monitor: Monitor) -> Inquiry | None:
    memory = monitor.memory(_LongWaits)
    now = monitor.now
    waits = _long_waits(monitor, now)
    if memory.reported and waits.keys().isdisjoint(memory.reported):
        if not is_silenced("stall"):
            say(f"the stall has ended, after {now - min(memory.reported.values()):.0f} s.")
        memory.reported = {}
    if not waits:
        return None
    memory.latest = {key: now - wait.seconds for key, wait in waits.items()}
    if memory.warned.isdisjoint(waits):
        memory.interval = memory.quiet_until = 0.0
    may_warn = now >= memory.quiet_until
    is_new = waits.keys() - memory.covered or _fatal(waits) - memory.covered_as_fatal
    if may_warn or is_new or _is_to_look_again(monitor):
        return Inquiry(may_warn=may_warn, shortest_wait=min(times.BRIEF_WAIT, settings.patience))
    return None


def _long_waits(monitor: Monitor, at: float) -> dict[object, Wait]:
    return monitor.real_waits(monitor.waits.lasting(at, settings.patience))


def _fatal(waits: Mapping[object, Wait]) -> set[object]:
    return {key for key, wait in waits.items() if wait.seconds >= settings.fail_after}


def _is_to_look_again(monitor: Monitor) -> bool:
    last = monitor.outcomes.get(CHECK.topic)
    if not (last and last.verdict.again_in and last.verdict.author == monitor.rank):
        return False
    return monitor.now >= last.ended_at + last.verdict.again_in


def detect(inquiry: Inquiry, evidence: Evidence) -> Verdict:
    graph = Graph(evidence)
    loss = detect_loss(graph, None)
    if loss:
        return loss
    remaining = None
    found = deadlock.detect(graph)
    if found:
        remaining = settings.patience - found.seconds
        if remaining <= 0:
            return Verdict(found.report)
        if remaining < times.DEADLOCK_SOON:
            return Verdict(again_in=remaining)
    report = detector.detect(graph, settings.patience, settings.fail_after)
    if report and (inquiry.may_warn or report.is_fatal):
        return Verdict(report, again_in=remaining)
    return Verdict(again_in=remaining)


def conclude(monitor: Monitor, outcome: Outcome) -> None:
    memory = monitor.memory(_LongWaits)
    report = outcome.verdict.report
    long_waits = _long_waits(monitor, outcome.began_at)
    memory.covered = set(long_waits)
    memory.covered_as_fatal = _fatal(long_waits)
    if outcome.inquiry.may_warn:
        all_waits = monitor.waits.lasting(outcome.began_at, outcome.inquiry.shortest_wait or 0)
        before = 0 if memory.warned.isdisjoint(all_waits) else memory.interval
        memory.interval = 2 * (before or settings.patience)
        memory.quiet_until = monitor.now + memory.interval
        memory.warned = set(all_waits if report else long_waits)
    if report:
        is_own = outcome.verdict.author == monitor.rank and not report.is_fatal
        has_waited = long_waits or outcome.inquiry.opener == monitor.rank
        memory.reported = memory.latest if is_own and has_waited else {}


CHECK = Check("stall", suspect, detect, conclude=conclude)
