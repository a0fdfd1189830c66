"""A detector's finding, and the pieces of its text. It stays short at any size."""

from __future__ import annotations

import itertools
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from torch.distributed import DistBackendError

from safecoll._checks.detectors.evidence import Call, Departure, Evidence, Witness
from safecoll._checks.record.events import Ranges, from_ranges, to_ranges
from safecoll._checks.record.fingerprint import Fingerprint
from safecoll._errors import DivergenceError, LostRankError, MismatchError, StallError

FORMAT = 1
MAX_WITNESSES = 64
_ERRORS: dict[str, type[RuntimeError]] = {
    "mismatch": MismatchError,
    "deadlock": MismatchError,
    "divergence": DivergenceError,
    "lost_rank": LostRankError,
    "stall": StallError,
}
_MAX_ROWS = 8
_MAX_RANGES = 6
_MAX_PROCESSES = 3
_PUBLIC_FIELDS = ("call", "dtype", "shape", "op", "root", "name")
_TO_USERS = ("_object", "_object_list")

Kind = Literal[
    "mismatch",
    "deadlock",
    "lost_rank",
    "stall",
    "divergence",
    "nan",
    "timeout",
    "failure",
    "unconfirmed",
    "uncounted",
]


class Report(NamedTuple):
    """Exceptions, log lines and files are views of this."""

    kind: Kind
    text: str
    ranks: Ranges
    suspects: tuple[int, ...] = ()
    # The groups that cannot go on. A report that is only a warning has none.
    keys: tuple[str, ...] = ()
    cause: str | None = None
    calls: tuple[tuple[Ranges, Call], ...] = ()
    number: int | None = None
    gone: tuple[Departure, ...] = ()
    # Under `fail_after`, the ranks that cannot end themselves.
    frozen: tuple[int, ...] = ()
    witnesses: tuple[tuple[int, str, Witness], ...] = ()
    id: str = ""
    # Of a mismatch: whether it was found before a rank sent its call.
    is_held_back: bool = False

    @property
    def is_fatal(self) -> bool:
        return bool(self.keys) or not (self.kind in ("stall", "nan") or self.is_about_the_checks)

    @property
    def is_about_the_checks(self) -> bool:
        return self.kind in ("unconfirmed", "uncounted")

    @property
    def label(self) -> str:
        kind = _ERRORS.get(self.kind) if self.is_fatal else None
        return f"safecoll.{kind.__name__}" if kind else "safecoll"

    def with_witnesses(self, evidence: Evidence) -> Report:
        """The suspects come first, and the text says where they run."""
        ranks = dict.fromkeys([*self.suspects, *sorted([*evidence.statements, *evidence.silent])])
        chosen = list(itertools.islice(ranks, MAX_WITNESSES))
        found = tuple((r, evidence.state_of(r), evidence.of(r).witness) for r in chosen)
        places = [
            f"rank {rank} is pid {witness.pid} on {witness.host}"
            for rank, _, witness in found[: min(len(self.suspects), _MAX_PROCESSES)]
            if witness.pid
        ]
        last = f"\nR{', '.join(places)[1:]}." if places else ""
        return self._replace(text=self.text + last, witnesses=found)

    def as_dict(self) -> dict[str, Any]:
        """The stored format, which docs/debugging.md describes. Later ones may only add to it."""
        ranks = [
            {"rank": rank, "host": host or None, "pid": pid or None, "state": state}
            | {"last_calls": list(last_calls), "stack": list(stack)}
            for rank, state, (host, pid, last_calls, stack) in sorted(self.witnesses)
        ]
        return {
            "format": FORMAT,
            "id": self.id,
            "kind": self.kind,
            "is_fatal": self.is_fatal,
            "suspects": list(self.suspects),
            "cause": self.cause,
            "text": self.text,
            "ranks": ranks,
        }

    def error(self) -> RuntimeError:
        error = _ERRORS.get(self.kind, DistBackendError)(self.text)
        if isinstance(error, MismatchError):
            calls: dict[int, dict[str, Any]] = {}
            for ranges, (call, site) in self.calls:
                known = {name: getattr(call, name) for name in _PUBLIC_FIELDS} | {"site": site}
                calls |= dict.fromkeys(from_ranges(ranges), known)
            error.calls, error.number = dict(sorted(calls.items())), self.number
            error.ranks = tuple(from_ranges(self.ranks))
        vars(error)["report"] = self.as_dict()
        return error


def new_id() -> str:
    return time.strftime("%Y%m%dT%H%M%SZ-", time.gmtime()) + secrets.token_hex(4)


def as_users_see_it(call: Fingerprint, members: Sequence[int]) -> Fingerprint:
    has_root = call.root is not None and 0 <= call.root < len(members)
    return call._replace(root=members[call.root or 0]) if has_root else call


def shown(call: object, site: str) -> tuple[str, str]:
    """A call on objects goes by its own name, and not by those of the calls that it makes."""
    line, _, inside = site.rpartition(", inside ")
    return (inside, line) if line and inside.endswith(_TO_USERS) else (str(call), site)


def name_ranks(ranks: Iterable[int]) -> str:
    ordered = sorted(ranks)
    ranges = [f"{a}" if a == b else f"{a}-{b}" for a, b in to_ranges(ordered)]
    more = f",... ({len(ordered)} ranks)" if len(ranges) > _MAX_RANGES else ""
    return f"rank{'s' * (len(ordered) > 1)} {','.join(ranges[:_MAX_RANGES])}{more}"


def minority_of(values: Mapping[int, Hashable]) -> tuple[int, ...]:
    """The ranks without the commonest value, or all of them if no one value is that."""
    (usual, count), *others = Counter(values.values()).most_common(2)
    is_clear = bool(others) and others[0][1] < count
    return tuple(sorted(rank for rank, value in values.items() if value != usual or not is_clear))


def table(cells: Mapping[int, tuple[str, ...]], first: Collection[int] = ()) -> list[str]:
    """Ranks that said the same share a row. Those in `first` lead, and then the minority."""
    alike, leading = defaultdict(list), set(first)
    for rank in sorted(cells):
        alike[cells[rank]].append(rank)
    groups = sorted(alike.items(), key=lambda g: (g[1][0] not in leading, len(g[1]), g[1][0]))
    hidden = [rank for _, ranks in groups[_MAX_ROWS - 1 : -1] for rank in ranks]
    rows = [(name_ranks(r), *said) for said, r in groups[:-1][: _MAX_ROWS - 1] + groups[-1:]]
    lines = ["  " + line for line in aligned(rows)]
    return [*lines, f"  and others on {name_ranks(hidden)}"] if hidden else lines


def aligned(rows: Sequence[Sequence[str]], *, is_headed: bool = False) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = [["-" * width for width in widths]] * is_headed
    return [
        "  ".join(map(str.ljust, row, widths)).rstrip() for row in (*rows[:1], *rule, *rows[1:])
    ]


def section(heading: str, cells: Mapping[int, tuple[str, ...]]) -> list[str]:
    return [heading, *table(cells)] if cells else []
