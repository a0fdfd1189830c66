"""Compares a ledger's recent calls with two neighbours', for what the board cannot see.

The group's ranks form a ring. Any disagreement in a ring shows between some two neighbours, so a
rank's traffic does not depend on the size of the job.
"""

from __future__ import annotations

import collections
from typing import Any

from safecoll._checks import fingerprint
from safecoll._checks.channel import Channel
from safecoll._checks.ledger import HISTORY, Conflict, Ledger

# A window reaches this many publications back, so that a slow reader misses nothing.
_OVERLAP = 5
# How far to look along the ring for a rank that runs safecoll.
_REACH = 3


class Window:
    def __init__(self, ledger: Ledger, channel: Channel) -> None:
        self.ledger, self.key, self._channel = ledger, ledger.key, channel
        self._published = collections.deque([0], maxlen=_OVERLAP)
        self._their_counts: dict[int, int] = {}
        self._compared: dict[int, int] = {}

    def publish(self) -> None:
        if self.ledger.count == self._published[-1]:
            return
        count, events = self.ledger.recent(self._published[0], HISTORY // 2)
        distinct = {id(event): event for event in events}
        positions = {key: position for position, key in enumerate(distinct)}
        calls = [(event.text.decode(), str(event.site)) for event in distinct.values()]
        order = [positions[id(event)] for event in events]
        self._channel.put(f"{self.key}/window/{self.ledger.index}", [count, calls, order])
        self._published.append(count)

    def compare(self) -> Conflict | None:
        ledger, size = self.ledger, len(self.ledger.members)
        seen = {ledger.index}
        for direction in (1, -1):
            for distance in range(1, _REACH + 1):
                index = (ledger.index + direction * distance) % size
                if index in seen or self._compared.get(index, 0) >= ledger.count:
                    break
                seen.add(index)
                if window := self._channel.get(f"{self.key}/window/{index}"):
                    if conflict := self._compare_with(index, *window):
                        return conflict
                    break
        return None

    def is_ahead(self) -> bool:
        """Whether a neighbour had not caught up when last read."""
        ledger = self.ledger
        for direction in (1, -1):
            index = (ledger.index + direction) % len(ledger.members)
            if index != ledger.index and self._their_counts.get(index, 0) < ledger.count:
                return True
        return False

    def knows_of_a_laggard(self) -> bool:
        """Stronger than `is_ahead`, which is also true beside ranks that publish nothing."""
        return any(count < self.ledger.count for count in self._their_counts.values())

    def _compare_with(self, index: int, last: int, calls: Any, order: Any) -> Conflict | None:
        ledger, peer = self.ledger, self.ledger.members[index]
        self._their_counts[index] = last = int(last)
        their_start = last - len(order)
        count, events = ledger.recent(max(their_start, self._compared.get(index, 0)))
        our_start, agreed = count - len(events), set()
        self._compared[index] = min(count, last)
        if peer in ledger.distrusted:
            return None
        for offset, pair in enumerate(zip(events, order[our_start - their_start :], strict=False)):
            event, position = pair
            if (id(event), position) not in agreed:
                text, site = calls[position]
                theirs = fingerprint.decode(text)
                if fingerprint.difference(event.fingerprint, ledger.index, theirs, index):
                    is_local = peer in self._channel.board.peers
                    number = our_start + offset + 1
                    return Conflict(self.key, number, peer, theirs, str(site), is_local)
                agreed.add((id(event), position))
        return None
