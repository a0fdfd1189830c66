"""Warns once of a job that has stopped making calls, although no rank waits for another."""

from dataclasses import dataclass

from safecoll._checks.exchange.evidence import Evidence, Inquiry, Snapshot
from safecoll._checks.record import blocking
from safecoll._checks.watchdog.check import Check, answers_in, encoded
from safecoll._checks.watchdog.monitor import Monitor
from safecoll._core.settings import settings
from safecoll._faults.ranges import to_ranges
from safecoll._faults.report import Report
from safecoll._faults.text import table

# In units of `stall_after`.
_PATIENCE = 10
# A job is steady once the watchdog has seen new calls so many times.
_STEADY = 5


@dataclass
class _Threads:
    """Where the threads that communicate were at the latest step, and when they last moved."""

    places: object = None
    moved_at: float = 0.0


def suspect(monitor: Monitor) -> Inquiry | None:
    _note_movement(monitor)
    last = monitor.outcomes.get(CHECK.topic)
    if last and (last.verdict.report or _stalls_since(monitor, last.ended_at) < _PATIENCE):
        return None
    is_steady = monitor.activity.busy_steps >= _STEADY
    return Inquiry() if is_steady and _is_still(monitor, _PATIENCE) else None


def _note_movement(monitor: Monitor) -> None:
    threads = monitor.memory(_Threads)
    places = None
    is_quiet = monitor.activity.calls and _stalls_since(monitor, monitor.activity.called_at) > 1
    # A rank that waits for another is left to the check for stalls.
    if is_quiet and not monitor.real_waits(monitor.waits.lasting(monitor.now, settings.patience)):
        places = blocking.stacks_of_callers()
    if places is None or places != threads.places or monitor.waits.was_suspended:
        threads.moved_at = monitor.now
    threads.places = places


def _stalls_since(monitor: Monitor, moment: float) -> float:
    """Return the time since then, in units of `stall_after`."""
    return (monitor.now - moment) / settings.stall_after


def _is_still(monitor: Monitor, stalls: float) -> bool:
    has_not_moved = _stalls_since(monitor, monitor.memory(_Threads).moved_at) >= stalls - 2
    return has_not_moved and _stalls_since(monitor, monitor.activity.called_at) >= stalls


def extend(monitor: Monitor, inquiry: Inquiry, snapshot: Snapshot) -> Snapshot:
    """A rank whose threads have not moved answers with the seconds since its last call."""
    if not _is_still(monitor, _PATIENCE / 2):
        return snapshot
    return snapshot._replace(answer=encoded(monitor.now - monitor.activity.called_at))


def detect(inquiry: Inquiry, evidence: Evidence) -> Report | None:
    seconds = answers_in(inquiry, evidence, float)
    is_unseen = any(not each.departure or each.is_unchecked for each in evidence.silent.values())
    if is_unseen or seconds.keys() != evidence.snapshots.keys():
        return None
    ranks = sorted([*seconds, *evidence.silent])
    lines = [
        f"the job has made no call for {min(seconds.values()):.0f} s, and no rank has moved",
        *table({rank: (evidence.state_of(rank),) for rank in ranks}),
        "This is only a warning. Ignore it if the job is idle on purpose.",
    ]
    return Report("idle", "\n".join(lines), to_ranges(ranks))


CHECK = Check("idle", suspect, detect, extend)
