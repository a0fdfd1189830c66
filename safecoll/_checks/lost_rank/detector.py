"""A rank that has returned, raised or died, and that others still need."""

from collections.abc import Mapping

from safecoll._checks import times
from safecoll._checks.exchange.evidence import (
    REMEDY_FOR_UNUSED,
    AwaitedCall,
    BrokenCall,
    Departure,
    EarlierFault,
    Evidence,
    Inquiry,
    Verdict,
    Wait,
    about_unused,
    shown,
)
from safecoll._checks.watchdog.graph import Edge, Graph, MissingRanks, Node, rows_of
from safecoll._faults.ranges import from_ranges, includes, to_ranges
from safecoll._faults.report import Report
from safecoll._faults.text import name_ranks, section, table

# A host begins to wait a little after it has queued its call.
_NEARLY = 0.9

MAX_GONE = 8


def lost_to(wait: Wait, awaited: AwaitedCall, gone: Mapping[int, Departure]) -> list[int]:
    """The ranks that will never make the awaited call."""
    is_blocked = wait.kind == "call" and wait.is_certain and wait.seconds >= times.SETTLING
    # A receive may be posted for a message that never comes, so long as nobody waits for it.
    is_fault = wait.is_certain or awaited.is_collective
    ranks = [
        rank
        for rank, departure in gone.items()
        if departure.is_final
        and includes(awaited.ranks, rank)
        and not departure.counts.has_made(awaited)
        and (is_blocked or (is_fault and departure.counts.knows(awaited)))
    ]
    is_from_any = not awaited.number and ranks and len(ranks) < len(from_ranges(awaited.ranks))
    if is_from_any:
        return []
    return ranks


def detect(inquiry: Inquiry, evidence: Evidence) -> Verdict | Report | None:
    graph = Graph(_with_victims_of_timeouts(evidence))
    return _detect_timeout(graph) or detect_loss(graph, inquiry.broken)


def detect_loss(graph: Graph, broken: BrokenCall | None) -> Verdict | None:
    evidence = graph.evidence
    gone = {rank: each.departure for rank, each in evidence.silent.items() if each.departure}
    edges = [
        e for e in (*graph.edges, *graph.leads) if e.awaited and lost_to(e.wait, e.awaited, gone)
    ]
    needed = {r: gone[r] for e in edges if e.awaited for r in lost_to(e.wait, e.awaited, gone)}
    if broken:
        rank, awaited = broken
        closed = _closed(evidence, awaited, gone)
        if closed:
            missing = MissingRanks([Node(peer, False) for peer in closed], True)
            edges.append(
                Edge(
                    Node(rank, False), Wait("call", (awaited,), awaited.site, 0.0), awaited, missing
                )
            )
            needed |= closed
    if not needed:
        return None

    causes = {rank: each for rank, each in sorted(needed.items()) if not each.is_consequence}
    if causes:
        after = None
    else:
        after = next(filter(None, (each.after for each in needed.values())), None)
    causes = causes or needed
    first = next(iter(causes.values()))
    state = f"rank {first.rank} {first.state()}"
    if after:
        state = f"an earlier fault has ended {name_ranks(causes)}: {after.summary}"
    others = {rank: (each.state(),) for rank, each in needed.items() if each is not first}
    lines = [
        state,
        *(f"Its last call: {call}" for call in first.info.last_calls[-1:]),
        *section("Still needed by:", rows_of(edges)),
        *section("Also gone:", others),
    ]
    if first.unused:
        lines += [f"Before that, {about_unused(first.unused)}.", f"Try: {REMEDY_FOR_UNUSED}"]
    keys = tuple(sorted({e.awaited.key for e in edges if e.awaited and e.awaited.is_collective}))
    waiting = to_ranges(sorted({edge.node.rank for edge in edges}))
    listed = [each._replace(is_final=True) for each in (causes | needed).values()][:MAX_GONE]
    report = Report("lost_rank", "\n".join(lines), waiting, tuple(causes), is_fatal=True, keys=keys)
    if after:
        report = report._replace(suspects=after.suspects, earlier_fault=after.summary)
    return Verdict(report, gone=tuple(listed))


def _closed(
    evidence: Evidence, awaited: AwaitedCall, gone: Mapping[int, Departure]
) -> dict[int, Departure]:
    """The ranks whose end may have closed one of the call's connections."""
    left = {r: d for r, d in gone.items() if includes(awaited.ranks, r) and d.how != "unchecked"}
    if left:
        faulty = {
            rank: each
            for rank, each in left.items()
            if each.exception or each.how == "died" or not each.counts.has_made(awaited)
        }
        return faulty or left
    unheard = {
        rank: silence
        for rank, silence in evidence.silent.items()
        if includes(awaited.ranks, rank) and not (silence.is_unchecked or silence.is_on_this_host)
    }
    if (
        evidence.store_has_ended and len(unheard) > 1
    ):  # Then nobody can answer, and rank 0 served it.
        unheard = {0: unheard[0]} if 0 in unheard else {}
    return {rank: Departure(rank, "vanished", each.info) for rank, each in unheard.items()}


def _detect_timeout(graph: Graph) -> Report | None:
    """Torch's timeout ends the rank that has waited longest, so name those that it waited for."""
    evidence = graph.evidence
    awaited_calls = {
        rank: snapshot.timed_out
        for rank, snapshot in evidence.snapshots.items()
        if snapshot.timed_out
    }
    for awaited in awaited_calls.values():
        late = [rank for rank in graph.missing_from(awaited).ranks if rank not in awaited_calls]
        if not late or any(_has_ended(evidence, rank) for rank in late):
            continue
        rows = {rank: shown(each.call, each.site) for rank, each in awaited_calls.items()}
        lines = [
            f"{name_ranks(late)} did not come to a call on {awaited.title} within torch's timeout",
            *table(rows),
            *section("Not arrived:", {rank: (evidence.state_of(rank),) for rank in late}),
        ]
        return Report("timeout", "\n".join(lines), awaited.ranks, tuple(late))
    return None


def _has_ended(evidence: Evidence, rank: int) -> bool:
    return rank in evidence.silent and evidence.silent[rank].departure is not None


def _with_victims_of_timeouts(evidence: Evidence) -> Evidence:
    """Mark the ranks that torch's timeout has killed, as it does outright on NCCL.

    The latest warning of a stall says which ranks they were waiting for.
    """
    stall = evidence.last_stall
    timeout = evidence.shortest_timeout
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
