"""How processes that are starting a job find each other in its store.

The store may be left from before a restart, so nothing in it counts unless it is new. A process
registers by overwriting two keys, and whoever overwrites those in turn is starting with it.
Who else is there, it learns by calling the roll, which only the living answer.
"""

from __future__ import annotations

import secrets
from typing import Any, Literal, NamedTuple, TypeAlias

from safecoll._checks import times
from safecoll._checks.exchange import messages
from safecoll._checks.start_up.detector import Process
from safecoll._faults.report import Report

# The report of a call to "keep" is logged only if torch's own error follows.
Purpose: TypeAlias = Literal["compare", "warn", "keep", "status"]

# Requests a second from the whole job, and those of one look.
_BUDGET = 4096
_PER_LOOK = 3
_ABSENT = b"?"


class Notice(NamedTuple):
    """The latest request that all starting ranks answer, and its report once it has one."""

    id: str
    purpose: Purpose
    report: Report | None = None


def seconds_between_looks(size: int) -> float:
    return max(times.ROLL_CALL_TICK, size * _PER_LOOK / _BUDGET)


class Roll:
    """The list of starting processes in the job's store.

    One process's view of it. No request waits for a key, and any may raise.
    """

    def __init__(self, client: Any, prefix: str, own: Process) -> None:
        self._client = client
        self._prefix = prefix
        self._own = own
        self._keys = f"{prefix}rank/{own.rank}", f"{prefix}latest"
        self._key_of_notice = f"{prefix}notice"
        self._notice = b""

    def register(self) -> None:
        before = self._get(self._key_of_notice)
        if before and messages.decode(Notice, before).report:
            self._notice = before
        for key in self._keys:
            self._client.set(key, messages.encode(self._own))

    def last_as(self, rank: int) -> Process | None:
        """The latest process to register with this rank, perhaps long ago."""
        value = self._get(f"{self._prefix}rank/{rank}")
        if not value:
            return None
        return messages.decode(Process, value)

    def rival(self) -> Process | None:
        """One that has registered since, with this rank or with another world size."""
        for value in filter(None, map(self._get, self._keys)):
            later = messages.decode(Process, value)
            if later.contradicts(self._own):
                return later
        return None

    def news(self) -> Notice | None:
        value = self._get(self._key_of_notice)
        if not value or value == self._notice:
            return None
        self._notice = value
        return messages.decode(Notice, value)

    def call(self, purpose: Purpose) -> Notice | None:
        """None if another process was quicker."""
        notice = Notice(secrets.token_hex(8), purpose)
        if self._replace_notice(notice):
            return notice
        return None

    def answer(self, notice: Notice, own: Process) -> None:
        self._client.append(self._prefix + notice.id, messages.encode(own) + b"\n")

    def answers(self, notice: Notice) -> list[Process]:
        lines = self._get(self._prefix + notice.id).splitlines()
        self._client.delete_key(self._prefix + notice.id)
        return [messages.decode(Process, line) for line in lines]

    def publish(self, notice: Notice) -> None:
        self._notice = messages.encode(notice)
        self._client.set(self._key_of_notice, self._notice)

    def _replace_notice(self, notice: Notice) -> bool:
        value = messages.encode(notice)
        if self._client.compare_set(self._key_of_notice, self._notice, value) != value:
            return False
        self._notice = value
        return True

    def _get(self, key: str) -> bytes:
        value: bytes = self._client.compare_set(key, _ABSENT, _ABSENT)
        if value == _ABSENT:
            return b""
        return value
