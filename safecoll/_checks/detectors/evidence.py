"""What ranks say of themselves. All of it is plain data, which travels as JSON."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from safecoll._checks.record.fingerprint import Fingerprint

# Global ranks in their order, as the first and last of each run.
Ranges = list[tuple[int, int]]


def to_ranges(ranks: Iterable[int]) -> Ranges:
    runs = itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])
    return [(run[0][1], run[-1][1]) for run in (list(pairs) for _, pairs in runs)]


def from_ranges(ranges: Ranges) -> list[int]:
    return [rank for first, last in ranges for rank in range(first, last + 1)]


class Call(NamedTuple):
    fingerprint: Fingerprint
    site: str


class Dispute(NamedTuple):
    """One rank's claim that another's call differs from its own."""

    key: str
    title: str
    members: Ranges
    number: int
    accuser: int
    accused: int
    calls: dict[int, Call]
    is_certain: bool
    last_agreed: str | None


class Wait(NamedTuple):
    """A rank's latest call on a group, which a peer may not have reached."""

    key: str
    title: str
    members: Ranges
    number: int
    call: str
    site: str
    is_ahead: bool
    is_blocked: bool


class Statement(NamedTuple):
    """A rank's answer to an inquiry."""

    rank: int
    where: str
    refusal: str | None
    counts: dict[str, int]
    # In a dispute:
    call: Fingerprint | None = None
    may_have_replayed: bool = False
    # In a stall:
    is_blocked: bool = False
    waits: tuple[Wait, ...] = ()
    transfer: tuple[str, Ranges] | None = None

    def state(self) -> str:
        refusal = f", having refused its arguments: {self.refusal}" if self.refusal else ""
        return f"is at {self.where}{refusal}"


class Silence(NamedTuple):
    """Why a rank gave no statement, and its disputed call if the board shows that."""

    reason: str
    call: Call | None = None


ENDED = "has ended"
UNCHECKED = "does not run safecoll's checks"
