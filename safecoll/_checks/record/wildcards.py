"""Receives from any rank, whose senders are known only once they have ended."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from safecoll._checks.record.events import Event
from safecoll._torch import observing


@dataclass(slots=True, eq=False)
class Wildcard:
    """A receive from any rank."""

    event: Event
    tag: int
    # Set once it is posted.
    work: Any = None


class Ended(NamedTuple):
    """One whose sender, a group rank, is now known."""

    wildcard: Wildcard
    sender: int


class Wildcards(list[Wildcard]):
    """One group's that have yet to be paired, the oldest first.

    While one is here, the order of the receives with its tag is not known. They can be paired only
    if all of them are alike.
    """

    def with_tag(self, tag: int) -> list[Wildcard]:
        return [each for each in self.copy() if each.tag == tag]

    def drop(self, tag: int) -> None:
        self[:] = [each for each in self.copy() if each.tag != tag]

    def take_ended(self) -> Ended | None:
        for each in self.copy():
            if each.work and each.work.is_completed():
                try:
                    self.remove(each)
                    return Ended(each, observing.sender_of(each.work))
                except (ValueError, RuntimeError):  # Another thread has taken it, or it failed.
                    continue
        return None
