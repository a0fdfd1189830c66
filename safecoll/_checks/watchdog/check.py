"""What a check consists of. Each looks for one kind of fault, and is listed in `loop.py`.

A rank that suspects a fault opens an inquiry. Every rank concerned answers with a snapshot of
itself, and a detector on one of them turns the snapshots into a verdict that all of them read.
All of these functions run on the watchdog's thread, and none waits for a peer.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from safecoll._checks import times
from safecoll._checks.exchange import messages
from safecoll._checks.exchange.evidence import Evidence, Inquiry, Snapshot, Verdict
from safecoll._checks.watchdog.monitor import Monitor, Outcome
from safecoll._faults.report import Report

_A = TypeVar("_A")


class Heard(NamedTuple):
    """The snapshots that the judging rank has received so far."""

    snapshots: Mapping[int, Snapshot]
    waited: float
    # Whether every rank that can answer has had the time to.
    is_overdue: bool
    # Whether that is so, or every rank has answered or is gone.
    is_complete: bool


def have_all_answered(monitor: Monitor, inquiry: Inquiry, heard: Heard) -> bool:
    is_provisional = any(each.is_provisional for each in heard.snapshots.values())
    return heard.is_complete and (not is_provisional or heard.waited > times.MAJORITY)


class Check(NamedTuple):
    """The functions of one check. Most need only the first two or three."""

    topic: str
    # Called at every step. It returns an inquiry if it has cause for one.
    suspect: Callable[[Monitor], Inquiry | None]
    detect: Callable[[Inquiry, Evidence], Verdict | Report | None]
    # Adds to this rank's snapshot what only this check needs.
    extend: Callable[[Monitor, Inquiry, Snapshot], Snapshot] | None = None
    # Says whether enough ranks have answered for `detect` to be called.
    is_ready: Callable[[Monitor, Inquiry, Heard], bool] = have_all_answered
    # Called on every rank, once the verdict's report has been delivered.
    conclude: Callable[[Monitor, Outcome], None] | None = None
    # Its inquiry is put off while a caller waits for a verdict on one of these topics.
    gives_way_to: tuple[str, ...] = ()


def encoded(answer: object) -> str:
    """Turn plain data, such as a `NamedTuple`, into an answer. None stands for no answer."""
    return "" if answer is None else messages.encode(answer).decode()


def answers_in(inquiry: Inquiry, evidence: Evidence, kind: type[_A]) -> dict[int, _A]:
    """Return each rank's answer, or what the inquiry's opener has said on its behalf."""
    own = {
        rank: snapshot.answer for rank, snapshot in evidence.snapshots.items() if snapshot.answer
    }
    answers = sorted((inquiry.hearsay | own).items())
    return {rank: messages.decode(kind, answer.encode()) for rank, answer in answers}
