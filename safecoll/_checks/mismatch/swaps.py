"""Notices two alike calls that a peer makes from the same lines in the other order."""

from __future__ import annotations

from typing import NamedTuple

from safecoll._checks.record import blocks
from safecoll._checks.record.events import Event
from safecoll._faults.site import Where

_MAX_DISTANCE = 16


class Swap(NamedTuple):
    """Two of this rank's collectives that a peer has made in the other order."""

    peer: int
    first: int
    second: int


class _Crossing(NamedTuple):
    """A call that met one from another line."""

    number: int
    ours: Event
    theirs: Where


class Swaps:
    """One group's. Whoever compares windows notes them, and the watchdog takes `found`."""

    def __init__(self) -> None:
        self.found: Swap | None = None
        self._latest: dict[int, _Crossing] = {}

    def note(self, peer: int, number: int, ours: Event, theirs: Where) -> None:
        """The peer's call agrees with ours, and is from another line."""
        before = self._latest.get(peer)
        self._latest[peer] = _Crossing(number, ours, theirs)
        if before is None or not 0 < number - before.number <= _MAX_DISTANCE:
            return
        is_crossed = before.theirs == ours.origin.text and theirs == before.ours.origin.text
        if is_crossed and before.ours.brief == ours.brief:
            self.found = self.found or Swap(peer, before.number, number)


def may_be_on_purpose(first: Event, second: Event) -> bool:
    """Ranks may take turns, with one line for the rank whose turn it is and one for the others."""
    ours = first.site.user
    theirs = second.site.user
    if not (ours and theirs) or first.fingerprint.call in ("barrier", "new_group"):
        return True
    branches = [{b for b in blocks.around([each]) if b.kind != "loop"} for each in (ours, theirs)]
    return branches[0] != branches[1] or blocks.line_of(ours) == blocks.line_of(theirs)
