"""Compares a call log's calls with those of ranks on other hosts.

A watchdog publishes a window of its rank's recent calls and reads its neighbours', each second
unless the job is large. The ranks form a ring, in which any disagreement shows between two of them.
Splits need every rank's window, so the group's first rank reads them all. The `Gate` exchanges the
same windows from the program's threads.
"""

import collections
import itertools
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from safecoll._checks import times
from safecoll._checks.exchange.channel import Channel
from safecoll._checks.exchange.evidence import Dispute, shown
from safecoll._checks.mismatch.window import WINDOW, Pairing, PostedP2P, Window
from safecoll._checks.record import fingerprint
from safecoll._checks.record.call_log import CallLog
from safecoll._checks.record.events import (
    LONGEST_SWAP,
    Conflict,
    Event,
    PeerCall,
    RecordedCall,
    indexed,
)
from safecoll._checks.record.fingerprint import as_users_see_it
from safecoll._faults.site import Where

_MAX_OPEN = 8192

# A window reaches this many publications back, so that a slow reader misses nothing.
_OVERLAP = 5
# How far to look along the ring for a rank that runs safecoll.
_REACH = 3
# In one step of the watchdog: the peers read for p2p calls, and for splits.
_P2P_PEERS = 2
_SPLIT_PEERS = 64


# Who has put a window in the store: a rank's watchdog, one of its calls, or a call under "strict".
Source = Literal["watchdog", "call", "strict"]


class Crossing(NamedTuple):
    """A call that agrees with a peer's, which was made from another line."""

    peer: int
    number: int
    ours: Event
    theirs: Where


class _State(NamedTuple):
    """A summary of a call log, which changes whenever there is something new to publish."""

    collectives: int = 0
    retractions: int = 0
    p2p_count: int = 0


class _Distrust(NamedTuple):
    """A time for which a peer is not compared."""

    until: float = 0.0
    seconds: float = 0.0


