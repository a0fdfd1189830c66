"""Under `trace_nans`: asks every rank where its inputs first stopped being finite."""

from __future__ import annotations

from typing_extensions import override

from safecoll._checks.exchange.evidence import Evidence, Question
from safecoll._checks.exchange.messages import Inquiry, Verdict
from safecoll._checks.record.wording import as_users_see_it
from safecoll._checks.watchdog.check import QuestionCheck
from safecoll._checks.watchdog.monitor import Monitor
from safecoll._diagnostics.nans import detector
from safecoll._diagnostics.nans.detector import FirstNan
from safecoll._diagnostics.nans.tracer import Tracer
from safecoll._faults.report import Report

_MAX_NAMES = 64
# After a report the next one waits, at first and at most for these seconds.
FIRST_NAN_QUIET = 30.0
LONGEST_NAN_QUIET = 600.0
# An inquiry that some rank could not answer yet is opened again.
NAN_RETRY = 5.0


class NanCheck(QuestionCheck[FirstNan]):
    """Reports the rank that first gave a reduction a NaN or an infinity.

    The program's threads feed its tracer, which has a lock of its own.
    """

    answer_type = FirstNan

    def __init__(self, monitor: Monitor) -> None:
        super().__init__(monitor)
        self._tracer = Tracer()
        monitor.registry.input_listener = self._tracer.look
        self._quiet = 0.0
        self._quiet_until = 0.0
        self._next_try = 0.0
        self._has_tried_on_leaving = False

    @override
    def question(self, now: float) -> Question | None:
        self._tracer.read()
        is_leaving = self.monitor.is_leaving
        if is_leaving and not self._has_tried_on_leaving:
            self._has_tried_on_leaving = True
            self._next_try = 0.0
        if now < self._quiet_until:  # What lasts is reported later, and what passes is not.
            self._tracer.forget_what_has_passed()
        first = self._tracer.first
        if first and now >= self._next_try and (is_leaving or now >= self._quiet_until):
            return Question(first.call_log.key, first.number)
        return None

    @override
    def can_answer(self, question: Question) -> bool:
        self._tracer.read()
        group = self.monitor.registry.get(question.key)
        if not group or self.monitor.is_leaving:
            return True
        return self._tracer.has_read(group.call_log, question.number)

    @override
    def answer(self, question: Question) -> FirstNan | None:
        first = self._tracer.first
        if not first:
            return None
        return FirstNan(
            number=first.number,
            time=first.time,
            key=first.call_log.key,
            title=first.call_log.title,
            call=str(as_users_see_it(first.event.fingerprint, first.call_log.members)),
            site=str(first.event.site),
            parameters=tuple(first.parameters()[:_MAX_NAMES]),
        )

    @override
    def detect(
        self, question: Question, answers: dict[int, FirstNan], evidence: Evidence
    ) -> Report | None:
        is_whole = all(said.answer is not None for said in evidence.statements.values())
        if is_whole or self.monitor.is_leaving:
            return detector.detect(answers)
        return None

    @override
    def conclude(self, now: float, inquiry: Inquiry, verdict: Verdict) -> None:
        if verdict.report:
            self._next_try = now
            self._quiet = min(2 * self._quiet or FIRST_NAN_QUIET, LONGEST_NAN_QUIET)
            self._quiet_until = now + self._quiet
            self._tracer.note_reported()
        else:
            self._next_try = now + NAN_RETRY
        super().conclude(now, inquiry, verdict)

    @override
    def close(self) -> None:
        self.monitor.registry.input_listener = None
