"""Compares the replicas' checksums round a ring, as calls are compared."""

import os
from typing import Any, NamedTuple

from torch.optim.optimizer import register_optimizer_step_post_hook
from typing_extensions import override

from safecoll._checks.exchange.evidence import Evidence, Inquiry, Question, Snapshot
from safecoll._checks.watchdog.check import Check, answers_in, encoded
from safecoll._checks.watchdog.loop import Watchdog
from safecoll._checks.watchdog.monitor import Monitor, Outcome
from safecoll._checks.watchdog.registry import Listener
from safecoll._core.settings import settings
from safecoll._diagnostics.replicas import detector
from safecoll._diagnostics.replicas.checksums import Checksummer, Series
from safecoll._diagnostics.replicas.detector import Checksums
from safecoll._faults.errors import DivergenceError
from safecoll._faults.report import MAX_DESCRIBED_RANKS, Report
from safecoll._torch.changes import Changes
from safecoll._torch.compiler import is_compiling, run_eagerly, run_uncompiled_after_graph_break


class Total(NamedTuple):
    """The checksum of all of a replica's parameters after a step."""

    step: int
    # How many steps so far may have parted the replicas on purpose.
    excused: int
    checksum: int


class Totals(NamedTuple):
    """What a replica publishes: its recent ones."""

    steps: list[Total]


class _Ring:
    """One series, and how far it has been compared."""

    def __init__(self, series: Series, rank: int) -> None:
        self.series = series
        self.published = 0
        self.excused = 0
        at = series.members.index(rank)
        neighbours = {series.members[(at + step) % len(series.members)] for step in (1, -1)}
        # By neighbour: the latest step that was compared, and the latest that agreed.
        self.compared = dict.fromkeys(neighbours, 0)
        self.agreed = dict.fromkeys(neighbours, 0)
        self.disputed: int | None = None
        self.last_agreed = 0
        # A warning covers the steps up to this one. Only replicas that agree later get another.
        self.warned_of = -1

    def totals(self) -> list[Total]:
        samples = [(each, each.checksums.values()) for each in self.series.samples.copy()]
        return [Total(each.step, each.excused, values[0]) for each, values in samples if values]

    def compare(self, rank: int, published: Totals) -> None:
        by_step = {each.step: each for each in published.steps}
        for ours in self.totals():
            theirs = by_step.get(ours.step)
            if theirs is None or ours.step <= self.compared[rank]:
                continue
            self.compared[rank] = ours.step
            excused = max(ours.excused, theirs.excused)
            if ours.checksum == theirs.checksum:
                self.agreed[rank] = ours.step
                self.excused = excused
            elif excused == self.excused and self.agreed[rank] > self.warned_of:
                # No step since they agreed was a local one.
                self.disputed = ours.step
                self.last_agreed = self.agreed[rank]
                return


def start(watchdog: Watchdog) -> None:
    own = _Replicas(watchdog.monitor)
    check = Check("replicas", own.suspect, own.detect, own.extend, conclude=own.conclude)
    watchdog.add("replicas", own, check)


