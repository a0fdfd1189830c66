"""One rank's sends and receives on one group, each paired with its peer's half as it is posted."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

from safecoll._checks.record.board import ENTRIES, FENCE, LATEST, NEWS, WORDS, Board, Lane
from safecoll._checks.record.events import Event, Issued, Route
from safecoll._checks.record.fingerprint import Fingerprint

# The last two words of the lane are the count of all transfers, and the word of the latest.
TOTAL, LAST_WORD = WORDS - 2, WORDS - 1
_PAIRS = WORDS // 2 - 1
_LOW = 2**32 - 1
_MAX_ROUTES, _REMEMBERED = 16384, 1024
_ANY = -1
_new: Any = tuple.__new__  # A named tuple's own is written in Python.


class Transfers:
    """A transfer has two words on the board, in a place that its route and number choose.

    The first holds a check of that choice and its event's code, the second its tag and size.
    """

    def __init__(
        self,
        key: str,
        lane_key: int,
        label: bytes,
        members: Sequence[int],
        board: Board,
        pairs_by_tag: bool,
    ) -> None:
        self._key, self._lane_key, self._members, self._board = key, lane_key, members, board
        self._index, self._pairs_by_tag = members.index(board.rank), pairs_by_tag
        self.total = 0
        # By route. One that is not here has had no transfer, unless `is_partial`.
        self.counts: dict[Route, int] = {}
        self.is_partial = self._is_closed = False
        self.recent: collections.deque[Issued] = collections.deque(maxlen=_REMEMBERED)
        self._tags_from_any: set[int] = set()
        self.write_to(Lane())
        with contextlib.suppress(OSError):  # Then they are paired as across hosts.
            self.write_to(board.open_lane(lane_key, label))

    def write_to(self, lane: Lane) -> None:
        self._lane, self._news = lane, -1
        self._entries: list[Event | None] = [None] * ENTRIES
        self._peers: dict[int, Lane | None] = {}

    def post(
        self, event: Event, tag: int, after: int, receipt: list[Any]
    ) -> tuple[Fingerprint, str] | None:
        """Returns the peer's half if that is on the board, and is not just like this one."""
        call, code = event.fingerprint, event.code
        is_send, peer = call.call == "send", _ANY if call.root is None else call.root
        route = is_send, peer, (tag_of_route := tag if self._pairs_by_tag else 0)
        if number := self.counts.get(route, -1) + 1 or self._first_on(route):
            self.counts[route] = number
        receipt[0] = issued = _new(Issued, (self._key, event, number, route, tag, after))
        self.recent.append(issued)

        if self._entries[event.slot] is not event:
            self._lane.write_entry(event.slot, event.entry)
            self._entries[event.slot] = event
        words, header = self._lane.words, self._board.header
        words[TOTAL] = self.total = self.total + 1
        words[LAST_WORD] = code
        header[LATEST] = self._lane_key
        if not number:
            return None
        at, check = self._place_of(is_send, peer, tag_of_route, number)
        words[at + 1] = terms = (tag & _LOW) << 32 | event.size_code
        words[at] = check << 32 | code
        for lock in FENCE:
            with lock:
                pass
        if header[NEWS] != self._news or peer not in self._peers:
            self._find(peer)
        lane = self._peers.get(peer)
        if lane and lane.words[at] >> 32 == check and lane.words[at + 1] != terms:
            return self._read(lane, at, check)
        return None

    def retract(self, issued: Issued) -> None:
        if issued.route and issued.number and self.counts.get(issued.route) == issued.number:
            self._lane.words[self._place_of(*issued.route, issued.number)[0]] = 0
            self.counts[issued.route] -= 1
        if self.recent and self.recent[-1] is issued:
            self.recent.pop()

    def stop_pairing(self) -> None:
        """For good: a peer may have counted what this rank has not."""
        self.is_partial = self._is_closed = True
        self.counts.clear()

    def latest(self, is_send: bool, peer: int | None, tag: int) -> Issued | None:
        route = is_send, _ANY if peer is None else peer, tag if self._pairs_by_tag else 0
        if self.recent and (issued := self.recent[-1]).route == route:
            return issued
        return next((each for each in reversed(self.recent.copy()) if each.route == route), None)

    def last(self, count: int) -> list[Issued]:
        """The oldest first. Another thread may be posting one."""
        return list(itertools.islice(reversed(self.recent.copy()), count))[::-1]

    def find(self, route: Route, number: int) -> Issued | None:
        wanted = route, number
        return next(
            (e for e in reversed(self.recent.copy()) if (e.route, e.number) == wanted), None
        )

    def _first_on(self, route: Route) -> int:
        is_send, peer, tag = route
        if len(self.counts) + len(self._tags_from_any) >= _MAX_ROUTES:
            self._is_closed = True
        if peer == _ANY and tag not in self._tags_from_any:  # It may take any peer's next send.
            self._tags_from_any.update(() if self._is_closed else [tag])
            for other in range(len(self._members)):
                self.counts.pop((False, other, tag), None)
        is_unknown = self._is_closed or (not is_send and tag in self._tags_from_any)
        self.is_partial |= is_unknown
        return 0 if is_unknown or peer == self._index else 1

    def _place_of(self, is_send: bool, peer: int, tag: int, number: int) -> tuple[int, int]:
        ends = (self._index, peer, tag, number) if is_send else (peer, self._index, tag, number)
        digest = hash(ends)  # That of ints is the same in every process.
        return (digest & _LOW) % _PAIRS * 2, digest >> 32 & _LOW or 1

    def _find(self, peer: int) -> None:
        board, news = self._board, self._board.header[NEWS]
        board.refresh()
        known = self._peers if news == self._news else {}
        self._peers = known | {peer: board.lane_of(self._members[peer], self._lane_key)}
        self._news = news

    def _read(self, lane: Lane, at: int, check: int) -> tuple[Fingerprint, str] | None:
        word, tag = lane.words[at], lane.words[at + 1] >> 32
        found = lane.call_of(word)
        if not found or word >> 32 != check or lane.words[at] != word:
            return None
        return found[0]._replace(tag=tag - 2**32 * (tag >= 2**31)), found[1]
