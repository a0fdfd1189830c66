"""Ranks that wait for each other, with nothing left that could free one."""

from typing import NamedTuple

from safecoll._checks.watchdog.graph import Graph, Node, rows_of
from safecoll._faults.ranges import to_ranges
from safecoll._faults.report import Report
from safecoll._faults.text import section, table

_MAX_CYCLE = 8


class Deadlock(NamedTuple):
    """The report of a deadlock, and for how long that has lasted."""

    report: Report
    seconds: float


def detect(graph: Graph) -> Deadlock | None:

    def is_proven(node: Node) -> bool:
        edges = graph.edges_of([node])
        is_alone = node.is_gpu or not graph.evidence.snapshots[node.rank].has_other_threads
        return is_alone and all(edge.wait.is_certain and edge.missing.is_certain for edge in edges)

    stuck = graph.stuck_nodes(is_proven)
    while freed := _with_a_callback_to_come(graph, stuck):
        stuck = graph.stuck_nodes((stuck - freed).__contains__)
    if not stuck:
        return None
    core = graph.core_of(stuck)
    seconds = min(edge.wait.seconds for edge in graph.edges_of(core))
    suspects = graph.suspects_in(core)
    inside = rows_of(graph.edges_of(core))
    behind = {r: row for r, row in rows_of(graph.edges_of(stuck - core)).items() if r not in inside}
    lines = [
        f"deadlock: ranks have waited for each other for {seconds:.0f} s: {cycle_in(graph, core)}",
        *table(inside, suspects),
        *section("Waiting behind them:", behind),
        "Try: make these calls in one order on all ranks, or swap data with batch_isend_irecv.",
    ]
    keys = tuple(sorted({edge.awaited.key for edge in graph.edges_of(stuck) if edge.awaited}))
    ranks = to_ranges(sorted({node.rank for node in stuck}))
    report = Report("deadlock", "\n".join(lines), ranks, suspects, is_fatal=True, keys=keys)
    return Deadlock(report, seconds)


def _with_a_callback_to_come(graph: Graph, stuck: set[Node]) -> set[Node]:
    """Other ranks can end these ranks' async calls, whose callbacks may communicate."""
    of_the_stuck = {
        (e.node, e.awaited.counter, e.awaited.number) for e in graph.edges_of(stuck) if e.awaited
    }
    return {
        edge.node
        for edge in graph.leads
        if edge.node in stuck and edge.awaited and not edge.awaited.is_on_device
        if (edge.node, edge.awaited.counter, edge.awaited.number) not in of_the_stuck
        if not stuck.issuperset(edge.missing.nodes)
    }


def cycle_in(graph: Graph, core: set[Node]) -> str:
    visited = dict[Node, int]()
    node = min(core)
    while node not in visited:
        visited[node] = len(visited)
        node = next(n for edge in graph.edges_of([node]) for n in edge.missing.nodes if n in core)
    ranks = [*map(str, dict.fromkeys(each.rank for each in list(visited)[visited[node] :]))]
    if len(ranks) > _MAX_CYCLE:
        ranks[_MAX_CYCLE:] = ["..."]
    return "rank " + " -> ".join([*ranks, ranks[0]])
