"""Compares the GPUs that this host's ranks use."""

from __future__ import annotations

import math

from typing_extensions import override

from safecoll._checks import times
from safecoll._checks.devices import detector, gpus
from safecoll._checks.devices.gpus import RankGpus
from safecoll._checks.exchange.evidence import Evidence, Question
from safecoll._checks.exchange.messages import Inquiry, Verdict
from safecoll._checks.watchdog.check import QuestionCheck, Tick
from safecoll._checks.watchdog.monitor import Monitor
from safecoll._faults.report import Report


class DeviceCheck(QuestionCheck[RankGpus]):
    """A rank publishes its GPUs when they change, and then reads its peers'. It warns once."""

    answer_type = RankGpus

    def __init__(self, monitor: Monitor) -> None:
        super().__init__(monitor)
        self._published = RankGpus()
        self._next_look = -math.inf
        self._is_suspicious = False
        self._has_reported = False

    @override
    def look(self, tick: Tick) -> None:
        if self._has_reported or not (tick.is_hurried or tick.now >= self._next_look):
            return
        self._next_look = tick.now + times.SHORTEST_PERIOD
        own = self._own()
        if own and own != self._published:
            self._published = own
            self.monitor.channel.put(f"gpus/{self.monitor.rank}", own, to_store=False)
            self._is_suspicious = detector.detect(self._of_this_host()) is not None

    def _own(self) -> RankGpus | None:
        call_logs = self.monitor.registry.call_logs
        groups = [each.key for each in call_logs if each.device and len(each.members) > 1]
        if not groups:
            return None
        return gpus.own(self.monitor.registry.gpus.indices, groups)

    def _of_this_host(self) -> dict[int, RankGpus]:
        channel = self.monitor.channel
        ranks = [self.monitor.rank, *channel.board.peers]
        found = {rank: channel.get(RankGpus, f"gpus/{rank}", from_store=False) for rank in ranks}
        return {rank: each for rank, each in found.items() if each}

    @override
    def question(self, now: float) -> Question | None:
        if self._is_suspicious:
            return Question()
        return None

    @override
    def answer(self, question: Question) -> RankGpus | None:
        return self._own()

    @override
    def detect(
        self, question: Question, answers: dict[int, RankGpus], evidence: Evidence
    ) -> Report | None:
        return detector.detect(self._of_this_host() | answers)  # NCCL's error may have ended some.

    @override
    def conclude(self, now: float, inquiry: Inquiry, verdict: Verdict) -> None:
        self._is_suspicious = False
        self._has_reported |= verdict.report is not None
        super().conclude(now, inquiry, verdict)
