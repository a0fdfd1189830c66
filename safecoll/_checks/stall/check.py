"""Looks into this rank's long waits: at first, again, and not at every step."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from typing_extensions import override

from safecoll._checks import times
from safecoll._checks.exchange.evidence import Evidence, Statement, Wait
from safecoll._checks.exchange.messages import Inquiry, Verdict
from safecoll._checks.lost_rank import detector
from safecoll._checks.stall import deadlock
from safecoll._checks.stall import detector as stall
from safecoll._checks.watchdog.check import Check
from safecoll._checks.watchdog.graph import Graph
from safecoll._checks.watchdog.monitor import Monitor
from safecoll._core.settings import settings
from safecoll._faults.logs import is_silenced, say


class _Reported(NamedTuple):
    """A stall that this rank has warned of, and whose end it will log."""

    waits: Collection[object]
    since: float


class StallCheck(Check):
    """A long wait may turn out to be a loss, a deadlock, or only a stall."""

    def __init__(self, monitor: Monitor) -> None:
        super().__init__(monitor)
        # All waits in this rank's latest statement, and the long ones among them.
        self._stated: dict[object, Wait] = {}
        self._stated_long: dict[object, Wait] = {}
        # The waits that an inquiry has looked into, and those that were past `fail_after` then.
        self._covered: set[object] = set()
        self._covered_as_fatal: set[object] = set()
        # Every wait of this rank's at the latest warning, however short it was then.
        self._warned: set[object] = set()
        self._interval = 0.0
        self._quiet_until = 0.0
        self._look_again_at = math.inf
        self._reported: _Reported | None = None

    @override
    def suspect(self, now: float) -> Inquiry | None:
        monitor = self.monitor
        long_waits = monitor.real_waits(monitor.waits.lasting(now, settings.patience))
        reported = self._reported
        if reported and not any(wait in long_waits for wait in reported.waits):
            self._reported = None
            if not is_silenced("stall"):
                say(f"the stall has ended, after {now - reported.since:.0f} s.")
        if not long_waits:
            return None
        if not self._warned & long_waits.keys():
            self._interval = self._quiet_until = 0.0
        may_warn = now >= self._quiet_until
        is_new = long_waits.keys() - self._covered or _fatal(long_waits) - self._covered_as_fatal
        if may_warn or is_new or now >= self._look_again_at:
            return Inquiry(monitor.rank, monitor.everyone, may_warn=may_warn)
        return None

    @override
    def statement(self, inquiry: Inquiry, now: float) -> Statement:
        monitor = self.monitor
        brief = min(times.BRIEF_WAIT, settings.patience)
        waits = monitor.waits.lasting(now, brief)
        real = monitor.real_waits(waits)
        self._stated = waits
        self._stated_long = {
            k: wait for k, wait in real.items() if wait.seconds >= settings.patience
        }
        # A large job's ranks leave out a group's latest call unless it may matter.
        says_all = monitor.status.says_all or monitor.departures.known
        told = [wait for k, wait in waits.items() if says_all or wait.kind != "ahead" or k in real]
        return monitor.status.of_waits(told, monitor.waits.has_other_threads(now, brief))

    @override
    def judge(self, inquiry: Inquiry, evidence: Evidence) -> Verdict:
        rank = self.monitor.rank
        graph = Graph(evidence)
        loss = detector.detect(graph, None, self.monitor.channel.store.has_ended_with_rank_0)
        if loss:
            return Verdict(rank, loss.report, gone=loss.gone)
        remaining = None
        found = deadlock.detect(graph)
        if found:
            remaining = settings.patience - found.seconds
            if remaining <= 0:
                return Verdict(rank, found.report)
            if remaining < times.DEADLOCK_SOON:
                return Verdict(rank, again_in=remaining)
        report = stall.detect(graph, settings.patience, settings.fail_after)
        if report and (inquiry.may_warn or report.is_fatal):
            return Verdict(rank, report, remaining)
        return Verdict(rank, again_in=remaining)

    @override
    def conclude(self, now: float, inquiry: Inquiry, verdict: Verdict) -> None:
        is_author = verdict.author == self.monitor.rank
        long_waits = self._stated_long
        self._covered = set(long_waits)
        self._covered_as_fatal = _fatal(long_waits)
        self._look_again_at = math.inf
        if is_author and verdict.again_in:
            self._look_again_at = now + verdict.again_in
        if inquiry.may_warn:
            before = self._interval if self._warned & self._stated.keys() else 0
            self._interval = 2 * (before or settings.patience)
            self._quiet_until = now + self._interval
            self._warned = set(self._stated if verdict.report else long_waits)
        if verdict.report:
            self._reported = None
            if is_author and long_waits and not verdict.report.is_fatal:
                oldest = max(wait.seconds for wait in long_waits.values())
                self._reported = _Reported(set(long_waits), now - oldest)
        super().conclude(now, inquiry, verdict)


def _fatal(waits: Mapping[object, Wait]) -> set[object]:
    return {identity for identity, wait in waits.items() if wait.seconds >= settings.fail_after}
