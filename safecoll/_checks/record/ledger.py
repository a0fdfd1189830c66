"""One rank's count of the collectives on one group, checked as each is issued."""

from __future__ import annotations

import hashlib
import itertools
import platform
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from safecoll._checks.record import fingerprint, site
from safecoll._checks.record.alarm import Alarm
from safecoll._checks.record.board import (
    ENTRIES,
    NEWS,
    SLOT_BITS,
    TAG_MASK,
    TAG_SHIFT,
    WORDS,
    Board,
    Lane,
    digest_of,
    entry_of,
)
from safecoll._checks.record.fingerprint import Fingerprint
from safecoll._checks.record.site import Site, Stacks
from safecoll._config import settings
from safecoll._torch import nccl
from safecoll._torch.devices import Accelerator
from safecoll._torch.operations import SEND, TRANSFERS, Step

_REMEMBERED, _HISTORY = 32768, 65536
_MAX_KNOWN_EVENTS = 2048
_TAG_UNIT = 1 << TAG_SHIFT
# Taking these locks keeps a rank from reading its peers' lanes before it has written its own. On
# x86 any atomic operation does that. ARM needs a release and then an acquire.
_FENCE = [threading.RLock()] * (1 if platform.machine() in ("x86_64", "AMD64") else 2)


class Event(NamedTuple):
    """A call from one line. Its `code` is the low part of its word on the board."""

    fingerprint: Fingerprint
    site: Site
    entry: bytes
    code: int


class Conflict(NamedTuple):
    """A peer's call that cannot be the same collective as this rank's."""

    number: int
    peer: int
    fingerprint: Fingerprint
    site: str
    # What is read from the store could be left from an attempt before a restart.
    is_certain: bool


class Referee(Protocol):
    """What a ledger needs of the watchdog."""

    last: Ledger | None

    def dispute(self, ledger: Ledger, conflict: Conflict | None) -> None:
        """Wait until the ledger's dispute is settled, which sets its `error` if it was real."""

    def look_for_a_restart(self) -> None: ...

    def compare_across_hosts(self, ledger: Ledger, number: int, event: Event) -> None: ...


