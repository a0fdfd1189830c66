"""One rank's sends and receives on one group, each paired with its peer's half as it is posted."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from safecoll._checks.record.board import ENTRIES, FENCE, NEWS, WORDS, Board, Lane
from safecoll._checks.record.events import Event, Issued, Route
from safecoll._checks.record.fingerprint import Fingerprint

# The last two words of the lane are the count of all transfers, and the word of the latest.
TOTAL, LAST_WORD = WORDS - 2, WORDS - 1
_PAIRS = WORDS // 2 - 1
_LOW = 2**32 - 1
_MAX_ROUTES, _REMEMBERED = 16384, 1024
_ANY = -1


@dataclass(slots=True, eq=False)
class _Track:
    """The transfers along one route, which both of its ends give the same seeds."""

    route: Route
    is_paired: bool
    place_seed: int = 0
    check_seed: int = 0
    count: int = 0
    # The peer's, as it was when the board had this news.
    lane: Lane | None = None
    news: int = -1


class Transfers:
    """A transfer has two words on the board, in a place that its route and number choose.

    The first holds a check of that choice and its event's code, the second its tag and size.
    """

    def __init__(
        self,
        key: str,
        lane_key: int,
        members: Sequence[int],
        board: Board,
        pairs_by_tag: bool,
    ) -> None:
        self._key, self.lane_key, self._members, self._board = key, lane_key, members, board
        self._index, self._pairs_by_tag = members.index(board.rank), pairs_by_tag
        self.total = 0
        self._tracks: dict[Route, _Track] = {}
        # By event and tag: the track, and the second word.
        self._known: dict[tuple[Event, int], tuple[_Track, int]] = {}
        # Whether a route that `counts` leaves out may have had a transfer.
        self.is_partial = self._is_closed = False
        # The fields of an `Issued` each, which cost a fifth as much in a plain tuple.
        self._recent: collections.deque[Any] = collections.deque(maxlen=_REMEMBERED)
        self._tags_from_any: set[int] = set()
        self.write_to(Lane())

    def write_to(self, lane: Lane) -> None:
        self._lane = lane
        self._entries: list[Event | None] = [None] * ENTRIES
        for track in list(self._tracks.values()):
            track.lane, track.news = None, -1

    def post(
        self, event: Event, tag: int, after: int, receipt: list[Any]
    ) -> tuple[Fingerprint, str] | None:
        """Returns the peer's half if that is on the board, and is not just like this one."""
        track, terms = self._known.get((event, tag)) or self._learn(event, tag)
        track.count = number = track.count + 1 if track.is_paired else 0
        receipt[0] = issued = self._key, event, number, track.route, tag, after
        self._recent.append(issued)
        if self._entries[event.slot] is not event:
            self._lane.write_entry(event.slot, event.entry)
            self._entries[event.slot] = event
        words = self._lane.words
        words[TOTAL] = self.total = self.total + 1
        words[LAST_WORD] = event.code
        if not number:
            return None
        at, check = (track.place_seed + number) % _PAIRS * 2, track.check_seed + number & _LOW
        words[at + 1] = terms
        words[at] = check << 32 | event.code
        for lock in FENCE:
            with lock:
                pass
        if self._board.header[NEWS] != track.news:
            self._find_peer(track)
        lane = track.lane
        if lane and lane.words[at + 1] != terms and lane.words[at] >> 32 == check:
            return self._read(lane, at, check)
        return None

    def retract(self, fields: tuple[Any, ...]) -> None:
        _, _, number, route, *_ = fields
        if number and (track := self._tracks.get(route)) and track.count == number:
            self._lane.words[(track.place_seed + number) % _PAIRS * 2] = 0
            track.count -= 1
        if self._recent and self._recent[-1] is fields:
            self._recent.pop()

    def stop_pairing(self) -> None:
        """For good: a peer may have counted what this rank has not."""
        self.is_partial = self._is_closed = True
        while self._tracks:
            self._tracks.popitem()[1].is_paired = False

    def counts(self) -> dict[Route, int]:
        return {route: track.count for route, track in self._tracks.copy().items()}

    def latest(self, is_send: bool, peer: int | None, tag: int) -> Issued | None:
        route = self._route(is_send, peer, tag)
        return next((each for each in self._newest_first() if each.route == route), None)

    def last(self, count: int) -> list[Issued]:
        """The oldest first."""
        return list(itertools.islice(self._newest_first(), count))[::-1]

    def find(self, route: Route, number: int) -> Issued | None:
        wanted = route, number
        return next((e for e in self._newest_first() if (e.route, e.number) == wanted), None)

    def first_after(self, issued: Issued) -> dict[Route, int]:
        """For each paired route, the number of the first transfer that was posted after it."""
        firsts: dict[Route, int] = {}
        for each in self._newest_first():
            if each == issued:
                return firsts
            firsts |= {each.route: each.number} if each.route and each.number else {}
        return {}

    def _newest_first(self) -> Iterator[Issued]:
        return map(Issued._make, reversed(self._recent.copy()))  # Another thread may be posting.

    def _route(self, is_send: bool, peer: int | None, tag: int) -> Route:
        return is_send, _ANY if peer is None else peer, tag if self._pairs_by_tag else 0

    def _learn(self, event: Event, tag: int) -> tuple[_Track, int]:
        route = self._route(event.fingerprint.call == "send", event.fingerprint.root, tag)
        track = self._tracks.get(route) or self._open(route)
        if len(self._known) >= _MAX_ROUTES:
            self._known.clear()
        known = self._known[event, tag] = track, (tag & _LOW) << 32 | event.size_code
        return known

    def _open(self, route: Route) -> _Track:
        is_send, peer, tag = route
        if len(self._tracks) + len(self._tags_from_any) >= _MAX_ROUTES:
            self._is_closed = True
        if peer == _ANY and tag not in self._tags_from_any:  # It may take any peer's next send.
            self._tags_from_any.update(() if self._is_closed else [tag])
            for other in range(len(self._members)):
                if track := self._tracks.pop((False, other, tag), None):
                    track.is_paired = False
        is_unknown = self._is_closed or (not is_send and tag in self._tags_from_any)
        self.is_partial |= is_unknown
        if is_unknown or peer == self._index:
            return _Track(route, is_paired=False)
        # The hash of ints is the same in every process.
        digest = hash((self._index, peer, tag) if is_send else (peer, self._index, tag))
        return self._tracks.setdefault(route, _Track(route, True, digest % _PAIRS, digest >> 32))

    def _find_peer(self, track: _Track) -> None:
        board, news = self._board, self._board.header[NEWS]
        board.refresh()
        track.lane, track.news = board.lane_of(self._members[track.route[1]], self.lane_key), news

    def _read(self, lane: Lane, at: int, check: int) -> tuple[Fingerprint, str] | None:
        word, tag = lane.words[at], lane.words[at + 1] >> 32
        found = lane.call_of(word)
        if not found or word >> 32 != check or lane.words[at] != word:
            return None
        return found[0]._replace(tag=tag - 2**32 * (tag >= 2**31)), found[1]