class _Replicas(Listener):
    """Compares replicas. The optimizer's thread takes checksums, and the watchdog's reads them."""

    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor
        self._channel = monitor.channel
        self._alarm = monitor.registry.outside_groups
        self.sampler = Checksummer(monitor.channel.warnings)
        self._rings: dict[str, _Ring] = {}
        self._is_fatal = False
        self._pid = os.getpid()
        hook = register_optimizer_step_post_hook(self._after_step)
        self._changes = Changes()
        self._changes.note("register_optimizer_step_post_hook", hook.remove)

    @run_uncompiled_after_graph_break
    def _after_step(self, optimizer: Any, *_: object) -> None:
        if is_compiling():
            if settings.replica_steps not in ("auto", 0):  # Only a number may break the graph.
                run_eagerly(self._after_step, optimizer)
        elif settings.replica_steps and os.getpid() == self._pid:  # A forked child is no rank.
            if isinstance(self._alarm.error, DivergenceError):
                self._alarm.raise_error()
            self.sampler.after_step(optimizer)

    @override
    def before_leaving(self) -> None:
        self.sampler.take_last_samples()

    @override
    def close(self) -> None:
        self._changes.undo()
        self.sampler.close()

    @property
    def _is_over(self) -> bool:
        return self._is_fatal or self._alarm.error is not None

    def suspect(self, monitor: Monitor) -> Inquiry | None:
        rank = monitor.rank
        is_free = monitor.is_leaving or not self._channel.spans_hosts
        for key, series in list(self.sampler.series.items()):
            if key not in self._rings:
                self._rings[key] = _Ring(series, rank)
            members = series.members
            publishes, reads = self.monitor.pace.turns(key, members.index(rank), len(members))
            if series.samples and not self._is_over:
                self._exchange(self._rings[key], is_free or publishes, is_free or reads)
        for key, ring in self._rings.items():
            if ring.disputed:
                return Inquiry(question=Question(key, ring.disputed))
        return None

    def _exchange(self, ring: _Ring, publishes: bool, reads: bool) -> None:
        latest = ring.series.samples[-1].step
        if publishes and ring.published < latest:
            totals = ring.totals()
            if totals and self._channel.put(
                _key_of(ring.series, self.monitor.rank), Totals(totals)
            ):
                ring.published = totals[-1].step
        for rank, compared in ring.compared.items():
            if reads and compared < latest and not ring.disputed:
                theirs = self._channel.get(Totals, _key_of(ring.series, rank))
                if theirs:
                    ring.compare(rank, theirs)

    @override
    def is_up_to_date(self) -> bool:
        gone = self.monitor.departures.known
        return self._is_over or all(
            compared >= ring.series.samples[-1].step or rank in gone
            for ring in self._rings.values()
            if ring.series.samples and ring.series.excused == ring.excused
            for rank, compared in ring.compared.items()
        )

    def extend(self, monitor: Monitor, inquiry: Inquiry, snapshot: Snapshot) -> Snapshot:
        if not self._can_answer(inquiry.question):
            return snapshot._replace(is_provisional=True)
        return snapshot._replace(answer=encoded(self._answer(inquiry.question)))

    def _can_answer(self, question: Question) -> bool:
        ring = self._rings.get(question.key)
        if not ring:
            return question.key not in self.sampler.series
        sample = ring.series.sample_at(question.number)
        if sample:
            return bool(sample.checksums.values())
        return ring.series.steps > question.number

    def _answer(self, question: Question) -> Checksums | None:
        ring = self._rings.get(question.key)
        sample = ring and ring.series.sample_at(question.number)
        checksums = sample.checksums.values() if sample else None
        if not (ring and sample and checksums):
            return None
        self._exchange(ring, publishes=True, reads=True)
        total, *parts = checksums
        earlier = [each.step for each in ring.series.samples.copy() if each.step < question.number]
        agreed = max(earlier, default=0)
        if ring.disputed:
            agreed = min(agreed, ring.last_agreed)
        elif len(ring.series.members) > MAX_DESCRIBED_RANKS:
            parts = []
        return Checksums(total, tuple(parts), sample.site, agreed)

    def detect(self, inquiry: Inquiry, evidence: Evidence) -> Report | None:
        question = inquiry.question
        answers = answers_in(inquiry, evidence, Checksums)
        series = self.sampler.series.get(question.key)
        if not (series and answers):
            return None
        # A rank that agreed with both of its neighbours may have ended since.
        gone = [r for r, each in evidence.silent.items() if each.departure and r in series.members]
        for rank in gone[:MAX_DESCRIBED_RANKS]:
            published = self._channel.get(Totals, _key_of(series, rank)) or Totals([])
            for total in published.steps:
                if total.step == question.number:
                    answers[rank] = Checksums(total.checksum)
        is_fatal = settings.replica_steps != "auto"
        return detector.detect(series.title, series.names, question.number, answers, is_fatal)

    def conclude(self, monitor: Monitor, outcome: Outcome) -> None:
        inquiry = outcome.inquiry
        report = outcome.verdict.report
        for key, ring in self._rings.items():
            if report:
                is_its_own = key == inquiry.question.key
                ring.warned_of = inquiry.question.number if is_its_own else ring.series.steps
            if report or inquiry.question == (key, ring.disputed):
                ring.disputed = None
        self._is_fatal |= bool(report and report.is_fatal)


def _key_of(series: Series, rank: int) -> str:
    return f"replicas/{series.key}/{rank}"
