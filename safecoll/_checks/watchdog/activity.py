"""Whether this rank is running or waiting, and since when."""

from __future__ import annotations

import time


class Activity:
    """Whether this rank is running or waiting, and when it last made a call.

    The watchdog's thread updates it at every step. Its times are the watchdog's.
    """

    def __init__(self) -> None:
        self.state = "running"
        self.calls = 0
        # At how many steps there had been new calls, and the latest of those.
        self.busy_steps = 0
        self.called_at = 0.0
        # By the wall clock, which `safecoll status` shares: when the state began, or the last call.
        self.since = time.time()
        # Of its recent time, if that is being sampled.
        self.waiting_share: float | None = None

    def note_calls(self, now: float, calls: int) -> None:
        if calls != self.calls:
            self.busy_steps += 1
            self.called_at = now
            self.since = time.time()
        self.calls = calls

    def note_state(self, is_waiting: bool, is_a_first_look: bool) -> None:
        """A wait that the first look at the stacks finds has not just begun."""
        state = "waiting" if is_waiting else "running"
        if state != self.state and not is_a_first_look:
            self.since = time.time()
        self.state = state
