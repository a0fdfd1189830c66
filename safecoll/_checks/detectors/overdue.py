"""A direct NCCL call that has failed, or has outlasted its group's timeout."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from safecoll._checks.detectors.evidence import Evidence, Silence, Witness
from safecoll._checks.detectors.report import Kind, Report, new_id, section, table
from safecoll._checks.record.events import to_ranges


class Unfinished(NamedTuple):
    """This rank's oldest such call. Without the checks, only its name is known."""

    title: str
    members: Sequence[int]
    rank: int
    call: str
    site: str = ""
    number: int | None = None


def report(
    unfinished: Unfinished,
    own: Witness,
    peers: Mapping[int, str],
    timeout: float,
    error: str | None,
) -> Report:
    """`peers` says what is known of the other ranks."""
    title, members, rank, call, site, number = unfinished
    what = f"collective #{number}" if number else "a collective"
    fault = f"failed: {error}" if error else f"is unfinished after its timeout of {timeout:g} s"
    lines = [
        f"{what} of {title} ({len(members)} ranks) {fault}",
        *table({rank: (call, site)}),
        *section("Other ranks:", {peer: (state,) for peer, state in peers.items()}),
        "It went direct to libnccl. With SAFECOLL_NCCL=torch it is in torch's flight recorder.",
    ]
    suspects = tuple(peer for peer, state in peers.items() if state != "has made the call")
    kind: Kind = "failure" if error else "timeout"
    found = Report(kind, "\n".join(lines), to_ranges(members), suspects, number=number, id=new_id())
    known = {peer: Silence(state) for peer, state in peers.items()}
    return found.with_witnesses(Evidence({}, known | {rank: Silence(f"is in {call}", own)}))
