"""The one budget of time for which the checks may hold up the program: 9 s, and then 1%."""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

from safecoll._checks import times
from safecoll._checks.exchange.pace import Pace
from safecoll._checks.exchange.store import JobStore

Use: TypeAlias = Literal["new calls", "barriers", "last calls"]

_SAVED_SECONDS = 9.0
_SHARE = 0.01
# Neither new calls nor waits for a peer may use this last part, so that barriers stay compared.
_RESERVE = 3.0
# A request takes a TCPStore's server this long. Every rank makes the same requests, so each is
# charged at least the time that all of them take. That keeps a large job's store idle.
_SECONDS_PER_REQUEST = 18e-6
# A rest ends at a multiple of this by the wall clock. Ranks that were held up at different times
# would each delay the whole job.
_ROUND = 60.0


def longest_hold(timeout: float) -> float:
    """Return how long a call may be held. Peers use up the group's `timeout` meanwhile."""
    return min(times.LONGEST_HOLD, timeout / 4)


@dataclass
class Hold:
    """One stretch of time for which a thread of the program is held up."""

    # For how long it may wait for a peer.
    patience: float
    # The time that it has slept until a late peer arrived, and would have been blocked anyway.
    free_seconds: float = 0.0


class Budget:
    """The seconds for which one rank may still be held up. A race of threads only miscounts."""

    def __init__(self, pace: Pace, store: JobStore) -> None:
        self._pace = pace
        self._store = store
        self._price = pace.size * _SECONDS_PER_REQUEST
        self._seconds = _SAVED_SECONDS
        self._filled_at = pace.wall_time
        self._paused_until: dict[str, float] = {}

    @property
    def left(self) -> float:
        now = self._pace.wall_time
        earned = max(now - self._filled_at, 0) * _SHARE
        self._seconds = min(self._seconds + earned, _SAVED_SECONDS)
        self._filled_at = now
        return self._seconds

    @property
    def paused_until(self) -> dict[str, float]:
        """For each use that has run out of budget, when it resumes by the wall clock."""
        now = self._pace.wall_time
        return {use: until for use, until in self._paused_until.copy().items() if until > now}

    def spend(self, seconds: float) -> None:
        self._seconds = self.left - seconds

    def can_afford(self, requests: int) -> bool:
        return requests * self._price < (self.left - _RESERVE) / 4

    def is_paused(self, use: Use) -> bool:
        now = self._pace.wall_time
        if now < self._paused_until.get(use, 0):
            return True
        shortfall = (_RESERVE if use == "new calls" else 0) + self._price - self.left
        if shortfall > 0:
            self._paused_until[use] = math.ceil((now + shortfall / _SHARE) / _ROUND) * _ROUND
        return shortfall > 0

    @contextlib.contextmanager
    def hold(self, timeout: float) -> Iterator[Hold]:
        """Charge the time of the block, and cut its store requests short when that is up."""
        left = self.left
        seconds = min(longest_hold(timeout), max(left, times.SHORTEST_HOLD))
        hold = Hold(patience=min(seconds, left - _RESERVE))
        start = time.monotonic()
        with self._store.until(start + seconds) as limit:
            try:
                yield hold
            finally:
                taken = time.monotonic() - start - hold.free_seconds
                self.spend(max(taken, limit.requests * self._price))
