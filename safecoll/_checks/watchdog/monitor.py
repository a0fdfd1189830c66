"""What the watchdog knows, which it hands to each check."""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from safecoll._checks import times
from safecoll._checks.exchange.channel import Channel
from safecoll._checks.exchange.evidence import Counts, Evidence, Inquiry, Verdict, Wait
from safecoll._checks.exchange.pace import Pace
from safecoll._checks.watchdog.departures import Departures
from safecoll._checks.watchdog.inbox import Refusal, Request
from safecoll._checks.watchdog.registry import Registry
from safecoll._checks.watchdog.verdicts import Verdicts
from safecoll._checks.watchdog.waits import Waits
from safecoll._faults.report import MAX_DESCRIBED_RANKS

_M = TypeVar("_M")
_TALKATIVE_RANKS = 8


class Tick(NamedTuple):
    """What is due in the watchdog's current step."""

    may_use_the_store: bool = False
    # Whether it is this rank's turn to poll the store for inquiries.
    is_time_to_poll: bool = False
    # Whether everything is due at once, because the rank is leaving.
    is_hurried: bool = False


class Outcome(NamedTuple):
    """An inquiry that has ended."""

    inquiry: Inquiry
    verdict: Verdict
    began_at: float
    ended_at: float
    # Only the rank that judged it has this, and only until its check has seen it.
    evidence: Evidence | None = None


class Activity:
    """Whether this rank is running or waiting, and when it last made a call."""

    def __init__(self) -> None:
        self.state = "running"
        self.calls = 0
        # At how many steps there had been new calls, and the time of the latest of those.
        self.busy_steps = 0
        self.called_at = 0.0
        # By the wall clock, which `safecoll status` shares: when the state began, or the last call.
        self.since = time.time()
        # The part of its recent time that it has waited, if anything measures that.
        self.waiting_share: float | None = None

    def note_calls(self, now: float, calls: int) -> None:
        if calls != self.calls:
            self.busy_steps += 1
            self.called_at = now
            self.since = time.time()
        self.calls = calls

    def note_state(self, is_waiting: bool, is_a_first_look: bool) -> None:
        state = "waiting" if is_waiting else "running"
        # A wait that the first look at the stacks finds has not just begun.
        if state != self.state and not is_a_first_look:
            self.since = time.time()
        self.state = state


class Monitor:
    """The state that all checks share.

    Only the watchdog's thread changes it, apart from `channel` and `registry`, which are shared.
    Other threads may read `pace`, `departures.has_left` and `verdicts`.
    """

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.registry = Registry(channel)
        self.rank = channel.shm.rank
        self.everyone = [(0, channel.size - 1)]
        # In a large job only a few ranks put all that they know into every snapshot.
        self.says_all = channel.size <= MAX_DESCRIBED_RANKS or self.rank < _TALKATIVE_RANKS
        self.now = 0.0
        self.tick = Tick()
        # Whether the rank is comparing its last calls, and saying how it has ended.
        self.is_leaving = False
        self.pace = Pace(channel.size, self.rank)
        self.departures = Departures(channel)
        self.waits = Waits()
        self.activity = Activity()
        self.verdicts = Verdicts(channel.shm, self.registry)
        # What callers and checks want a verdict on, the oldest first.
        self.requests: list[Request] = []
        # The latest inquiry on each topic.
        self.outcomes: dict[str, Outcome] = {}
        self.refusal: Refusal | None = None
        # Those of destroyed groups, about which a peer may still ask.
        self.retired_counts = Counts({}, {}, (), is_complete=True)
        self._memories: dict[type, Any] = {}

    def memory(self, kind: type[_M]) -> _M:
        """Return the one object of this class, in which a check keeps its state between steps."""
        if kind not in self._memories:
            self._memories[kind] = kind()
        memory: _M = self._memories[kind]
        return memory

    def real_waits(self, waits: Mapping[object, Wait]) -> dict[object, Wait]:
        """Leave out the waits that are known to be for nobody."""
        return {identity: wait for identity, wait in waits.items() if self._is_real(wait)}

    def _is_real(self, wait: Wait) -> bool:
        if wait.kind == "call" or (wait.kind == "unseen" and wait.awaited_calls):
            return True
        if wait.is_behind or (wait.kind == "device" and self.waits.positions):
            return True
        if not wait.awaited_calls or wait.seconds < self.pace.window_seconds + times.COUNT_LAG:
            return False
        group = self.registry.get(wait.awaited_calls[0].key)
        return group is not None and group.is_ahead()
