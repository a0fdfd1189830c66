"""Warns of two collectives that are alike, and that some ranks make in the other order."""

import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

from safecoll._checks.exchange.evidence import Evidence, Inquiry, Question, Snapshot
from safecoll._checks.mismatch.comparison import Comparison, Crossing
from safecoll._checks.record import blocks
from safecoll._checks.record.events import Event
from safecoll._checks.watchdog.check import Check, answers_in, encoded
from safecoll._checks.watchdog.monitor import Monitor, Outcome
from safecoll._faults.ranges import to_ranges
from safecoll._faults.report import Report
from safecoll._faults.text import minority_of, table

_MAX_DISTANCE = 16


class Order(NamedTuple):
    """The lines from which a rank made the two calls, and what those calls are."""

    first: str
    second: str
    call: str
    group: str


@dataclass
class _Swaps:
    # By group and peer: the latest call that met one from another line.
    latest: weakref.WeakKeyDictionary[Comparison, dict[int, Crossing]] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    # The pairs of lines that have been looked into, and those that wait for their inquiry.
    settled: set[frozenset[str]] = field(default_factory=set)
    wanted: dict[frozenset[str], Inquiry] = field(default_factory=dict)


def suspect(monitor: Monitor) -> Inquiry | None:
    memory = monitor.memory(_Swaps)
    for group in monitor.registry.groups:
        while group.crossings:
            later = group.crossings.popleft()
            latest = memory.latest.setdefault(group, {})
            earlier = latest.get(later.peer)
            latest[later.peer] = later
            if earlier and not memory.wanted and _are_swapped(earlier, later):
                _consider(memory, group, earlier, later)
    return next(iter(memory.wanted.values()), None)


def _are_swapped(earlier: Crossing, later: Crossing) -> bool:
    return (
        0 < later.number - earlier.number <= _MAX_DISTANCE
        and earlier.ours.brief == later.ours.brief
        and (earlier.theirs, later.theirs) == (later.ours.origin.text, earlier.ours.origin.text)
    )


def _consider(memory: _Swaps, group: Comparison, earlier: Crossing, later: Crossing) -> None:
    lines = _lines_of(earlier.ours, later.ours)
    if lines in memory.settled or _may_be_on_purpose(earlier.ours, later.ours):
        memory.settled.add(lines)
        return
    question = Question(f"{group.call_log.key}/{earlier.number}", later.number)
    theirs = _order_of(group, later.ours, earlier.ours)  # The peer may end before it is asked.
    memory.wanted[lines] = Inquiry(question=question, hearsay={later.peer: encoded(theirs)})


def _may_be_on_purpose(first: Event, second: Event) -> bool:
    """Ranks may take turns, with one line for the rank whose turn it is and one for the others."""
    ours = first.site.user
    theirs = second.site.user
    if not (ours and theirs) or first.fingerprint.call in ("barrier", "new_group"):
        return True
    branches = [{b for b in blocks.around([each]) if b.kind != "loop"} for each in (ours, theirs)]
    return branches[0] != branches[1] or blocks.line_of(ours) == blocks.line_of(theirs)


def _lines_of(*events: Event) -> frozenset[str]:
    return frozenset(str(each.origin.text) for each in events)


def _order_of(group: Comparison, first: Event, second: Event) -> Order:
    lines = str(first.origin.text), str(second.origin.text)
    return Order(*lines, str(first.fingerprint), group.call_log.title)


def extend(monitor: Monitor, inquiry: Inquiry, snapshot: Snapshot) -> Snapshot:
    key, _, number = inquiry.question.key.partition("/")
    group = monitor.registry.get(key)
    first = group and group.call_log.event_at(int(number))
    second = group and group.call_log.event_at(inquiry.question.number)
    if not (group and first and second):
        return snapshot
    return snapshot._replace(answer=encoded(_order_of(group, first, second)))


def detect(inquiry: Inquiry, evidence: Evidence) -> Report | None:
    answers = answers_in(inquiry, evidence, Order)
    rows = {rank: (f"{each.first}, then {each.second}",) for rank, each in answers.items()}
    if len(set(rows.values())) < 2:
        return None
    suspects = minority_of(rows)
    _, _, call, group = answers[min(answers)]
    _, _, number = inquiry.question.key.partition("/")
    lines = [
        f"ranks made collectives #{number} and #{inquiry.question.number} of {group} "
        f"in different orders. Both are {call}, so their data is mixed up.",
        *table(rows, suspects),
        "Try: make them in one order on every rank; sort a set or a dict before a loop.",
        "This is only a warning.",
    ]
    return Report("swap", "\n".join(lines), to_ranges(answers), suspects)


def conclude(monitor: Monitor, outcome: Outcome) -> None:
    memory = monitor.memory(_Swaps)
    for order in answers_in(outcome.inquiry, Evidence({}, {}), Order).values():
        lines = frozenset([order.first, order.second])
        memory.settled.add(lines)
        memory.wanted.pop(lines, None)


CHECK = Check("swaps", suspect, detect, extend, conclude=conclude)