class Comparison:
    """How far one group's calls have been compared with those of each peer.

    Any thread may build a window and compare one. The watchdog's thread does the rest.
    """

    def __init__(self, call_log: CallLog, channel: Channel) -> None:
        self.call_log = call_log
        self._channel = channel
        self.pairing = Pairing(call_log, channel)
        self.crossings: collections.deque[Crossing] = collections.deque(maxlen=1024)
        # By group rank: the number up to which its collectives have been compared.
        self.compared: collections.Counter[int] = collections.Counter()
        # The keys that this rank is to erase once the group has ended.
        self.own_keys: set[str] = set()
        # Set when its group is destroyed. It stays a while, for peers that have yet to read it.
        self.is_retired = False
        self._sums = SplitSums(call_log)
        self._lock = threading.RLock()
        self._published = collections.deque([0], maxlen=_OVERLAP)
        self._published_state = self._seen_state = _State()
        self._directions: tuple[int, ...] = (1, -1)
        self._their_counts: dict[int, int] = {}
        self._p2p_visits: dict[int, int] = {}
        self._unsummed: Iterator[int] = iter(())
        self._distrusted: dict[int, _Distrust] = {}

    def distrust(self, rank: int) -> bool:
        """The rank did not confirm what it published, so leave it for a while. True at first."""
        index = self.call_log.members.index(rank)
        seconds = self._distrusted.get(index, _Distrust()).seconds
        longer = 2 * seconds or times.FIRST_DISTRUST
        self._distrusted[index] = _Distrust(time.monotonic() + longer, longer)
        return not seconds

    def is_trusted(self, index: int) -> bool:
        return index not in self._distrusted or time.monotonic() > self._distrusted[index].until

    def erase(self) -> None:
        """Remove what this rank has published."""
        while self.own_keys:
            self._channel.delete(self.own_keys.pop())

    def key_of(self, kind: str, index: int) -> str:
        return f"{self.call_log.key}/{kind}/{index}"

    # This rank's windows

    def publish(self) -> None:
        call_log = self.call_log
        state = self._state()
        if state == self._published_state:
            return
        window = self._window(self._published[0] - 1, WINDOW)
        to_store = not call_log.is_on_one_host and bool(window.order or window.halves)
        key = self.key_of("window", call_log.index)
        self.own_keys.add(key)
        if self._channel.put(key, window, to_store=to_store):
            self._published.append(window.last)
            self._published_state = state

    def has_paused(self) -> bool:
        """Whether no call was made since this was last asked. A peer may be waiting to hear."""
        before = self._seen_state
        self._seen_state = self._state()
        return before == self._seen_state

    def unpublished(self) -> Window:
        """What the watchdog has yet to publish, and at least the latest call."""
        count, _, p2p_count = self._state()
        after = min(self._published[-1], count - 1)
        # On a device, tags that are swapped show only in a run of sends and receives.
        at_least = LONGEST_SWAP if self.call_log.device else 1
        return self._window(after, max(p2p_count - self._published_state.p2p_count, at_least))

    def window_of(self, call: RecordedCall) -> Window:
        """Return a window with only this call, whose split sizes it spells out."""
        if call.route:
            return self._window_with(0, [], [call])
        event = call.event
        whole = event.encoded.decode()
        return Window(call.number, [0], [], [whole], [0], [event.balance or 0], [event.origin.text])

    def _state(self) -> _State:
        call_log = self.call_log
        p2p_count = call_log.p2p_log.total if call_log.p2p_log else 0
        return _State(call_log.count, call_log.retractions, p2p_count)

    def _window(self, after: int, p2p_count: int) -> Window:
        return self._window_with(*self.call_log.recent(after), self.pairing.remote(p2p_count))

    def _window_with(
        self, last: int, events: Sequence[Event], own: Sequence[RecordedCall]
    ) -> Window:
        known = self.call_log.p2p_log
        distinct, order = indexed([*events, *(each.event for each in own)])
        sites, site_of = indexed([event.origin.text for event in distinct])
        halves = [
            PostedP2P(each.route, each.number, each.tag, index)
            for each, index in zip(own, order[len(events) :], strict=True)
            if each.route
        ]
        return Window(
            last=last,
            order=order[: len(events)],
            halves=halves,
            calls=[event.brief.decode() for event in distinct],
            site_of=site_of,
            balances=[event.balance or 0 for event in distinct],
            sites=sites,
            has_unseen_receives=bool(known and (known.has_had_wildcards or known.is_partial)),
        )

    # Its peers'

    def read(self, index: int) -> Window | None:
        """What the peer's watchdog has published."""
        is_remote = not self.call_log.is_on_one_host
        return self._channel.get(Window, self.key_of("window", index), from_store=is_remote)

    def find_conflict(self, both_ways: bool) -> Conflict | None:
        """The watchdog's turn to read."""
        call_log = self.call_log
        size = len(self.call_log.members)
        seen = {call_log.index}
        self._directions = (1, -1) if both_ways else (-1,)
        for direction in self._directions:
            for distance in range(1, _REACH + 1):
                index = (call_log.index + direction * distance) % size
                if index in seen or self.compared[index] >= call_log.count:
                    break
                seen.add(index)
                window = self.read(index)
                if window:
                    conflict = self.conflict_in(index, window)
                    if conflict:
                        return conflict
                    break
        visits = self._p2p_visits
        peers = sorted(self.pairing.unpaired_peers() - seen, key=lambda peer: visits.get(peer, 0))
        for peer in peers[:_P2P_PEERS]:
            visits[peer] = max(visits.values(), default=0) + 1
            conflict = self._read_and_compare(peer)
            if conflict:
                return conflict
        return None

    def _read_and_compare(self, index: int) -> Conflict | None:
        window = self.read(index)
        if window is None:
            return None
        return self.conflict_in(index, window)

    def sum_splits(self, is_new_turn: bool) -> Conflict | None:
        """Add up the splits of the next few ranks, if this is the group's first rank."""
        call_log = self.call_log
        if call_log.index or not call_log.latest_with_splits:
            return None
        peers = list(itertools.islice(self._unsummed, _SPLIT_PEERS))
        if is_new_turn and not peers:
            self._unsummed = iter(range(1, len(call_log.members)))
            peers = list(itertools.islice(self._unsummed, _SPLIT_PEERS))
        for peer in peers:
            if self.compared[peer] < call_log.latest_with_splits:
                conflict = self._read_and_compare(peer)
                if conflict:
                    return conflict
        return None

    def conflict_in(
        self, index: int, window: Window, source: Source = "watchdog"
    ) -> Conflict | None:
        """Compare a window of the group rank `index`, as far as that has not been done."""
        with self._lock:
            self._their_counts[index] = max(window.last, self._their_counts.get(index, 0))
            if not self.is_trusted(index):
                return None
            # A call's window goes on from the watchdog's. The earliest difference is the one to
            # report, so that comes first, unless "strict" has compared the calls in between.
            is_next = source == "watchdog" or window.start <= self.compared[index]
            conflict = None
            if is_next or source == "strict":
                conflict = self._conflict_of_collectives(index, window, is_next)
            return conflict or self.pairing.conflict_in(index, window, source != "watchdog")

    def _conflict_of_collectives(
        self, index: int, window: Window, is_next: bool
    ) -> Conflict | None:
        """Calls count as compared only if the window `is_next`, and so leaves no gap before it."""
        call_log = self.call_log
        peer = self.call_log.members[index]
        count, events = call_log.recent(max(window.start, self.compared[index]))
        start = count - len(events)
        agreed: list[Event | None] = [None] * len(window.calls)
        pairs = zip(events, window.order[start - window.start :], strict=False)
        for number, (event, position) in enumerate(pairs, start + 1):
            if agreed[position] is not event:
                if event.balance is not None or window.calls[position].encode() != event.brief:
                    theirs = window.call(position)
                    if fingerprint.difference(
                        event.fingerprint, call_log.index, theirs.fingerprint, index
                    ):
                        if is_next:
                            self.compared[index] = number - 1
                        return Conflict(number, peer, theirs, peer in self._channel.shm.peers)
                agreed[position] = event
                site = window.sites[window.site_of[position]]
                if is_next and site != event.origin.text:
                    self.crossings.append(Crossing(peer, number, event, site))
            if event.balance is None or not is_next:
                continue
            if self._sums.is_uneven_with(number, event.balance, window.balances[position]):
                self.compared[index] = number
                own = call_log.members[call_log.index]
                return Conflict(number, own, PeerCall(event.fingerprint, event.origin.text), False)
        if is_next:
            self.compared[index] = max(self.compared[index], min(count, window.last))
        return None

    def call_of(self, silent: int, dispute: Dispute, has_left: bool) -> PeerCall | None:
        """The disputed call of a rank that does not answer, if that is beyond doubt."""
        call_log = self.call_log
        number = dispute.number
        if not dispute.route:
            found = call_log.call_in_shm(silent, number)
            if found:
                return found
        # Until a call has finished, the store may show an attempt from before a restart.
        if not has_left or call_log.count <= 2:
            return None
        if dispute.route:
            return dispute.calls.get(silent)
        window = self._channel.get(Window, self.key_of("window", call_log.members.index(silent)))
        if window and window.start < number <= window.last:
            return window.call(window.order[number - window.last - 1])
        return None

    def is_ahead(self) -> bool:
        """Whether a neighbour had not caught up when last read."""
        call_log = self.call_log
        neighbours = {(call_log.index + step) % len(call_log.members) for step in self._directions}
        is_ahead = any(self._their_counts.get(index, 0) < call_log.count for index in neighbours)
        return (
            is_ahead
            and call_log.is_compared
            and not (call_log.error or self._channel.store.failure)
        )


