"""A running job's answer to `safecoll status`.

The command leaves a file in the job's folder. One rank takes it, asks all ranks where they are, and
writes their answers to another file.
"""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from safecoll._checks import times
from safecoll._checks.exchange import messages
from safecoll._checks.exchange.evidence import Inquiry, Statement
from safecoll._checks.record import folder as folders
from safecoll._checks.record.board import File
from safecoll._checks.record.summary import host, of
from safecoll._checks.watchdog.check import Check, answers_in, encoded
from safecoll._checks.watchdog.monitor import Monitor, Outcome
from safecoll._faults.ranges import Ranges

_QUESTION = "status-wanted"
_ANSWER = "status.json"


def ask(folder: str, seconds: float) -> dict[int, RankStatus]:
    """Empty if no rank has answered after so long."""
    began = time.monotonic()
    question = Path(folder, _QUESTION)
    with contextlib.suppress(OSError, ValueError):
        folders.require_private(folder)
        Path(folder, _ANSWER).unlink(missing_ok=True)
        question.touch()
        while not Path(folder, _ANSWER).exists():
            waited = time.monotonic() - began
            is_unheard = waited > times.FROZEN and question.exists()
            if waited > seconds or is_unheard or not os.path.isdir(folder):
                return {}
            time.sleep(times.BUSY_TICK)
        return messages.decode(dict[int, RankStatus], Path(folder, _ANSWER).read_bytes())
    return {}


def take(folder: str | None) -> bool:
    """Whether there is a question. Only one rank gets it."""
    with contextlib.suppress(OSError):
        if folder:
            os.unlink(os.path.join(folder, _QUESTION))
            return True
    return False


def answer(folder: str | None, seen: dict[int, RankStatus]) -> None:
    with contextlib.suppress(OSError):
        if folder:
            folders.require_private(folder)
            draft = Path(folder, f"{_ANSWER}.{os.getpid()}")
            draft.write_bytes(messages.encode(seen))
            draft.replace(Path(folder, _ANSWER))


class Count(NamedTuple):
    """How many collectives a group has made. The members are empty if too scattered to list."""

    number: int
    members: Ranges


class RankStatus(NamedTuple):
    """What `safecoll status` knows of a rank."""

    state: str
    host: str | None = None
    pid: int | None = None
    seconds: float | None = None
    calls: int = 0
    # By the key of the lane.
    counts: dict[int, Count] = {}  # noqa: RUF012
    call: str | None = None
    call_line: str | None = None
    line: str | None = None
    waiting_share: float | None = None


def sighting_of(file: File, life: str) -> RankStatus:
    """`life` is the file's state, for which a rank must never ask its own file."""
    seen = of(file)
    note = seen.note
    state = note.state
    since = note.since
    if life != "alive" or time.time() - note.time > times.FROZEN:
        state = "frozen" if life == "alive" else life
        since = note.time
    found = RankStatus(
        state=state,
        host=host(),
        pid=note.pid,
        seconds=round(max(time.time() - since, 0), 1),
        calls=sum(lane.number for lane in seen.lanes.values()),
        counts={key: Count(lane.number, lane.members) for key, lane in seen.collectives.items()},
        line=note.where,
        waiting_share=note.waiting_share,
    )
    latest = seen.latest
    if latest and latest.call:
        return found._replace(call=f"{latest.call} on {latest.title}", call_line=latest.site)
    return found


@dataclass
class _Memory:
    is_asked: bool = False


def suspect(monitor: Monitor) -> Inquiry | None:
    memory = monitor.memory(_Memory)
    memory.is_asked |= take(monitor.channel.board.folder)
    return Inquiry() if memory.is_asked else None


def extend(monitor: Monitor, inquiry: Inquiry, said: Statement) -> Statement:
    """Answer with this rank's state, and with that of its host's ranks which cannot answer."""
    board = monitor.channel.board
    own = board.own
    if own is None:
        return said
    peers = {rank: sighting_of(file, file.state) for rank, file in board.peers.items()}
    mute = {r: each for r, each in peers.items() if each.state not in ("running", "waiting")}
    return said._replace(answer=encoded(mute | {board.rank: sighting_of(own, "alive")}))


def conclude(monitor: Monitor, outcome: Outcome) -> None:
    if outcome.inquiry.opener != monitor.rank:
        return
    monitor.memory(_Memory).is_asked = False
    if outcome.evidence is None:
        return
    seen = {}
    for rank, silence in outcome.evidence.silent.items():
        state = "unknown"
        if silence.departure:
            state = "dead" if silence.departure.how == "died" else "left"
        seen[rank] = RankStatus(state, silence.info.host or None, silence.info.pid or None)
    for of_a_host in answers_in(outcome.inquiry, outcome.evidence, dict[int, RankStatus]).values():
        seen |= of_a_host
    answer(monitor.channel.board.folder, seen)


CHECK = Check("status", suspect, lambda inquiry, evidence: None, extend, conclude=conclude)
