"""One rank's sends and receives on one group, each paired with its peer's half as it is posted."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from safecoll._checks.record.events import (
    ANY_RANK,
    LONGEST_SWAP,
    Event,
    PeerCall,
    Receipt,
    RecordedCall,
    Route,
)
from safecoll._checks.record.fingerprint import difference
from safecoll._checks.record.shared_table import (
    CHANGE_TOKEN,
    DESCRIPTIONS,
    ENTRIES,
    FENCE,
    LAST_ENTRY,
    TOTAL,
    Row,
    SharedTable,
)
from safecoll._torch import features, observing
from safecoll._torch.operations import Step

# The two entries of an open wildcard.
_WILDCARD = ENTRIES - 4
_PAIRS = ENTRIES // 2 - 2
_LOW = 2**32 - 1
_MAX_ROUTES = 16384
_MAX_KNOWN = 4096
_REMEMBERED = 1024
_MAX_WILDCARDS = 256


@dataclass(slots=True, eq=False)
class _RouteLog:
    """The sends or receives along one route, which both of its ends give the same seeds."""

    route: Route
    is_paired: bool
    place_seed: int = 0
    check_seed: int = 0
    count: int = 0
    # The peer's row, as it was when the header had this change token.
    row: Row | None = None
    token: int = -1

    def place_of(self, number: int) -> tuple[int, int]:
        """The index of a p2p call's first entry, and the check in that."""
        return (self.place_seed + number) % _PAIRS * 2, self.check_seed + number & _LOW


