"""How often watchdogs use the job's store. Its load stays the same however large the job is."""

import time
import zlib

from safecoll._checks import times

# Requests a second from the whole job. A TCPStore serves about six times their sum.
_FOR_WINDOWS = 6400
_FOR_POLLS = 2048
# So many neighbours publish at one moment, and a large group takes turns in such blocks.
_BLOCK = 64
_FOR_PAUSES = 512


class Pace:
    """Says when it is this rank's turn to use the store.

    Turns are by the wall clock, which hosts share closely enough. A wrong clock only delays them.
    """

    def __init__(self, size: int, rank: int) -> None:
        self.size = size
        self._rank = rank
        self.groups = 0
        self._offset = time.time() - time.monotonic()
        self._before = self._now = -1.0
        self.poll_seconds = max(times.SHORTEST_PERIOD, size / _FOR_POLLS)
        self.window_seconds = times.SHORTEST_PERIOD

    @property
    def is_slowed(self) -> bool:
        return self.window_seconds > times.SHORTEST_PERIOD

    @property
    def answer_seconds(self) -> float:
        """A watchdog has published a call by this long after it was made."""
        return self.window_seconds + 1

    @property
    def publishes_at_a_pause(self) -> bool:
        """A small job's store can bear that too, and a waiting peer then hears sooner."""
        return self.size * self.groups <= _FOR_PAUSES

    @property
    def wall_time(self) -> float:
        """The time of the latest step by the wall clock."""
        if self._now >= 0:
            return self._now + self._offset
        return time.time()

    def advance(self, now: float, groups: int) -> None:
        """Start a step. `groups` says how many of this rank's groups span hosts."""
        self._before = self._now if self._now >= 0 else now
        self._now = now
        self.groups = groups
        self.window_seconds = max(times.SHORTEST_PERIOD, self.size * 2 * groups / _FOR_WINDOWS)

    def is_time_to_poll(self) -> bool:
        return self._has_come(self.poll_seconds, self._rank / self.size * self.poll_seconds)

    def turns(self, key: str, index: int, size: int) -> tuple[bool, bool]:
        """Whether to publish a group's window, and whether to read a neighbour's."""
        period = self.window_seconds
        phase = (zlib.crc32(key.encode()) / 2**32 + (index - index % _BLOCK) / size) * period
        return self._has_come(period, phase), self._has_come(period, phase + times.READING_LAG)

    def _has_come(self, period: float, phase: float) -> bool:
        shift = self._offset - phase
        return (self._now + shift) // period != (self._before + shift) // period
