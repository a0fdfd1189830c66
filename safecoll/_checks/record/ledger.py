"""One rank's count of the calls on one group, checked as each is issued."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from threading import get_ident
from typing import Any, Protocol

from torch import Tensor
from typing_extensions import override

from safecoll._buffers.forms import Form
from safecoll._checks.record import fingerprint
from safecoll._checks.record.alarm import Alarm, raise_untold, untold
from safecoll._checks.record.board import (
    ENTRIES,
    FENCE,
    LATEST,
    NEWS,
    OF_TRANSFERS,
    TAG_MASK,
    TAG_SHIFT,
    WORDS,
    Board,
    Lane,
)
from safecoll._checks.record.events import (
    ANY_RANK,
    Conflict,
    Event,
    Issued,
    Ranges,
    Route,
    to_ranges,
)
from safecoll._checks.record.fingerprint import Fingerprint
from safecoll._checks.record.history import RING, History
from safecoll._checks.record.progress import Progress
from safecoll._checks.record.site import Stacks
from safecoll._checks.record.threads import callers
from safecoll._checks.record.transfers import Transfers, closes_a_swap
from safecoll._torch import groups, nccl
from safecoll._torch.devices import Accelerator
from safecoll._torch.operations import SEND, TRANSFERS, WITH_LISTS, Step

_MAX_REPLAYABLE, _MAX_FAMILIAR = 2048, 4096
_TAG_UNIT = 1 << TAG_SHIFT


class Gatekeeper(Protocol):
    """Compares calls with ranks that the board misses, before they are sent."""

    def compare_strictly(self, ledger: Ledger, number: int, event: Event) -> None: ...

    def pair_strictly(self, ledger: Ledger, transfer: Issued) -> None: ...

    def check_new_call(self, ledger: Ledger, transfer: Issued | None, may_wait: bool) -> None:
        """Compare the ledger's latest collective, or the transfer."""

    def announce_wildcards(self, ledger: Ledger) -> None:
        """Other hosts' senders must not wait to see a receive that names its sender only later."""

    def check_barrier(self, ledger: Ledger, is_new: bool) -> None:
        """Compare the calls before the ledger's latest, which is a barrier."""


class Referee(Protocol):
    """What a ledger needs of the watchdog."""

    last: Ledger | None

    @property
    def gatekeeper(self) -> Gatekeeper: ...

    def dispute(self, ledger: Ledger, conflict: Conflict | None) -> None:
        """Wait until the ledger's dispute is settled, which sets its `error` if it was real."""

    def ask_who_is_lost(self, ledger: Ledger, peers: Ranges) -> None:
        """A connection to one of `peers` has closed. Raises if it is found why."""

    def warn_of_tags(
        self, ledger: Ledger, ours: Issued, theirs: tuple[Fingerprint, str]
    ) -> None: ...

    def look_for_a_restart(self) -> None: ...