class P2PLog:
    """One rank's sends and receives on one group.

    Each has two entries in shared memory, in a place that its route and number choose. The first
    holds a check of that choice and its event's code, and the second its tag and size.
    """

    def __init__(
        self,
        key: str,
        row_key: int,
        members: Sequence[int],
        shm: SharedTable,
        pairs_by_tag: bool,
    ) -> None:
        self._key = key
        self.row_key = row_key
        self._members = members
        self._shm = shm
        self._index = members.index(shm.rank)
        self._pairs_by_tag = pairs_by_tag
        self.total = 0
        self._tracks: dict[Route, _RouteLog] = {}
        # By event and tag: the route's log, and the second entry.
        self._known: dict[tuple[Event, int], tuple[_RouteLog, int]] = {}
        # Whether a route that `counts` leaves out may have had a p2p call, open wildcards aside.
        self.is_partial = False
        self.has_had_wildcards = self._is_closed = False
        self._recent: collections.deque[RecordedCall] = collections.deque(maxlen=_REMEMBERED)
        # By route: the latest that plain torch has queued on a GPU, and when.
        self.of_plain_torch: dict[Route, tuple[RecordedCall, float]] = {}
        self.wildcards = Wildcards()
        self._unpaired_tags: set[int] = set()
        self._looks_at_wildcards = True
        self.write_to(Row())

    def write_to(self, row: Row) -> None:
        self._row = row
        self._descriptions: list[Event | None] = [None] * DESCRIPTIONS
        for track in list(self._tracks.values()):
            track.row = None
            track.token = -1

    def post(
        self,
        event: Event,
        tag: int,
        after: int,
        receipt: Receipt | Step,
        known: tuple[_RouteLog, int] | None = None,
    ) -> PeerCall | None:
        """Post a send or a receive, and return its other half if that is posted and may differ."""
        track, terms = known or self._known.get((event, tag)) or self._learn(event, tag)
        if self.wildcards and not track.route.is_send:
            self._unpair_if_unlike(event, tag)
        while True:
            count = track.count
            number = count + 1 if track.is_paired else 0
            recorded = RecordedCall(self._key, event, number, track.route, tag, after)
            if track.count == count:  # Making the record let other threads and handlers run.
                break
        # With no call in them, nothing runs between these lines.
        track.count = number
        receipt.call_id = recorded
        self._recent.append(recorded)
        if self._descriptions[event.slot] is not event:
            self._row.write_description(event)
            self._descriptions[event.slot] = event
        entries = self._row.entries
        entries[TOTAL] = self.total = self.total + 1
        entries[LAST_ENTRY] = event.code
        if not number:
            if track.route.peer == ANY_RANK:
                return self._post_wildcard(event, terms, receipt)
            return None
        at, check = track.place_of(number)
        entries[at + 1] = terms
        entries[at] = check << 32 | event.code
        for lock in FENCE:
            with lock:
                pass
        if self._shm.header[CHANGE_TOKEN] != track.token:
            self._find_peer(track)
        row = track.row
        if not row:
            return None
        if row.entries[at] >> 32 == check:
            if row.entries[at + 1] == terms:
                return None
            return self._read(row, at, check)
        if row.entries[_WILDCARD]:
            return self._wildcard_too_small(track, row, event)
        return None

    def post_as_named(self, ended: Ended, after: int, receipt: Receipt | Step) -> PeerCall | None:
        """Count a wildcard as a receive from the rank that sent to it."""
        event = ended.wildcard.event
        tag = ended.wildcard.tag
        self._row.entries[_WILDCARD] = 0
        track = self._track(Route(False, ended.sender, tag))
        return self.post(event, tag, after, receipt, (track, _terms_of(event, tag)))

    def wildcard_for(self, route: Route, number: int) -> RecordedCall | None:
        """An open wildcard, if it can only take a send that differs from it, such as this one."""
        is_send, peer, tag = route
        waiting = [] if is_send else self.wildcards.with_tag(tag)
        if len(waiting) != 1 or self._only_unlike_sends(waiting[0]).get(peer) != number:
            return None
        return RecordedCall(self._key, waiting[0].event, number, route, tag)

    def earlier_tags(self, recorded: RecordedCall) -> Iterator[tuple[int, int]]:
        """Yield our tag and the peer's for each earlier pair in shared memory, the newest first."""
        track = self._tracks.get(recorded.route) if recorded.route else None
        if not (track and track.row):
            return
        for number in range(recorded.number - 1, max(recorded.number - LONGEST_SWAP, 0), -1):
            at, check = track.place_of(number)
            ours = self._row.entries
            theirs = track.row.entries
            if not ours[at] >> 32 == theirs[at] >> 32 == check:
                return
            yield _tag_in(ours[at + 1]), _tag_in(theirs[at + 1])

    def has_its_other_half(self, recorded: RecordedCall) -> bool:
        """Whether a peer of this host has posted the other half."""
        track = self._tracks.get(recorded.route) if recorded.route else None
        if not (track and recorded.number):
            return False
        self._find_peer(track)
        at, check = track.place_of(recorded.number)
        return track.row is not None and track.row.entries[at] >> 32 == check

    def retract(self, recorded: RecordedCall) -> None:
        assert recorded.route
        track = self._tracks.get(recorded.route)
        if recorded.number and track and track.count == recorded.number:
            at, _ = track.place_of(recorded.number)
            self._row.entries[at] = 0
            track.count -= 1
        if recorded.route.peer == ANY_RANK:
            self._unpair(recorded.route.tag)
        if self._recent and self._recent[-1] is recorded:
            self._recent.pop()

    def stop_pairing(self) -> None:
        """Stop pairing for good, because a peer may have counted what this rank has not."""
        self.is_partial = self._is_closed = True
        while self._tracks:
            self._tracks.popitem()[1].is_paired = False

    def counts(self) -> dict[Route, int]:
        return {route: track.count for route, track in self._tracks.copy().items()}

    def latest(self, is_send: bool, peer: int | None, tag: int) -> RecordedCall | None:
        route = self._route(is_send, peer, tag)
        return next((each for each in self._newest_first() if each.route == route), None)

    def last(self, count: int) -> list[RecordedCall]:
        """Return the latest `count` sends and receives, the oldest first."""
        return list(itertools.islice(self._newest_first(), count))[::-1]

    def find(self, route: Route, number: int) -> RecordedCall | None:
        wanted = route, number
        return next((e for e in self._newest_first() if (e.route, e.number) == wanted), None)

    def first_after(self, recorded: RecordedCall) -> dict[Route, int]:
        """Return the number of each paired route's first operation after this one."""
        firsts: dict[Route, int] = {}
        for each in self._newest_first():
            if each == recorded:
                return firsts
            firsts |= {each.route: each.number} if each.route and each.number else {}
        return {}

    def _newest_first(self) -> Iterator[RecordedCall]:
        return reversed(self._recent.copy())  # Another thread may be posting.

    def _route(self, is_send: bool, peer: int | None, tag: int) -> Route:
        if not self._pairs_by_tag:
            tag = 0
        return Route(is_send, ANY_RANK if peer is None else peer, tag)

    def _learn(self, event: Event, tag: int) -> tuple[_RouteLog, int]:
        call = event.fingerprint
        track = self._track(self._route(call.call == "send", call.root, tag))
        if len(self._known) >= _MAX_KNOWN:
            self._known.clear()
        known = self._known[event, tag] = track, _terms_of(event, tag)
        return known

    def _track(self, route: Route) -> _RouteLog:
        track = self._tracks.get(route)
        if track:
            return track
        is_send, peer, tag = route
        if len(self._tracks) + len(self._unpaired_tags) >= _MAX_ROUTES:
            self._is_closed = True
        is_unknown = self._is_closed or (not is_send and tag in self._unpaired_tags)
        self.is_partial |= is_unknown
        if is_unknown or peer in (self._index, ANY_RANK):
            return _RouteLog(route, is_paired=False)
        return self._tracks.setdefault(route, self._new_track(route))

    def _new_track(self, route: Route) -> _RouteLog:
        is_send, peer, tag = route
        # The hash of ints is the same in every process.
        digest = hash((self._index, peer, tag) if is_send else (peer, self._index, tag))
        return _RouteLog(route, True, digest % _PAIRS, digest >> 32)

    def _find_peer(self, track: _RouteLog) -> None:
        shm = self._shm
        token = self._shm.header[CHANGE_TOKEN]
        shm.refresh()
        track.row = shm.row_of(self._members[track.route.peer], self.row_key)
        track.token = token

    def _read(self, row: Row, at: int, check: int) -> PeerCall | None:
        entry = row.entries[at]
        tag = _tag_in(row.entries[at + 1])
        found = row.call_of(entry)
        if not found or entry >> 32 != check or row.entries[at] != entry:
            return None
        return PeerCall(found.fingerprint._replace(tag=tag), found.site)

    # Wildcards. Gloo aborts a rank that is sent too much, so they are looked at beforehand too.

    def _post_wildcard(self, event: Event, terms: int, receipt: Receipt | Step) -> PeerCall | None:
        tag = receipt.call_id.tag
        self.has_had_wildcards = True
        if self._is_closed or len(self.wildcards) >= _MAX_WILDCARDS or not features.WILDCARDS.works:
            self._unpair(tag)
        if self._is_closed or tag in self._unpaired_tags:
            return None
        wildcard = Wildcard(event, tag)
        self.wildcards.append(wildcard)
        if len(self.wildcards.with_tag(tag)) > 1:
            return None
        self._row.entries[_WILDCARD + 1] = terms
        self._row.entries[_WILDCARD] = 1 << 32 | event.code
        for lock in FENCE:
            with lock:
                pass
        for sender in self._only_unlike_sends(wildcard):
            self.wildcards.drop(tag)
            return self.post_as_named(Ended(wildcard, sender), receipt.call_id.after, receipt)
        return None

    def _only_unlike_sends(self, wildcard: Wildcard) -> dict[int, int]:
        """Return the number of each peer's next send, if all of those differ from the wildcard."""
        numbers = {}
        for peer in set(range(len(self._members))) - {self._index}:
            if self._members[peer] not in self._shm.peers:
                return {}
            route = Route(False, peer, wildcard.tag)
            track = self._tracks.get(route) or self._new_track(route)
            if self._shm.header[CHANGE_TOKEN] != track.token:
                self._find_peer(track)
            at, check = track.place_of(track.count + 1)
            if not track.row or not track.row.entries[at]:
                continue
            theirs = self._read(track.row, at, check)
            if theirs and difference(wildcard.event.fingerprint, 0, theirs.fingerprint, 0):
                numbers[peer] = track.count + 1
            elif theirs or track.row.entries[at] >> 32 == check:
                return {}
        return numbers

    def _wildcard_too_small(self, track: _RouteLog, row: Row, event: Event) -> PeerCall | None:
        """Return the peer's open wildcard, if this send is next in line for it and does not fit.

        A send that fits is let through, because nothing else frees a rank from a wildcard.
        """
        is_send, _, tag = track.route
        at, check = track.place_of(track.count - 1)
        is_next = track.count == 1 or row.entries[at] >> 32 == check
        if not (is_send and is_next and self._looks_at_wildcards):
            return None
        theirs = self._read(row, _WILDCARD, 1)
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
        self._row.entries[_WILDCARD] = 0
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
    """A receive from any rank whose sender, a group rank, is now known."""

    wildcard: Wildcard
    sender: int


class Wildcards(list[Wildcard]):
    """One group's receives from any rank that have yet to be paired, the oldest first.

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
