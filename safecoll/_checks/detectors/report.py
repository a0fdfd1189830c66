"""A detector's finding, and the pieces of its text. It stays short at any size."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from torch.distributed import DistBackendError

from safecoll._checks.detectors.evidence import Call, Ranges, from_ranges, to_ranges
from safecoll._checks.record.fingerprint import Fingerprint
from safecoll._errors import MismatchError

FAULTS = {"mismatch": "safecoll.MismatchError", "timeout": "safecoll", "failure": "safecoll"}
_MAX_ROWS = 8
_MAX_RANGES = 6
_PUBLIC_FIELDS = ("call", "dtype", "shape", "op", "root", "name")


class Report(NamedTuple):
    """Exceptions and log lines are views of this. The kinds in `FAULTS` stop a group."""

    kind: Literal["mismatch", "timeout", "failure", "unconfirmed", "uncounted", "stall"]
    text: str
    ranks: Ranges
    calls: tuple[tuple[Ranges, Call], ...] = ()
    number: int | None = None

    def error(self) -> RuntimeError:
        if self.kind != "mismatch":
            return DistBackendError(self.text)
        calls: dict[int, dict[str, Any]] = {}
        for ranges, (call, site) in self.calls:
            known = {name: getattr(call, name) for name in _PUBLIC_FIELDS} | {"site": site}
            calls |= dict.fromkeys(from_ranges(ranges), known)
        ranks = tuple(from_ranges(self.ranks))
        return MismatchError(self.text, dict(sorted(calls.items())), self.number, ranks)


def as_users_see_it(call: Fingerprint, members: Sequence[int]) -> Fingerprint:
    has_root = call.root is not None and 0 <= call.root < len(members)
    return call._replace(root=members[call.root or 0]) if has_root else call


def name_ranks(ranks: Sequence[int]) -> str:
    ranges = [f"{a}" if a == b else f"{a}-{b}" for a, b in to_ranges(sorted(ranks))]
    more = f",... ({len(ranks)} ranks)" if len(ranges) > _MAX_RANGES else ""
    return f"rank{'s' * (len(ranks) > 1)} {','.join(ranges[:_MAX_RANGES])}{more}"


def grouped(cells: Mapping[int, tuple[str, ...]]) -> list[tuple[tuple[str, ...], list[int]]]:
    """Ranks that said the same, the minority first."""
    groups = defaultdict(list)
    for rank in sorted(cells):
        groups[cells[rank]].append(rank)
    return sorted(groups.items(), key=lambda group: (len(group[1]), group[1][0]))


def table(cells: Mapping[int, tuple[str, ...]]) -> list[str]:
    groups, hidden = grouped(cells), []
    if len(groups) > _MAX_ROWS:
        hidden = [rank for _, ranks in groups[_MAX_ROWS - 1 : -1] for rank in ranks]
        groups = [*groups[: _MAX_ROWS - 1], groups[-1]]
    rows = [(name_ranks(ranks), *said) for said, ranks in groups]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return [*lines, f"  and others on {name_ranks(hidden)}"] if hidden else lines
