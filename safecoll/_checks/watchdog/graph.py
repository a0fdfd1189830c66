"""Who waits for whom. A rank's host and its GPU wait apart, so each is a node."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from safecoll._checks.exchange.evidence import TURN, AwaitedCall, Evidence, Silence, Wait, shown
from safecoll._faults.ranges import from_ranges
from safecoll._faults.text import minority_of, name_ranks


class Node(NamedTuple):
    """A rank's host, or its GPU."""

    rank: int
    is_gpu: bool


class MissingRanks:
    """The ranks that have not made an awaited call. Thousands of waits may share one."""

    def __init__(self, nodes: list[Node], is_certain: bool) -> None:
        self.nodes = nodes
        self.is_certain = is_certain
        self.ranks = sorted({node.rank for node in nodes})
        self.name = name_ranks(self.ranks)


class Edge(NamedTuple):
    """From a node that waits to those that it waits for."""

    node: Node
    wait: Wait
    # None for a host that waits for its own GPU.
    need: AwaitedCall | None
    lack: MissingRanks

    def cells(self) -> tuple[str, str]:
        need = self.need
        awaited = f", for {self.lack.name}" if self.lack.ranks else ""
        if need is None:
            return "waits for its GPU", str(self.wait.where)
        if need.key == TURN:
            return need.call + awaited, str(need.site)
        call, site = shown(need.call, need.site)
        if need.is_of_a_new_group:
            return call + awaited, site
        if need.is_collective:
            call += f", #{need.number} of {need.title}{awaited}"
        else:
            call += f" on {need.title}"
        if self.node.is_gpu:
            call += " (on its GPU)"
        return call, site


class Graph:
    """Which hosts and GPUs wait for which others, according to the ranks' statements."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self._lacks: dict[tuple[object, ...], MissingRanks] = {}
        self.crossed = _crossed_transfers(evidence)
        # For each node, the edges of each of its waits.
        self.waits: dict[Node, list[list[Edge]]] = collections.defaultdict(list)
        # Those of ranks that have made a call which others have not, and may or may not wait.
        self.leads: list[Edge] = []
        for rank, said in evidence.statements.items():
            for wait in sorted(said.waits, key=lambda wait: wait.kind != "stream"):
                self._add(Node(rank, wait.kind == "stream"), wait)

    @property
    def edges(self) -> list[Edge]:
        return [edge for waits in self.waits.values() for edges in waits for edge in edges]

    def lack_of(self, need: AwaitedCall, counts_the_unchecked: bool = False) -> MissingRanks:
        key = need.counter, need.number, counts_the_unchecked, *need.ranks
        if key not in self._lacks:
            said = {rank: self.evidence.of(rank) for rank in from_ranges(need.ranks)}
            nodes = [
                Node(rank, each.counts.has_made(need))
                for rank, each in said.items()
                if not each.counts.has_met(need)
                and (counts_the_unchecked or not (isinstance(each, Silence) and each.is_unchecked))
            ]
            is_certain = not any(each.counts.doubts(need) for each in said.values())
            self._lacks[key] = MissingRanks(nodes, is_certain)
        return self._lacks[key]

    def _add(self, node: Node, wait: Wait) -> None:
        # Nobody waits for a peer in a call that its own GPU has yet to reach.
        reached = self.evidence.of(node.rank).counts.reached
        needs = [
            n for n in wait.needs if not n.is_collective or reached.get(n.key, n.number) >= n.number
        ]
        edges = [Edge(node, wait, n, self.lack_of(n, wait.kind == "call")) for n in needs]
        edges = [edge for edge in edges if edge.lack.nodes] or [
            Edge(node, wait, need, MissingRanks([Node(need.ranks[0][0], True)], is_certain=False))
            for need in self.crossed.get(node.rank, ())
            if need in needs
        ]
        is_on_device = wait.kind == "device" or any(need.is_on_device for need in wait.needs)
        gpu = Node(node.rank, True)
        if wait.kind == "ahead":
            self.leads += edges
        elif node.is_gpu:
            if edges or wait.unreached:
                self.waits[node].append(edges)
        elif is_on_device and gpu in self.waits and not edges:
            self.waits[node].append([Edge(node, wait, None, MissingRanks([gpu], True))])
        else:
            self.waits[node].append(edges)

    def stuck_nodes(self, may_be_in_it: Callable[[Node], bool]) -> set[Node]:
        """The nodes whose every wait is for others among them."""
        nodes = {node for node in self.waits if all(self.waits[node]) and may_be_in_it(node)}
        while True:
            lacks = {edge.lack for edge in self.edges_of(nodes)}
            held = {lack: sum(node in nodes for node in lack.nodes) for lack in lacks}
            free = {
                edge.node
                for edge in self.edges_of(nodes)
                if held[edge.lack]
                < (1 if edge.need and edge.need.takes_all else len(edge.lack.nodes))
            }
            if not free:
                return nodes
            nodes -= free

    def core_of(self, stuck: set[Node]) -> set[Node]:
        """Without those that only wait behind its cycles."""
        while True:
            lacks = {edge.lack for edge in self.edges_of(stuck)}
            awaited = stuck & {node for lack in lacks for node in lack.nodes}
            if awaited == stuck:
                return stuck
            stuck = awaited

    def edges_of(self, nodes: Iterable[Node]) -> list[Edge]:
        return [edge for node in sorted(nodes) for edges in self.waits[node] for edge in edges]

    def suspects_in(self, core: Collection[Node]) -> tuple[int, ...]:
        """The ranks of a cycle, less a majority that waits for one and the same call."""
        return minority_of({e.node.rank: e.need.counter for e in self.edges_of(core) if e.need})


def _crossed_transfers(evidence: Evidence) -> dict[int, list[AwaitedCall]]:
    """By rank: those whose other half has been queued, but behind another of these."""
    crossed = {
        rank: [n for w in said.waits for n in w.needs if n.holds_back and not said.counts.doubts(n)]
        for rank, said in evidence.statements.items()
    }

    def is_held(need: AwaitedCall) -> bool:
        behind = (
            pair for theirs in crossed.get(need.ranks[0][0], ()) for pair in theirs.holds_back
        )
        return any(counter == need.counter and first <= need.number for counter, first in behind)

    while True:
        held = {r: kept for r, needs in crossed.items() if (kept := [*filter(is_held, needs)])}
        if held == crossed:
            return held
        crossed = held


def rows_of(edges: Iterable[Edge]) -> dict[int, tuple[str, ...]]:
    """For each rank its first edge, and a need before a wait for its own GPU."""
    rows: dict[int, tuple[str, ...]] = {}
    for edge in sorted(edges, key=lambda edge: edge.need is None):
        if edge.node.rank not in rows:
            rows[edge.node.rank] = edge.cells()
    return rows
