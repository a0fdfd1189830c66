"""Samples what this rank is doing, on a thread of its own."""

import collections
import math
import os
import random
import threading
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from safecoll._checks import times
from safecoll._checks.watchdog.monitor import Monitor
from safecoll._diagnostics.slow_ranks.detector import SLICES, SLICES_IN_A_WINDOW, Spot
from safecoll._diagnostics.slow_ranks.occupation import CollectorClock, Occupation, StackReader
from safecoll._diagnostics.slow_ranks.wait_timer import WaitTimer
from safecoll._faults.site import Site
from safecoll._faults.threads import OwnThread

# The sampler never looks more often than this, which takes about a hundredth of a core.
CLOSE_LOOK_TICK = 0.004
# It does that for at most so long, to compare single calls.
CLOSE_LOOK = 30.0
# With a `slow_after` up to this it always does, since rarer looks would hardly be cheaper.
SHORT_WINDOW = 8.0
# If a look is later than this although the process used no CPU, the process was suspended.
LATE_LOOK = 0.05

# That puts a window's share within about 0.03.
_SAMPLES_IN_A_SLICE = 128
# Enough of a group's p2p calls to show a stage's neighbours.
_LATEST_P2P = 32

_jitter = random.Random()


@dataclass
class Slice:
    """The samples of one stretch of time, in seconds."""

    doing: collections.defaultdict[str, float] = field(
        default_factory=lambda: collections.defaultdict(float)
    )
    held: float = 0.0
    on_the_gpu: float = 0.0
    collecting: float = 0.0
    spots: collections.defaultdict[Spot, float] = field(
        default_factory=lambda: collections.defaultdict(float)
    )
    # The keys of the groups that made collectives, and the ranks with which it made p2p calls.
    groups: set[str] = field(default_factory=set)
    partners: set[int] = field(default_factory=set)

    @property
    def seconds(self) -> float:
        return sum(self.doing.values())


class CloseSample(NamedTuple):
    """One sample of a series that is frequent enough to time single calls."""

    key: str
    number: int
    seconds: float
    is_waiting: bool


class Sampler:
    """Samples what this rank is doing, and adds that up in slices of time.

    Its thread writes it. The watchdog's reads what is finished, and asks for close looks.
    """

    def __init__(self, monitor: Monitor, window: float, timer: WaitTimer) -> None:
        self.window = window
        self.slice_seconds = max(window / SLICES_IN_A_WINDOW, times.BUSY_TICK)
        self.is_always_close = window <= SHORT_WINDOW
        self.close_look_seconds = min(window / 2, CLOSE_LOOK)
        self.slices: collections.deque[Slice] = collections.deque(maxlen=SLICES)
        kept_seconds = window if self.is_always_close else self.close_look_seconds
        most = math.ceil(kept_seconds / CLOSE_LOOK_TICK)
        self.close_samples: collections.deque[CloseSample] = collections.deque(maxlen=most)
        # Over about the last window, whether the waits are meant or not.
        self.waiting_share: float | None = None
        self._monitor = monitor
        self._reader = StackReader(monitor.registry, monitor.channel.shm, timer)
        self._tick = min(self.slice_seconds / _SAMPLES_IN_A_SLICE, times.SHORTEST_PERIOD)
        self._close_until = -math.inf
        self._sampled = 0.0
        # By key, the collectives and the p2p calls that each group had made a slice ago.
        self._counts: dict[str, tuple[int, int]] = {}
        self._stopped = threading.Event()
        self._thread = OwnThread("sampler", self._run)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join(times.TICK)

    def look_closely(self) -> None:
        self.close_samples.clear()
        self._close_until = time.monotonic() + self.close_look_seconds

    def _run(self) -> None:
        collector = CollectorClock()
        try:
            while not self._stopped.is_set():
                try:
                    self._sample_a_slice(collector)
                except Exception as error:
                    message = "the search for slow ranks met an error, and carries on."
                    self._monitor.channel.warnings.once("sampler", message, repr(error))
        finally:
            collector.close()

    def _sample_a_slice(self, collector: CollectorClock) -> None:
        current = Slice()
        collected = collector.seconds
        now = time.monotonic()
        used = time.process_time()
        end = now + self.slice_seconds
        while now < end:
            is_close = self.is_always_close or now < self._close_until
            tick = CLOSE_LOOK_TICK if is_close else self._tick
            # An even rhythm could fall in with the job's steps.
            pause = min(tick * _jitter.uniform(0.5, 1.5), end - now)
            if self._stopped.wait(pause):
                return
            found = self._reader.look()
            before = now
            used_before = used
            now = time.monotonic()
            used = time.process_time()
            # A thread that holds the GIL delays a look, and is then found where it did so.
            seconds = min(now - before, pause + LATE_LOOK + used - used_before)
            if found:
                self._add(current, found, seconds, is_close)
        current.collecting = collector.seconds - collected
        self._note_groups(current)
        self.slices.append(current)

    def _add(self, current: Slice, found: Occupation, seconds: float, is_close: bool) -> None:
        current.doing[found.doing] += seconds
        current.held += seconds * found.is_held
        current.on_the_gpu += seconds * found.is_on_the_gpu
        if found.site:
            current.spots[_spot_of(found.site, found.is_loading)] += seconds
        if is_close and found.call:
            is_waiting = found.doing == "waiting"
            self.close_samples.append(
                CloseSample(found.call.key, found.call.number, seconds, is_waiting)
            )
        self._sampled = min(self._sampled + seconds, self.window)
        share = self.waiting_share or 0.0
        change = (found.doing in ("waiting", "meant")) - share
        self.waiting_share = share + change * min(seconds / self._sampled, 1)

    def _note_groups(self, current: Slice) -> None:
        before = self._counts
        self._counts = {}
        for call_log in self._monitor.registry.call_logs:
            p2p_log = call_log.p2p_log
            count = call_log.count
            total = p2p_log.total if p2p_log else 0
            count_before, total_before = before.get(call_log.key, (0, 0))
            self._counts[call_log.key] = count, total
            is_shared = len(call_log.members) > 1 and not call_log.traits.has_optional_calls
            if count != count_before and is_shared:
                current.groups.add(call_log.key)
            if p2p_log and total != total_before:
                peers = {each.peer for each in p2p_log.last(_LATEST_P2P)}
                current.partners |= {call_log.members[each] for each in peers if each is not None}


def _spot_of(where: Site, is_loading: bool) -> Spot:
    place = where.user or where.package
    if place is None:
        return Spot("", "", "", is_loading)
    function = f"{os.path.basename(place.code.co_filename)} {place.code.co_name}"
    return Spot(function, str(place), where.text().line, is_loading)
