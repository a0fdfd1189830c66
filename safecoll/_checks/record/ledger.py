"""One rank's count of the calls on one group, checked as each is issued."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import json
import sys
import zlib
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any, Protocol

from torch import Tensor

from safecoll._buffers.forms import Form
from safecoll._checks.record import fingerprint, site
from safecoll._checks.record.alarm import Alarm
from safecoll._checks.record.board import (
    ENTRIES,
    FENCE,
    LATEST,
    NEWS,
    OF_TRANSFERS,
    SLOT_BITS,
    TAG_MASK,
    TAG_SHIFT,
    WORDS,
    Board,
    Lane,
    digest_of,
    entry_of,
)
from safecoll._checks.record.events import Conflict, Event, Issued, Ranges, to_ranges
from safecoll._checks.record.fingerprint import Fingerprint
from safecoll._checks.record.progress import Progress
from safecoll._checks.record.site import Stacks
from safecoll._checks.record.threads import callers
from safecoll._checks.record.transfers import Transfers
from safecoll._torch import groups, nccl
from safecoll._torch.devices import Accelerator
from safecoll._torch.operations import SEND, TRANSFERS, Step

_REMEMBERED, _HISTORY = 32768, 65536
_MAX_KNOWN_EVENTS = 2048
_TAG_UNIT = 1 << TAG_SHIFT


class Referee(Protocol):
    """What a ledger needs of the watchdog."""

    last: Ledger | None

    def dispute(self, ledger: Ledger, conflict: Conflict | None) -> None:
        """Wait until the ledger's dispute is settled, which sets its `error` if it was real."""

    def ask_who_is_lost(self, ledger: Ledger, peers: Ranges) -> None:
        """A connection to one of `peers` has closed. Raises if it is found why."""

    def warn_of_tags(
        self, ledger: Ledger, ours: Issued, theirs: tuple[Fingerprint, str]
    ) -> None: ...

    def look_for_a_restart(self) -> None: ...

    def compare_across_hosts(self, ledger: Ledger, number: int, event: Event) -> None: ...

    def pair_across_hosts(self, ledger: Ledger, transfer: Issued) -> None: ...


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
        progress: Progress | None = None,
    ) -> None:
        super().__init__(abort, device)
        self.title, self.members = title, members
        self.lane_key = int.from_bytes(hashlib.sha256(identity.encode()).digest()[:7], "little") + 1
        self.key, self.index = f"{self.lane_key:x}", members.index(board.rank)
        self._first_tag = self.lane_key & TAG_MASK  # Python is quicker with small numbers.
        self.count = self.retractions = 0
        self.transfers: Transfers | None = None
        self.progress = progress
        # Under `trace_nans`, it is given this ledger, each reduction's input, and its op.
        self.tracer: Callable[[Ledger, Sequence[Tensor], str | None], None] | None = None
        # Whether a rank may leave calls out, as it may those that make groups which it is not in.
        self.has_optional_calls = False
        # Whether a transfer may have been posted before the checks began, and paired since.
        self.was_used_unchecked = False
        # Whether the device runs its transfers in order, and not only those with one peer.
        self.has_one_queue = False
        # Calls that a CUDA graph may send again without being counted.
        self.replayable: set[Fingerprint] = set()
        self.is_compared, self.is_disputed, self.is_on_one_host = True, False, False
        self.is_strict = False
        self._board, self._referee = board, referee
        self._fence = FENCE if len(members) > 1 else []
        self._history: list[Any] = [None] * 64  # A ring, once it has grown.
        # An event; or for a call from a library, the events of the stacks that lead to it.
        self._events: dict[tuple[Any, ...], Any] = {}
        self._slots = itertools.cycle(range(ENTRIES))
        self._nccl_is_direct: bool | None = None
        self.write_to(Lane())

    @functools.cached_property
    def ranges(self) -> Ranges:
        return to_ranges(self.members)

    def share(self) -> None:
        """Raises OSError if the board has no room."""
        self.write_to(self._board.open_lane(self.lane_key, self._label()))

    def withdraw(self) -> None:
        self.write_to(Lane())
        if self.transfers:
            self.transfers.write_to(Lane())
        for key in (self.lane_key, self.lane_key + OF_TRANSFERS):
            self._board.close_lane(key)

    def _label(self) -> bytes:
        return json.dumps([self.title[:64], self.ranges if len(self.ranges) <= 12 else []]).encode()

    def write_to(self, lane: Lane) -> None:
        self._lane, self._news = lane, -1
        self._entries: list[Event | None] = [None] * ENTRIES
        self._neighbours: list[tuple[int, Lane]] = []
        self._neighbours_words: list[memoryview] = []

    def note_nccl_setting(self, is_direct: bool | None) -> None:
        """Make the setting part of every later fingerprint. None agrees with any."""
        if is_direct != self._nccl_is_direct:
            self._nccl_is_direct, self._events = is_direct, {}

    def record(
        self,
        subject: Form | Fingerprint,
        step: Step | None,
        receipt: list[Any],
        async_op: bool = True,
        tag: int = 0,
    ) -> None:
        """Count a call that is about to be sent. Raises if a peer's is known to differ.

        A form stands for its fingerprint in `step`. What `retract` needs goes into `receipt`.
        """
        if self.error:
            self.raise_error()
        key: Any = subject
        if step:  # One look-up finds both the fingerprint and the site of a safe call.
            try:
                frame = sys._getframe(3)
            except ValueError:  # Called straight from C, as an atexit handler is.
                frame = sys._getframe(2)
            key = id(frame.f_code), frame.f_lasti, step[0], step[2], step[3], subject
        event: Any = self._events.get(key)
        if type(event) is not Event and not (event := event and event.find()):
            event = self._learn(key, subject, step)
            if event.site.may_be_replayed:
                return self._note_replayable(event)
        callers.add(get_ident())
        if self.device:
            if nccl.estimating and get_ident() in nccl.estimating:
                return
            if self.device.is_capturing():
                return self._note_replayable(event)

        if event.size_code:
            return self._record_transfer(event, step[1][-1] if step else tag, receipt, async_op)
        if self._entries[event.slot] is not event:
            self._lane.write_entry(event.slot, event.entry)
            self._entries[event.slot] = event
        # With no call in them, no signal handler or other thread runs between these lines.
        number = self.count + 1
        try:
            self._history[number % _HISTORY] = event
        except IndexError:
            self._history += [event] * number
        receipt[0] = self.count = number
        tag = self._first_tag + number & TAG_MASK
        self._lane.words[at := tag % WORDS] = word = tag << TAG_SHIFT | event.code
        for lock in self._fence:
            with lock:
                pass
        if self._board.latest_key is not self.lane_key:
            self._note_latest(self.lane_key)
        if self.progress:
            self.progress.note((self.key, event, number, None, 0), not async_op)
        if self._board.header[NEWS] != self._news:
            self._find_neighbours()
        for words in self._neighbours_words:
            if event.least_difference <= words[at] ^ word < _TAG_UNIT:
                self._compare_neighbours(number, event, tag)
                break
        if self.is_strict and (not self.is_on_one_host or event.fingerprint.sends):
            self._referee.compare_across_hosts(self, number, event)
        if self.is_disputed or self.error:
            self.explain()

    def _note_latest(self, lane_key: int) -> None:
        board = self._board
        self._referee.last, board.header[LATEST], board.latest_key = self, lane_key, lane_key

    def retract(self, receipt: list[Any]) -> None:
        """The call was not sent after all, perhaps on this rank alone."""
        if self.transfers and isinstance(receipt[0], tuple):
            self.transfers.retract(receipt[0])
        elif receipt[0] and receipt[0] == self.count and not self.error:
            self._lane.words[(self.lane_key + self.count) % WORDS] = 0
            self.count, self.retractions = self.count - 1, self.retractions + 1

    def issued(self, step: Step, receipt: Sequence[Any]) -> tuple[Any, ...] | None:
        """The fields of the `Issued` of a call just sent. With no receipt, the kernel has it."""
        if type(receipt[0]) is tuple:
            return receipt[0]
        if step[0] not in TRANSFERS:
            event = self.event_at(number := receipt[0] or self.count)
            return (self.key, event, number, None, 0) if event else None
        transfers = self.transfers
        return transfers.latest(step[0] is SEND, step[3], step[1][-1]) if transfers else None

    def _record_transfer(self, event: Event, tag: int, receipt: list[Any], async_op: bool) -> None:
        transfers = self.transfers or self._open_transfers()
        theirs = transfers.post(event, tag, self.count, receipt)
        if self._board.latest_key is not transfers.lane_key:
            self._note_latest(transfers.lane_key)
        if self.progress:
            self.progress.note(receipt[0], not async_op)
        if theirs:
            self.pair(Issued(*receipt[0]), theirs, is_certain=True)
        if self.is_strict:
            self._referee.pair_across_hosts(self, Issued(*receipt[0]))
        if self.is_disputed or self.error:
            self.explain()

    def _open_transfers(self) -> Transfers:
        about = self.key, self.lane_key + OF_TRANSFERS, self.members, self._board
        made = Transfers(*about, pairs_by_tag=self.device is None)
        # Another thread or a signal handler may have been quicker. None runs within this line.
        self.transfers = found = self.transfers or made
        if found is made:
            with contextlib.suppress(OSError):  # Then they are paired as across hosts.
                made.write_to(self._board.open_lane(made.lane_key, self._label()))
        return found

    def conflict_in(
        self, ours: Issued, theirs: tuple[Fingerprint, str], is_certain: bool
    ) -> Conflict | None:
        """Of a send and its receive."""
        call = ours.event.fingerprint
        if fingerprint.difference(call, 0, theirs[0], 0):
            return Conflict(ours.number, self.members[call.root or 0], *theirs, is_certain, ours)
        if ours.tag != theirs[0].tag:
            self._referee.warn_of_tags(self, ours, theirs)
        return None

    def pair(self, ours: Issued, theirs: tuple[Fingerprint, str], is_certain: bool) -> None:
        """Raise if the other half of a transfer proves to differ."""
        if conflict := self.conflict_in(ours, theirs, is_certain):
            self._referee.dispute(self, conflict)
            self.raise_error()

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

    def explain_wait(self, failure: BaseException, issued: tuple[Any, ...] | None) -> None:
        """`issued` is what the method of that name gave."""
        self.explain(failure, Issued(*issued).peer if issued else None)

    def explain(self, failure: BaseException | None = None, peer: int | None = None) -> None:
        """A wait failed, perhaps for the group rank `peer`. Raise the fault behind that, if any."""
        if not self.error and failure and groups.is_connection_loss(failure):
            peers = self.ranges if peer is None else to_ranges([self.members[peer]])
            self._referee.ask_who_is_lost(self, peers)
        elif not self.error:
            self._referee.dispute(self, None)
        self.raise_error()

    def _compare_neighbours(self, number: int, event: Event, tag: int) -> None:
        for index, lane in self._neighbours:
            self.compare(number, event, index, lane.call_at(tag), is_certain=True)

    def _learn(self, key: Any, subject: Form | Fingerprint, step: Step | None) -> Event:
        if not isinstance(subject, Fingerprint):
            assert step
            subject = fingerprint.of_tensor(step[0].kind, subject, step[2], step[3])
            subject = fingerprint.as_sent(subject, step[2], None)
        if len(self._events) >= _MAX_KNOWN_EVENTS:
            self._events.clear()
        event = self._event(subject)
        user = event.site.user
        if event.site.may_be_replayed:
            return event
        if step and user and key[:2] == (id(user[0]), user[1]) and not event.site.package:
            self._events[key] = event  # The event keeps the code, and so its id, alive.
        elif type(stacks := self._events.setdefault(key, Stacks())) is Stacks:
            stacks.keep(event, event.site, sys._getframe(1), 3 if step else None)
        return event

    def _event(self, found: Fingerprint) -> Event:
        where = site.of_caller()
        key = found, *where.identity()
        event = self._events.get(key)
        if event is None:
            found = found._replace(nccl_is_direct=self._nccl_is_direct)
            text = fingerprint.encode(found)
            code = digest_of(text) << SLOT_BITS | (slot := next(self._slots))
            least = 0 if found.sends else ENTRIES  # Equal splits still have to pair up.
            size = found.is_transfer and zlib.crc32(f"{found.dtype}{found.numel}".encode()) | 1
            entry, path = entry_of(text, str(where)), site.path_of_caller()
            event = self._events[key] = Event(found, where, entry, code, slot, least, size, path)
        return event

    def _note_replayable(self, event: Event) -> None:
        if event.size_code:
            (self.transfers or self._open_transfers()).stop_pairing()
        elif len(self.replayable) < _MAX_KNOWN_EVENTS:
            self.replayable.add(event.fingerprint)

    def _find_neighbours(self) -> None:
        if self.count <= 2:  # Once a call has finished, every rank has started its checks.
            self._referee.look_for_a_restart()
        board, news = self._board, self._board.header[NEWS] if self.count >= 2 else -1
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
