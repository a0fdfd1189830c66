"""Compares a ledger's calls with those of ranks that the board cannot see.

A rank publishes a window of its recent calls and reads its neighbours', each second unless the job
is large. The ranks form a ring, and any disagreement in a ring shows between some two neighbours.
Under "strict", each call is also compared in time.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import time

from safecoll._checks.detectors.evidence import Call, Dispute
from safecoll._checks.detectors.report import as_users_see_it, shown
from safecoll._checks.monitor import messages
from safecoll._checks.monitor.channel import Channel
from safecoll._checks.monitor.messages import Arrival, Window
from safecoll._checks.monitor.pairing import Pairing, published
from safecoll._checks.record import fingerprint
from safecoll._checks.record.events import Conflict, Event, indexed
from safecoll._checks.record.fingerprint import Fingerprint
from safecoll._checks.record.ledger import Ledger

# A window reaches this many publications back, so that a slow reader misses nothing.
_OVERLAP = 5
# How far to look along the ring for a rank that runs safecoll.
_REACH = 3
_STRICT_SLOTS = 1024
_FIRST_DISTRUST_SECONDS = 5.0


class Comparison:
    def __init__(self, ledger: Ledger, channel: Channel) -> None:
        self.ledger, self._channel = ledger, channel
        self.pairing = Pairing(ledger, channel)
        self._published = collections.deque([0], maxlen=_OVERLAP)
        self._retractions = 0
        self._directions: tuple[int, ...] = (1, -1)
        self._their_counts: dict[int, int] = {}
        self._compared: dict[int, int] = {}
        self._arrivals: dict[int, bytes] = {}
        # By group rank: until when, and for how long.
        self._distrusted: dict[int, tuple[float, float]] = {}

    def distrust(self, rank: int) -> bool:
        """The rank did not confirm what it published, so leave it for a while. True at first."""
        index = self.ledger.members.index(rank)
        _, seconds = self._distrusted.get(index, (0, 0))
        longer = 2 * seconds or _FIRST_DISTRUST_SECONDS
        self._distrusted[index] = time.monotonic() + longer, longer
        return not seconds

    def _is_trusted(self, index: int) -> bool:
        return index not in self._distrusted or time.monotonic() > self._distrusted[index][0]

    def erase(self) -> None:
        """Remove what this rank has published."""
        ledger, store = self.ledger, self._channel.store
        self.pairing.erase()
        if self._published[-1]:
            self._channel.delete(f"{ledger.key}/window/{ledger.index}")
        for slot in self._arrivals:
            if slot % len(ledger.members) == ledger.index:
                store.delete(f"{ledger.key}/strict/{slot}")

    # Windows

    def publish(self) -> None:
        self.pairing.publish()
        ledger, retractions = self.ledger, self.ledger.retractions
        if (ledger.count, retractions) == (self._published[-1], self._retractions):
            return
        count, events = ledger.recent(self._published[0] - 1)
        distinct, order = indexed(events)
        window = Window(count, list(map(published, distinct)), order)
        key = f"{ledger.key}/window/{ledger.index}"
        if self._channel.put(key, window, to_store=not ledger.is_on_one_host):
            self._published.append(count)
            self._retractions = retractions

    def find_conflict(self, both_ways: bool) -> Conflict | None:
        ledger, size = self.ledger, len(self.ledger.members)
        seen = {ledger.index}
        self._directions = (1, -1) if both_ways else (-1,)
        for direction in self._directions:
            for distance in range(1, _REACH + 1):
                index = (ledger.index + direction * distance) % size
                if index in seen or self._compared.get(index, 0) >= ledger.count:
                    break
                seen.add(index)
                key, is_remote = f"{ledger.key}/window/{index}", not ledger.is_on_one_host
                if window := self._channel.get(Window, key, from_store=is_remote):
                    if conflict := self._conflict_with(index, window):
                        return conflict
                    break
        return self.pairing.find_conflict()

    def call_of(self, silent: int, dispute: Dispute, has_left: bool) -> Call | None:
        """The disputed call of a rank that does not answer, if that is beyond doubt."""
        ledger, number = self.ledger, dispute.number
        if not dispute.route and (found := ledger.call_on_the_board(silent, number)):
            return Call(*found)
        # Until a call has finished, the store may show an attempt from before a restart.
        if not has_left or ledger.count <= 2:
            return None
        if dispute.route:
            return dispute.calls.get(silent)
        window = self._channel.get(Window, f"{ledger.key}/window/{ledger.members.index(silent)}")
        if window and 0 <= window.last - number < len(window.order):
            return window.calls[window.order[number - window.last - 1]]
        return None

    def is_ahead(self) -> bool:
        """Whether a neighbour had not caught up when last read."""
        ledger = self.ledger
        neighbours = {(ledger.index + step) % len(ledger.members) for step in self._directions}
        is_ahead = any(self._their_counts.get(index, 0) < ledger.count for index in neighbours)
        return is_ahead and ledger.is_compared and not (ledger.error or self._channel.store.failure)

    def _conflict_with(self, index: int, window: Window) -> Conflict | None:
        ledger, peer = self.ledger, self.ledger.members[index]
        self._their_counts[index] = window.last
        if not self._is_trusted(index):
            return None
        their_start = window.last - len(window.order)
        count, events = ledger.recent(max(their_start, self._compared.get(index, 0)))
        start, agreed = count - len(events), set()
        pairs = zip(events, window.order[start - their_start :], strict=False)
        for number, (event, position) in enumerate(pairs, start + 1):
            if (event, position) not in agreed:
                theirs = window.calls[position]
                if fingerprint.difference(event.fingerprint, ledger.index, theirs[0], index):
                    return Conflict(number, peer, *theirs, peer in self._channel.board.peers)
                agreed.add((event, position))
        self._compared[index] = min(count, window.last)
        return None

    # On the caller's thread, under "strict"

    def compare_before_sending(self, number: int, event: Event) -> None:
        """Compare with the first rank to reach this number. The keys form a ring."""
        store, slot, index = self._channel.store, number % _STRICT_SLOTS, self.ledger.index
        key = f"{self.ledger.key}/strict/{slot}"
        head, tail = b"[%d," % number, b",%s]" % fingerprint.encode(event.fingerprint)
        ours, expected = b"%s%d%s" % (head, index, tail), self._arrivals.get(slot, b"")
        while found := store.compare_set(key, expected, ours):
            self._arrivals[slot] = found
            is_alike = found.startswith(head) and found.endswith(tail)
            if is_alike or found == expected or self._settles(number, event, found):
                break
            expected = found
        if event.fingerprint.sends:  # Splits have to pair up with every rank's.
            store.put(f"{key}/{index}", messages.encode(Arrival(number, index, event.fingerprint)))
            for other in set(range(len(self.ledger.members))) - {index}:
                self._settles(number, event, store.get(f"{key}/{other}") or b"")
        # Until a call has finished, a rank of this host may not be on the board yet.
        if store.failure and not self.ledger.is_on_one_host and number > 2:
            self._channel.warn_of_the_store()

    def _settles(self, number: int, event: Event, found: bytes) -> bool:
        """Compare with an `Arrival`. False if it is to be replaced: old, taken back, or junk."""
        theirs = None
        with contextlib.suppress(ValueError):
            their_number, index, text = found[1:-1].split(b",", 2)
            theirs = Arrival(int(their_number), int(index), _decode_fingerprint(text))
        others = range(len(self.ledger.members))
        if not theirs or theirs.group_rank == self.ledger.index or theirs.group_rank not in others:
            return False
        if theirs.number == number and self._is_trusted(theirs.group_rank):
            call = theirs.fingerprint, "line unknown"
            self.ledger.compare(number, event, theirs.group_rank, call)
        return theirs.number >= number


def dispute_of(ledger: Ledger, conflict: Conflict) -> Dispute | None:
    """None if this rank's call has been taken back or forgotten, or the group has failed."""
    number, peer, theirs, their_site, is_certain, transfer = conflict
    ours = transfer.event if transfer else ledger.event_at(number)
    if not ours or ledger.error or not (transfer or ledger.is_compared):
        return None
    own = Call(transfer.call if transfer else ours.fingerprint, str(ours.site))
    rank, agreed = ledger.members[ledger.index], None
    if not transfer and (before := ledger.event_at(number - 1)):
        call = as_users_see_it(fingerprint.spelled_out(before.fingerprint), ledger.members)
        agreed = ", ".join(shown(call, str(before.site)))
    about = ledger.key, ledger.title, ledger.ranges, number, rank, peer
    calls = {rank: own, peer: Call(theirs, their_site)}
    return Dispute(*about, calls, is_certain, agreed, transfer.route if transfer else None)


# The same few come at every step.
_decode_fingerprint = functools.lru_cache(1024)(functools.partial(messages.decode, Fingerprint))
