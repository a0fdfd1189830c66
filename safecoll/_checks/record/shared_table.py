"""Shared memory between the ranks of one host.

Each rank owns one file, with a row for each group that it uses. It writes an entry for each call to
its row, then reads the same entry of its peers'. Of two ranks that disagree, the later one sees it
before it sends, and neither ever waits for the other.
"""

import contextlib
import mmap
import os
import platform
import secrets
import threading
import weakref
import zlib
from typing import Literal

from safecoll._checks.record import fingerprint, folder
from safecoll._checks.record.events import Event, PeerCall
from safecoll._faults.site import Where

# An entry holds, from the top: a tag for the group and count, a digest of the fingerprint, and the
# slot of the description that spells out the fingerprint and its line.
ENTRIES = 4096
DESCRIPTIONS = 256
TAG_SHIFT = 32
TAG_MASK = 2**28 - 1
SLOT_BITS = 8
_DESCRIPTION_BYTES = 384
_LABEL_BYTES = 512
_ROW_BYTES = 8 * ENTRIES + _LABEL_BYTES + _DESCRIPTION_BYTES * DESCRIPTIONS
# Added to a group's key for the row of its sends and receives.
OF_P2P = 2**57
# The last two entries of that row: the count of all of them, and the entry of the latest.
TOTAL = ENTRIES - 2
LAST_ENTRY = ENTRIES - 1
# The header has an entry that peers change when there is more to see, one that the owner sets when
# it leaves, the key of the row that it wrote last, and then the key of each row. A note follows.
CHANGE_TOKEN, _HAS_LEFT, LATEST, _FIRST_KEY = range(4)
_NOTE_START = 4096
_HEADER_BYTES = 8192
_ROWS = 500
FILE_BYTES = _HEADER_BYTES + _ROWS * _ROW_BYTES

# Taking these locks keeps a rank from reading its peers' rows before it has written its own. On
# x86 any atomic operation does that. ARM needs a release and then an acquire.
FENCE = [threading.RLock()] * (1 if platform.machine() in ("x86_64", "AMD64") else 2)


def digest_of(text: bytes) -> int:
    return zlib.crc32(text) >> SLOT_BITS


class Row:
    """One rank's latest calls on one group. Without `memory` it is private."""

    def __init__(self, memory: memoryview | None = None) -> None:
        if memory is None:
            memory = memoryview(mmap.mmap(-1, _ROW_BYTES, access=mmap.ACCESS_COPY))
        self.entries = memory[: 8 * ENTRIES].cast("Q")
        rest = memory[8 * ENTRIES :]
        self.label = rest[:_LABEL_BYTES]
        self._descriptions = rest[_LABEL_BYTES:]

    def write_description(self, event: Event) -> None:
        description = b"\n".join(
            [event.brief, *(part.encode(errors="replace") for part in event.origin.text)]
        )
        if len(description) > _DESCRIPTION_BYTES:
            description = description[: _DESCRIPTION_BYTES - 3] + b"..."
        _write(
            self._descriptions[event.slot * _DESCRIPTION_BYTES :][:_DESCRIPTION_BYTES], description
        )

    def call_at(self, tag: int) -> PeerCall | None:
        """Return the call with this tag, unless it has been overwritten or is still being written.

        In the second case its owner has yet to read its peers, and will see any conflict itself.
        """
        entry = self.entries[tag % ENTRIES]
        if entry >> TAG_SHIFT == tag:
            return self.call_of(entry)
        return None

    def call_of(self, entry: int) -> PeerCall | None:
        start = entry % DESCRIPTIONS * _DESCRIPTION_BYTES
        text, _, site = bytes(self._descriptions[start : start + _DESCRIPTION_BYTES]).partition(
            b"\n"
        )
        if not entry or entry % 2**TAG_SHIFT >> SLOT_BITS != digest_of(text):
            return None
        line, _, inside = site.decode(errors="replace").rstrip().partition("\n")
        return PeerCall(fingerprint.decode(text), Where(line, inside))


class RankFile:
    """A rank's file. Mapped and kept open, it goes on working if its folder is deleted."""

    def __init__(self, descriptor: int, access: int = mmap.ACCESS_WRITE) -> None:
        self.descriptor = descriptor
        self.close = weakref.finalize(self, os.close, descriptor)
        self.close.atexit = False
        self._memory = memoryview(mmap.mmap(descriptor, FILE_BYTES, access=access))
        self.header = self._memory[:_HEADER_BYTES].cast("Q")
        self.note = self._memory[_NOTE_START:_HEADER_BYTES]

    @property
    def row_keys(self) -> list[int]:
        return self.header[_FIRST_KEY : _FIRST_KEY + _ROWS].tolist()

    @property
    def state(self) -> Literal["alive", "left", "dead"]:
        is_alive = folder.is_locked(self.descriptor)
        if self.header[_HAS_LEFT]:
            return "left"
        if is_alive:
            return "alive"
        return "dead"

    def index_of(self, key: int) -> int | None:
        if key in (keys := self.row_keys):
            return keys.index(key)
        return None

    def row(self, index: int) -> Row:
        return Row(self._memory[_HEADER_BYTES + index * _ROW_BYTES :][:_ROW_BYTES])