def dispute_of(call_log: CallLog, conflict: Conflict) -> Dispute | None:
    """Turn a conflict into a claim that other ranks can check.

    There is none if this rank's call has been taken back or forgotten, or the group has failed.
    """
    number = conflict.number
    p2p = conflict.p2p
    ours = p2p.event if p2p else call_log.event_at(number)
    if not ours or call_log.error or not (p2p or call_log.is_compared):
        return None
    own = PeerCall(p2p.call if p2p else ours.fingerprint, ours.origin.text)
    rank = call_log.members[call_log.index]
    agreed = None
    if not p2p:
        before = call_log.event_at(number - 1)
        if before:
            call = as_users_see_it(fingerprint.spelled_out(before.fingerprint), call_log.members)
            agreed = ", ".join(shown(call, before.origin.text))
    return Dispute(
        key=call_log.key,
        title=call_log.title,
        members=call_log.ranges,
        number=number,
        accuser=rank,
        accused=conflict.peer,
        calls={rank: own, conflict.peer: conflict.theirs},
        is_certain=conflict.is_certain,
        last_agreed=agreed,
        route=p2p.route if p2p else None,
        is_a_swap=conflict.is_a_swap,
        is_held_back=conflict.is_held_back,
    )


class SplitSums:
    """The balances of one group's all_to_all calls, summed as peers are heard from.

    Its `Comparison` guards it, and gives it each peer's balance for a call only once.
    """

    def __init__(self, call_log: CallLog) -> None:
        self._others = len(call_log.members) - 1
        # By number: the sum so far, and how many peers are in it.
        self._open: collections.OrderedDict[int, tuple[int, int]] = collections.OrderedDict()

    def is_uneven_with(self, number: int, own: int, theirs: int) -> bool:
        """Add a peer's balance. True if it was the last one, and the sum is not 0."""
        total, heard = self._open.get(number, (own, 0))
        if heard + 1 == self._others:
            self._open.pop(number, None)
            return total + theirs != 0
        self._open[number] = total + theirs, heard + 1
        if len(self._open) > _MAX_OPEN:
            self._open.popitem(last=False)
        return False
