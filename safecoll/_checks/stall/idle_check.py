"""Notices a job that has stopped making calls, although no rank waits for another."""

from __future__ import annotations

from typing import NamedTuple

from typing_extensions import override

from safecoll._checks import times
from safecoll._checks.exchange.evidence import Evidence, Question
from safecoll._checks.exchange.messages import Inquiry, Verdict
from safecoll._checks.record import blocking
from safecoll._checks.watchdog.check import QuestionCheck, Tick
from safecoll._checks.watchdog.monitor import Monitor
from safecoll._core.settings import settings
from safecoll._faults.report import Report
from safecoll._faults.text import table

# In units of `stall_after`.
_PATIENCE = 10
# A job is steady once the watchdog has seen new calls so many times.
_STEADY = 5


class IdleAnswer(NamedTuple):
    """The answer of a rank whose threads have not moved."""

    seconds: float


class IdleCheck(QuestionCheck[IdleAnswer]):
    """Warns once of a job in which no rank makes calls and none is waiting."""

    answer_type = IdleAnswer

    def __init__(self, monitor: Monitor) -> None:
        super().__init__(monitor)
        self._places: object = None
        self._moved_at = 0.0
        self._now = 0.0
        self._quiet_until = 0.0
        self._has_reported = False

    @override
    def look(self, tick: Tick) -> None:
        was_suspended = tick.now - self._now > times.LONGEST_GAP
        self._now = tick.now
        monitor = self.monitor
        places = None
        activity = monitor.activity
        is_quiet = activity.calls and tick.now - activity.called_at > settings.stall_after
        # A rank that waits for another is a stall's.
        if is_quiet and not monitor.real_waits(monitor.waits.lasting(tick.now, settings.patience)):
            places = blocking.stacks_of_callers()
        if places is None or places != self._places or was_suspended:
            self._moved_at = tick.now
        self._places = places

    @override
    def question(self, now: float) -> Question | None:
        is_steady = self.monitor.activity.busy_steps >= _STEADY
        is_due = now >= self._quiet_until and not self._has_reported
        if is_steady and is_due and self._stillness(_PATIENCE):
            return Question()
        return None

    @override
    def answer(self, question: Question) -> IdleAnswer | None:
        return self._stillness(_PATIENCE / 2)

    def _stillness(self, patience: float) -> IdleAnswer | None:
        seconds = self._now - self.monitor.activity.called_at
        is_still = self._now - self._moved_at >= (patience - 2) * settings.stall_after
        if is_still and seconds >= patience * settings.stall_after:
            return IdleAnswer(seconds)
        return None

    @override
    def detect(
        self, question: Question, answers: dict[int, IdleAnswer], evidence: Evidence
    ) -> Report | None:
        is_unseen = any(
            not each.departure or each.is_unchecked for each in evidence.silent.values()
        )
        if is_unseen or answers.keys() != evidence.statements.keys():
            return None
        seconds = min(each.seconds for each in answers.values())
        lines = [
            f"the job has made no call for {seconds:.0f} s, and no rank has moved",
            *table({rank: (evidence.state_of(rank),) for rank in [*answers, *evidence.silent]}),
            "This is only a warning. Ignore it if the job is idle on purpose.",
        ]
        return Report("idle", "\n".join(lines), self.monitor.everyone)

    @override
    def conclude(self, now: float, inquiry: Inquiry, verdict: Verdict) -> None:
        self._has_reported |= verdict.report is not None
        self._quiet_until = now + _PATIENCE * settings.stall_after
        super().conclude(now, inquiry, verdict)
