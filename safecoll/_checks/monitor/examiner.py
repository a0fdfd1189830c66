"""How a check that few jobs use takes part in the watchdog's inquiries."""

from __future__ import annotations

from abc import ABC, abstractmethod

from safecoll._checks.detectors.evidence import Answer, Evidence, Question
from safecoll._checks.detectors.report import Report


class Examiner(ABC):
    @abstractmethod
    def question(self, now: float, is_leaving: bool) -> Question | None:
        """Called at every step of the watchdog."""

    @abstractmethod
    def answer(self, question: Question) -> Answer | None:
        """None if it has to be asked again."""

    @abstractmethod
    def judge(self, question: Question, evidence: Evidence) -> Report | None: ...

    @abstractmethod
    def conclude(self, now: float, question: Question, report: Report | None) -> None: ...

    @abstractmethod
    def is_settled(self) -> bool:
        """Whether this rank may leave without a finding being missed."""

    @abstractmethod
    def close(self) -> None: ...
