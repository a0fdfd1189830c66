"""What this rank does about the reports that reach it."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from safecoll._checks.exchange.evidence import TURN, Departure, Verdict
from safecoll._checks.record import summary
from safecoll._checks.record.call_log import CallLog
from safecoll._checks.record.shared_table import SharedTable
from safecoll._checks.watchdog.registry import Registry
from safecoll._core.settings import settings
from safecoll._faults import delivery
from safecoll._faults.alarm import Alarm
from safecoll._faults.errors import raise_report
from safecoll._faults.ranges import includes
from safecoll._faults.report import EVERY_GROUP, Report
from safecoll._faults.stop import Stop


class Fault(NamedTuple):
    """A fatal report that has reached this rank."""

    report: Report
    told: threading.Event
    since: float
    # The ranks that it has found to be lost.
    gone: tuple[int, ...] = ()

    def raise_error(self) -> None:
        self.told.set()
        raise_report(self.report.error())


class Verdicts:
    """The fatal reports so far. The watchdog's thread changes it, and any may read it."""

    def __init__(self, shm: SharedTable, registry: Registry) -> None:
        self._shm = shm
        self._rank = shm.rank
        self._registry = registry
        self.stops: list[Stop] = []
        self.concluded_at: float | None = None
        self.latest: Fault | None = None
        self.losses: list[Fault] = []
        # By kind, the latest report that was not fatal.
        self.warnings: dict[str, Report] = {}
        # By key: what ended the comparing of a group, which this rank may not have used yet.
        self._final: dict[str, Fault] = {}

    def act_on(self, verdict: Verdict, now: float) -> None:
        """Deliver the verdict's report, and stop the groups that it names."""
        report = verdict.report
        if report is None or verdict.is_caveat:
            return
        is_new = not self._has_heard_of(report)
        if is_new:
            delivery.hand_over(report)
        if not report.is_fatal:
            self.warnings[report.kind] = report
            if verdict.author == self._rank:
                delivery.announce(report)
            return
        has_stopped = is_new and self._stop_for(report, verdict.gone, now)
        if is_new and not has_stopped and report.kind == "mismatch":
            delivery.announce(report)  # This rank has yet to use the group, and so gets no error.
        if not settings.only_warns:
            _end_frozen_ranks(report, self._shm)

    def _stop_for(self, report: Report, gone: Iterable[Departure], now: float) -> bool:
        """Stop the groups that it names, and say if there were any. A loss stops only on need."""
        fault = Fault(report, threading.Event(), now, tuple(each.rank for each in gone))
        self.latest = fault
        self.concluded_at = time.monotonic()
        if report.kind == "lost_rank":
            self.losses.append(fault)
            return False
        # First, so that a thread which adds a group sees this, or has its group seen below.
        self._final = dict.fromkeys(report.keys, fault) | self._final
        keys = set(report.keys)
        alarms: list[Alarm] = [e for e in self._registry.call_logs if keys & {e.key, EVERY_GROUP}]
        if keys & {TURN, EVERY_GROUP}:
            alarms.append(self._registry.outside_groups)
        return self.stop(fault, alarms)

    def _has_heard_of(self, report: Report) -> bool:
        """Ranks that find one fault at the same moment may each get a report of it."""
        is_final = bool(report.keys) and report.kind != "lost_rank"
        return is_final and all(key in self._final for key in report.keys)

    def final_for(self, key: str) -> Fault | None:
        return self._final.get(key) or self._final.get(EVERY_GROUP)

    def stop_if_final(self, call_log: CallLog) -> None:
        """Stop a group that this rank first uses after the report about it."""
        fault = self.final_for(call_log.key)
        if fault:
            self.stop(fault, [call_log])

    def stop(self, fault: Fault, alarms: Sequence[Alarm]) -> bool:
        """Give them the error; under "warn", only log it. False if all of them have one."""
        alarms = [alarm for alarm in alarms if not alarm.error]
        if not alarms:
            return False
        if settings.only_warns:
            self._only_warn(fault.report, alarms)
            return True
        _end_comparing(alarms)
        stop = Stop(alarms, fault.report, fault.told, self._took_part(fault.report, alarms))
        self.stops.append(stop)
        stop.start()
        return True

    def _only_warn(self, report: Report, alarms: Sequence[Alarm]) -> None:
        if report.kind == "mismatch":  # The ranks' counts may no longer be of the same calls.
            _end_comparing([e for e in alarms if isinstance(e, CallLog) and e.key in report.keys])
        delivery.announce(report)

    def _took_part(self, report: Report, alarms: Sequence[Alarm]) -> bool:
        if report.kind == "lost_rank":  # Gloo raises by itself wherever a lost rank is needed.
            return any(alarm.device for alarm in alarms)
        if report.kind != "mismatch":
            return EVERY_GROUP in report.keys or includes(report.ranks, self._rank)
        if any(includes(entry.ranks, self._rank) for entry in report.calls):
            return True
        counts = [alarm.count for alarm in alarms if isinstance(alarm, CallLog)]
        return report.number is not None and len(counts) == 1 and counts[0] >= report.number

    def tell(self, fault: Fault) -> None:
        if not fault.told.is_set():
            delivery.announce(fault.report)


def _end_comparing(alarms: Sequence[Alarm]) -> None:
    for alarm in alarms:
        if isinstance(alarm, CallLog):
            alarm.is_compared = False


def _end_frozen_ranks(report: Report, shm: SharedTable) -> None:
    """Kill the ranks that are stopped or hold the GIL, and so cannot obey `fail_after`."""
    for rank in report.frozen:
        file = shm.peers.get(rank)
        if file and file.state == "alive":
            note = summary.note_of(file)
            with contextlib.suppress(OSError):
                if summary.is_running(note):
                    os.kill(note.pid, signal.SIGKILL)
