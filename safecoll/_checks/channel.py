"""How watchdogs talk: through the job's folder on one host, and the job's store between hosts.

Values are JSON. No operation waits for a key or raises; a medium that fails is warned of once.
"""

from __future__ import annotations

import json
import os
import threading
import zlib
from collections.abc import Callable
from typing import Any

from safecoll._checks.board import Board
from safecoll._errors import log

# Returned by compare_set for a key that does not exist, and never a value.
_ABSENT = b"?"


class Warnings:
    def __init__(self) -> None:
        self._given: set[str] = set()

    def mute(self, topic: str) -> None:
        self._given.add(topic)

    def once(self, topic: str, message: str, cause: object = "") -> None:
        if topic not in self._given:
            self._given.add(topic)
            reason = str(cause).partition("\n")[0][:200]
            log.warning("safecoll: %s%s", message, f" ({reason})" if reason else "")


class JobStore:
    """The job's store, under the job's own prefix. It connects on first use."""

    def __init__(self, connect: Callable[[], Any] | None, job: str, warnings: Warnings) -> None:
        self._connect, self._prefix, self._warnings = connect, f"safecoll/{job}/", warnings
        self._store: Any = None
        self._lock = threading.Lock()

    @property
    def is_usable(self) -> bool:
        return self._connect is not None

    def close(self) -> None:
        self._connect = self._store = None

    def get(self, key: str) -> bytes | None:
        found = self.compare_set(key, _ABSENT, _ABSENT)
        return None if found == _ABSENT else found

    def put(self, key: str, value: bytes) -> None:
        self._call("set", key, value)

    def append(self, key: str, value: bytes) -> None:
        self._call("append", key, value)

    def claim(self, key: str, value: bytes) -> bytes | None:
        return self.compare_set(key, b"", value)

    def compare_set(self, key: str, expected: bytes, value: bytes) -> bytes | None:
        found: bytes | None = self._call("compare_set", key, expected, value)
        return found

    def _call(self, method: str, key: str, *values: bytes) -> Any:
        try:
            if (store := self._store) is None:
                with self._lock:
                    if (connect := self._connect) is None:
                        return None
                    store = self._store = self._store or connect()
            return getattr(store, method)(self._prefix + key, *values)
        except Exception as error:  # A store written in Python can raise anything.
            self.close()
            message = "the job's store cannot be reached; ranks on other hosts are not checked."
            self._warnings.once("store", message, error)
            return None


class JobFolder:
    """The same operations on files beside the boards."""

    def __init__(self, board: Board, warnings: Warnings) -> None:
        self._board, self._warnings = board, warnings

    def get(self, key: str) -> bytes | None:
        try:
            with open(self._path(key), "rb") as file:
                return file.read()
        except OSError:
            return None

    def put(self, key: str, value: bytes) -> None:
        self._write(key, value, os.replace)

    def append(self, key: str, value: bytes) -> None:
        self._write(key, value, None)

    def claim(self, key: str, value: bytes) -> bytes | None:
        self._write(key, value, _link_unless_taken)
        return self.get(key)

    def _path(self, key: str) -> str:
        if self._board.folder is None:
            raise FileNotFoundError
        return os.path.join(self._board.folder, key.replace("/", "-") + ".json")

    def _write(self, key: str, value: bytes, move: Callable[[str, str], None] | None) -> None:
        if self._board.folder is None:
            return
        try:
            target = self._path(key)
            path = self._path(f"draft/{self._board.rank}") if move else target
            flags = os.O_WRONLY | os.O_CREAT | (os.O_TRUNC if move else os.O_APPEND)
            with open(os.open(path, flags, 0o600), "wb") as file:
                file.write(value)
            if move:
                move(path, target)
        except OSError as error:
            message = "shared memory cannot be written; reports may be late or partial."
            self._warnings.once("shm", message, error)


def _link_unless_taken(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except FileExistsError:
        pass
    finally:
        os.unlink(source)


class Channel:
    def __init__(self, size: int, board: Board, store: JobStore, warnings: Warnings) -> None:
        self.board, self.store, self._size = board, store, size
        self._folder = JobFolder(board, warnings)

    @property
    def spans_hosts(self) -> bool:
        """A job whose ranks all share the folder leaves its store alone."""
        return len(self.board.peers) < self._size - 1

    def put(self, key: str, data: Any) -> None:
        value = _pack(data)
        for medium in self._media():
            medium.put(key, value)

    def get(self, key: str, *, from_store: bool = True) -> Any:
        value = self._folder.get(key)
        if not value and from_store and self.spans_hosts:
            value = self.store.get(key)
        return _unpack(value) if value else None

    def claim(self, key: str, data: Any) -> Any:
        """The first value that any rank offered for the key."""
        value = _pack(data)
        for medium in self._media():
            value = medium.claim(key, value) or value
        return _unpack(value)

    def append(self, key: str, data: Any) -> None:
        for medium in self._media():
            medium.append(key, json.dumps(data).encode() + b"\n")

    def appended(self, key: str) -> list[Any]:
        values = [medium.get(key) or b"" for medium in self._media()]
        # What follows the last newline is still being written.
        return [json.loads(line) for value in values for line in value.split(b"\n")[:-1]]

    def clear(self, key: str) -> None:
        for medium in self._media():
            medium.put(key, b"")

    def _media(self) -> list[JobStore | JobFolder]:
        return [self.store, self._folder] if self.spans_hosts else [self._folder]


def _pack(data: Any) -> bytes:
    return zlib.compress(json.dumps(data, separators=(",", ":")).encode(), 1)


def _unpack(value: bytes) -> Any:
    return json.loads(zlib.decompressobj().decompress(value, 2**26))
