"""What a rank's file on the board says of it, whether it is running, frozen or dead."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import socket
import time
from typing import NamedTuple

from safecoll._checks.record.board import (
    LAST_WORD,
    LATEST,
    OF_TRANSFERS,
    TAG_MASK,
    TAG_SHIFT,
    TOTAL,
    File,
    Lane,
)
from safecoll._checks.record.fingerprint import Fingerprint
from safecoll._faults.ranges import Ranges, from_ranges
from safecoll._faults.text import cut


class Note(NamedTuple):
    """What the watchdog adds several times a second, unless the rank is frozen."""

    pid: int = 0
    pid_namespace: str = ""
    size: int = 0
    time: float = 0.0
    where: str | None = None
    # "starting", "running" or "waiting", and when that began or the rank last made a call.
    state: str = "running"
    since: float = 0.0
    waiting_share: float | None = None

    @property
    def seconds_waited(self) -> float:
        if self.state != "waiting":
            return 0.0
        return self.time - self.since


class Latest(NamedTuple):
    """A lane's count and last call, whose root is a global rank if that is known."""

    title: str
    number: int
    call: Fingerprint | None
    site: str
    # Empty if they are too scattered to be listed.
    members: Ranges

    def __str__(self) -> str:
        return f"{self.call} on {self.title}, {self.site}"


class Snapshot(NamedTuple):
    """All that one rank's shared-memory file says of it."""

    note: Note
    # By the key of the lane.
    lanes: dict[int, Latest]
    latest: Latest | None

    @property
    def collectives(self) -> dict[int, Latest]:
        return {key: lane for key, lane in self.lanes.items() if key < OF_TRANSFERS}


@functools.cache
def host() -> str:
    return socket.gethostname()


def network() -> str:
    """It is equal for processes that reach each other over the loopback address."""
    with contextlib.suppress(OSError):
        return f"{host()} {os.readlink('/proc/self/ns/net')}"
    return host()


@functools.cache
def pid_namespace() -> str:
    with contextlib.suppress(OSError):
        return os.readlink("/proc/self/ns/pid")
    return ""


def new_note(
    size: int, where: str | None, state: str, since: float, waiting_share: float | None = None
) -> bytes:
    """`where` is None while the rank's calls advance, since its stack is not read then."""
    line = cut(where, 500) if where else None
    note = Note(os.getpid(), pid_namespace(), size, time.time(), line, state, since)
    if waiting_share is not None:
        note = note._replace(waiting_share=round(waiting_share, 3))
    return json.dumps(note).encode()


def note_of(file: File) -> Note:
    for _ in range(3):  # Its owner may be in the middle of writing it.
        with contextlib.suppress(ValueError, TypeError):
            return Note(*json.loads(bytes(file.note)))
    return Note()


def is_running(note: Note) -> bool | None:
    """None if its process cannot be seen from here."""
    if not note.pid_namespace or note.pid_namespace != pid_namespace():
        return None
    with contextlib.suppress(OSError), open(f"/proc/{note.pid}/stat", "rb") as file:
        return file.read().rpartition(b") ")[2][:1] != b"Z"
    return False


def of(file: File) -> Snapshot:
    note = note_of(file)
    lanes = dict[int, Latest]()
    for index, key in enumerate(file.lane_keys):
        with contextlib.suppress(ValueError):
            lanes |= {key: _latest(key, file.lane(index))} if key else {}
    return Snapshot(note, lanes, lanes.get(file.header[LATEST]))


def _latest(key: int, lane: Lane) -> Latest:
    members: Ranges
    title, members = json.loads(bytes(lane.label))
    if key >= OF_TRANSFERS:
        number = lane.words[TOTAL]
        word = lane.words[LAST_WORD]
    else:
        words = filter(None, lane.words.tolist())
        number, word = max((((w >> TAG_SHIFT) - key & TAG_MASK, w) for w in words), default=(0, 0))
    call, site = lane.call_of(word) or (None, "")
    if call and call.root is not None and members:
        call = call._replace(root=from_ranges(members)[call.root])
    return Latest(title, number, call, str(site), members)
