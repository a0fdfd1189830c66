"""One rank's sends and receives on one group, each paired with its peer's half as it is posted."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from safecoll._checks.record.board import ENTRIES, FENCE, LAST_WORD, NEWS, TOTAL, WORDS, Board, Lane
from safecoll._checks.record.events import (
    ANY_RANK,
    LONGEST_SWAP,
    Event,
    Issued,
    PeerCall,
    Receipt,
    Route,
)
from safecoll._checks.record.fingerprint import difference
from safecoll._torch import features, observing
from safecoll._torch.operations import Step

# The two words of an open wildcard.
_WILDCARD = WORDS - 4
_PAIRS = WORDS // 2 - 2
_LOW = 2**32 - 1
_MAX_ROUTES = 16384
_MAX_KNOWN = 4096
_REMEMBERED = 1024
_MAX_WILDCARDS = 256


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

    def place_of(self, number: int) -> tuple[int, int]:
        """The index of a transfer's first word, and the check in that."""
        return (self.place_seed + number) % _PAIRS * 2, self.check_seed + number & _LOW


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
        self._key = key
        self.lane_key = lane_key
        self._members = members
        self._board = board
        self._index = members.index(board.rank)
        self._pairs_by_tag = pairs_by_tag
        self.total = 0
        self._tracks: dict[Route, _Track] = {}
        # By event and tag: the track, and the second word.
        self._known: dict[tuple[Event, int], tuple[_Track, int]] = {}
        # Whether a route that `counts` leaves out may have had a transfer, open wildcards aside.
        self.is_partial = False
        self.has_had_wildcards = self._is_closed = False
        self._recent: collections.deque[Issued] = collections.deque(maxlen=_REMEMBERED)
        # By route: the latest that plain torch has queued on a GPU, and when.
        self.of_plain_torch: dict[Route, tuple[Issued, float]] = {}
        self.wildcards = Wildcards()
        self._unpaired_tags: set[int] = set()
        self._looks_at_wildcards = True
        self.write_to(Lane())

    def write_to(self, lane: Lane) -> None:
        self._lane = lane
        self._entries: list[Event | None] = [None] * ENTRIES
        for track in list(self._tracks.values()):
            track.lane = None
            track.news = -1

    def post(
        self,
        event: Event,
        tag: int,
        after: int,
        receipt: Receipt | Step,
        known: tuple[_Track, int] | None = None,
    ) -> PeerCall | None:
        """Returns the peer's half if that is on the board, and is not just like this one."""
        track, terms = known or self._known.get((event, tag)) or self._learn(event, tag)
        if self.wildcards and not track.route.is_send:
            self._unpair_if_unlike(event, tag)
        while True:
            count = track.count
            number = count + 1 if track.is_paired else 0
            issued = Issued(self._key, event, number, track.route, tag, after)
            if track.count == count:  # Making the record let other threads and handlers run.
                break
        # With no call in them, nothing runs between these lines.
        track.count = number
        receipt.ticket = issued
        self._recent.append(issued)
        if self._entries[event.slot] is not event:
            self._lane.write_entry(event)
            self._entries[event.slot] = event
        words = self._lane.words
        words[TOTAL] = self.total = self.total + 1
        words[LAST_WORD] = event.code
        if not number:
            if track.route.peer == ANY_RANK:
                return self._post_wildcard(event, terms, receipt)
            return None
        at, check = track.place_of(number)
        words[at + 1] = terms
        words[at] = check << 32 | event.code
        for lock in FENCE:
            with lock:
                pass
        if self._board.header[NEWS] != track.news:
            self._find_peer(track)
        lane = track.lane
        if not lane:
            return None
        if lane.words[at] >> 32 == check:
            if lane.words[at + 1] == terms:
                return None
            return self._read(lane, at, check)
        if lane.words[_WILDCARD]:
            return self._wildcard_too_small(track, lane, event)
        return None

    def post_as_named(self, ended: Ended, after: int, receipt: Receipt | Step) -> PeerCall | None:
        """Count a wildcard as a receive from the rank that sent to it."""
        event = ended.wildcard.event
        tag = ended.wildcard.tag
        self._lane.words[_WILDCARD] = 0
        track = self._track(Route(False, ended.sender, tag))
        return self.post(event, tag, after, receipt, (track, _terms_of(event, tag)))

    def wildcard_for(self, route: Route, number: int) -> Issued | None:
        """An open wildcard, if it can only take a send that differs from it, such as this one."""
        is_send, peer, tag = route
        waiting = [] if is_send else self.wildcards.with_tag(tag)
        if len(waiting) != 1 or self._only_unlike_sends(waiting[0]).get(peer) != number:
            return None
        return Issued(self._key, waiting[0].event, number, route, tag)

    def earlier_tags(self, issued: Issued) -> Iterator[tuple[int, int]]:
        """Those of the pairs before it on the board, the newest first: ours, then the peer's."""
        track = self._tracks.get(issued.route) if issued.route else None
        if not (track and track.lane):
            return
        for number in range(issued.number - 1, max(issued.number - LONGEST_SWAP, 0), -1):
            at, check = track.place_of(number)
            ours = self._lane.words
            theirs = track.lane.words
            if not ours[at] >> 32 == theirs[at] >> 32 == check:
                return
            yield _tag_in(ours[at + 1]), _tag_in(theirs[at + 1])

    def has_its_other_half(self, issued: Issued) -> bool:
        """Whether the board shows that a peer of this host has posted it."""
        track = self._tracks.get(issued.route) if issued.route else None
        if not (track and issued.number):
            return False
        self._find_peer(track)
        at, check = track.place_of(issued.number)
        return track.lane is not None and track.lane.words[at] >> 32 == check

    def retract(self, issued: Issued) -> None:
        assert issued.route
        track = self._tracks.get(issued.route)
        if issued.number and track and track.count == issued.number:
            at, _ = track.place_of(issued.number)
            self._lane.words[at] = 0
            track.count -= 1
        if issued.route.peer == ANY_RANK:
            self._unpair(issued.route.tag)
        if self._recent and self._recent[-1] is issued:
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
        return reversed(self._recent.copy())  # Another thread may be posting.

    def _route(self, is_send: bool, peer: int | None, tag: int) -> Route:
        if not self._pairs_by_tag:
            tag = 0
        return Route(is_send, ANY_RANK if peer is None else peer, tag)

    def _learn(self, event: Event, tag: int) -> tuple[_Track, int]:
        call = event.fingerprint
        track = self._track(self._route(call.call == "send", call.root, tag))
        if len(self._known) >= _MAX_KNOWN:
            self._known.clear()
        known = self._known[event, tag] = track, _terms_of(event, tag)
        return known

    def _track(self, route: Route) -> _Track:
        track = self._tracks.get(route)
        if track:
            return track
        is_send, peer, tag = route
        if len(self._tracks) + len(self._unpaired_tags) >= _MAX_ROUTES:
            self._is_closed = True
        is_unknown = self._is_closed or (not is_send and tag in self._unpaired_tags)
        self.is_partial |= is_unknown
        if is_unknown or peer in (self._index, ANY_RANK):
            return _Track(route, is_paired=False)
        return self._tracks.setdefault(route, self._new_track(route))

    def _new_track(self, route: Route) -> _Track:
        is_send, peer, tag = route
        # The hash of ints is the same in every process.
        digest = hash((self._index, peer, tag) if is_send else (peer, self._index, tag))
        return _Track(route, True, digest % _PAIRS, digest >> 32)

    def _find_peer(self, track: _Track) -> None:
        board = self._board
        news = self._board.header[NEWS]
        board.refresh()
        track.lane = board.lane_of(self._members[track.route.peer], self.lane_key)
        track.news = news

    def _read(self, lane: Lane, at: int, check: int) -> PeerCall | None:
        word = lane.words[at]
        tag = _tag_in(lane.words[at + 1])
        found = lane.call_of(word)
        if not found or word >> 32 != check or lane.words[at] != word:
            return None
        return PeerCall(found.fingerprint._replace(tag=tag), found.site)

    # Wildcards. Gloo aborts a rank that is sent too much, so they are looked at beforehand too.

    def _post_wildcard(self, event: Event, terms: int, receipt: Receipt | Step) -> PeerCall | None:
        tag = receipt.ticket.tag
        self.has_had_wildcards = True
        if self._is_closed or len(self.wildcards) >= _MAX_WILDCARDS or not features.WILDCARDS.works:
            self._unpair(tag)
        if self._is_closed or tag in self._unpaired_tags:
            return None
        wildcard = Wildcard(event, tag)
        self.wildcards.append(wildcard)
        if len(self.wildcards.with_tag(tag)) > 1:
            return None
        self._lane.words[_WILDCARD + 1] = terms
        self._lane.words[_WILDCARD] = 1 << 32 | event.code
        for lock in FENCE:
            with lock:
                pass
        for sender in self._only_unlike_sends(wildcard):
            self.wildcards.drop(tag)
            return self.post_as_named(Ended(wildcard, sender), receipt.ticket.after, receipt)
        return None

    def _only_unlike_sends(self, wildcard: Wildcard) -> dict[int, int]:
        """By peer, the number of each send that it could take. Empty unless all differ from it."""
        numbers = {}
        for peer in set(range(len(self._members))) - {self._index}:
            if self._members[peer] not in self._board.peers:
                return {}
            route = Route(False, peer, wildcard.tag)
            track = self._tracks.get(route) or self._new_track(route)
            if self._board.header[NEWS] != track.news:
                self._find_peer(track)
            at, check = track.place_of(track.count + 1)
            if not track.lane or not track.lane.words[at]:
                continue
            theirs = self._read(track.lane, at, check)
            if theirs and difference(wildcard.event.fingerprint, 0, theirs.fingerprint, 0):
                numbers[peer] = track.count + 1
            elif theirs or track.lane.words[at] >> 32 == check:
                return {}
        return numbers

    def _wildcard_too_small(self, track: _Track, lane: Lane, event: Event) -> PeerCall | None:
        """The peer's, if this send is next in line for it. Only the peer knows of other senders.

        A send that fits is let through, because nothing else frees a rank from a wildcard.
        """
        is_send, _, tag = track.route
        at, check = track.place_of(track.count - 1)
        is_next = track.count == 1 or lane.words[at] >> 32 == check
        if not (is_send and is_next and self._looks_at_wildcards):
            return None
        theirs = self._read(lane, _WILDCARD, 1)
        if not (
            theirs
            and theirs.fingerprint.tag == tag
            and theirs.fingerprint.nbytes < event.fingerprint.nbytes
        ):
            return None
        self._looks_at_wildcards = False  # A correct program is held up for an answer only once.
        return theirs

    def _unpair_if_unlike(self, event: Event, tag: int) -> None:
        if any(each.event.size_code != event.size_code for each in self.wildcards.with_tag(tag)):
            self._unpair(tag)

    def _unpair(self, tag: int) -> None:
        """Stop pairing the receives with this tag, for good."""
        self.is_partial = True
        self._unpaired_tags.update(() if self._is_closed else [tag])
        self.wildcards.drop(tag)
        self._lane.words[_WILDCARD] = 0
        for peer in range(len(self._members)):
            track = self._tracks.pop(Route(False, peer, tag), None)
            if track:
                track.is_paired = False


def _terms_of(event: Event, tag: int) -> int:
    return (tag & _LOW) << 32 | event.size_code


def _tag_in(terms: int) -> int:
    tag = terms >> 32
    if tag >= 2**31:
        return tag - 2**32
    return tag


@dataclass(slots=True, eq=False)
class Wildcard:
    """A receive from any rank."""

    event: Event
    tag: int
    # Set once it is posted.
    work: Any = None


class Ended(NamedTuple):
    """One whose sender, a group rank, is now known."""

    wildcard: Wildcard
    sender: int


class Wildcards(list[Wildcard]):
    """One group's that have yet to be paired, the oldest first.

    While one is here, the order of the receives with its tag is not known. They can be paired only
    if all of them are alike.
    """

    def with_tag(self, tag: int) -> list[Wildcard]:
        return [each for each in self.copy() if each.tag == tag]

    def drop(self, tag: int) -> None:
        self[:] = [each for each in self.copy() if each.tag != tag]

    def take_ended(self) -> Ended | None:
        for each in self.copy():
            if each.work and each.work.is_completed():
                try:
                    self.remove(each)
                    return Ended(each, observing.sender_of(each.work))
                except (ValueError, RuntimeError):  # Another thread has taken it, or it failed.
                    continue
        return None
