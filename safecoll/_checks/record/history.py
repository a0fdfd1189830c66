"""The calls that a call log knows: each kind once, and the latest ones in order."""

import collections
import itertools
import threading
import zlib
from typing import Any

from safecoll._checks.record import fingerprint
from safecoll._checks.record.events import Event, Origin
from safecoll._checks.record.fingerprint import Fingerprint
from safecoll._checks.record.shared_table import DESCRIPTIONS, SLOT_BITS, digest_of
from safecoll._faults import site
from safecoll._torch import frames, sharding

# The rest of the ring is room for calls that are made while another thread reads it.
RING = 65536
_REMEMBERED = 32768
# New events come in generations of about 1,000, and calls before the last few are forgotten.
# That bounds the memory of a job whose shapes never repeat.
_GENERATION_BYTES = 2**18
_GENERATIONS = 6
_EVENT_BYTES = 180
_MAX_ORIGINS = 256
_MAX_KEYS = 2048


class History:
    """The distinct calls of one call log, and the order of the latest ones.

    The program's threads write it, and any thread reads it.
    """

    def __init__(self, group_rank: int) -> None:
        self.ring: list[Any] = [None] * 64  # It wraps round once it has grown.
        # By whatever a caller has that decides the event, so that it need not build one.
        self.by_key: dict[tuple[Any, ...], Event] = {}
        self._events: dict[tuple[Any, ...], Event] = {}
        self._group_rank = group_rank
        # The value keeps its code, and so the ids in the key, alive.
        self._origins: dict[tuple[object, ...], Origin] = {}
        self._slots = itertools.cycle(range(DESCRIPTIONS))
        self._generation_bytes = 0
        self._generation_starts: collections.deque[int] = collections.deque()
        self._forgotten = 0
        # Whether a call has come from DDP, or from a backward pass.
        self.may_have_ddp = False

    def learn(self, key: tuple[Any, ...], call: Fingerprint, count: int) -> Event:
        """The event of a call which the caller's line makes, after `count` others.

        The key's first part tells the site, which on autograd's threads the stack does not.
        """
        if self._generation_bytes >= _GENERATION_BYTES:
            self._start_generation(count)
        origin = self._origin_of_caller(key[0])
        encoded = fingerprint.encode(call)
        identity = encoded, origin.identity
        event = self._events.get(identity)
        if event is None:
            event = self._events[identity] = self._new_event(call, encoded, origin)
            self._generation_bytes += _EVENT_BYTES + len(encoded)
        if len(self.by_key) >= _MAX_KEYS:
            self.by_key.clear()
        self.by_key[key] = event
        return event

    def at(self, number: int, count: int) -> Event | None:
        if self._oldest(count) < number <= count:
            event: Event | None = self.ring[number % RING]
            return event
        return None

    def after(self, number: int, count: int) -> list[Event]:
        """Return the events that follow `number`, up to `count`, as far as they are remembered."""
        first = max(number, self._oldest(count)) + 1
        events = [self.ring[each % RING] for each in range(first, count + 1)]
        return events[max(self._forgotten + 1 - first, 0) :]  # It may have grown meanwhile.

    def _oldest(self, count: int) -> int:
        return max(count - _REMEMBERED, self._forgotten)

    def _new_event(self, call: Fingerprint, encoded: bytes, origin: Origin) -> Event:
        brief = fingerprint.abridged(encoded)
        slot = next(self._slots)
        digest = digest_of(brief)
        size_code = 0
        balance = None
        if call.sends:
            balance = fingerprint.balance_of(call, self._group_rank)
        if call.is_p2p:
            size_code = zlib.crc32(f"{call.dtype}{call.numel}".encode()) | 1
        return Event(
            encoded=encoded,
            brief=brief,
            origin=origin,
            code=digest << SLOT_BITS | slot,
            slot=slot,
            least_difference=0
            if call.sends
            else DESCRIPTIONS,  # Equal splits still have to pair up.
            size_code=size_code,
            balance=balance,
            needs_more=call.call == "barrier" or brief is not encoded,
            kind=digest if balance is None else hash((digest, balance)),
        )

    def _origin_of_caller(self, site_key: object) -> Origin:
        thread = _own_thread()
        key = site_key, thread, site.key_of_stack()
        origin = self._origins.get(key)
        if origin is None:
            if len(self._origins) >= _MAX_ORIGINS:
                self._origins.clear()
            where = site.of_caller()
            path = site.path_of_caller()
            origin = Origin(
                where, where.text(), where.identity(), path, thread, sharding.is_at_work()
            )
            self._origins[key] = origin
            if thread is None or origin.is_ddps_own:
                self.may_have_ddp = True
        return origin

    def _start_generation(self, count: int) -> None:
        self._events.clear()
        self.by_key.clear()
        self._generation_bytes = 0
        self._generation_starts.append(count)
        if len(self._generation_starts) >= _GENERATIONS:
            before = self._forgotten
            self._forgotten = self._generation_starts.popleft()
            for number in range(max(before, count - RING) + 1, self._forgotten + 1):
                self.ring[number % RING] = None


def _own_thread() -> int | None:
    if frames.current_backward_pass() >= 0:
        return None
    thread = threading.get_ident()
    if thread == threading.main_thread().ident:
        return 0
    return thread
