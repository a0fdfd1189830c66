"""Warns of two calls that are alike, and that some ranks make in the other order."""

from __future__ import annotations

from typing import NamedTuple

from typing_extensions import override

from safecoll._checks.exchange.evidence import Evidence, Question
from safecoll._checks.exchange.messages import Inquiry, Verdict
from safecoll._checks.mismatch import swaps
from safecoll._checks.record.events import Event
from safecoll._checks.watchdog.check import QuestionCheck
from safecoll._checks.watchdog.monitor import Monitor
from safecoll._faults.ranges import to_ranges
from safecoll._faults.report import Report
from safecoll._faults.text import minority_of, table


class Order(NamedTuple):
    """The lines of a rank's two calls."""

    first: str
    second: str


class SwapCheck(QuestionCheck[Order]):
    """A question's key has the group's and the first call's number. It warns once of two lines."""

    answer_type = Order

    def __init__(self, monitor: Monitor) -> None:
        super().__init__(monitor)
        self._question: Question | None = None
        self._peer = 0
        self._settled: set[frozenset[str]] = set()

    @override
    def question(self, now: float) -> Question | None:
        for group in self.monitor.registry.groups:
            swap = group.swaps.found
            if swap and not self._question:
                group.swaps.found = None
                question = Question(f"{group.call_log.key}/{swap.first}", swap.second)
                events = self._events(question)
                is_news = frozenset(self.answer(question) or ()) not in self._settled
                if events and is_news and not swaps.may_be_on_purpose(*events):
                    self._question = question
                    self._peer = swap.peer
        return self._question

    def _events(self, question: Question) -> tuple[Event, Event] | None:
        key, _, number = question.key.partition("/")
        group = self.monitor.registry.get(key)
        first = group and group.call_log.event_at(int(number))
        second = group and group.call_log.event_at(question.number)
        if not (first and second):
            return None
        return first, second

    @override
    def answer(self, question: Question) -> Order | None:
        events = self._events(question)
        if events is None:
            return None
        return Order(*(str(event.origin.text) for event in events))

    @override
    def detect(
        self, question: Question, answers: dict[int, Order], evidence: Evidence
    ) -> Report | None:
        key, _, number = question.key.partition("/")
        group = self.monitor.registry.get(key)
        events = self._events(question)
        own = self.answer(question)
        if not (group and events and own):
            return None
        if question == self._question:  # The peer may have ended since.
            answers.setdefault(self._peer, Order(own.second, own.first))
        if len(set(answers.values())) < 2:
            return None
        suspects = minority_of(answers)
        rows = {rank: (f"{each.first}, then {each.second}",) for rank, each in answers.items()}
        lines = [
            f"ranks made collectives #{number} and #{question.number} of {group.call_log.title} "
            f"in different orders. Both are {events[0].fingerprint}, so their data is mixed up.",
            *table(rows, suspects),
            "Try: make them in one order on every rank; sort a set or a dict before a loop.",
            "This is only a warning.",
        ]
        return Report("swap", "\n".join(lines), to_ranges(sorted(answers)), suspects)

    @override
    def conclude(self, now: float, inquiry: Inquiry, verdict: Verdict) -> None:
        assert inquiry.question
        self._settled.add(frozenset(self.answer(inquiry.question) or ()))
        if self._question and frozenset(self.answer(self._question) or ()) in self._settled:
            self._question = None
        super().conclude(now, inquiry, verdict)
