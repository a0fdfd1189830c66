"""Finds ranks of a DDP group that train on the same batches."""

from __future__ import annotations

import collections
from typing import NamedTuple

from typing_extensions import override

from safecoll._checks.detectors.evidence import Evidence, Question
from safecoll._checks.exchange.messages import Inquiry, Verdict
from safecoll._checks.monitor.check import QuestionCheck, Tick
from safecoll._checks.monitor.monitor import Monitor
from safecoll._checks.record.replicas import Series
from safecoll._faults.ranges import to_ranges
from safecoll._faults.report import Report
from safecoll._faults.text import name_ranks

_RUN = 3


class Batches(NamedTuple):
    """A rank's inputs at some steps in a row of those that were sampled."""

    rank: int
    steps: tuple[int, ...]
    checksums: tuple[int, ...]


class BatchCheck(QuestionCheck[Batches]):
    """Each rank claims a key that its inputs name, so any two alike ones meet. It warns once."""

    answer_type = Batches

    def __init__(self, monitor: Monitor) -> None:
        super().__init__(monitor)
        # By series.
        self._claimed: dict[str, str] = {}
        self._twin: tuple[Question, Batches] | None = None
        self._has_reported = False

    @override
    def look(self, tick: Tick) -> None:
        channel = self.monitor.channel
        if self._has_reported or self._twin or not tick.is_time_for_news:
            return
        for series in list(self.monitor.registry.series.values()):
            own = self._batches(series, series.steps)
            if own is None:
                continue
            key = f"batches/{series.key}/{hash((own.steps, own.checksums))}"
            before = self._claimed.get(series.key)
            if key == before:
                continue
            if before:
                channel.delete(before)
            self._claimed[series.key] = key
            first = channel.claim(key, own)
            if first.rank != own.rank:
                self._twin = Question(series.key, own.steps[-1]), first

    def _batches(self, series: Series, last: int) -> Batches | None:
        """None if they are all the same, as made-up inputs are, whose targets may still differ."""
        samples = [each for each in series.samples.copy() if each.step <= last][-_RUN:]
        readings = [each.input and each.input.values() for each in samples]
        checksums = tuple(values[0] for values in readings if values)
        if len(checksums) < _RUN or len(set(checksums)) == 1:
            return None
        return Batches(self.monitor.rank, tuple(each.step for each in samples), checksums)

    @override
    def question(self, now: float) -> Question | None:
        if self._twin is None:
            return None
        return self._twin[0]

    @override
    def answer(self, question: Question) -> Batches | None:
        series = self.monitor.registry.series.get(question.key)
        if series is None:
            return None
        return self._batches(series, question.number)

    @override
    def detect(
        self, question: Question, answers: dict[int, Batches], evidence: Evidence
    ) -> Report | None:
        if self._twin:  # It may have ended since.
            answers.setdefault(self._twin[1].rank, self._twin[1])
        alike = collections.defaultdict(list)
        for rank, each in sorted(answers.items()):
            alike[each.steps, each.checksums].append(rank)
        sets = {key: ranks for key, ranks in alike.items() if len(ranks) > 1}
        if not sets:
            return None
        (steps, _), ranks = next(iter(sets.items()))
        others = ", and so do other sets of ranks" if len(sets) > 1 else ""
        lines = [
            f"{name_ranks(ranks)} train on the same batches{others}",
            f"Their DDP models had equal inputs at optimizer steps {', '.join(map(str, steps))}.",
            "Try: give the DataLoader a DistributedSampler, or each rank a seed of its own.",
            "This is only a warning. Ranks that share a batch on purpose are correct.",
        ]
        suspects = sorted(rank for each in sets.values() for rank in each)
        return Report("same_batches", "\n".join(lines), to_ranges(suspects), tuple(suspects))

    @override
    def conclude(self, now: float, inquiry: Inquiry, verdict: Verdict) -> None:
        self._twin = None
        self._has_reported |= verdict.report is not None
        super().conclude(now, inquiry, verdict)
