"""Shared memory between the ranks of one host.

Each rank owns one file, with a lane for each group that it uses. It writes a word for each call to
its lane, then reads the same word of its peers'. Of two ranks that disagree, the later one sees it
before it sends, and neither ever waits for the other.
"""

from __future__ import annotations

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

# A word holds, from the top: a tag for the group and count, a digest of the fingerprint, and the
# slot of the entry that spells out the fingerprint and its line.
WORDS = 4096
ENTRIES = 256
TAG_SHIFT = 32
TAG_MASK = 2**28 - 1
SLOT_BITS = 8
_ENTRY_BYTES = 384
_LABEL_BYTES = 512
_LANE_BYTES = 8 * WORDS + _LABEL_BYTES + _ENTRY_BYTES * ENTRIES
# Added to a group's key for the lane of its sends and receives.
OF_TRANSFERS = 2**57
# The last two words of that lane: the count of all of them, and the word of the latest.
TOTAL = WORDS - 2
LAST_WORD = WORDS - 1
# The header's words: one that peers change when there is more to see, one that the owner sets when
# it leaves, the key of the lane that it wrote last, and then the key of each lane. A note follows.
NEWS, _HAS_LEFT, LATEST, _FIRST_KEY = range(4)
_NOTE_START = 4096
_HEADER_BYTES = 8192
_LANES = 500
FILE_BYTES = _HEADER_BYTES + _LANES * _LANE_BYTES

# Taking these locks keeps a rank from reading its peers' lanes before it has written its own. On
# x86 any atomic operation does that. ARM needs a release and then an acquire.
FENCE = [threading.RLock()] * (1 if platform.machine() in ("x86_64", "AMD64") else 2)


def digest_of(text: bytes) -> int:
    return zlib.crc32(text) >> SLOT_BITS


class Lane:
    """One rank's latest calls on one group. Without `memory` it is private."""

    def __init__(self, memory: memoryview | None = None) -> None:
        if memory is None:
            memory = memoryview(mmap.mmap(-1, _LANE_BYTES, access=mmap.ACCESS_COPY))
        self.words = memory[: 8 * WORDS].cast("Q")
        rest = memory[8 * WORDS :]
        self.label = rest[:_LABEL_BYTES]
        self._entries = rest[_LABEL_BYTES:]

    def write_entry(self, event: Event) -> None:
        entry = b"\n".join(
            [event.brief, *(part.encode(errors="replace") for part in event.origin.text)]
        )
        if len(entry) > _ENTRY_BYTES:
            entry = entry[: _ENTRY_BYTES - 3] + b"..."
        _write(self._entries[event.slot * _ENTRY_BYTES :][:_ENTRY_BYTES], entry)

    def call_at(self, tag: int) -> PeerCall | None:
        """None if it is overwritten, or is still being written and so its owner has yet to read."""
        word = self.words[tag % WORDS]
        if word >> TAG_SHIFT == tag:
            return self.call_of(word)
        return None

    def call_of(self, word: int) -> PeerCall | None:
        start = word % ENTRIES * _ENTRY_BYTES
        text, _, site = bytes(self._entries[start : start + _ENTRY_BYTES]).partition(b"\n")
        if not word or word % 2**TAG_SHIFT >> SLOT_BITS != digest_of(text):
            return None
        line, _, inside = site.decode(errors="replace").rstrip().partition("\n")
        return PeerCall(fingerprint.decode(text), Where(line, inside))


class File:
    """A rank's file. Mapped and kept open, it goes on working if its folder is deleted."""

    def __init__(self, descriptor: int, access: int = mmap.ACCESS_WRITE) -> None:
        self.descriptor = descriptor
        self.close = weakref.finalize(self, os.close, descriptor)
        self.close.atexit = False
        self._memory = memoryview(mmap.mmap(descriptor, FILE_BYTES, access=access))
        self.header = self._memory[:_HEADER_BYTES].cast("Q")
        self.note = self._memory[_NOTE_START:_HEADER_BYTES]

    @property
    def lane_keys(self) -> list[int]:
        return self.header[_FIRST_KEY : _FIRST_KEY + _LANES].tolist()

    @property
    def state(self) -> Literal["alive", "left", "dead"]:
        is_alive = folder.is_locked(self.descriptor)
        if self.header[_HAS_LEFT]:
            return "left"
        if is_alive:
            return "alive"
        return "dead"

    def index_of(self, key: int) -> int | None:
        if key in (keys := self.lane_keys):
            return keys.index(key)
        return None

    def lane(self, index: int) -> Lane:
        return Lane(self._memory[_HEADER_BYTES + index * _LANE_BYTES :][:_LANE_BYTES])


class Board:
    """This rank's file and its peers'. Until `share()` succeeds it has neither."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.header = memoryview(bytearray(_HEADER_BYTES)).cast("Q")
        self.latest_key = 0  # As in the header, and quicker to read.
        self.peers: dict[int, File] = {}
        self.folder: str | None = None
        self.own: File | None = None
        self._news = 0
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
                    own = File(os.dup(descriptor))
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

    def open_lane(self, key: int, label: bytes = b"") -> Lane:
        """Raises OSError if there is no room."""
        with self._lock:
            own = self.own
            if own is None:
                return Lane()
            index = own.index_of(0)
            if index is None:
                raise OSError(f"more than {_LANES} groups are in use")
            _allocate(own, _HEADER_BYTES + index * _LANE_BYTES, _LANE_BYTES)
            _write(own.lane(index).label, label)
            own.header[_FIRST_KEY + index] = key
        self._announce()
        return own.lane(index)

    def close_lane(self, key: int) -> None:
        own = self.own
        if own:
            index = own.index_of(key)
            if index is not None:
                own.header[_FIRST_KEY + index] = 0

    def note_latest(self, lane_key: int) -> None:
        self.header[LATEST] = self.latest_key = lane_key

    def write_note(self, note: bytes) -> None:
        own = self.own
        if own:
            _write(own.note, note)

    def lane_of(self, rank: int, key: int) -> Lane | None:
        peer = self.peers.get(rank)
        if not peer or (index := peer.index_of(key)) is None:
            return None
        return peer.lane(index)

    def refresh(self) -> None:
        """Map the peers that have announced themselves."""
        news = self.header[NEWS]
        if news != self._news:
            self._map_peers()
            self._news = news

    def state_of(self, rank: int) -> Literal["alive", "left", "dead"] | None:
        """None for a rank on another host."""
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
            header[NEWS] = secrets.randbits(60)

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
                        peer = File(os.open(os.path.join(path, name), os.O_RDWR))
                        self.peers = {**self.peers, int(rank): peer}


def _write(room: memoryview, text: bytes) -> None:
    room[:] = text.ljust(len(room))[: len(room)]


def _allocate(file: File, offset: int, size: int) -> None:
    """Real writes, so that a full disk is an error here and not a SIGBUS later."""
    if os.pwrite(file.descriptor, bytes(size), offset) < size:
        raise OSError("the folder is full")
