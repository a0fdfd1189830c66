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
from safecoll._checks.exchange.evidence import Inquiry, Snapshot
from safecoll._checks.record import folder as folders
from safecoll._checks.record.shared_table import RankFile
from safecoll._checks.record.summary import contents_of, host
from safecoll._checks.watchdog.check import Check, answers_in, encoded
from safecoll._checks.watchdog.monitor import Monitor, Outcome
from safecoll._faults.ranges import Ranges

_QUESTION = "status-wanted"
_ANSWER = "status.json"


def ask(folder: str, seconds: float) -> dict[int, RankStatus]:
    """Ask the job for the state of its ranks. The result is empty if none answers in time."""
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
    # By the key of the row.
    counts: dict[int, Count] = {}  # noqa: RUF012
    call: str | None = None
    call_line: str | None = None
    line: str | None = None
    waiting_share: float | None = None


def status_of(file: RankFile, life: str) -> RankStatus:
    """Read a rank's state from its file.

    The caller supplies `life`, because a rank that tested its own file's lock would release it.
    """
    seen = contents_of(file)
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
        calls=sum(row.number for row in seen.rows.values()),
        counts={key: Count(row.number, row.members) for key, row in seen.collectives.items()},
        line=note.where,
        waiting_share=note.waiting_share,
    )
    latest = seen.latest
    if latest and latest.call:
        return found._replace(call=f"{latest.call} on {latest.title}", call_line=latest.site)
    return found


@dataclass
class _Pending:
    is_asked: bool = False


def suspect(monitor: Monitor) -> Inquiry | None:
    memory = monitor.memory(_Pending)
    memory.is_asked |= take(monitor.channel.shm.folder)
    return Inquiry() if memory.is_asked else None


def extend(monitor: Monitor, inquiry: Inquiry, snapshot: Snapshot) -> Snapshot:
    """Answer with this rank's state, and with that of its host's ranks which cannot answer."""
    shm = monitor.channel.shm
    own = shm.own
    if own is None:
        return snapshot
    peers = {rank: status_of(file, file.state) for rank, file in shm.peers.items()}
    mute = {r: each for r, each in peers.items() if each.state not in ("running", "waiting")}
    return snapshot._replace(answer=encoded(mute | {shm.rank: status_of(own, "alive")}))


def conclude(monitor: Monitor, outcome: Outcome) -> None:
    if outcome.inquiry.opener != monitor.rank:
        return
    monitor.memory(_Pending).is_asked = False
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
    answer(monitor.channel.shm.folder, seen)


CHECK = Check("status", suspect, lambda inquiry, evidence: None, extend, conclude=conclude)