class Ledger(Alarm):
    """The program's threads write it. The watchdog's reads it, and sets how it is compared."""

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
        # Whether a call with a list of tensors is sent in another way than one with a flat tensor.
        self.tells_lists_apart = False
        # The number of the latest call whose entry a rank of this host had overwritten.
        self.unread = 0
        # On a device, each gives some of the collectives that are unfinished there. They are slow.
        self.unfinished_calls: list[Callable[[], set[int]]] = []
        # That of the latest call which another host's rank had not made when it came to a barrier.
        self.unmet = 0
        # That of the latest all_to_all.
        self.latest_with_splits = 0
        self._board, self._referee = board, referee
        self._fence = FENCE if len(members) > 1 else []
        self._history = History(self.index)
        self._ring, self._events = self._history.ring, self._history.events
        # Each call that has followed another, and the kinds of the latest calls.
        self._familiar: set[tuple[object, ...]] = set()
        self._latest_kind = 0
        self._latest_kinds: dict[Route, int] = {}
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
            self._nccl_is_direct = is_direct
            self._events.clear()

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
        if self.error or untold:
            self.raise_error()
            raise_untold()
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
            self._lane.write_entry(event)
            self._entries[event.slot] = event
        # With no call in them, no signal handler or other thread runs between these lines.
        number = self.count + 1
        try:
            self._ring[number % RING] = event
        except IndexError:
            self._ring += [event] * number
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
                self._compare_neighbours(number, event, word, async_op)
                break
        if event.needs_more or not self.is_on_one_host:
            previous, self._latest_kind = self._latest_kind, event.kind
            if event.familiar_after != previous or self.is_strict:
                self._compare_off_the_board(number, event, previous, async_op)
        if self.is_disputed or self.error:
            self.explain()

    def _compare_off_the_board(
        self, number: int, event: Event, previous: int, async_op: bool
    ) -> None:
        is_abridged = event.brief is not event.encoded
        is_barrier = event.needs_more and not is_abridged
        is_unseen = is_abridged or not self.is_on_one_host
        if event.balance is not None:
            self.latest_with_splits = number
        is_new = False
        if is_unseen and self.is_strict:
            self._referee.gatekeeper.compare_strictly(self, number, event)
        elif is_unseen:
            is_new = self._is_new(previous, event.kind)
            if not event.needs_more and event.balance is None:
                event.familiar_after = previous
        if is_barrier and not async_op:
            self._referee.gatekeeper.check_barrier(self, is_new)
        elif is_new:
            self._referee.gatekeeper.check_new_call(self, None, not async_op)

    def _is_new(self, *succession: object) -> bool:
        """Whether a kind of call has never followed the one before it."""
        if succession in self._familiar:
            return False
        if len(self._familiar) >= _MAX_FAMILIAR:
            self._familiar.clear()
            self._latest_kinds.clear()
        self._familiar.add(succession)
        return True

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
        if transfers.wildcards:
            self.pair_wildcards()
        theirs = transfers.post(event, tag, self.count, receipt)
        if self._board.latest_key is not transfers.lane_key:
            self._note_latest(transfers.lane_key)
        if self.progress:
            self.progress.note(receipt[0], not async_op)
        if theirs:
            self.pair(Issued(*receipt[0]), theirs, is_certain=True)
        if not self.is_on_one_host:
            self._pair_off_the_board(receipt[0], async_op)
        if self.is_disputed or self.error:
            self.explain()

    def _pair_off_the_board(self, fields: tuple[Any, ...], async_op: bool) -> None:
        _, event, number, route, *_ = fields
        if route[1] == ANY_RANK and self._is_new(ANY_RANK):
            self._referee.gatekeeper.announce_wildcards(self)
        if not number or self.members[route[1]] in self._board.peers:
            return
        if self.is_strict:
            self._referee.gatekeeper.pair_strictly(self, Issued(*fields))
            return
        previous, self._latest_kinds[route] = self._latest_kinds.get(route), event.kind
        if self._is_new(route, previous, event.kind):
            # A route's first transfer is new at both of its ends, so the later one will see it.
            self._referee.gatekeeper.check_new_call(
                self, Issued(*fields), not async_op and number > 1
            )

    @override
    def outlasts_an_abort(self) -> bool:
        return bool(self.transfers and self.transfers.wildcards)

    def note_wildcard(self, work: Any) -> None:
        """The work of the receive from any rank that this thread has just recorded."""
        wildcards = self.transfers.wildcards if self.transfers else []
        if wildcards and wildcards[-1].work is None:
            wildcards[-1].work = work

    def pair_wildcards(self) -> None:
        """Raise if a receive from any rank has ended, and differs from the send that it took."""
        for conflict in self.conflicts_of_wildcards():
            self._referee.dispute(self, conflict)
            self.raise_error()

    def conflicts_of_wildcards(self) -> Iterator[Conflict]:
        transfers = self.transfers
        while transfers and transfers.wildcards and (ended := transfers.wildcards.take_ended()):
            receipt: list[Any] = [0]
            theirs = transfers.post_as_named(ended, self.count, receipt)
            if theirs and (conflict := self.conflict_in(Issued(*receipt[0]), theirs, True, ())):
                yield conflict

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
        self,
        ours: Issued,
        theirs: tuple[Fingerprint, str],
        is_certain: bool,
        earlier_tags: Iterable[tuple[int, int]],
    ) -> Conflict | None:
        """Of a send and its receive. `earlier_tags` are those of the pairs before, newest first."""
        found = Conflict(ours.number, self.members[ours.peer or 0], *theirs, is_certain, ours)
        if fingerprint.difference(ours.event.fingerprint, 0, theirs[0], 0):
            return found
        if ours.tag != theirs[0].tag:
            if closes_a_swap([(ours.tag, theirs[0].tag), *earlier_tags]):
                return found._replace(is_a_swap=True)
            self._referee.warn_of_tags(self, ours, theirs)
        return None

    def pair(self, ours: Issued, theirs: tuple[Fingerprint, str], is_certain: bool) -> None:
        """Raise if the other half of a transfer proves to differ."""
        earlier = self.transfers.earlier_tags(ours) if self.transfers else ()
        if conflict := self.conflict_in(ours, theirs, is_certain, earlier):
            self._referee.dispute(self, conflict._replace(is_held_back=True))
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
            conflict = Conflict(number, self.members[index], *theirs, is_certain, is_held_back=True)
            self._referee.dispute(self, conflict)
            self.raise_error()

    def explain_wait(self, failure: BaseException, issued: tuple[Any, ...] | None) -> None:
        """`issued` is what the method of that name gave."""
        self.explain(failure, Issued(*issued).peer if issued else None)

    def explain(self, failure: BaseException | None = None, peer: int | None = None) -> None:
        """A wait failed, perhaps for the group rank `peer`. Raise the fault behind that, if any."""
        if not self.error and failure and groups.is_connection_loss(failure):
            raise_untold()  # The peer may have left because of that.
            peers = self.ranges if peer is None else to_ranges([self.members[peer]])
            self._referee.ask_who_is_lost(self, peers)
        elif not self.error:
            self._referee.dispute(self, None)
        self.raise_error()

    def _compare_neighbours(self, number: int, event: Event, word: int, async_op: bool) -> None:
        tag = word >> TAG_SHIFT
        for index, lane in self._neighbours:
            is_in_question = event.least_difference <= lane.words[tag % WORDS] ^ word < _TAG_UNIT
            if theirs := lane.call_at(tag):
                self.compare(number, event, index, theirs, is_certain=True)
            elif is_in_question:
                self.unread = number
        if self.unread == number:
            self._referee.gatekeeper.check_new_call(self, None, not async_op)

    def _learn(self, key: Any, subject: Form | Fingerprint, step: Step | None) -> Event:
        event = self._history.event_of(self._described(subject, step), self.count)
        where = event.site
        if where.may_be_replayed:
            return event
        if (
            step
            and where.user
            and key[:2] == (id(where.user[0]), where.user[1])
            and not where.package
        ):
            self._events[key] = event  # The event keeps the code, and so its id, alive.
        elif key not in self._events:
            self._events[key] = None  # A call that never comes again is not worth its stack.
        else:
            stacks = self._events[key] = self._events.get(key) or Stacks()
            if type(stacks) is Stacks:
                stacks.keep(event, where, sys._getframe(1), 3 if step else None)
        return event

    def _described(self, subject: Form | Fingerprint, step: Step | None) -> Fingerprint:
        if isinstance(subject, Fingerprint):
            call = subject
        else:
            assert step
            call = fingerprint.of_safe(step[0].kind, subject, step[2], step[3])
        is_list = None
        if self.tells_lists_apart and call.call in fingerprint.WITH_A_LIST_FORM:
            is_list = bool(call.is_list or (step and step[0] in WITH_LISTS))
        if call.nccl_is_direct is self._nccl_is_direct and call.is_list is is_list:
            return call
        return call._replace(nccl_is_direct=self._nccl_is_direct, is_list=is_list)

    def _note_replayable(self, event: Event) -> None:
        if event.size_code:
            (self.transfers or self._open_transfers()).stop_pairing()
        elif len(self.replayable) < _MAX_REPLAYABLE:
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
        count = self.count
        return count, self._history.after(after, count)

    def event_at(self, number: int) -> Event | None:
        return self._history.at(number, self.count)

    def call_on_the_board(self, rank: int, number: int) -> tuple[Fingerprint, str] | None:
        lane = self._board.lane_of(rank, self.lane_key)
        return lane.call_at(self.lane_key + number & TAG_MASK) if lane else None

    def ranks_behind(self) -> list[int]:
        """Those of this host that have used the group, and made fewer calls than this rank."""
        if self._board.header[NEWS] != self._news:
            self._find_neighbours()
        tag = self._first_tag + self.count & TAG_MASK
        words = {self.members[index]: lane.words[tag % WORDS] for index, lane in self._neighbours}
        return [
            rank
            for rank, word in words.items()
            if not word or (word >> TAG_SHIFT) - tag & TAG_MASK > TAG_MASK // 2
        ]

    def peers_at(self, number: int) -> dict[int, str]:
        """What the board shows of this host's other ranks."""
        found = {}
        for rank in self.members:
            if state := self._board.state_of(rank):
                made = "has made" if self.call_on_the_board(rank, number) else "has not made"
                ending = {"alive": "", "left": ", and has ended", "dead": ", and has died"}[state]
                found[rank] = f"{made} the call{ending}"
        return found
