"""Ranks that have waited long for others. That proves nothing, so it is a warning by default."""

from safecoll._checks.exchange.evidence import AwaitedCall, Wait, shown
from safecoll._checks.stall.deadlock import cycle_in
from safecoll._checks.watchdog.graph import Edge, Graph, MissingRanks, Node, rows_of
from safecoll._faults.ranges import from_ranges, includes, to_ranges
from safecoll._faults.report import EVERY_GROUP, Report
from safecoll._faults.text import name_ranks, section, table


def detect(graph: Graph, patience: float, fail_after: float) -> Report | None:
    """Report a stall, unless nobody has been waiting for `patience` seconds after all."""
    evidence = graph.evidence
    edges = [edge for edge in graph.edges if edge.awaited]
    leads = [*graph.leads, *_ahead_of_late_gpus(graph)]
    unexplained = _unexplained(graph, {edge.node.rank for edge in edges})
    seconds = max((edge.wait.seconds for edge in (*edges, *leads, *unexplained)), default=-1)
    if seconds < patience:
        return None

    targets = {
        node
        for missing in {e.missing for e in (*edges, *leads, *unexplained)}
        for node in missing.nodes
    }
    waiting = rows_of([*edges, *unexplained])
    late = {node.rank: node for node in sorted(targets) if node.rank not in waiting}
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
        *_of_crossed_p2p(graph, rows),
        *section("Not arrived:", {rank: (_state_of(graph, node),) for rank, node in late.items()}),
        ending,
    ]
    ranks = to_ranges(sorted(evidence.snapshots if is_fatal else rows))
    report = Report("stall", "\n".join(lines), ranks, suspects)
    frozen = tuple(rank for rank, each in evidence.silent.items() if not each.departure)
    if is_fatal:
        return report._replace(is_fatal=True, keys=(EVERY_GROUP,), frozen=frozen)
    return report


def _of_crossed_p2p(graph: Graph, rows: dict[int, tuple[str, ...]]) -> list[str]:
    """Said only of the ranks whose row shows one."""
    edges = [edge for edge in graph.edges if edge.awaited in graph.crossed.get(edge.node.rank, ())]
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
    missing_by_call: dict[str, MissingRanks] = {}
    for rank, snapshot in graph.evidence.snapshots.items():
        for wait in snapshot.waits if rank not in explained else ():
            if wait.kind == "call" or (wait.kind == "unseen" and wait.is_certain):
                awaited = wait.awaited_calls[0] if wait.awaited_calls else _any_call(wait)
                if awaited.counter not in missing_by_call:
                    nodes = [Node(r, False) for r in frozen if includes(awaited.ranks, r)]
                    missing_by_call[awaited.counter] = MissingRanks(nodes, False)
                if missing_by_call[awaited.counter].nodes or (
                    wait.kind == "call" and not awaited.is_on_device
                ):
                    found.append(
                        Edge(Node(rank, False), wait, awaited, missing_by_call[awaited.counter])
                    )
    return found


def _any_call(wait: Wait) -> AwaitedCall:
    return AwaitedCall(
        "", "a group", [(0, 2**31)], "?", 0, "a call that is not counted", wait.where
    )


def _ahead_of_late_gpus(graph: Graph) -> list[Edge]:
    """Nothing shows that a stream waits for an async call, but the late GPU's rank knows of it."""
    waits = [wait for snapshot in graph.evidence.snapshots.values() for wait in snapshot.waits]
    by_call = {(w.unreached.counter, w.unreached.number): w for w in waits if w.unreached}
    found = []
    for wait in by_call.values():
        awaited = wait.unreached
        if awaited and awaited.is_collective:
            missing = graph.missing_from(awaited)
            ranks = from_ranges(awaited.ranks)
            ahead = [rank for rank in ranks if graph.evidence.of(rank).counts.has_met(awaited)]
            found += [Edge(Node(rank, True), wait, awaited, missing) for rank in ahead]
    return found


def _beside(graph: Graph, edges: list[Edge]) -> list[Edge]:
    """The other ranks whose latest call is an awaited one, though they did not say so."""
    snapshots = graph.evidence.snapshots
    return [
        edge._replace(node=Node(rank, False))
        for edge in {edge.missing: edge for edge in edges}.values()
        if (awaited := edge.awaited) and awaited.is_collective
        for rank in set(from_ranges(awaited.ranks)) - {edge.node.rank, *edge.missing.ranks}
        if rank in snapshots and snapshots[rank].counts.made.get(awaited.key) == awaited.number
        if not any(
            own.counter == awaited.counter for w in snapshots[rank].waits for own in w.awaited_calls
        )
    ]


def _state_of(graph: Graph, node: Node) -> str:
    snapshot = graph.evidence.snapshots.get(node.rank)
    unreached = None
    if snapshot:
        unreached = next(filter(None, (wait.unreached for wait in snapshot.waits)), None)
    if not (node.is_gpu and unreached):
        return graph.evidence.state_of(node.rank)
    call, site = shown(unreached.call, unreached.site)
    return f"its GPU is still busy with the work before {call}, {site}"
