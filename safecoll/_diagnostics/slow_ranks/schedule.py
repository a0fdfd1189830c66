"""When a rank asks who is slow, and whom.

It has reason to if it waits a lot, or if a peer that does waits much more than it. The second is
how a slow rank finds itself in a job so large that only a *panel* of its ranks can be asked.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

from safecoll._checks.watchdog.monitor import Monitor
from safecoll._diagnostics.slow_ranks import detector, timing
from safecoll._diagnostics.slow_ranks.detector import Shares
from safecoll._diagnostics.slow_ranks.sampler import Sampler, Slice
from safecoll._faults.report import MAX_DESCRIBED_RANKS

# In windows. A slow network looks like uneven work until it is looked into.
_LONGEST_QUIET_IF_ALL_WAIT = 16

# So many ranks a second look for a slow one among them, with a few store requests each.
_RANKS_A_SECOND = 48
_chance = random.Random()


@dataclass
class _Reason:
    """A reason for this rank to ask who is slow, ever less often if nothing comes of it."""

    holds: bool = False
    quiet_until: float = 0.0
    pause: float = 0.0

    def note(self, holds: bool, not_before: float) -> None:
        if holds and not self.holds:
            self.pause = 0.0
            self.quiet_until = not_before
        self.holds = holds

    def is_due(self, now: float) -> bool:
        return self.holds and now >= self.quiet_until

    def put_off(self, now: float, shortest: float, longest: float) -> None:
        self.pause = max(min(2 * self.pause, longest), shortest)
        self.quiet_until = now + self.pause


class Schedule:
    """Decides when this rank asks who is slow, and which ranks it asks."""

    def __init__(self, monitor: Monitor, sampler: Sampler) -> None:
        self._monitor = monitor
        self._sampler = sampler
        self._is_large = monitor.channel.size > MAX_DESCRIBED_RANKS
        self._turn_seconds = monitor.channel.size / _RANKS_A_SECOND
        self._period = max(sampler.slice_seconds, self._turn_seconds)
        # A slow rank gets one, where the panel of a rank that waits for it may leave it out.
        self._head_start = 3 * self._period if self._is_large else 0.0
        self._waits_a_lot = _Reason()
        self._holds_up_a_peer = _Reason()
        self._seen: Slice | None = None
        self._next_comparison = 0.0
        self._next_post = 0.0
        self._has_posted = False
        # No rank asks before the first. The second is when this one has to.
        self._quiet_until = 0.0
        self._asks_at = math.inf

    def is_due(self, now: float) -> bool:
        has_reason = self._waits_a_lot.is_due(now) or self._holds_up_a_peer.is_due(now)
        return now >= self._asks_at or (has_reason and now >= self._quiet_until)

    def panel(self, suspects: Sequence[int]) -> tuple[int, ...]:
        """Choose the ranks to ask. An empty panel stands for all ranks."""
        if not self._is_large:
            return ()
        monitor = self._monitor
        near = [monitor.rank, *suspects, *monitor.channel.shm.peers][: MAX_DESCRIBED_RANKS // 3]
        peers = self._some_peers(MAX_DESCRIBED_RANKS // 2)
        return tuple(dict.fromkeys(near + peers))[:MAX_DESCRIBED_RANKS]

    # After an inquiry

    def ask_again(self, at: float, asker: int, others_after: float = 0.0) -> None:
        """Every rank is told the same."""
        self._quiet_until = at + others_after
        self._asks_at = at if asker == self._monitor.rank else math.inf

    def rest(self, now: float, was_asked: bool, follower: int | None) -> None:
        """Put off the next inquiry. After a warning, `follower` asks now and then if it holds."""
        window = self._sampler.window
        if follower is None:
            self._quiet_until = now + self._period
            self._asks_at = math.inf
        else:
            self.ask_again(now + max(window / 2, self._period), follower)
        longest = _LONGEST_QUIET_IF_ALL_WAIT * window
        self._waits_a_lot.put_off(now + self._head_start, self._period, longest)
        if was_asked:
            self._holds_up_a_peer.put_off(now, self._period, window)

    # After a slice

    def look(self, now: float) -> None:
        slices = self._sampler.slices.copy()
        if not slices or slices[-1] is self._seen:
            return
        self._seen = slices[-1]
        own = timing.shares_of(slices)
        waits_a_lot = own is not None and detector.is_lasting(own.waiting)
        self._waits_a_lot.note(waits_a_lot, now + self._head_start)
        if now >= self._next_post and (waits_a_lot or self._has_posted):
            self._next_post = now + self._pause()
            self._post(own if waits_a_lot else None)
        if now >= self._next_comparison:
            self._next_comparison = now + self._pause()
            self._holds_up_a_peer.note(own is not None and self._leads_a_peer(own), now)

    def _pause(self) -> float:
        """Return the pause between two requests. Chance spreads those of a large job."""
        return self._turn_seconds * _chance.uniform(0.5, 1.5)

    def _post(self, own: Shares | None) -> None:
        key = f"waiting/{self._monitor.rank}"
        if own:
            self._monitor.channel.put(key, own)
        else:
            self._monitor.channel.delete(key)
        self._has_posted = own is not None

    def _leads_a_peer(self, own: Shares) -> bool:
        peers = [rank for rank in self._some_peers(2) if rank != self._monitor.rank]
        theirs = self._monitor.channel.get(Shares, f"waiting/{peers[0]}") if peers else None
        return theirs is not None and detector.is_lasting(detector.leads_of(own, theirs))

    def _some_peers(self, count: int) -> list[int]:
        """Pick `count` ranks at random from each group of alike ranks, the largest group first."""
        groups = timing.groups_of_alike_ranks(self._monitor, self._sampler.slices.copy())
        members = sorted((each.members for each in groups.values()), key=len, reverse=True)
        return [rank for each in members for rank in _chance.sample(each, min(count, len(each)))]
