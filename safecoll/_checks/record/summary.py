"""What a rank's file in shared memory says of it, whether it is running, frozen or dead."""

import contextlib
import functools
import json
import os
import socket
import time
from typing import NamedTuple

from safecoll._checks.record.fingerprint import Fingerprint
from safecoll._checks.record.shared_table import (
    LAST_ENTRY,
    LATEST,
    OF_P2P,
    TAG_MASK,
    TAG_SHIFT,
    TOTAL,
    RankFile,
    Row,
)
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
    """A row's count and last call, whose root is a global rank if that is known."""

    title: str
    number: int
    call: Fingerprint | None
    site: str
    # Empty if they are too scattered to be listed.
    members: Ranges

    def __str__(self) -> str:
        return f"{self.call} on {self.title}, {self.site}"


class Contents(NamedTuple):
    """All that one rank's shared-memory file says of it."""

    note: Note
    # By the key of the row.
    rows: dict[int, Latest]
    latest: Latest | None

    @property
    def collectives(self) -> dict[int, Latest]:
        return {key: row for key, row in self.rows.items() if key < OF_P2P}


@functools.cache
def host() -> str:
    return socket.gethostname()


def network() -> str:
    """Return a name that is equal for processes which reach each other over loopback."""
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
    """Encode a note. `where` is None while the rank's calls advance, as its stack is not read."""
    line = cut(where, 500) if where else None
    note = Note(os.getpid(), pid_namespace(), size, time.time(), line, state, since)
    if waiting_share is not None:
        note = note._replace(waiting_share=round(waiting_share, 3))
    return json.dumps(note).encode()


def note_of(file: RankFile) -> Note:
    for _ in range(3):  # Its owner may be in the middle of writing it.
        with contextlib.suppress(ValueError, TypeError):
            return Note(*json.loads(bytes(file.note)))
    return Note()


def is_running(note: Note) -> bool | None:
    """Whether the note's process is running, or None if it cannot be seen from here."""
    if not note.pid_namespace or note.pid_namespace != pid_namespace():
        return None
    with contextlib.suppress(OSError), open(f"/proc/{note.pid}/stat", "rb") as file:
        return file.read().rpartition(b") ")[2][:1] != b"Z"
    return False


def contents_of(file: RankFile) -> Contents:
    note = note_of(file)
    rows = dict[int, Latest]()
    for index, key in enumerate(file.row_keys):
        with contextlib.suppress(ValueError):
            rows |= {key: _latest(key, file.row(index))} if key else {}
    return Contents(note, rows, rows.get(file.header[LATEST]))


def _latest(key: int, row: Row) -> Latest:
    members: Ranges
    title, members = json.loads(bytes(row.label))
    if key >= OF_P2P:
        number = row.entries[TOTAL]
        entry = row.entries[LAST_ENTRY]
    else:
        entries = filter(None, row.entries.tolist())
        number, entry = max(
            (((w >> TAG_SHIFT) - key & TAG_MASK, w) for w in entries), default=(0, 0)
        )
    call, site = row.call_of(entry) or (None, "")
    if call and call.root is not None and members:
        call = call._replace(root=from_ranges(members)[call.root])
    return Latest(title, number, call, str(site), members)
