"""Under `replicas_every`: compares the replicas' checksums round a ring, as calls are compared."""

from __future__ import annotations

import os
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook
from typing_extensions import override

from safecoll._checks.detectors import divergence
from safecoll._checks.detectors.evidence import Answer, Evidence, Question
from safecoll._checks.detectors.report import MAX_WITNESSES, Report
from safecoll._checks.monitor.examiner import Examiner
from safecoll._checks.monitor.messages import Totals
from safecoll._checks.monitor.watchdog import Watchdog
from safecoll._checks.record.replicas import Sampler, Series
from safecoll._config import settings
from safecoll._errors import DivergenceError
from safecoll._torch.compiler import is_compiling, run_eagerly, run_uncompiled_after_graph_break


class _Ring:
    """One series, and how far it has been compared."""

    def __init__(self, series: Series, rank: int) -> None:
        self.series, self.published, self.excused = series, 0, 0
        at, members = series.members.index(rank), series.members
        neighbours = {members[(at + step) % len(members)] for step in (1, -1)}
        # By neighbour: the latest step that was compared, and the latest that agreed.
        self.compared, self.agreed = dict.fromkeys(neighbours, 0), dict.fromkeys(neighbours, 0)
        self.disputed: int | None = None
        self.last_agreed = 0

    def totals(self) -> list[tuple[int, int, int]]:
        samples = [(each, each.checksums.values()) for each in self.series.samples.copy()]
        return [(each.step, each.excused, values[0]) for each, values in samples if values]

    def compare(self, rank: int, theirs: Totals) -> None:
        by_step = {step: (excused, total) for step, excused, total in theirs.steps}
        for step, excused, total in self.totals():
            if step > self.compared[rank] and step in by_step:
                self.compared[rank], excused = step, max(excused, by_step[step][0])
                if total == by_step[step][1]:
                    self.agreed[rank], self.excused = step, excused
                elif excused == self.excused:  # No step since they agreed was a local one.
                    self.disputed, self.last_agreed = step, self.agreed[rank]
                    return


class Drift(Examiner):
    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog, self._channel, self._rank = watchdog, watchdog.channel, watchdog.rank
        self._sampler, self._rings = Sampler(), dict[str, _Ring]()
        self._pid = os.getpid()
        self._hook = register_optimizer_step_post_hook(self._after_step)

    @run_uncompiled_after_graph_break
    def _after_step(self, optimizer: Any, *_: object) -> None:
        if is_compiling():
            run_eagerly(self._after_step, optimizer)
        elif settings.replicas_every and os.getpid() == self._pid:  # A forked child is no rank.
            if isinstance((alarm := self._watchdog.verdicts.outside_groups).error, DivergenceError):
                alarm.raise_error()
            self._sampler.after_step(optimizer)

    @override
    def close(self) -> None:
        self._hook.remove()

    @override
    def question(self, now: float, is_leaving: bool) -> Question | None:
        for key, series in list(self._sampler.series.items()):
            ring = self._rings.get(key) or self._rings.setdefault(key, _Ring(series, self._rank))
            turns = self._watchdog.pace.turns(
                key, series.members.index(self._rank), len(series.members)
            )
            is_free = is_leaving or not self._channel.spans_hosts
            if series.samples and not self._watchdog.verdicts.outside_groups.error:
                self._exchange(ring, *(is_free or turn for turn in turns))
        disputed = [ring for ring in self._rings.values() if ring.disputed]
        return (
            Question("replicas", disputed[0].series.key, disputed[0].disputed or 0)
            if disputed
            else None
        )

    def _exchange(self, ring: _Ring, publishes: bool, reads: bool) -> None:
        key, latest = ring.series.key, ring.series.samples[-1].step
        if publishes and ring.published < latest and (totals := ring.totals()):
            is_out = self._channel.put(f"replicas/{key}/{self._rank}", Totals(totals))
            ring.published = totals[-1][0] if is_out else ring.published
        for rank, compared in ring.compared.items():
            is_due = reads and compared < latest and not ring.disputed
            if is_due and (theirs := self._channel.get(Totals, f"replicas/{key}/{rank}")):
                ring.compare(rank, theirs)

    @override
    def is_settled(self) -> bool:
        gone = self._watchdog.departures.known
        return bool(self._watchdog.verdicts.outside_groups.error) or all(
            compared >= ring.series.samples[-1].step or rank in gone
            for ring in self._rings.values()
            if ring.series.samples and ring.series.excused == ring.excused
            for rank, compared in ring.compared.items()
        )

    @override
    def answer(self, question: Question) -> Answer | None:
        if not (ring := self._rings.get(question.key)):
            return None if question.key in self._sampler.series else Answer()
        sample = next((e for e in ring.series.samples.copy() if e.step == question.number), None)
        if not sample:
            return None if ring.series.steps <= question.number else Answer()
        if not (checksums := sample.checksums.values()):
            return None
        self._exchange(ring, True, True)
        agreed = ring.last_agreed if ring.disputed else question.number
        agreed = min(agreed, question.number - settings.replicas_every)
        is_brief = len(ring.series.members) > MAX_WITNESSES and not ring.disputed
        return Answer((max(agreed, 0), *checksums[: 1 if is_brief else None]), (sample.site,))

    @override
    def judge(self, question: Question, evidence: Evidence) -> Report | None:
        if not (series := self._sampler.series.get(question.key)):
            return None
        answers = evidence.answers()
        # A rank that agreed with both of its neighbours may have ended since.
        gone = [r for r, each in evidence.silent.items() if each.departure and r in series.members]
        for rank in gone[:MAX_WITNESSES] if answers else ():
            theirs = self._channel.get(Totals, f"replicas/{series.key}/{rank}")
            for step, _, total in theirs.steps if theirs else ():
                answers |= {rank: Answer((0, total))} if step == question.number else {}
        return divergence.detect(series.title, series.names, question.number, answers)

    @override
    def conclude(self, now: float, question: Question, report: Report | None) -> None:
        for key, ring in self._rings.items():
            if report or (key, ring.disputed) == (question.key, question.number):
                ring.disputed = None
