"""Shared memory between the ranks of one host.

Each rank owns one file in the job's folder, a ring of slots. It writes each fingerprint to the slot
for that group and count, then reads the same slot of its peers. Of two ranks that disagree, the
later one sees it before it sends, and neither ever waits for the other.

A rank holds a POSIX lock on its file. The kernel drops it when the rank ends, however it ends, and
a forked child does not inherit it, so the lock tells the living from the dead.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import shutil
import stat
import struct
import sys
import threading
import time
import zlib
from collections.abc import Iterator

from safecoll._checks.fingerprint import MAX_BYTES

if sys.platform != "win32":
    import fcntl

# A tag for the group and count; the tag xor the text's checksum, which exposes a torn read; text.
SLOT = struct.Struct(f"<QQ{MAX_BYTES}s")
SLOTS = 4096
# The first byte of a file is set by each peer that arrives after its owner.
HEADER = SLOT.size
_FILE_SIZE = HEADER + SLOTS * SLOT.size
_SUFFIX = ".board"


def text_in(slot: bytes, tag: int) -> bytes | None:
    """None if the slot holds another call, or its owner is writing it and so has yet to read."""
    found, seal, padded = SLOT.unpack(slot)
    if found != tag:
        return None
    text: bytes = padded.partition(b"\0")[0]
    return text if seal == tag ^ zlib.crc32(text) else None


class Board:
    """This rank's ring and its peers'. Until `share()` succeeds it is private and has no peers."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.ring = mmap.mmap(-1, _FILE_SIZE)
        self.peers: dict[int, mmap.mmap] = {}
        self.folder: str | None = None
        self._lock = threading.Lock()
        self._descriptor = -1
        self.is_refreshing = False

    def share(self, shm_dir: str, job: str) -> None:
        if sys.platform == "win32":
            raise OSError("Windows has no POSIX locks")
        folder = os.path.join(shm_dir, _prefix() + job)
        with _exclusively(shm_dir):
            _sweep(shm_dir)
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder, 0o700)
            if not _is_private(folder):
                raise PermissionError(f"{folder} is not private to this user")
            unfinished = os.path.join(folder, f"{self.rank}.new")
            descriptor = os.open(unfinished, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # Real writes, so that a full disk is an error here and not a SIGBUS later.
                if os.write(descriptor, bytes(_FILE_SIZE)) < _FILE_SIZE:
                    raise OSError(f"{shm_dir} is full")
                ring = mmap.mmap(descriptor, _FILE_SIZE)
                os.rename(unfinished, os.path.join(folder, f"{self.rank}{_SUFFIX}"))
            except OSError:
                os.close(descriptor)
                os.unlink(unfinished)
                _sweep(shm_dir)
                raise
        self.ring, self.folder, self._descriptor = ring, folder, descriptor
        self._map_peers()
        for peer in self.peers.values():
            peer[0] = 1

    def refresh(self) -> None:
        """Map the peers that have announced themselves."""
        with self._lock:
            self.is_refreshing = True
            while self.ring[0]:
                self.ring[0] = 0
                with contextlib.suppress(OSError, ValueError):
                    self._map_peers()
            self.is_refreshing = False

    def is_alive(self, rank: int) -> bool | None:
        """None for a rank on another host."""
        if self.folder is None or rank not in self.peers:
            return None
        return _is_locked(os.path.join(self.folder, f"{rank}{_SUFFIX}"))

    def close(self) -> None:
        """Leave. The last rank to do so removes the folder."""
        folder, self.folder = self.folder, None
        if folder is not None:
            os.close(self._descriptor)
            sweep(os.path.dirname(folder))

    def _map_peers(self) -> None:
        peers = dict(self.peers)
        for name in os.listdir(self.folder) if self.folder else ():
            number = name.removesuffix(_SUFFIX)
            if number.isdigit() and int(number) not in (self.rank, *peers):
                with open(os.path.join(self.folder or "", name), "r+b") as file:
                    peers[int(number)] = mmap.mmap(file.fileno(), _FILE_SIZE)
        self.peers = peers


def _prefix() -> str:
    return f"safecoll-{os.getuid()}-"


def _is_private(folder: str) -> bool:
    status = os.lstat(folder)
    is_ours = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()
    return is_ours and not status.st_mode & 0o077


def _is_locked(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except OSError:
        return True
    return False


def sweep(shm_dir: str) -> None:
    """Remove the folders of this user's jobs that have no living rank."""
    with contextlib.suppress(OSError), _exclusively(shm_dir):
        _sweep(shm_dir)


def _sweep(shm_dir: str) -> None:
    for name in os.listdir(shm_dir):
        folder = os.path.join(shm_dir, name)
        with contextlib.suppress(OSError):
            if name.startswith(_prefix()) and _is_private(folder):
                boards = [f for f in os.listdir(folder) if f.endswith((_SUFFIX, ".new"))]
                if not any(_is_locked(os.path.join(folder, board)) for board in boards):
                    shutil.rmtree(folder)


@contextlib.contextmanager
def _exclusively(shm_dir: str) -> Iterator[None]:
    """Keep a sweep from taking a folder that is still being made, but never wait for long."""
    descriptor, deadline = os.open(shm_dir, os.O_RDONLY), time.monotonic() + 2
    try:
        while time.monotonic() < deadline:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                time.sleep(0.002)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # A child forked meanwhile would keep it otherwise.
        os.close(descriptor)
