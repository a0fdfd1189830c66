"""The one way in which other threads change what the watchdog knows.

A deque may be written from any thread, and also from a signal handler or a finaliser that has
interrupted another write. So the watchdog's state needs no lock. A `SimpleQueue` would not do,
because on Python 3.10 its `get` waits for ever if the timeout passes while it is starting.
"""

import collections
import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from safecoll._checks.exchange.evidence import AwaitedCall
from safecoll._checks.record.call_log import CallLog
from safecoll._checks.record.events import Conflict
from safecoll._checks.watchdog.verdicts import Fault

How: TypeAlias = Literal["exited", "destroyed", "unchecked"]


@dataclass(eq=False)
class Request:
    """A caller's question whether something is wrong with its group."""

    call_log: CallLog
    # What it has seen itself: a peer's call that differs, or a call that lost a connection.
    conflict: Conflict | None = None
    broken: AwaitedCall | None = None
    # Whether it was torch's timeout that broke the call.
    has_timed_out: bool = False
    # The answer is the group's error, if any, and the report of the rank whose loss broke the call.
    loss: Fault | None = None
    is_settled: threading.Event = field(default_factory=threading.Event)

    @property
    def topic(self) -> str | None:
        """The check that has yet to deal with it, and will then clear `conflict` or `broken`."""
        if self.conflict:
            return "mismatch"
        return "loss" if self.broken else None


class Refusal(NamedTuple):
    """A call's arguments were bad, when this rank had made so many calls."""

    text: str
    calls: int


class Restart:
    """The job has restarted, so the channel now leads to other peers."""


class Leaving(NamedTuple):
    """The checks are ending. `error` is what the rank is raising."""

    how: How
    error: BaseException | None
    deadline: float


Message: TypeAlias = Request | Refusal | Restart | Leaving


class Inbox:
    """The watchdog's queue of messages, to which any thread may post."""

    def __init__(self) -> None:
        self._messages: collections.deque[Message] = collections.deque()
        # It is released to wake the watchdog.
        self._quiet = threading.Lock()
        self.is_closed = False

    def post(self, message: Message) -> None:
        self._messages.append(message)
        with contextlib.suppress(RuntimeError):  # Another message has released it already.
            self._quiet.release()
        if self.is_closed:  # Read afterwards, so that either this or `close` sees the message.
            self.close()

    def take(self, seconds: float = 0) -> Iterator[Message]:
        """Yield all messages that have come, after waiting up to `seconds` for the first."""
        self._quiet.acquire(timeout=seconds)
        with contextlib.suppress(IndexError):
            while True:
                yield self._messages.popleft()

    def close(self) -> None:
        """Nobody will answer any more, so nobody is to wait."""
        self.is_closed = True
        for message in self.take():
            if isinstance(message, Request):
                message.is_settled.set()
