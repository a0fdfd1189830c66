"""The calls that a ledger knows: each kind once, and the latest ones in order."""

from __future__ import annotations

import collections
import itertools
import sys
import zlib
from types import FrameType
from typing import Any

from safecoll._checks.record import fingerprint, site
from safecoll._checks.record.board import ENTRIES, SLOT_BITS, digest_of
from safecoll._checks.record.events import Event, Origin
from safecoll._checks.record.fingerprint import Fingerprint

# The rest of the ring is room for calls that are made while another thread reads it.
RING, _REMEMBERED = 65536, 32768
# New events come in generations of about 1,000, and calls before the last few are forgotten.
# That bounds the memory of a job whose shapes never repeat.
_GENERATION_BYTES, _GENERATIONS = 2**18, 6
_EVENT_BYTES = 180
_MAX_ORIGINS = 256


class History:
    """The program's threads write it, and any thread reads it."""

    def __init__(self, group_rank: int) -> None:
        self.ring: list[Any] = [None] * 64  # It wraps round once it has grown.
        # An event; or for a call from a library, the events of the stacks that lead to it.
        self.events: dict[tuple[Any, ...], Any] = {}
        self._group_rank = group_rank
        # By the ids and offsets of a whole stack. The value keeps its code, and so the ids, alive.
        self._origins: dict[tuple[int, ...], tuple[Origin, object]] = {}
        self._slots = itertools.cycle(range(ENTRIES))
        self._generation_bytes = 0
        self._generation_starts: collections.deque[int] = collections.deque()
        self._forgotten = 0

    def event_of(self, call: Fingerprint, count: int) -> Event:
        """That of a call which the caller's line makes, after `count` others."""
        if self._generation_bytes >= _GENERATION_BYTES:
            self._start_generation(count)
        origin, encoded = self._origin_of_caller(), fingerprint.encode(call)
        key = encoded, origin.site.identity()
        event: Event | None = self.events.get(key)
        if event is None:
            event = self.events[key] = self._new_event(call, encoded, origin)
            self._generation_bytes += _EVENT_BYTES + len(encoded)
        return event

    def at(self, number: int, count: int) -> Event | None:
        return self.ring[number % RING] if self._oldest(count) < number <= count else None

    def after(self, number: int, count: int) -> list[Event]:
        """Up to `count`, as far as they are remembered."""
        first = max(number, self._oldest(count)) + 1
        events = [self.ring[each % RING] for each in range(first, count + 1)]
        return events[max(self._forgotten + 1 - first, 0) :]  # It may have grown meanwhile.

    def _oldest(self, count: int) -> int:
        return max(count - _REMEMBERED, self._forgotten)

    def _new_event(self, call: Fingerprint, encoded: bytes, origin: Origin) -> Event:
        brief, slot = fingerprint.abridged(encoded), next(self._slots)
        digest, size_code = digest_of(brief), 0
        balance = fingerprint.balance_of(call, self._group_rank) if call.sends else None
        if call.is_transfer:
            size_code = zlib.crc32(f"{call.dtype}{call.numel}".encode()) | 1
        return Event(
            encoded=encoded,
            brief=brief,
            origin=origin,
            code=digest << SLOT_BITS | slot,
            slot=slot,
            least_difference=0 if call.sends else ENTRIES,  # Equal splits still have to pair up.
            size_code=size_code,
            balance=balance,
            needs_more=call.call == "barrier" or brief is not encoded,
            kind=digest if balance is None else hash((digest, balance)),
        )

    def _origin_of_caller(self) -> Origin:
        numbers: list[int] = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            numbers += id(frame.f_code), frame.f_lasti
            frame = frame.f_back
        key = tuple(numbers)
        if known := self._origins.get(key):
            return known[0]
        where = site.of_caller()
        origin = Origin(where, str(where), site.path_of_caller())
        own = site.capture(sys._getframe(1))
        if own.user or own.package:  # Otherwise it may be that of another thread's backward().
            if len(self._origins) >= _MAX_ORIGINS:
                self._origins.clear()
            self._origins[key] = origin, site.stack_from(sys._getframe(1))
        return origin

    def _start_generation(self, count: int) -> None:
        self.events.clear()
        self._generation_bytes = 0
        self._generation_starts.append(count)
        if len(self._generation_starts) >= _GENERATIONS:
            before, self._forgotten = self._forgotten, self._generation_starts.popleft()
            for number in range(max(before, count - RING) + 1, self._forgotten + 1):
                self.ring[number % RING] = None
