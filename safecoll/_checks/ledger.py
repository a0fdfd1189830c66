"""One rank's count of the collectives on one group, checked as each is issued."""

from __future__ import annotations

import collections
import copy
import hashlib
import itertools
import json
import sys
import threading
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from safecoll._checks import fingerprint, site
from safecoll._checks.board import HEADER, SLOT, SLOTS, Board, text_in
from safecoll._checks.channel import JobStore
from safecoll._checks.fingerprint import Fingerprint
from safecoll._checks.site import Site
from safecoll._config import settings
from safecoll._errors import MismatchError

HISTORY = 32768
_STRICT_SLOTS = 1024
_MAX_KNOWN_EVENTS = 2048
_pack_into, _SLOT_SIZE = SLOT.pack_into, SLOT.size


class Event(NamedTuple):
    fingerprint: Fingerprint
    site: Site
    text: bytes
    checksum: int


@dataclass(frozen=True)
class Conflict:
    """A peer's call that cannot be the same collective as this rank's."""

    key: str
    count: int
    peer: int
    fingerprint: Fingerprint
    site: str | None = None
    # What is read from the store could be left from an attempt before a restart.
    is_certain: bool = False


class Court(Protocol):
    """What a ledger needs of the watchdog."""

    last: Ledger | None

    def dispute(self, ledger: Ledger, conflict: Conflict | None) -> None:
        """Wait until the ledger's dispute is settled, which sets its `error` if it was real."""


