"""How watchdogs talk: through the job's folder on one host, and the job's store between hosts.

No operation waits for a key. Only a value that is not the message asked for raises.
"""

import contextlib
import os
import zlib
from collections.abc import Callable
from typing import TypeVar

from safecoll._checks.exchange import messages
from safecoll._checks.exchange.rounds import NO_JOB, Registration, whereabouts
from safecoll._checks.exchange.store import JobStore
from safecoll._checks.record import folder
from safecoll._checks.record.shared_table import SharedTable
from safecoll._faults.logs import Warnings

_M = TypeVar("_M")


class _JobFolder:
    """The store's operations, on files in the job's folder."""

    def __init__(self, shm: SharedTable, warnings: Warnings) -> None:
        self._shm = shm
        self._warnings = warnings

    def get(self, key: str) -> bytes | None:
        try:
            with open(self._path(key, folder.require_private), "rb") as file:
                return file.read()
        except OSError:
            return None

    def put(self, key: str, value: bytes) -> bool:
        return self._write(key, value, os.replace)

    def append(self, key: str, value: bytes) -> None:
        self._write(key, value, None)

    def delete(self, key: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._path(key, folder.require_private))

    def claim(self, key: str, value: bytes) -> bytes | None:
        self._write(key, value, _link_unless_taken)
        return self.get(key)

    def _path(self, key: str, prepare: Callable[[str], None]) -> str:
        path = self._shm.folder
        if path is None:
            raise FileNotFoundError
        prepare(path)
        return os.path.join(path, key.replace("/", "-") + ".json")

    def _write(self, key: str, value: bytes, move: Callable[[str, str], None] | None) -> bool:
        try:
            target = self._path(key, folder.make)  # It may have been deleted.
            path = f"{target}.{self._shm.rank}" if move else target
            flags = os.O_WRONLY | os.O_CREAT | (os.O_TRUNC if move else os.O_APPEND)
            with open(os.open(path, flags, 0o600), "wb") as file:
                file.write(value)
            if move:
                move(path, target)
        except FileNotFoundError:
            return self._shm.folder is None
        except OSError as error:
            message = "shared memory cannot be written; reports may be late or partial."
            self._warnings.once("shm", message, error)
            return False
        return True


def _link_unless_taken(source: str, target: str) -> None:
    with contextlib.suppress(FileExistsError):
        os.link(source, target)
    os.unlink(source)


class Channel:
    """Sends and reads messages between this rank and the others. Any thread may use it."""

    def __init__(
        self,
        size: int,
        shm: SharedTable,
        store: JobStore,
        warnings: Warnings,
        job: Registration = NO_JOB,
    ) -> None:
        self.size = size
        self.shm = shm
        self.store = store
        self.warnings = warnings
        self.job = job
        self._folder = _JobFolder(shm, warnings)

    def move_to(self, job: Registration) -> None:
        """The job has restarted under another name."""
        self.job = job
        self.store.prefix = job.prefix
        self.store.put(f"joined/{self.shm.rank}", whereabouts())
        self.shm.move_to(job.job)

    @property
    def spans_hosts(self) -> bool:
        """A job whose ranks all share the folder leaves its store alone."""
        return len(self.shm.peers) < self.size - 1

    def warn_of_the_store(self) -> None:
        message = "the job's store cannot be reached; until it can, other hosts are not checked."
        self.warnings.once("store", message, self.store.failure)

    def warn_of(self, error: Exception, part: str) -> None:
        """Log an error that has cut short one part of the checks."""
        if isinstance(error, messages.BadMessage):
            message = "the watchdog could not use what a peer published, and carries on."
            self.warnings.once("watchdog", message, error)
        else:
            self.warnings.internal_error(part, error)

    def put(self, key: str, message: object, *, to_store: bool = True) -> bool:
        value = _pack(message)
        media = self._media() if to_store else [self._folder]
        return all([medium.put(key, value) for medium in media])  # noqa: C419

    def get(self, kind: type[_M], key: str, *, from_store: bool = True) -> _M | None:
        value = self._folder.get(key)
        if not value and from_store and self.spans_hosts:
            value = self.store.get(key)
        if not value:
            return None
        return _unpack(kind, value)

    def post(self, key: str, message: object, is_remote: bool) -> None:
        """Write a message only where its readers will look: the store, or the job's folder."""
        (self.store if is_remote else self._folder).put(key, _pack(message))

    def posted(self, kind: type[_M], key: str, is_remote: bool) -> _M | None:
        value = (self.store if is_remote else self._folder).get(key)
        if not value:
            return None
        return _unpack(kind, value)

    def claim(self, key: str, message: _M) -> _M:
        """Offer a message for the key, and return the first one that any rank has offered."""
        value = _pack(message)
        for medium in self._media():
            value = medium.claim(key, value) or value
        return _unpack(type(message), value)

    def append(self, key: str, message: object) -> None:
        for medium in self._media():
            medium.append(key, messages.encode(message) + b"\n")

    def appended(self, kind: type[_M], key: str) -> list[_M]:
        values = [medium.get(key) or b"" for medium in self._media()]
        # What follows the last newline is still being written.
        return [messages.decode(kind, line) for value in values for line in value.split(b"\n")[:-1]]

    def delete(self, key: str) -> None:
        for medium in self._media():
            medium.delete(key)

    def count(self, key: str, *, from_store: bool) -> int:
        """The greatest number that any rank has raised the key to."""
        media = self._media() if from_store else [self._folder]
        return max(_number_in(medium.get(key)) for medium in media)

    def raise_count(self, key: str, number: int) -> None:
        value = b"%d" % number
        if _number_in(self._folder.get(key)) < number:
            self._folder.put(key, value)
        expected = b""
        while self.spans_hosts and _number_in(expected) < number:
            found = self.store.compare_set(key, expected, value)
            if found is None or found == expected:  # The store has failed, or has lost the key.
                return
            expected = found

    def _media(self) -> list[JobStore | _JobFolder]:
        if self.spans_hosts:
            return [self.store, self._folder]
        return [self._folder]


def _number_in(value: bytes | None) -> int:
    if value and value.isdigit():
        return int(value)
    return 0


def _pack(message: object) -> bytes:
    return zlib.compress(messages.encode(message), 1)


def _unpack(kind: type[_M], value: bytes) -> _M:
    try:
        return messages.decode(kind, zlib.decompressobj().decompress(value, 2**26))
    except zlib.error as error:
        raise messages.BadMessage(str(error)) from None
