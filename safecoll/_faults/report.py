"""A finding. Exceptions, log lines and saved files are views of it."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from safecoll._faults.errors import (
    DistBackendError,
    DivergenceError,
    LostRankError,
    MismatchError,
    StallError,
)
from safecoll._faults.ranges import Ranges, from_ranges
from safecoll._faults.saved import FORMAT, RankDict, ReportDict

MAX_DESCRIBED_RANKS = 64
# The key that stands for all groups at once.
EVERY_GROUP = "*"

_ERRORS: dict[str, type[RuntimeError]] = {
    "mismatch": MismatchError,
    "deadlock": MismatchError,
    "divergence": DivergenceError,
    "lost_rank": LostRankError,
    "stall": StallError,
}
_MAX_PROCESSES = 3


class RankInfo(NamedTuple):
    """Where a rank runs, and what it did last."""

    host: str = ""
    pid: int = 0
    last_calls: tuple[str, ...] = ()
    stack: tuple[str, ...] = ()


class RankEntry(NamedTuple):
    """One rank, as a report describes it."""

    rank: int
    state: str
    info: RankInfo

    def as_dict(self) -> RankDict:
        return {
            "rank": self.rank,
            "host": self.info.host or None,
            "pid": self.info.pid or None,
            "state": self.state,
            "last_calls": list(self.info.last_calls),
            "stack": list(self.info.stack),
        }


class CallEntry(NamedTuple):
    """The call that some ranks made. The other fields are the keys of `MismatchError.calls`."""

    ranks: Ranges
    call: str
    dtype: str | None
    shape: tuple[int, ...] | None
    op: str | None
    root: int | None
    name: str | None
    site: str


class Report(NamedTuple):
    """What was found. It never changes, and travels between ranks as JSON."""

    kind: str
    text: str
    ranks: Ranges
    suspects: tuple[int, ...] = ()
    # False for a warning.
    is_fatal: bool = False
    # The groups that cannot go on.
    keys: tuple[str, ...] = ()
    cause: str | None = None
    calls: tuple[CallEntry, ...] = ()
    number: int | None = None
    # Under `fail_after`, the ranks that cannot end themselves.
    frozen: tuple[int, ...] = ()
    entries: tuple[RankEntry, ...] = ()
    id: str = ""
    # Of a mismatch: whether it was found before a rank sent its call.
    is_held_back: bool = False
    # The summary of an earlier fault, if this one only follows from that.
    earlier_fault: str | None = None

    @property
    def summary(self) -> str:
        return self.earlier_fault or self.text.partition("\n")[0]

    @property
    def label(self) -> str:
        if self.is_fatal and self.kind in _ERRORS:
            return f"safecoll.{_ERRORS[self.kind].__name__}"
        return "safecoll"

    def with_ranks(self, ranks: Iterable[int], describe: Callable[[int], RankEntry]) -> Report:
        """The suspects come first, and the text says where they run."""
        chosen = list(dict.fromkeys([*self.suspects, *sorted(ranks)]))[:MAX_DESCRIBED_RANKS]
        entries = tuple(map(describe, chosen))
        places = [
            f"{each.rank} is pid {each.info.pid} on {each.info.host}"
            for each in entries[: min(len(self.suspects), _MAX_PROCESSES)]
            if each.info.pid
        ]
        text = self.text
        if places:
            text += f"\nRank {', rank '.join(places)}."
        return self._replace(text=text, entries=entries)

    def as_dict(self) -> ReportDict:
        return {
            "format": FORMAT,
            "id": self.id,
            "kind": self.kind,
            "is_fatal": self.is_fatal,
            "suspects": list(self.suspects),
            "cause": self.cause,
            "text": self.text,
            "ranks": [entry.as_dict() for entry in sorted(self.entries)],
        }

    def error(self) -> RuntimeError:
        error = _ERRORS.get(self.kind, DistBackendError)(self.text)
        if isinstance(error, MismatchError):
            error.calls = self._calls_by_rank()
            error.number = self.number
            error.ranks = tuple(from_ranges(self.ranks))
        vars(error)["report"] = self.as_dict()
        return error

    def _calls_by_rank(self) -> dict[int, dict[str, Any]]:
        calls: dict[int, dict[str, Any]] = {}
        for entry in self.calls:
            fields = entry._asdict()
            calls |= dict.fromkeys(from_ranges(fields.pop("ranks")), fields)
        return dict(sorted(calls.items()))


def new_id() -> str:
    return id_from(time.time(), secrets.token_hex(4))


def id_from(moment: float, letters: str) -> str:
    return time.strftime("%Y%m%dT%H%M%SZ-", time.gmtime(moment)) + letters
