"""Under `trace_nans`: asks every rank where its inputs first stopped being finite."""

from __future__ import annotations

from typing_extensions import override

from safecoll._checks.detectors import nan
from safecoll._checks.detectors.evidence import Answer, Evidence, Question
from safecoll._checks.detectors.report import Report, as_users_see_it
from safecoll._checks.monitor.examiner import Examiner
from safecoll._checks.monitor.watchdog import Watchdog
from safecoll._checks.record.nans import Tracer

# After a report, the next waits this long, and that doubles.
_QUIET_SECONDS, _MOST_QUIET_SECONDS = 30.0, 600.0
_RETRY_SECONDS = 5.0
_MAX_NAMES = 64


class Outbreaks(Examiner):
    def __init__(self, watchdog: Watchdog) -> None:
        self.tracer, self._watchdog = Tracer(), watchdog
        self._quiet, self._quiet_until, self._next_try = 0.0, 0.0, 0.0
        self._is_leaving = False

    @override
    def question(self, now: float, is_leaving: bool) -> Question | None:
        self.tracer.read()
        if is_leaving and not self._is_leaving:
            self._is_leaving, self._next_try = True, 0.0
        if now < self._quiet_until:  # What lasts is reported later, and what passes is not.
            self.tracer.forget_what_has_passed()
        is_due = now >= self._next_try and (is_leaving or now >= self._quiet_until)
        first = self.tracer.first
        return Question("nans", first.ledger.key, first.number) if first and is_due else None

    @override
    def answer(self, question: Question) -> Answer | None:
        self.tracer.read()
        ledger = next((each for each in self._watchdog.ledgers if each.key == question.key), None)
        if ledger and not (self._is_leaving or self.tracer.has_read(ledger, question.number)):
            return None
        if not (first := self.tracer.first):
            return Answer()
        call = as_users_see_it(first.event.fingerprint, first.ledger.members)
        texts = first.ledger.key, first.ledger.title, str(call), str(first.event.site)
        return Answer(
            (first.number, int(first.time * 1e6)), (*texts, *first.parameters()[:_MAX_NAMES])
        )

    @override
    def judge(self, question: Question, evidence: Evidence) -> Report | None:
        is_whole = all(said.answer is not None for said in evidence.statements.values())
        return nan.detect(evidence.answers()) if is_whole or self._is_leaving else None

    @override
    def conclude(self, now: float, question: Question, report: Report | None) -> None:
        self._next_try = now + _RETRY_SECONDS * (report is None)
        if report:
            self._quiet = min(2 * self._quiet or _QUIET_SECONDS, _MOST_QUIET_SECONDS)
            self._quiet_until = now + self._quiet
            self.tracer.note_reported()

    @override
    def is_settled(self) -> bool:
        return True

    @override
    def close(self) -> None:
        for ledger in self._watchdog.ledgers:
            ledger.tracer = None
