"""One rank's count of the calls on one group, which it publishes on the board as it makes them."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from typing_extensions import override

from safecoll._checks.record import fingerprint
from safecoll._checks.record.board import (
    ENTRIES,
    FENCE,
    NEWS,
    OF_TRANSFERS,
    TAG_MASK,
    TAG_SHIFT,
    WORDS,
    Board,
    Lane,
)
from safecoll._checks.record.events import Event, Issued, PeerCall, Receipt
from safecoll._checks.record.fingerprint import Fingerprint
from safecoll._checks.record.history import RING, History
from safecoll._faults.alarm import Alarm
from safecoll._faults.ranges import Ranges, to_ranges
from safecoll._faults.text import cut
from safecoll._torch.operations import Step

if TYPE_CHECKING:
    from safecoll._checks.record.progress import Progress
    from safecoll._checks.record.transfers import Transfers
    from safecoll._torch.accelerators import Accelerator


_MAX_REPLAYABLE = 2048
_MAX_RANGES_IN_A_LABEL = 12
_TAG_UNIT = 1 << TAG_SHIFT


class GroupTraits(NamedTuple):
    """What kind of group a `CallLog` is for."""

    timeout: float = math.inf
    # Whether a rank may leave calls out, as it may those that make groups which it is not in.
    has_optional_calls: bool = False
    # Whether a transfer may have been posted before the checks began, and paired since.
    was_used_unchecked: bool = False
    # Whether the device runs its transfers in order, and not only those with one peer.
    has_one_queue: bool = False
    # Whether a call with a list of tensors is sent in another way than one with a flat tensor.
    tells_lists_apart: bool = False
    progress: Progress | None = None
    # Gives some of the collectives that are unfinished on the device. It is slow.
    unfinished_calls: Callable[[], set[object]] = set


class CallLog(Alarm):
    """This rank's count and recent history of the calls on one backend of one group.

    The program's threads write it. The watchdog's reads it, and sets the two flags for that.
    """

    def __init__(
        self,
        identity: str,
        title: str,
        members: Sequence[int],
        board: Board,
        abort: Callable[[], object],
        device: Accelerator | None = None,
        traits: GroupTraits = GroupTraits(),  # noqa: B008 - it never changes
    ) -> None:
        super().__init__(abort, device)
        self.title = title
        self.members = members
        self.index = members.index(board.rank)
        self.lane_key = int.from_bytes(hashlib.sha256(identity.encode()).digest()[:7], "little") + 1
        self.key = f"{self.lane_key:x}"
        self.count = 0
        self.retractions = 0
        self.history = History(self.index)
        self.transfers: Transfers | None = None
        # Calls that a CUDA graph may send again without being counted.
        self.replayable: set[Fingerprint] = set()
        self.is_on_one_host = False
        # The number of the latest call whose entry a rank of this host had overwritten.
        self.unread = 0
        # That of the latest call which another host's rank had not made when it came to a barrier.
        self.unmet = 0
        # That of the latest all_to_all.
        self.latest_with_splits = 0

        # The watchdog's flags. While it is disputed, calls wait for the verdict.
        self.is_compared = True
        self.is_disputed = False

        self.traits = traits
        self.progress = traits.progress

        self._board = board
        self._first_tag = self.lane_key & TAG_MASK  # Python is quicker with small numbers.
        self._fence = FENCE if len(members) > 1 else []
        self._ring = self.history.ring
        self._nccl_is_direct: bool | None = None
        self._write_to(Lane())

    @functools.cached_property
    def ranges(self) -> Ranges:
        return to_ranges(self.members)

    def share(self) -> None:
        """Raises OSError if the board has no room."""
        self._write_to(self._board.open_lane(self.lane_key, self._label()))

    def withdraw(self) -> None:
        self._write_to(Lane())
        if self.transfers:
            self.transfers.write_to(Lane())
        for key in (self.lane_key, self.lane_key + OF_TRANSFERS):
            self._board.close_lane(key)

    def _label(self) -> bytes:
        if len(self.ranges) <= _MAX_RANGES_IN_A_LABEL:
            ranges = self.ranges
        else:
            ranges = []
        return json.dumps([cut(self.title, 64), ranges]).encode()

    def _write_to(self, lane: Lane) -> None:
        self._lane = lane
        self._news = -1
        self._entries: list[Event | None] = [None] * ENTRIES
        self._neighbours: dict[int, Lane] = {}
        self._neighbours_words: list[memoryview] = []

    # Writing

    def note_nccl_setting(self, is_direct: bool | None) -> None:
        """Make the setting part of every later fingerprint. None agrees with any."""
        if is_direct != self._nccl_is_direct:
            self._nccl_is_direct = is_direct
            self.history.by_key.clear()

    def learn(self, key: tuple[Any, ...], call: Fingerprint) -> Event:
        """The event of a call that `history.by_key` does not have."""
        is_list = None
        if self.traits.tells_lists_apart and call.call in fingerprint.WITH_A_LIST_FORM:
            is_list = bool(call.is_list)
        if call.nccl_is_direct is not self._nccl_is_direct or call.is_list is not is_list:
            call = call._replace(nccl_is_direct=self._nccl_is_direct, is_list=is_list)
        return self.history.learn(key, call, self.count)

    def add(self, event: Event, receipt: Receipt | Step, is_awaited: bool, gpu: int | None) -> bool:
        """Count a collective, whose number is its ticket. True if a neighbour's may differ."""
        if self._entries[event.slot] is not event:
            self._lane.write_entry(event)
            self._entries[event.slot] = event

        # With no call in them, no signal handler or other thread runs between these lines.
        number = self.count + 1
        try:
            self._ring[number % RING] = event
        except IndexError:
            self._ring += [event] * number
        receipt.ticket = self.count = number
        tag = self._first_tag + number & TAG_MASK
        at = tag % WORDS
        self._lane.words[at] = word = tag << TAG_SHIFT | event.code

        for lock in self._fence:
            with lock:
                pass
        board = self._board
        if board.latest_key is not self.lane_key:
            board.note_latest(self.lane_key)
        if self.progress:
            self.progress.note(Issued(self.key, event, number), is_awaited, gpu)
        if board.header[NEWS] != self._news:
            self._find_neighbours()
        for words in self._neighbours_words:
            if event.least_difference <= words[at] ^ word < _TAG_UNIT:
                return True
        return False

    def add_transfer(
        self, event: Event, tag: int, receipt: Receipt | Step, is_awaited: bool, gpu: int | None
    ) -> PeerCall | None:
        """Its `Issued` is its ticket. Returns the peer's half, unless that is just like it."""
        transfers = self.transfers or self._open_transfers()
        theirs = transfers.post(event, tag, self.count, receipt)
        if self._board.latest_key is not transfers.lane_key:
            self._board.note_latest(transfers.lane_key)
        if self.progress:
            self.progress.note(receipt.ticket, is_awaited, gpu)
        return theirs

    def add_replayable(self, event: Event) -> None:
        if event.size_code:
            (self.transfers or self._open_transfers()).stop_pairing()
        elif len(self.replayable) < _MAX_REPLAYABLE:
            self.replayable.add(event.fingerprint)

    def retract(self, ticket: Issued | int | None) -> None:
        """The call was not sent after all, perhaps on this rank alone."""
        if self.transfers and isinstance(ticket, Issued):
            self.transfers.retract(ticket)
        elif ticket == self.count and not self.error:
            self._lane.words[(self.lane_key + self.count) % WORDS] = 0
            self.count -= 1
            self.retractions += 1

    def note_wildcard(self, work: Any) -> None:
        """The work of the receive from any rank that this thread has just recorded."""
        wildcards = self.transfers.wildcards if self.transfers else []
        if wildcards and wildcards[-1].work is None:
            wildcards[-1].work = work

    @override
    def outlasts_an_abort(self) -> bool:
        return bool(self.transfers and self.transfers.wildcards)

    def _open_transfers(self) -> Transfers:
        from safecoll._checks.record.transfers import Transfers

        lane_key = self.lane_key + OF_TRANSFERS
        made = Transfers(self.key, lane_key, self.members, self._board, self.device is None)
        # Another thread or a signal handler may have been quicker. None runs within this line.
        self.transfers = found = self.transfers or made
        if found is made:
            with contextlib.suppress(OSError):  # Then they are paired as across hosts.
                made.write_to(self._board.open_lane(lane_key, self._label()))
        return found

    def _find_neighbours(self) -> None:
        board = self._board
        # Until a call has finished, a rank of this host may have yet to join.
        news = board.header[NEWS] if self.count >= 2 else -1
        board.refresh()
        local = {index: rank for index, rank in enumerate(self.members) if rank in board.peers}
        lanes = {index: board.lane_of(rank, self.lane_key) for index, rank in local.items()}
        self._neighbours = {index: lane for index, lane in lanes.items() if lane}
        self._neighbours_words = [lane.words for lane in self._neighbours.values()]
        self.is_on_one_host = len(local) == len(self.members) - 1
        self._news = news

    # Reading

    def recent(self, after: int) -> tuple[int, list[Event]]:
        """The count, and the events that follow number `after` as far as they are remembered."""
        count = self.count
        return count, self.history.after(after, count)

    def event_at(self, number: int) -> Event | None:
        return self.history.at(number, self.count)

    def issued_at(self, number: int) -> Issued | None:
        event = self.event_at(number)
        if not event:
            return None
        return Issued(self.key, event, number)

    def calls_of_neighbours(self, number: int, event: Event) -> Iterator[tuple[int, PeerCall]]:
        """By group rank. It sets `unread` if one may differ from `event`, and is overwritten."""
        tag = self._first_tag + number & TAG_MASK
        word = tag << TAG_SHIFT | event.code
        for index, lane in self._neighbours.items():
            is_in_question = event.least_difference <= lane.words[tag % WORDS] ^ word < _TAG_UNIT
            theirs = lane.call_at(tag)
            if theirs:
                yield index, theirs
            elif is_in_question:
                self.unread = number

    def call_on_the_board(self, rank: int, number: int) -> PeerCall | None:
        lane = self._board.lane_of(rank, self.lane_key)
        if not lane:
            return None
        return lane.call_at(self.lane_key + number & TAG_MASK)

    def ranks_behind(self) -> list[int]:
        """Those of this host that have used the group, and made fewer calls than this rank."""
        if self._board.header[NEWS] != self._news:
            self._find_neighbours()
        tag = self._first_tag + self.count & TAG_MASK
        behind = []
        for index, lane in self._neighbours.items():
            word = lane.words[tag % WORDS]
            if not word or (word >> TAG_SHIFT) - tag & TAG_MASK > TAG_MASK // 2:
                behind.append(self.members[index])
        return behind
