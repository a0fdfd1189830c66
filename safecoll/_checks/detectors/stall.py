"""Ranks that have waited long for others. That proves nothing, so it is only a warning."""

from __future__ import annotations

from collections.abc import Mapping

from safecoll._checks.detectors.evidence import (
    ENDED,
    UNCHECKED,
    Silence,
    Statement,
    from_ranges,
    to_ranges,
)
from safecoll._checks.detectors.report import Report, name_ranks, table


def detect(
    seconds: float, statements: Mapping[int, Statement], silent: Mapping[int, Silence]
) -> Report | None:
    """None if the ranks' statements show that nobody is waiting after all."""
    waits: dict[int, tuple[str, ...]] = {}
    awaited: set[int] = set()
    reasons = {rank: silence.reason for rank, silence in silent.items()}
    collectives = {(w.key, w.number): w for said in statements.values() for w in said.waits}
    for (key, number), wait in sorted(collectives.items()):
        members = from_ranges(wait.members)
        counts = {r: statements[r].counts.get(key, 0) for r in members if r in statements}
        missing = [rank for rank in members if counts.get(rank, 0) < number]
        # Nothing is known of where a rank without checks is, and one that ended was not behind.
        behind = [r for r in missing if wait.is_ahead or reasons.get(r) not in (UNCHECKED, ENDED)]
        if not (behind or (missing and wait.is_blocked)):
            continue
        awaited.update(missing)
        for rank in (rank for rank, reached in counts.items() if reached == number):
            own = next((w for w in statements[rank].waits if w.key == key), wait)
            waits[rank] = (
                f"{own.call}, #{number} of {wait.title}, for {name_ranks(missing)}",
                own.site,
            )
    for rank, said in statements.items():
        if said.is_blocked and (said.transfer or rank not in waits):
            what, peers = said.transfer or ("a call that no rank is known to miss", [])
            waits[rank] = what, said.where
            awaited.update(from_ranges(peers))
    if not waits:
        return None
    states = {
        r: reasons.get(r) or statements[r].state() for r in awaited or silent if r not in waits
    }
    lines = [
        f"ranks have been waiting for over {seconds:g} s. Waiting:",
        *table(waits),
        *(["Not arrived:", *table({r: (s,) for r, s in states.items()})] if states else []),
        "This is only a warning: a rank that is slow on purpose is correct."
        if states or not awaited
        else "The waiting ranks wait for each other: put their calls in one order.",
    ]
    return Report("stall", "\n".join(lines), to_ranges(sorted(waits)))