class SharedTable:
    """This rank's file in shared memory and those of its peers, once `share()` has succeeded."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.header = memoryview(bytearray(_HEADER_BYTES)).cast("Q")
        self.latest_key = 0  # As in the header, and quicker to read.
        self.peers: dict[int, RankFile] = {}
        self.folder: str | None = None
        self.own: RankFile | None = None
        self._seen_token = 0
        self._lock = threading.RLock()

    def share(self, shm_dir: str, job: str) -> None:
        path = folder.path_of(shm_dir, job)
        folder.sweep(shm_dir)
        try:
            with folder.exclusively(shm_dir):
                folder.make(path)
                draft = self._path_in(path) + ".new"
                descriptor = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
                with open(descriptor, "wb", buffering=0) as file:
                    file.truncate(FILE_BYTES)
                    own = RankFile(os.dup(descriptor))
                folder.lock(own.descriptor)
                _allocate(own, 0, _HEADER_BYTES)
                os.rename(draft, self._path_in(path))
        except OSError:
            folder.sweep(shm_dir)
            raise
        self.own = own
        self.header = own.header
        self.folder = path
        self._announce()

    def move_to(self, job: str) -> None:
        old = self.folder
        if old is not None:
            self.folder = folder.path_of(os.path.dirname(old), job)
            with contextlib.suppress(OSError), folder.exclusively(os.path.dirname(old)):
                folder.make(self.folder)
                os.rename(self._path_in(old), self._path_in(self.folder))
            self._announce()

    def open_row(self, key: int, label: bytes = b"") -> Row:
        """Give a group a row in this rank's file, or raise OSError if there is no room."""
        with self._lock:
            own = self.own
            if own is None:
                return Row()
            index = own.index_of(0)
            if index is None:
                raise OSError(f"more than {_ROWS} groups are in use")
            _allocate(own, _HEADER_BYTES + index * _ROW_BYTES, _ROW_BYTES)
            _write(own.row(index).label, label)
            own.header[_FIRST_KEY + index] = key
        self._announce()
        return own.row(index)

    def close_row(self, key: int) -> None:
        own = self.own
        if own:
            index = own.index_of(key)
            if index is not None:
                own.header[_FIRST_KEY + index] = 0

    def note_latest(self, row_key: int) -> None:
        self.header[LATEST] = self.latest_key = row_key

    def write_note(self, note: bytes) -> None:
        own = self.own
        if own:
            _write(own.note, note)

    def row_of(self, rank: int, key: int) -> Row | None:
        peer = self.peers.get(rank)
        if not peer or (index := peer.index_of(key)) is None:
            return None
        return peer.row(index)

    def refresh(self) -> None:
        """Map the peers that have announced themselves."""
        token = self.header[CHANGE_TOKEN]
        if token != self._seen_token:
            self._map_peers()
            self._seen_token = token

    def state_of(self, rank: int) -> Literal["alive", "left", "dead"] | None:
        """Say whether a rank of this host is alive, or return None for a rank on another host."""
        peer = self.peers.get(rank)
        if not peer:
            return None
        return peer.state

    def close(self) -> None:
        """Leave. The last rank to do so removes the folder."""
        with self._lock:
            own = self.own
            path = self.folder
            self.own = None
            self.folder = None
            self.peers = {}
        if own and path:
            own.header[_HAS_LEFT] = 1
            self.header = memoryview(bytearray(_HEADER_BYTES)).cast("Q")
            own.close()
            folder.sweep(os.path.dirname(path))

    def _path_in(self, path: str) -> str:
        return os.path.join(path, f"{self.rank}{folder.SUFFIX}")

    def _announce(self) -> None:
        self._map_peers()
        for header in (self.header, *(peer.header for peer in self.peers.values())):
            header[CHANGE_TOKEN] = secrets.randbits(60)

    def _map_peers(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            path = self.folder
            if path is None:
                return
            folder.require_private(path)
            for name in os.listdir(path):
                rank = name.removesuffix(folder.SUFFIX)
                if rank.isdigit() and int(rank) not in (self.rank, *self.peers):
                    with contextlib.suppress(OSError, ValueError):
                        peer = RankFile(os.open(os.path.join(path, name), os.O_RDWR))
                        self.peers = {**self.peers, int(rank): peer}


def _write(room: memoryview, text: bytes) -> None:
    room[:] = text.ljust(len(room))[: len(room)]


def _allocate(file: RankFile, offset: int, size: int) -> None:
    """Real writes, so that a full disk is an error here and not a SIGBUS later."""
    if os.pwrite(file.descriptor, bytes(size), offset) < size:
        raise OSError("the folder is full")
