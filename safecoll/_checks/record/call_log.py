"""One rank's count of the calls on one group, which it also writes to shared memory."""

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
from safecoll._checks.record.events import Event, PeerCall, Receipt, RecordedCall
from safecoll._checks.record.fingerprint import Fingerprint
from safecoll._checks.record.history import RING, History
from safecoll._checks.record.p2p_log import P2PLog
from safecoll._checks.record.shared_table import (
    CHANGE_TOKEN,
    DESCRIPTIONS,
    ENTRIES,
    FENCE,
    OF_P2P,
    TAG_MASK,
    TAG_SHIFT,
    Row,
    SharedTable,
)
from safecoll._faults.alarm import Alarm
from safecoll._faults.ranges import Ranges, to_ranges
from safecoll._faults.text import cut
from safecoll._torch.operations import Step

if TYPE_CHECKING:
    from safecoll._checks.record.progress import Progress
    from safecoll._torch.accelerators import Accelerator


_MAX_REPLAYABLE = 2048
_MAX_RANGES_IN_A_LABEL = 12
_TAG_UNIT = 1 << TAG_SHIFT


class GroupTraits(NamedTuple):
    """What kind of group a `CallLog` is for."""

    timeout: float = math.inf
    # Whether a rank may leave calls out, as it may those that make groups which it is not in.
    has_optional_calls: bool = False
    # Whether a p2p call may have been posted before the checks began, and paired since.
    was_used_unchecked: bool = False
    # Whether the device runs its p2p calls in order, and not only those with one peer.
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
        shm: SharedTable,
        abort: Callable[[], object],
        device: Accelerator | None = None,
        traits: GroupTraits = GroupTraits(),  # noqa: B008 - it never changes
    ) -> None:
        super().__init__(abort, device)
        self.title = title
        self.members = members
        self.index = members.index(shm.rank)
        self.row_key = int.from_bytes(hashlib.sha256(identity.encode()).digest()[:7], "little") + 1
        self.key = f"{self.row_key:x}"
        self.count = 0
        self.retractions = 0
        self.history = History(self.index)
        self.p2p_log: P2PLog | None = None
        # Calls that a CUDA graph may send again without being counted.
        self.replayable: set[Fingerprint] = set()
        self.is_on_one_host = False
        # The number of the latest call whose description a rank of this host had overwritten.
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

        self._shm = shm
        self._first_tag = self.row_key & TAG_MASK  # Python is quicker with small numbers.
        self._fence = FENCE if len(members) > 1 else []
        self._ring = self.history.ring
        self._nccl_is_direct: bool | None = None
        self._write_to(Row())

    @functools.cached_property
    def ranges(self) -> Ranges:
        return to_ranges(self.members)

    def share(self) -> None:
        """Move this log into shared memory, or raise OSError if there is no room."""
        self._write_to(self._shm.open_row(self.row_key, self._label()))

    def withdraw(self) -> None:
        self._write_to(Row())
        if self.p2p_log:
            self.p2p_log.write_to(Row())
        for key in (self.row_key, self.row_key + OF_P2P):
            self._shm.close_row(key)

    def _label(self) -> bytes:
        if len(self.ranges) <= _MAX_RANGES_IN_A_LABEL:
            ranges = self.ranges
        else:
            ranges = []
        return json.dumps([cut(self.title, 64), ranges]).encode()

    def _write_to(self, row: Row) -> None:
        self._row = row
        self._seen_token = -1
        self._descriptions: list[Event | None] = [None] * DESCRIPTIONS
        self._neighbours: dict[int, Row] = {}
        self._neighbours_entries: list[memoryview] = []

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
        """Count a collective, whose number is its id. Return whether a neighbour's may differ."""
        if self._descriptions[event.slot] is not event:
            self._row.write_description(event)
            self._descriptions[event.slot] = event

        # With no call in them, no signal handler or other thread runs between these lines.
        number = self.count + 1
        try:
            self._ring[number % RING] = event
        except IndexError:
            self._ring += [event] * number
        receipt.call_id = self.count = number
        tag = self._first_tag + number & TAG_MASK
        at = tag % ENTRIES
        self._row.entries[at] = entry = tag << TAG_SHIFT | event.code

        for lock in self._fence:
            with lock:
                pass
        shm = self._shm
        if shm.latest_key is not self.row_key:
            shm.note_latest(self.row_key)
        if self.progress:
            self.progress.note(RecordedCall(self.key, event, number), is_awaited, gpu)
        if shm.header[CHANGE_TOKEN] != self._seen_token:
            self._find_neighbours()
        for entries in self._neighbours_entries:
            if event.least_difference <= entries[at] ^ entry < _TAG_UNIT:
                return True
        return False

    def add_p2p(
        self, event: Event, tag: int, receipt: Receipt | Step, is_awaited: bool, gpu: int | None
    ) -> PeerCall | None:
        """Count a send or a receive, and return its other half if that is posted and may differ."""
        p2p_log = self.p2p_log or self._open_p2p_log()
        theirs = p2p_log.post(event, tag, self.count, receipt)
        if self._shm.latest_key is not p2p_log.row_key:
            self._shm.note_latest(p2p_log.row_key)
        if self.progress:
            self.progress.note(receipt.call_id, is_awaited, gpu)
        return theirs

    def add_replayable(self, event: Event) -> None:
        if event.size_code:
            (self.p2p_log or self._open_p2p_log()).stop_pairing()
        elif len(self.replayable) < _MAX_REPLAYABLE:
            self.replayable.add(event.fingerprint)

    def retract(self, call_id: RecordedCall | int | None) -> None:
        """The call was not sent after all, perhaps on this rank alone."""
        if self.p2p_log and isinstance(call_id, RecordedCall):
            self.p2p_log.retract(call_id)
        elif call_id == self.count and not self.error:
            self._row.entries[(self.row_key + self.count) % ENTRIES] = 0
            self.count -= 1
            self.retractions += 1

    def note_wildcard(self, work: Any) -> None:
        """The work of the receive from any rank that this thread has just recorded."""
        wildcards = self.p2p_log.wildcards if self.p2p_log else []
        if wildcards and wildcards[-1].work is None:
            wildcards[-1].work = work

    @override
    def outlasts_an_abort(self) -> bool:
        return bool(self.p2p_log and self.p2p_log.wildcards)

    def _open_p2p_log(self) -> P2PLog:
        row_key = self.row_key + OF_P2P
        made = P2PLog(self.key, row_key, self.members, self._shm, self.device is None)
        # Another thread or a signal handler may have been quicker. None runs within this line.
        self.p2p_log = found = self.p2p_log or made
        if found is made:
            with contextlib.suppress(OSError):  # Then they are paired as across hosts.
                made.write_to(self._shm.open_row(row_key, self._label()))
        return found

    def _find_neighbours(self) -> None:
        shm = self._shm
        # Until a call has finished, a rank of this host may have yet to join.
        token = shm.header[CHANGE_TOKEN] if self.count >= 2 else -1
        shm.refresh()
        local = {index: rank for index, rank in enumerate(self.members) if rank in shm.peers}
        rows = {index: shm.row_of(rank, self.row_key) for index, rank in local.items()}
        self._neighbours = {index: row for index, row in rows.items() if row}
        self._neighbours_entries = [row.entries for row in self._neighbours.values()]
        self.is_on_one_host = len(local) == len(self.members) - 1
        self._seen_token = token

    # Reading

    def recent(self, after: int) -> tuple[int, list[Event]]:
        """The count, and the events that follow number `after` as far as they are remembered."""
        count = self.count
        return count, self.history.after(after, count)

    def event_at(self, number: int) -> Event | None:
        return self.history.at(number, self.count)

    def recorded_call(self, number: int) -> RecordedCall | None:
        event = self.event_at(number)
        if not event:
            return None
        return RecordedCall(self.key, event, number)

    def calls_of_neighbours(self, number: int, event: Event) -> Iterator[tuple[int, PeerCall]]:
        """Yield the group rank and the call with this number of each rank on this host.

        If a call that may differ from `event` has been overwritten, it sets `unread`.
        """
        tag = self._first_tag + number & TAG_MASK
        entry = tag << TAG_SHIFT | event.code
        for index, row in self._neighbours.items():
            is_in_question = (
                event.least_difference <= row.entries[tag % ENTRIES] ^ entry < _TAG_UNIT
            )
            theirs = row.call_at(tag)
            if theirs:
                yield index, theirs
            elif is_in_question:
                self.unread = number

    def call_in_shm(self, rank: int, number: int) -> PeerCall | None:
        row = self._shm.row_of(rank, self.row_key)
        if not row:
            return None
        return row.call_at(self.row_key + number & TAG_MASK)

    def ranks_behind(self) -> list[int]:
        """Return the ranks of this host that have used the group, and have made fewer calls."""
        if self._shm.header[CHANGE_TOKEN] != self._seen_token:
            self._find_neighbours()
        tag = self._first_tag + self.count & TAG_MASK
        behind = []
        for index, row in self._neighbours.items():
            entry = row.entries[tag % ENTRIES]
            if not entry or (entry >> TAG_SHIFT) - tag & TAG_MASK > TAG_MASK // 2:
                behind.append(self.members[index])
        return behind
