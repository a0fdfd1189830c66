"""Ranks that have waited long for others. That proves nothing, so it is a warning by default."""

from __future__ import annotations

from safecoll._checks.exchange.evidence import AwaitedCall, Wait, shown
from safecoll._checks.stall.deadlock import cycle_in
from safecoll._checks.watchdog.graph import Edge, Graph, MissingRanks, Node, rows_of
from safecoll._faults.ranges import from_ranges, includes, to_ranges
from safecoll._faults.report import EVERY_GROUP, Report
from safecoll._faults.text import name_ranks, section, table


def detect(graph: Graph, patience: float, fail_after: float) -> Report | None:
    """None if nobody has been waiting for `patience` seconds after all."""
    evidence = graph.evidence
    edges = [edge for edge in graph.edges if edge.need]
    leads = [*graph.leads, *_ahead_of_late_gpus(graph)]
    unexplained = _unexplained(graph, {edge.node.rank for edge in edges})
    seconds = max((edge.wait.seconds for edge in (*edges, *leads, *unexplained)), default=-1)
    if seconds < patience:
        return None

    awaited = {
        node for lack in {e.lack for e in (*edges, *leads, *unexplained)} for node in lack.nodes
    }
    waiting = rows_of([*edges, *unexplained])
    late = {node.rank: node for node in sorted(awaited) if node.rank not in waiting}
    # One that has only run ahead on another group is late, unless others are later still.
    leaders = {edge.node.rank for edge in leads}
    late = {rank: node for rank, node in late.items() if rank not in leaders} or late
    rows = rows_of([*leads, *_beside(graph, [*edges, *leads])]) | waiting
    rows = {rank: row for rank, row in rows.items() if rank not in late}
    suspects = tuple(late)
    ending = "This is only a warning."
    if not any(rank in evidence.silent for rank in late):
        ending += " A rank that is slow on purpose is correct."
    core = graph.core_of(graph.stuck_nodes(lambda node: True))
    if core:
        suspects = suspects or graph.suspects_in(core)
        ending = (
            f"This is only a warning. They seem to wait for each other: {cycle_in(graph, core)}."
        )
    is_fatal = seconds >= fail_after
    if is_fatal:
        ending = f"That is longer than fail_after ({fail_after:g} s), so every rank stops."
    lines = [
        f"ranks have been waiting for over {_rounded(seconds, patience)} s. Waiting:",
        *table(rows),
        *_of_crossed_transfers(graph, rows),
        *section("Not arrived:", {rank: (_state_of(graph, node),) for rank, node in late.items()}),
        ending,
    ]
    ranks = to_ranges(sorted(evidence.statements if is_fatal else rows))
    report = Report("stall", "\n".join(lines), ranks, suspects)
    frozen = tuple(rank for rank, each in evidence.silent.items() if not each.departure)
    if is_fatal:
        return report._replace(is_fatal=True, keys=(EVERY_GROUP,), frozen=frozen)
    return report


def _of_crossed_transfers(graph: Graph, rows: dict[int, tuple[str, ...]]) -> list[str]:
    """Said only of the ranks whose row shows one."""
    edges = [edge for edge in graph.edges if edge.need in graph.crossed.get(edge.node.rank, ())]
    ranks = {e.node.rank for e in edges if rows.get(e.node.rank) == e.cells()}
    if not ranks:
        return []
    return [
        f"On {name_ranks(sorted(ranks))}, the matching send or receive is queued behind another. "
        "Try: swap data with batch_isend_irecv."
    ]


def _rounded(seconds: float, patience: float) -> str:
    if seconds < patience + 2:
        return f"{patience:g}"
    return str(int(seconds))


def _unexplained(graph: Graph, explained: set[int]) -> list[Edge]:
    """Calls that no rank is known to miss. A rank that has made one may be frozen since."""
    found = []
    silent = graph.evidence.silent
    frozen = [r for r, each in silent.items() if not each.departure or each.departure.how == "died"]
    lacks: dict[str, MissingRanks] = {}
    for rank, said in graph.evidence.statements.items():
        for wait in said.waits if rank not in explained else ():
            if wait.kind == "call" or (wait.kind == "unseen" and wait.is_certain):
                need = wait.needs[0] if wait.needs else _any_call(wait)
                if need.counter not in lacks:
                    nodes = [Node(r, False) for r in frozen if includes(need.ranks, r)]
                    lacks[need.counter] = MissingRanks(nodes, False)
                if lacks[need.counter].nodes or (wait.kind == "call" and not need.is_on_device):
                    found.append(Edge(Node(rank, False), wait, need, lacks[need.counter]))
    return found


def _any_call(wait: Wait) -> AwaitedCall:
    return AwaitedCall(
        "", "a group", [(0, 2**31)], "?", 0, "a call that is not counted", wait.where
    )


def _ahead_of_late_gpus(graph: Graph) -> list[Edge]:
    """Nothing shows that a stream waits for an async call, but the late GPU's rank knows of it."""
    waits = [wait for said in graph.evidence.statements.values() for wait in said.waits]
    by_call = {(w.unreached.counter, w.unreached.number): w for w in waits if w.unreached}
    found = []
    for wait in by_call.values():
        need = wait.unreached
        if need and need.is_collective:
            lack = graph.lack_of(need)
            ranks = from_ranges(need.ranks)
            ahead = [rank for rank in ranks if graph.evidence.of(rank).counts.has_met(need)]
            found += [Edge(Node(rank, True), wait, need, lack) for rank in ahead]
    return found


def _beside(graph: Graph, edges: list[Edge]) -> list[Edge]:
    """The other ranks whose latest call is an awaited one, though they did not say so."""
    statements = graph.evidence.statements
    return [
        edge._replace(node=Node(rank, False))
        for edge in {edge.lack: edge for edge in edges}.values()
        if (need := edge.need) and need.is_collective
        for rank in set(from_ranges(need.ranks)) - {edge.node.rank, *edge.lack.ranks}
        if rank in statements and statements[rank].counts.made.get(need.key) == need.number
        if not any(own.counter == need.counter for w in statements[rank].waits for own in w.needs)
    ]


def _state_of(graph: Graph, node: Node) -> str:
    said = graph.evidence.statements.get(node.rank)
    unreached = None
    if said:
        unreached = next(filter(None, (wait.unreached for wait in said.waits)), None)
    if not (node.is_gpu and unreached):
        return graph.evidence.state_of(node.rank)
    call, site = shown(unreached.call, unreached.site)
    return f"its GPU is still busy with the work before {call}, {site}"
