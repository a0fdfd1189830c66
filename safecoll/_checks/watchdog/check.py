"""What a check does. Each looks for one kind of fault, and has a row in `table.py`.

A check that suspects something opens an inquiry. On every rank the same check then gives a
statement, and on one of them it judges the evidence. All of this runs on the watchdog's thread, and
never waits for a peer.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Generic, NamedTuple, TypeVar

from typing_extensions import override

from safecoll._checks import times
from safecoll._checks.exchange import messages
from safecoll._checks.exchange.evidence import Evidence, Question, Silence, Statement
from safecoll._checks.exchange.messages import Inquiry, Verdict
from safecoll._checks.record.call_log import CallLog
from safecoll._checks.watchdog.inbox import Request
from safecoll._checks.watchdog.monitor import Monitor
from safecoll._faults.report import Report

_A = TypeVar("_A")


class Tick(NamedTuple):
    """One step of the watchdog."""

    now: float
    may_use_the_store: bool
    # Whether it is this rank's turn to ask the store for news.
    is_time_for_news: bool
    # Whether everything is due at once, because the rank is leaving.
    is_hurried: bool


class Answers(NamedTuple):
    """What an inquiry's judge has heard so far."""

    statements: Mapping[int, Statement]
    waited: float
    # Whether any rank that can answer has had the time to.
    is_overdue: bool
    # Whether that is so, or every rank has answered or is gone.
    is_complete: bool


class Check:
    """The base of all checks. It suspects nothing and has nothing to say.

    The program's thread may build one. After that, only the watchdog's thread touches it.
    """

    # Whether its inquiry is put off when a check higher in the table is busy.
    gives_way = False

    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor

    def look(self, tick: Tick) -> None:
        """Gather what `suspect` needs."""

    def suspect(self, now: float) -> Inquiry | None:
        """The inquiry that it wants opened. The watchdog fills in the topic."""
        return None

    def statement(self, inquiry: Inquiry, now: float) -> Statement:
        return self.monitor.status.of_answer("")

    def speaks_again(self, inquiry: Inquiry, said: Statement) -> bool:
        return False

    def is_ripe(self, inquiry: Inquiry, answers: Answers) -> bool:
        return answers.is_complete

    def of_silent_rank(self, inquiry: Inquiry, rank: int, may_ask: bool) -> Silence:
        return self.monitor.departures.silence_of(rank, may_ask)

    def judge(self, inquiry: Inquiry, evidence: Evidence) -> Verdict:
        return Verdict(self.monitor.rank)

    def conclude(self, now: float, inquiry: Inquiry, verdict: Verdict) -> None:
        self.monitor.act_on(now, verdict)

    def hear(self, request: Request) -> None:
        """A caller asks whether something is wrong with its group."""

    def is_looking_into(self, call_log: CallLog) -> bool:
        """While it is, the caller waits."""
        return False

    def reply(self, request: Request) -> None:
        """The caller is about to go on."""

    def is_busy(self) -> bool:
        """Whether it has something urgent."""
        return False

    def is_up_to_date(self) -> bool:
        """Whether this rank may leave without a finding being missed."""
        return True

    def start_afresh(self) -> None:
        """The current inquiry, if any, has been dropped for a restart."""

    def release_callers(self) -> None:
        """This check has met a bug, so it must not keep any call waiting for its verdict."""

    def before_leaving(self) -> None:
        """Called on the thread that ends the checks, before the last comparison."""

    def close(self) -> None:
        """On whichever thread ends the checks."""


class QuestionCheck(Check, ABC, Generic[_A]):
    """A check that asks every rank a question. An answer is a `NamedTuple` of plain data."""

    answer_type: type[_A]

    @abstractmethod
    def question(self, now: float) -> Question | None:
        """Called at every step."""

    def can_answer(self, question: Question) -> bool:
        """If not, it is asked again."""
        return True

    @abstractmethod
    def answer(self, question: Question) -> _A | None:
        """None if this rank has nothing to say."""

    @abstractmethod
    def detect(
        self, question: Question, answers: dict[int, _A], evidence: Evidence
    ) -> Report | None: ...

    @override
    def suspect(self, now: float) -> Inquiry | None:
        question = self.question(now)
        if question is None:
            return None
        return Inquiry(self.monitor.rank, self.monitor.everyone, question=question)

    @override
    def statement(self, inquiry: Inquiry, now: float) -> Statement:
        assert inquiry.question
        if not self.can_answer(inquiry.question):
            return self.monitor.status.of_answer(None)
        answer = self.answer(inquiry.question)
        if answer is None:
            return self.monitor.status.of_answer("")
        return self.monitor.status.of_answer(messages.encode(answer).decode())

    @override
    def speaks_again(self, inquiry: Inquiry, said: Statement) -> bool:
        return said.answer is None

    @override
    def is_ripe(self, inquiry: Inquiry, answers: Answers) -> bool:
        is_whole = all(each.answer is not None for each in answers.statements.values())
        return answers.is_complete and (is_whole or answers.waited > times.MAJORITY)

    @override
    def judge(self, inquiry: Inquiry, evidence: Evidence) -> Verdict:
        assert inquiry.question
        answers = answers_in(evidence, self.answer_type)
        return Verdict(self.monitor.rank, self.detect(inquiry.question, answers, evidence))


def answers_in(evidence: Evidence, kind: type[_A]) -> dict[int, _A]:
    return {
        rank: messages.decode(kind, said.answer.encode())
        for rank, said in sorted(evidence.statements.items())
        if said.answer
    }
