"""What a rank's own threads may spend on comparing calls before they are sent."""

from __future__ import annotations

from safecoll._checks.exchange.pace import Pace

# Requests a second: of the whole job for each of the two uses, and of one rank at most.
_JOB_RATE = 600.0
_RANK_RATE = 20.0
# The requests that the whole job can save up for one use. A TCPStore serves them in about 5 s.
_JOB_BURST = 2**18
# A rank that has run out rests until it has this part of its burst again.
_RESUMING_PART = 1 / 8
# The part of its time that a rank may spend waiting for watchdogs, and the waits that it saves up.
_WAITING_SHARE = 0.01
_SAVED_WAITS = 3


class Requests:
    """A bucket of store requests that refills with time. A race between threads only miscounts."""

    def __init__(self, name: str, pace: Pace, burst: int, is_per_group: bool) -> None:
        self.name = name
        self._pace = pace
        self._is_per_group = is_per_group
        self._burst = max(min(burst, _JOB_BURST / pace.size), 8)
        self._level = self._burst
        self._filled_at = pace.wall_time
        # By the wall clock, so that peers can tell for how long not to wait for this rank.
        self.rests_until = 0.0

    @property
    def left(self) -> float:
        now = self._pace.wall_time
        self._level = min(self._level + max(now - self._filled_at, 0) * self._rate, self._burst)
        self._filled_at = now
        return self._level

    def spend(self, count: int) -> None:
        self._level -= count

    def is_resting(self) -> bool:
        if self._pace.wall_time < self.rests_until:
            return True
        left = self.left
        if left < 1:
            seconds = (self._burst * _RESUMING_PART - left) / self._rate
            self.rests_until = self._pace.wall_time + seconds
        return left < 1

    @property
    def _rate(self) -> float:
        shares = self._pace.size * (max(self._pace.groups, 1) if self._is_per_group else 1)
        return min(_JOB_RATE / shares, _RANK_RATE)


class WaitBudget:
    """A bucket of seconds, for waits that plain torch might not have had."""

    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self._spent = 0.0
        self._filled_at = pace.wall_time

    @property
    def seconds(self) -> float:
        """The longest that the next wait may take."""
        now = self._pace.wall_time
        longest = self._pace.answer_seconds + 1
        self._spent = max(self._spent - max(now - self._filled_at, 0) * _WAITING_SHARE, 0)
        self._filled_at = now
        return min(longest, _SAVED_WAITS * longest - self._spent)

    def spend(self, seconds: float) -> None:
        self._spent += seconds
