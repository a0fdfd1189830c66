"""Looks into closed connections and missing ranks, and stops what needs a rank that is lost."""

from __future__ import annotations

import math

from typing_extensions import override

from safecoll._checks import times
from safecoll._checks.exchange.evidence import (
    TURN,
    AwaitedCall,
    Departure,
    Evidence,
    Statement,
    Wait,
)
from safecoll._checks.exchange.messages import Inquiry, Verdict
from safecoll._checks.lost_rank import detector, timeout
from safecoll._checks.lost_rank.detector import BrokenCall
from safecoll._checks.record.call_log import CallLog
from safecoll._checks.watchdog.check import Answers, Check, Tick
from safecoll._checks.watchdog.graph import Graph
from safecoll._checks.watchdog.inbox import Request
from safecoll._checks.watchdog.monitor import Monitor
from safecoll._checks.watchdog.verdicts import Fault
from safecoll._checks.watchdog.waits import broken_call
from safecoll._core.settings import settings
from safecoll._faults import delivery
from safecoll._faults.alarm import Alarm
from safecoll._faults.ranges import Ranges, from_ranges, includes, to_ranges


class LossCheck(Check):
    """A loss stops only the groups that wait for the lost rank."""

    gives_way = True  # A mismatch may be what ended the rank.

    def __init__(self, monitor: Monitor) -> None:
        super().__init__(monitor)
        # For each call log, a call that lost a connection and has yet to be inquired into.
        self._broken: dict[CallLog, AwaitedCall] = {}
        self._timed_out: AwaitedCall | None = None
        self._put_off_until = 0.0
        self._quiet_until = 0.0
        self._next_look_at_devices = 0.0
        self._unfinished: dict[CallLog, set[object]] = {}

    @override
    def look(self, tick: Tick) -> None:
        monitor = self.monitor
        if not (tick.is_time_for_news and monitor.channel.spans_hosts):
            return
        lasting = monitor.waits.lasting(tick.now, monitor.pace.window_seconds)
        for wait in monitor.real_waits(lasting).values():
            for need in wait.needs[:1]:
                monitor.departures.ask_about(_around(from_ranges(need.ranks), monitor.rank))
        if tick.now - monitor.activity.called_at >= monitor.pace.window_seconds:
            monitor.departures.ask_about(self._peers_of_the_last_transfer())

    def _peers_of_the_last_transfer(self) -> list[int]:
        """This rank may be waiting for one of them, which only a look at its stack would show."""
        call_log = self.monitor.registry.latest
        if not (call_log and call_log.transfers):
            return []
        peers = [each.peer for each in call_log.transfers.last(2) if each.after == call_log.count]
        return [call_log.members[peer] for peer in set(peers) if peer is not None]

    @override
    def hear(self, request: Request) -> None:
        if request.broken and not self._loss_of(request.broken.ranks):
            self._broken[request.call_log] = request.broken
            if request.has_timed_out:
                self._timed_out = request.broken

    @override
    def is_looking_into(self, call_log: CallLog) -> bool:
        return call_log in self._broken

    @override
    def reply(self, request: Request) -> None:
        if not request.broken or request.call_log.error:
            return
        request.loss = self._loss_of(request.broken.ranks)
        # Without the store, only closed connections tell the group's other hosts.
        is_cut_off = self.monitor.channel.store.failure is not None
        if request.loss and is_cut_off and request.broken.ranks == request.call_log.ranges:
            self.monitor.verdicts.stop(request.loss, [request.call_log])
        elif request.loss and settings.only_warns:
            delivery.announce(request.loss.report)

    @override
    def release_callers(self) -> None:
        self._broken.clear()

    @override
    def is_busy(self) -> bool:
        return bool(self._broken)

    @override
    def suspect(self, now: float) -> Inquiry | None:
        gone = self.monitor.departures.known
        is_needed = bool(gone) and self._stop_what_needs_the_lost(now)
        for call_log in self._cut_off_by_a_death(now):
            self._broken[call_log] = broken_call(call_log, call_log.ranges)
        for call_log, need in list(self._broken.items()):
            if call_log.error or self._loss_of(need.ranks):
                del self._broken[call_log]
        is_due = self._broken or (is_needed and now >= self._quiet_until)
        if not is_due or now < self._put_off_until:
            return None
        rank = self.monitor.rank
        broken = next((BrokenCall(rank, need) for need in self._broken.values()), None)
        known = tuple(sorted(gone.values(), key=_is_blameless)[: detector.MAX_GONE])
        return Inquiry(rank, self.monitor.everyone, broken=broken, gone=known)

    def _loss_of(self, ranks: Ranges) -> Fault | None:
        """The report of one of these ranks' end, or of the fault that ended one."""
        gone = self.monitor.departures.known
        earlier = [each.after.id for r, each in gone.items() if each.after and includes(ranks, r)]
        for held in self.monitor.verdicts.losses:
            if held.report.id in earlier or any(includes(ranks, rank) for rank in held.gone):
                return held
        return None

    def _stop_what_needs_the_lost(self, now: float) -> bool:
        """Returns whether this rank waits for one that is gone, and that no report names."""
        is_unreported = False
        for wait in self.monitor.waits.lasting(now, 0).values():
            for need in wait.needs:
                alarm = self._alarm_of(need)
                if alarm is None or alarm.error:
                    continue
                ranks = detector.lost_to(wait, need, self.monitor.departures.known)
                held = self._loss_of(to_ranges(ranks)) or self._broken_by(wait, need)
                if held:
                    self._free(now, wait, need, alarm, held)
                elif ranks:
                    is_unreported = True
        return is_unreported

    def _alarm_of(self, need: AwaitedCall) -> Alarm | None:
        registry = self.monitor.registry
        if need.key == TURN:
            return registry.outside_groups
        group = registry.get(need.key)
        if not group:
            return None
        return group.call_log

    def _broken_by(self, wait: Wait, need: AwaitedCall) -> Fault | None:
        """A rank may have been lost in the middle of a call that it had made."""
        if not need.is_collective or (wait.kind == "ahead" and not need.is_on_device):
            return None
        return next(
            (held for held in self.monitor.verdicts.losses if need.key in held.report.keys), None
        )

    def _free(self, now: float, wait: Wait, need: AwaitedCall, alarm: Alarm, held: Fault) -> None:
        """An abort closes all of a Gloo group's connections, which the others may still use."""
        has_had_time = now - held.since >= times.GLOO_RAISING
        is_stuck = has_had_time and wait.kind != "ahead" and wait.seconds >= times.GLOO_RAISING
        if need.is_on_device or need.key == TURN or is_stuck:
            self.monitor.verdicts.stop(held, [alarm])
        elif has_had_time and not alarm.is_attended:
            self.monitor.verdicts.tell(held)

    def _cut_off_by_a_death(self, now: float) -> list[CallLog]:
        """Those with a call that stays unfinished on the device after a member has died.

        The dead rank may have queued the call too. Within a host NCCL then sets no error.
        """
        gone = self.monitor.departures.known
        dead = [rank for rank, each in gone.items() if each.is_final and each.how == "died"]
        if not dead or now < self._next_look_at_devices:
            return []
        self._next_look_at_devices = now + times.UNFINISHED_CALL
        before = self._unfinished
        self._unfinished = {
            call_log: call_log.traits.unfinished_calls()
            for call_log in self.monitor.registry.call_logs
            if not call_log.error and any(includes(call_log.ranges, rank) for rank in dead)
        }
        return [each for each, calls in self._unfinished.items() if calls & before.get(each, set())]

    @override
    def statement(self, inquiry: Inquiry, now: float) -> Statement:
        waits = self.monitor.waits
        own = list(waits.lasting(now, 0).values())
        said = self.monitor.status.of_waits(own, waits.has_other_threads(now, 0))
        return said._replace(timed_out=self._timed_out)

    @override
    def is_ripe(self, inquiry: Inquiry, answers: Answers) -> bool:
        gone = self.monitor.departures.known
        if gone and not self.monitor.channel.spans_hosts:
            return answers.is_complete or answers.waited > times.ANSWERING_OF_A_LOSS
        # Gloo aborts a rank that is sent too much. The survivors' windows may show who sent it.
        if any(each.how == "died" for each in gone.values()):
            return answers.is_overdue
        return answers.is_complete

    @override
    def judge(self, inquiry: Inquiry, evidence: Evidence) -> Verdict:
        monitor = self.monitor
        shortest = min(
            (each.traits.timeout for each in monitor.registry.call_logs), default=math.inf
        )
        stall = monitor.verdicts.warnings.get("stall")
        graph = Graph(timeout.with_victims(evidence, stall, shortest))
        report = timeout.detect(graph)
        if report:
            return Verdict(monitor.rank, report)
        loss = detector.detect(graph, inquiry.broken, monitor.channel.store.has_ended_with_rank_0)
        if loss is None:
            return Verdict(self.monitor.rank)
        return Verdict(self.monitor.rank, loss.report, gone=loss.gone)

    @override
    def conclude(self, now: float, inquiry: Inquiry, verdict: Verdict) -> None:
        if verdict.again_in:
            self._put_off_until = now + verdict.again_in
            return
        self._quiet_until = now
        if not verdict.report:
            self._quiet_until += 4 * self.monitor.pace.news_seconds
        if verdict.report or inquiry.opener == self.monitor.rank:
            self._timed_out = None
        asked = inquiry.broken and inquiry.broken.need
        for call_log, need in list(self._broken.items()):
            if asked and need.key == asked.key and need.ranks == asked.ranks:
                del self._broken[call_log]
        super().conclude(now, inquiry, verdict)


def _is_blameless(departure: Departure) -> bool:
    return departure.is_consequence or not (departure.exception or departure.how == "died")


def _around(ranks: list[int], own: int) -> set[int]:
    """A rank's two neighbours among them, so that each is asked about by some rank."""
    at = ranks.index(own) if own in ranks else 0
    return {ranks[(at + step) % len(ranks)] for step in (-1, 0, 1)} - {own}
