"""A direct NCCL call that has failed, or has outlasted its group's timeout."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from safecoll._checks.detectors.evidence import to_ranges
from safecoll._checks.detectors.report import Report, table


class Unfinished(NamedTuple):
    """This rank's oldest such call. Without the checks, only its name is known."""

    title: str
    members: Sequence[int]
    rank: int
    call: str
    site: str = ""
    number: int | None = None


def report(
    unfinished: Unfinished, peers: Mapping[int, str], timeout: float, error: str | None
) -> Report:
    """`peers` says what is known of the other ranks."""
    title, members, rank, call, site, number = unfinished
    what = f"collective #{number}" if number else "a collective"
    fault = f"failed: {error}" if error else f"is unfinished after its timeout of {timeout:g} s"
    lines = [
        f"{what} of {title} ({len(members)} ranks) {fault}",
        *table({rank: (call, site)}),
        *(["Other ranks:", *table({r: (state,) for r, state in peers.items()})] if peers else []),
        "It went direct to libnccl. With SAFECOLL_NCCL=torch it is in torch's flight recorder.",
    ]
    return Report(
        "failure" if error else "timeout", "\n".join(lines), to_ranges(members), (), number
    )
