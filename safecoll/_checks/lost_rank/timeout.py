"""Torch's timeout ends the rank that has waited longest. The fault is with those it waited for."""

from __future__ import annotations

from safecoll._checks.exchange.evidence import Departure, EarlierFault, Evidence
from safecoll._checks.record.wording import shown
from safecoll._checks.watchdog.graph import Graph
from safecoll._faults.ranges import includes
from safecoll._faults.report import Report
from safecoll._faults.text import name_ranks, section, table

# A host begins to wait a little after it has queued its call.
_NEARLY = 0.9


def detect(graph: Graph) -> Report | None:
    """None unless a call has timed out, and a rank that has not ended has yet to make it."""
    evidence = graph.evidence
    needs = {rank: said.timed_out for rank, said in evidence.statements.items() if said.timed_out}
    for need in needs.values():
        late = [rank for rank in graph.lack_of(need).ranks if rank not in needs]
        if not late or any(_has_ended(evidence, rank) for rank in late):
            continue
        rows = {rank: shown(each.call, each.site) for rank, each in needs.items()}
        lines = [
            f"{name_ranks(late)} did not come to a call on {need.title} within torch's timeout",
            *table(rows),
            *section("Not arrived:", {rank: (evidence.state_of(rank),) for rank in late}),
        ]
        return Report("timeout", "\n".join(lines), need.ranks, tuple(late))
    return None


def _has_ended(evidence: Evidence, rank: int) -> bool:
    return rank in evidence.silent and evidence.silent[rank].departure is not None


def with_victims(evidence: Evidence, stall: Report | None, timeout: float) -> Evidence:
    """On NCCL the timeout kills a rank outright. The stall's warning says whom it waited for."""
    silent = dict(evidence.silent)
    for rank, silence in evidence.silent.items():
        departure = silence.departure
        has_timed_out = departure is not None and departure.waited >= _NEARLY * timeout
        if departure and has_timed_out and stall and stall.suspects and includes(stall.ranks, rank):
            summary = f"{name_ranks(stall.suspects)} did not come to a call within torch's timeout"
            after = EarlierFault(stall.id, stall.suspects, summary)
            victim: Departure = departure._replace(is_consequence=True, after=after)
            silent[rank] = silence._replace(departure=victim)
    return evidence._replace(silent=silent)
