"""Turns what ranks said into the text of a mismatch or a stall. It stays short at any size."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from safecoll._checks.fingerprint import Fingerprint, difference

ENDED = "has ended"
UNCHECKED = "does not run safecoll's checks"
_MAX_ROWS = 8
_MAX_RANGES = 6

_CAUSES = {
    "barrier": (
        "{odd} left the training loop early (fewer batches, or a stop decided on one rank).",
        "safecoll.in_lockstep(loader), or safecoll.any_rank(should_stop).",
    ),
    "call": (
        "{odd} took another branch, or skipped or added a collective before this one.",
        "look for a collective under a condition that differs by rank, such as `if rank == 0`.",
    ),
    "name": (
        "{odd} skipped a barrier or passed an extra one.",
        "look for a barrier under a condition that differs by rank.",
    ),
    "dtype": (
        "the tensor's dtype depends on the rank's data, as with torch.tensor(0) and "
        "torch.tensor(0.5).",
        "give the dtype explicitly where the tensor is made.",
    ),
    "shape": (
        "the tensor's shape depends on the rank's data, or ranks visit tensors in another order.",
        "safecoll.functional.all_gather_cat for uneven lengths; sort keys before a loop.",
    ),
    "op": ("ranks pass different reduce ops.", "pass the same op on every rank."),
    "root": (
        "ranks name different roots.",
        "pass the same global rank as src or dst on every rank, not the caller's own.",
    ),
    "nccl_is_direct": (
        'the setting nccl is "direct" on only some ranks.',
        "give every rank the same SAFECOLL_NCCL, or call configure(nccl=) on all at one point.",
    ),
    "sends": (
        "what one rank sends to a peer is not what that peer expects from it.",
        "exchange the split sizes first, with an even all_to_all_single.",
    ),
}
_CAUSES["numel"] = _CAUSES["uneven"] = _CAUSES["shape"]


def to_ranges(ranks: Iterable[int]) -> list[list[int]]:
    runs = itertools.groupby(enumerate(sorted(ranks)), lambda pair: pair[1] - pair[0])
    return [[run[0][1], run[-1][1]] for run in (list(pairs) for _, pairs in runs)]


def from_ranges(ranges: Iterable[Sequence[int]]) -> list[int]:
    return [rank for first, last in ranges for rank in range(first, last + 1)]


def name_ranks(ranks: Sequence[int]) -> str:
    ranges = [f"{a}" if a == b else f"{a}-{b}" for a, b in to_ranges(ranks)]
    more = f",... ({len(ranks)} ranks)" if len(ranges) > _MAX_RANGES else ""
    return f"rank{'s' * (len(ranks) > 1)} {','.join(ranges[:_MAX_RANGES])}{more}"


def _grouped(cells: Mapping[int, tuple[str, ...]]) -> list[tuple[tuple[str, ...], list[int]]]:
    """Ranks that said the same, the minority first."""
    groups = defaultdict(list)
    for rank in sorted(cells):
        groups[cells[rank]].append(rank)
    return sorted(groups.items(), key=lambda group: (len(group[1]), group[1][0]))


def table(cells: Mapping[int, tuple[str, ...]]) -> list[str]:
    groups, hidden = _grouped(cells), []
    if len(groups) > _MAX_ROWS:
        hidden = [rank for _, ranks in groups[_MAX_ROWS - 1 : -1] for rank in ranks]
        groups = [*groups[: _MAX_ROWS - 1], groups[-1]]
    rows = [(name_ranks(ranks), *said) for said, ranks in groups]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return [*lines, f"  and others on {name_ranks(hidden)}"] if hidden else lines


def mismatch(
    title: str,
    members: Sequence[int],
    count: int,
    calls: Mapping[int, tuple[Fingerprint, str]],
    absent: Mapping[int, str],
    last_agreed: str | None,
    pair: tuple[int, int],
) -> str:
    """`calls` and `absent` are by global rank, and `pair` names two ranks known to disagree."""
    cells = {rank: (describe(call, members), site) for rank, (call, site) in calls.items()}
    first, second = ((calls[rank][0], members.index(rank)) for rank in pair)
    field, odd = difference(*first, *second) or "call", _grouped(cells)[0][1]
    at_barrier = [rank for rank, (call, _) in calls.items() if call.call == "barrier"]
    if field == "call" and at_barrier:
        field, odd = "barrier", at_barrier
    cause, remedy = _CAUSES[field]
    return "\n".join(
        [
            f"ranks disagree on collective #{count} of {title} ({len(members)} ranks)",
            *table(cells),
            *(["Not there yet:", *table({r: (w,) for r, w in absent.items()})] if absent else []),
            f"Last agreed: #{count - 1} {last_agreed}" if last_agreed else "Last agreed: none",
            f"Likely cause: {cause.format(odd=name_ranks(odd))}",
            f"Try: {remedy}",
        ]
    )


def describe(call: Fingerprint, members: Sequence[int]) -> str:
    return str(as_users_see_it(call, members))


def as_users_see_it(call: Fingerprint, members: Sequence[int]) -> Fingerprint:
    has_root = call.root is not None and 0 <= call.root < len(members)
    return call._replace(root=members[call.root or 0]) if has_root else call


def stall(seconds: float, statements: Mapping[int, Any], silent: Mapping[int, str]) -> str | None:
    """None if the ranks' statements show that nobody is waiting after all."""
    waits: dict[int, tuple[str, ...]] = {}
    awaited: set[int] = set()
    voided = {key for statement in statements.values() for key in statement["voided"]}
    collectives = {(w["key"], w["count"]): w for s in statements.values() for w in s["waits"]}
    for (key, count), wait in sorted(collectives.items()):
        members = from_ranges(wait["members"])
        counts = {r: statements[r]["counts"].get(key, 0) for r in members if r in statements}
        missing = [rank for rank in members if counts.get(rank, 0) < count]
        if key in voided and 0 in counts.values():
            continue  # These ranks no longer share a count.
        # Nothing is known of where a rank without checks is, and one that ended was not behind.
        behind = [r for r in missing if wait["is_ahead"] or silent.get(r) not in (UNCHECKED, ENDED)]
        if not (behind or (missing and wait["is_blocked"])):
            continue
        awaited.update(missing)
        for rank in (rank for rank, reached in counts.items() if reached == count):
            own = next((w for w in statements[rank]["waits"] if w["key"] == key), wait)
            what = f"{own['call']}, #{count} of {wait['title']}, for {name_ranks(missing)}"
            waits[rank] = what, own["site"]
    for rank, statement in statements.items():
        if statement["is_blocked"] and (statement["transfer"] or rank not in waits):
            what, peers = statement["transfer"] or ("a call that no rank is known to miss", [])
            waits[rank] = what, statement["where"]
            awaited.update(from_ranges(peers))
    if not waits:
        return None
    states = {
        r: silent.get(r) or state_of(statements[r]) for r in awaited or silent if r not in waits
    }
    return "\n".join(
        [
            f"safecoll: ranks have been waiting for over {seconds:g} s. Waiting:",
            *table(waits),
            *(["Not arrived:", *table({r: (s,) for r, s in states.items()})] if states else []),
            "This is only a warning: a rank that is slow on purpose is correct."
            if states or not awaited
            else "The waiting ranks wait for each other: put their calls in one order.",
        ]
    )


def state_of(statement: Mapping[str, Any]) -> str:
    refusal = f", having refused its arguments: {statement['refusal']}" * bool(statement["refusal"])
    return f"is at {statement['where']}{refusal}"