class Ledger(Alarm):
    def __init__(
        self,
        identity: str,
        title: str,
        members: Sequence[int],
        board: Board,
        referee: Referee,
        abort: Callable[[], object],
        device: Accelerator | None = None,
    ) -> None:
        super().__init__(abort, device)
        self.title, self.members = title, members
        self.lane_key = int.from_bytes(hashlib.sha256(identity.encode()).digest()[:7], "little") + 1
        self.key, self.index = f"{self.lane_key:x}", members.index(board.rank)
        self.count = self.retractions = self.transfers = 0
        self.last_transfer: tuple[int, bool, int | None] | None = None
        # Calls that a CUDA graph may send again without being counted.
        self.replayable: set[Fingerprint] = set()
        self.is_compared, self.is_disputed, self.is_on_one_host = True, False, False
        self._board, self._referee = board, referee
        self._fence = _FENCE if len(members) > 1 else []
        self._history: list[Any] = [None] * 64  # A ring, once it has grown.
        # An event; or for a call from a library, the events of the stacks that lead to it.
        self._events: dict[tuple[Any, ...], Any] = {}
        self._slots = itertools.cycle(range(ENTRIES))
        self._nccl_is_direct: bool | None = None
        self.write_to(Lane())

    def write_to(self, lane: Lane) -> None:
        self._lane, self._news = lane, -1
        self._entries: list[Event | None] = [None] * ENTRIES
        self._neighbours: list[tuple[int, Lane]] = []
        self._neighbours_words: list[memoryview] = []

    def note_nccl_setting(self, is_direct: bool | None) -> None:
        """Make the setting part of every later fingerprint. None agrees with any."""
        if is_direct != self._nccl_is_direct:
            self._nccl_is_direct, self._events = is_direct, {}

    def record(self, subject: Tensor | Fingerprint, step: Step | None, receipt: list[int]) -> None:
        """Count a call that is about to be sent. Raises if a peer's is known to differ.

        A tensor stands for its fingerprint in `step`. The call's number goes into `receipt`.
        """
        if self.error:
            self.raise_error()
        key: Any = subject
        if step:  # One look-up finds both the fingerprint and the site of a safe call.
            try:
                frame = sys._getframe(3)
            except ValueError:  # Called straight from C, as an atexit handler is.
                frame = sys._getframe(2)
            form = subject if type(subject) is Fingerprint else (subject.dtype, subject.shape)
            key = id(frame.f_code), frame.f_lasti, step[0], step[2], step[3], form
        event: Any = self._events.get(key)
        if type(event) is not Event and not (event := event and event.find()):
            if step and step[0] in TRANSFERS:
                return self.note_transfer(step[0] is SEND, step[3])
            event = self._learn(key, subject, step)
            if event.site.may_be_replayed:
                return self._note_replayable(event)
        if self.device:
            if nccl.estimate.is_running:
                return
            if self.device.is_in_use() and self.device.is_capturing():
                return self._note_replayable(event)

        code = event.code
        if self._entries[code % ENTRIES] is not event:
            self._lane.write_entry(code % ENTRIES, event.entry)
            self._entries[code % ENTRIES] = event
        if len(self._history) <= self.count + 1 < _HISTORY:
            self._history += [None] * len(self._history)
        # With no call in them, no signal handler or other thread runs between these five lines.
        number = self.count + 1
        self._history[number % _HISTORY] = event
        receipt[0] = self.count = number
        tag = self.lane_key + number & TAG_MASK
        self._lane.words[tag % WORDS] = word = tag << TAG_SHIFT | code
        for lock in self._fence:
            with lock:
                pass
        self._referee.last = self
        if number <= 2:  # Once a call has finished, every rank has started its checks.
            self._referee.look_for_a_restart()
        if self._board.header[NEWS] != self._news:
            self._find_neighbours()
        # Equal splits still have to pair up.
        at, least = tag % WORDS, 0 if event.fingerprint.sends else ENTRIES
        for words in self._neighbours_words:
            if words[at] ^ word < _TAG_UNIT and words[at] ^ word >= least:
                self._compare_neighbours(number, event, tag)
                break
        if settings.checks == "strict" and (not self.is_on_one_host or event.fingerprint.sends):
            self._referee.compare_across_hosts(self, number, event)
        if self.is_disputed or self.error:
            self.explain()

    def retract(self, receipt: list[int]) -> None:
        """The call was not sent after all, perhaps on this rank alone."""
        if receipt[0] and receipt[0] == self.count and not self.error:
            self._lane.words[(self.lane_key + self.count) % WORDS] = 0
            self.count, self.retractions = self.count - 1, self.retractions + 1

    def note_transfer(self, is_send: bool, peer: int | None) -> None:
        """Sends and receives are not counted: each involves only two of the ranks."""
        self.raise_error()
        self.transfers += 1
        self.last_transfer = self.count, is_send, peer
        self._referee.last = self

    def compare(
        self,
        number: int,
        event: Event,
        index: int,
        theirs: tuple[Fingerprint, str] | None,
        is_certain: bool = False,
    ) -> None:
        """Raise if the call of the group rank `index` proves to differ."""
        if not (theirs and self.is_compared):
            return
        if fingerprint.difference(event.fingerprint, self.index, theirs[0], index):
            self._referee.dispute(self, Conflict(number, self.members[index], *theirs, is_certain))
            self.raise_error()

    def explain(self) -> None:
        """A wait failed. Raise the mismatch behind that, if there is one."""
        if not self.error:
            self._referee.dispute(self, None)
        self.raise_error()

    def _compare_neighbours(self, number: int, event: Event, tag: int) -> None:
        for index, lane in self._neighbours:
            self.compare(number, event, index, lane.call_at(tag), is_certain=True)

    def _learn(self, key: Any, subject: Tensor | Fingerprint, step: Step | None) -> Event:
        if not isinstance(subject, Fingerprint):
            assert step
            subject = fingerprint.of_tensor(step[0].kind, subject, step[2], step[3])
            subject = fingerprint.as_sent(subject, step[2], None)
        event = self._event(subject)
        user = event.site.user
        if event.site.may_be_replayed:
            return event
        if step and user and key[:2] == (id(user[0]), user[1]) and event.site == Site(user):
            self._events[key] = event  # The event keeps the code, and so its id, alive.
        elif type(stacks := self._events.setdefault(key, Stacks())) is Stacks:
            stacks.keep(event, event.site, sys._getframe(1))
        return event

    def _event(self, found: Fingerprint) -> Event:
        where = site.of_caller()
        key = found, *where.identity()
        event = self._events.get(key)
        if event is None:
            if len(self._events) >= _MAX_KNOWN_EVENTS:
                self._events.clear()
            found = found._replace(nccl_is_direct=self._nccl_is_direct)
            text = fingerprint.encode(found)
            code = digest_of(text) << SLOT_BITS | next(self._slots)
            event = self._events[key] = Event(found, where, entry_of(text, str(where)), code)
        return event

    def _note_replayable(self, event: Event) -> None:
        if len(self.replayable) < _MAX_KNOWN_EVENTS:
            self.replayable.add(event.fingerprint)

    def _find_neighbours(self) -> None:
        board, news = self._board, self._board.header[NEWS]
        board.refresh()
        local = [(i, rank) for i, rank in enumerate(self.members) if rank in board.peers]
        lanes = [(index, board.lane_of(rank, self.lane_key)) for index, rank in local]
        self._neighbours = [(index, lane) for index, lane in lanes if lane]
        self._neighbours_words = [lane.words for _, lane in self._neighbours]
        self.is_on_one_host, self._news = len(local) == len(self.members) - 1, news

    # Reading, for the watchdog

    def recent(self, after: int) -> tuple[int, list[Event]]:
        """The count, and the events that follow number `after` as far as they are remembered."""
        count = self.count  # The rest of the history is room for calls made meanwhile.
        numbers = range(max(after, count - _REMEMBERED, 0) + 1, count + 1)
        return count, [self._history[number % _HISTORY] for number in numbers]

    def event_at(self, number: int) -> Event | None:
        is_remembered = max(self.count - _REMEMBERED, 0) < number <= self.count
        return self._history[number % _HISTORY] if is_remembered else None

    def call_on_the_board(self, rank: int, number: int) -> tuple[Fingerprint, str] | None:
        lane = self._board.lane_of(rank, self.lane_key)
        return lane.call_at(self.lane_key + number & TAG_MASK) if lane else None

    def peers_at(self, number: int) -> dict[int, str]:
        """What the board shows of this host's other ranks."""
        found = {}
        for rank in self.members:
            if state := self._board.state_of(rank):
                made = "has made" if self.call_on_the_board(rank, number) else "has not made"
                ending = {"alive": "", "left": ", and has ended", "dead": ", and has died"}[state]
                found[rank] = f"{made} the call{ending}"
        return found