class Ledger:
    def __init__(
        self,
        key: str,
        title: str,
        members: Sequence[int],
        board: Board,
        store: JobStore,
        court: Court,
        abort: Callable[[], None],
    ) -> None:
        self.title, self.members, self.abort = title, members, abort
        self.index = members.index(board.rank)
        self.transfers = 0
        self.last_transfer: tuple[int, bool, int | None] | None = None
        # Only copies are raised: a traceback would keep the caller's tensors alive.
        self.error: MismatchError | None = None
        self.voided: collections.deque[str] = collections.deque(maxlen=16)
        self.distrusted: set[int] = set()
        self._board, self._store, self._court = board, store, court
        self._lock = threading.Lock()
        self._events: dict[tuple[Any, ...], Event] = {}
        self._nccl_is_direct = False
        self._roster: object = None
        self._neighbours: list[tuple[int, Any]] = []
        self._restart(key)

    def _restart(self, key: str) -> None:
        digest = hashlib.sha256(key.encode()).digest()
        self.key, self._base = digest[:8].hex(), int.from_bytes(digest[:7], "little")
        self.count, self.is_disputed = 0, False
        self._history: collections.deque[Event] = collections.deque(maxlen=HISTORY)
        self._strict_seen: dict[int, bytes] = {}

    # Posting

    def note_nccl_setting(self, is_direct: bool) -> None:
        """Make the setting part of every later fingerprint."""
        if is_direct != self._nccl_is_direct:
            self._nccl_is_direct, self._events = is_direct, {}

    def post_tensor(self, call: str, tensor: Tensor, op: str | None, root: int | None) -> None:
        """`post` for the fast path: one look-up finds both the fingerprint and the site."""
        try:
            frame = sys._getframe(2)
        except ValueError:  # Called straight from C, as an atexit handler is.
            frame = sys._getframe(1)
        key = id(frame.f_code), frame.f_lasti, call, tensor.dtype, tensor.shape, op, root
        event = self._events.get(key)
        if event is None:
            event = self._event(fingerprint.of_tensor(call, tensor, op, root))
            if site.owner_of(frame.f_code.co_filename) == "user":
                self._events[key] = event  # The event keeps the code, and so its id, alive.
        self._post(event)

    def post(self, found: Fingerprint) -> None:
        """Count a collective that is about to be sent. Raises if a peer's is known to differ."""
        self._post(self._event(found))

    def note_transfer(self, is_send: bool, peer: int | None) -> None:
        """Sends and receives are not counted: each involves only two of the ranks."""
        if self.error:
            raise copy.copy(self.error)
        self.transfers += 1
        self.last_transfer = self.count, is_send, peer
        self._court.last = self

    def void(self) -> None:
        """The backend rejected the call just posted, perhaps on this rank alone.

        Count afresh under a new key. Ranks that failed alike find each other there; a rank that
        failed alone is no longer compared, rather than compared out of step.
        """
        with self._lock:
            if not self.error:
                offset = HEADER + (self._base + self.count) % SLOTS * _SLOT_SIZE
                self._board.ring[offset : offset + _SLOT_SIZE] = bytes(_SLOT_SIZE)
                self.voided.append(self.key)
                self._restart(f"{self.key}/{self.count}")

    def explain(self) -> None:
        """A wait failed. Raise the mismatch behind that, if there is one."""
        if not self.error:
            self._court.dispute(self, None)
        if self.error:
            raise copy.copy(self.error) from None

    def _event(self, found: Fingerprint) -> Event:
        where = site.of_caller()
        user, package, inside = where
        key = (
            found,
            user and (id(user[0]), user[1]),
            package and (id(package[0]), package[1]),
            id(inside),
        )
        event = self._events.get(key)
        if event is None:
            if len(self._events) >= _MAX_KNOWN_EVENTS:
                self._events.clear()
            found = found._replace(nccl_is_direct=self._nccl_is_direct)
            text = fingerprint.encode(found)
            event = self._events[key] = Event(found, where, text, zlib.crc32(text))
        return event

    def _post(self, event: Event) -> None:
        if self.error:
            raise copy.copy(self.error)
        board, (found, _, text, checksum) = self._board, event
        ring = board.ring
        # Releasing the lock is also the memory fence between this write and the reads below.
        with self._lock:
            self.count = count = self.count + 1
            self._history.append(event)
            tag = self._base + count
            start = HEADER + tag % SLOTS * _SLOT_SIZE
            _pack_into(ring, start, tag, tag ^ checksum, text)
        self._court.last = self
        if ring[0] or board.is_refreshing or board.peers is not self._roster:
            self._find_neighbours()
        for index, peer_ring in self._neighbours:
            theirs = text_in(peer_ring[start : start + _SLOT_SIZE], tag)
            if theirs and (theirs != text or found.sends):  # Equal splits still have to pair up.
                self._compare(count, event, index, fingerprint.decode(theirs), is_certain=True)
        if settings.checks == "strict":
            self._post_to_store(count, event)
        if self.is_disputed:
            self.explain()

    def _find_neighbours(self) -> None:
        self._board.refresh()
        peers = self._board.peers
        self._neighbours = [
            (i, peers[rank]) for i, rank in enumerate(self.members) if rank in peers
        ]
        self._roster = peers

    def _compare(
        self, count: int, event: Event, index: int, theirs: Fingerprint, is_certain: bool = False
    ) -> None:
        peer = self.members[index]
        if (is_certain or peer not in self.distrusted) and fingerprint.difference(
            event.fingerprint, self.index, theirs, index
        ):
            self._court.dispute(
                self, Conflict(self.key, count, peer, theirs, is_certain=is_certain)
            )
            if self.error:
                raise copy.copy(self.error)

    def _post_to_store(self, count: int, event: Event) -> None:
        """Compare with the first rank to reach this count. The keys form a ring."""
        if len(self._neighbours) == len(self.members) - 1 and not event.fingerprint.sends:
            return  # The board has compared with everyone.
        slot = count % _STRICT_SLOTS
        key, ours = f"{self.key}/strict/{slot}", b"%d %d %s" % (count, self.index, event.text)
        try:
            expected = self._strict_seen.get(slot, b"")
            while found := self._store.compare_set(key, expected, ours):
                self._strict_seen[slot] = found
                their_count, index, text = found.split(b" ", 2)
                if int(their_count) == count and int(index) != self.index:
                    self._compare(count, event, int(index), fingerprint.decode(text))
                if int(their_count) >= count or found == expected:
                    break
                expected = found
            if event.fingerprint.sends:
                self._pair_splits(key, count, event)
        except (ValueError, TypeError, IndexError):
            return  # Not something that safecoll wrote.

    def _pair_splits(self, key: str, count: int, event: Event) -> None:
        self._store.put(f"{key}/{self.index}", json.dumps([count, event.fingerprint]).encode())
        for index in range(len(self.members)):
            if index != self.index and (found := self._store.get(f"{key}/{index}")):
                their_count, data = json.loads(found)
                if their_count == count:
                    self._compare(count, event, index, fingerprint.from_data(data))

    # Reading, for the watchdog

    def recent(self, after: int, most: int = HISTORY) -> tuple[int, list[Event]]:
        """The count, and the events that follow count `after` as far as they are remembered."""
        with self._lock:
            wanted = max(min(self.count - after, most), 0)
            return self.count, list(itertools.islice(reversed(self._history), wanted))[::-1]

    def event_at(self, count: int) -> Event | None:
        with self._lock:
            back = self.count - count
            return self._history[-1 - back] if 0 <= back < len(self._history) else None
