"""When this rank's long waits call for an inquiry: at first, again, and not at every tick."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from safecoll._checks.detectors.evidence import Wait
from safecoll._checks.monitor.messages import Verdict
from safecoll._config import settings
from safecoll._errors import say


class _Reported(NamedTuple):
    waits: Collection[object]
    since: float


class Stalls:
    def __init__(self) -> None:
        # The waits that an inquiry has looked into.
        self._covered: set[object] = set()
        self._fatal_ones: set[object] = set()
        self._interval = self._quiet_until = 0.0
        self._look_again_at = math.inf
        self._reported: _Reported | None = None
        # Every wait of this rank's at the latest warning, however short it was then.
        self._warned: set[object] = set()

    def due(self, now: float, long_waits: Mapping[object, Wait]) -> bool | None:
        """Whether an inquiry may warn, or None if none is due."""
        if (reported := self._reported) and not any(wait in long_waits for wait in reported.waits):
            self._reported = None
            say(f"the stall has ended, after {now - reported.since:.0f} s.")
        if not long_waits:
            return None
        if not self._warned & long_waits.keys():
            self._interval = self._quiet_until = 0.0
        if now >= self._quiet_until:
            return True
        is_new = long_waits.keys() - self._covered or _fatal(long_waits) - self._fatal_ones
        return False if is_new or now >= self._look_again_at else None

    def note_verdict(
        self,
        now: float,
        waits: Mapping[object, Wait],
        long_waits: Mapping[object, Wait],
        verdict: Verdict,
        may_warn: bool,
        is_author: bool,
    ) -> None:
        """`waits` are all that this rank had when it gave its statement, and `long_waits` some."""
        self._covered, self._fatal_ones = set(long_waits), _fatal(long_waits)
        self._look_again_at = now + verdict.again_in if is_author and verdict.again_in else math.inf
        if may_warn:
            before = self._interval if self._warned & waits.keys() else 0
            self._interval = 2 * (before or settings.patience)
            self._quiet_until = now + self._interval
            self._warned = set(waits if verdict.report else long_waits)
        if verdict.report:
            self._reported = None
            if is_author and long_waits and not verdict.report.is_fatal:
                oldest = max(wait.seconds for wait in long_waits.values())
                self._reported = _Reported(set(long_waits), now - oldest)


def _fatal(waits: Mapping[object, Wait]) -> set[object]:
    return {identity for identity, wait in waits.items() if wait.seconds >= settings.fail_after}
