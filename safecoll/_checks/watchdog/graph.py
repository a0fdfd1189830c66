"""Who waits for whom. A rank's host and its GPU wait apart, so each is a node."""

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
    """A wait of one node for others."""

    node: Node
    wait: Wait
    # None for a host that waits for its own GPU.
    awaited: AwaitedCall | None
    missing: MissingRanks

    def cells(self) -> tuple[str, str]:
        awaited = self.awaited
        targets = f", for {self.missing.name}" if self.missing.ranks else ""
        if awaited is None:
            return "waits for its GPU", str(self.wait.where)
        if awaited.key == TURN:
            return awaited.call + targets, str(awaited.site)
        call, site = shown(awaited.call, awaited.site)
        if awaited.is_of_a_new_group:
            return call + targets, site
        if awaited.is_collective:
            call += f", #{awaited.number} of {awaited.title}{targets}"
        else:
            call += f" on {awaited.title}"
        if self.node.is_gpu:
            call += " (on its GPU)"
        return call, site


class Graph:
    """Which hosts and GPUs wait for which others, according to the ranks' snapshots."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self._missing: dict[tuple[object, ...], MissingRanks] = {}
        self.crossed = _crossed_p2p(evidence)
        # For each node, the edges of each of its waits.
        self.waits: dict[Node, list[list[Edge]]] = collections.defaultdict(list)
        # Those of ranks that have made a call which others have not, and may or may not wait.
        self.leads: list[Edge] = []
        for rank, snapshot in evidence.snapshots.items():
            for wait in sorted(snapshot.waits, key=lambda wait: wait.kind != "stream"):
                self._add(Node(rank, wait.kind == "stream"), wait)

    @property
    def edges(self) -> list[Edge]:
        return [edge for waits in self.waits.values() for edges in waits for edge in edges]

    def missing_from(
        self, awaited: AwaitedCall, counts_the_unchecked: bool = False
    ) -> MissingRanks:
        key = awaited.counter, awaited.number, counts_the_unchecked, *awaited.ranks
        if key not in self._missing:
            snapshot = {rank: self.evidence.of(rank) for rank in from_ranges(awaited.ranks)}
            nodes = [
                Node(rank, each.counts.has_made(awaited))
                for rank, each in snapshot.items()
                if not each.counts.has_met(awaited)
                and (counts_the_unchecked or not (isinstance(each, Silence) and each.is_unchecked))
            ]
            is_certain = not any(each.counts.doubts(awaited) for each in snapshot.values())
            self._missing[key] = MissingRanks(nodes, is_certain)
        return self._missing[key]

    def _add(self, node: Node, wait: Wait) -> None:
        # Nobody waits for a peer in a call that its own GPU has yet to reach.
        reached = self.evidence.of(node.rank).counts.reached
        awaited_calls = [
            n
            for n in wait.awaited_calls
            if not n.is_collective or reached.get(n.key, n.number) >= n.number
        ]
        edges = [
            Edge(node, wait, n, self.missing_from(n, wait.kind == "call")) for n in awaited_calls
        ]
        edges = [edge for edge in edges if edge.missing.nodes] or [
            Edge(
                node,
                wait,
                awaited,
                MissingRanks([Node(awaited.ranks[0][0], True)], is_certain=False),
            )
            for awaited in self.crossed.get(node.rank, ())
            if awaited in awaited_calls
        ]
        is_on_device = wait.kind == "device" or any(
            awaited.is_on_device for awaited in wait.awaited_calls
        )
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
            absences = {edge.missing for edge in self.edges_of(nodes)}
            held = {missing: sum(node in nodes for node in missing.nodes) for missing in absences}
            free = {
                edge.node
                for edge in self.edges_of(nodes)
                if held[edge.missing]
                < (1 if edge.awaited and edge.awaited.takes_all else len(edge.missing.nodes))
            }
            if not free:
                return nodes
            nodes -= free

    def core_of(self, stuck: set[Node]) -> set[Node]:
        """Return the nodes in cycles, without those that only wait behind them."""
        while True:
            absences = {edge.missing for edge in self.edges_of(stuck)}
            targets = stuck & {node for missing in absences for node in missing.nodes}
            if targets == stuck:
                return stuck
            stuck = targets

    def edges_of(self, nodes: Iterable[Node]) -> list[Edge]:
        return [edge for node in sorted(nodes) for edges in self.waits[node] for edge in edges]

    def suspects_in(self, core: Collection[Node]) -> tuple[int, ...]:
        """The ranks of a cycle, less a majority that waits for one and the same call."""
        return minority_of(
            {e.node.rank: e.awaited.counter for e in self.edges_of(core) if e.awaited}
        )


def _crossed_p2p(evidence: Evidence) -> dict[int, list[AwaitedCall]]:
    """Return each rank's sends and receives whose other half is queued behind another of these."""
    crossed = {
        rank: [
            n
            for w in snapshot.waits
            for n in w.awaited_calls
            if n.holds_back and not snapshot.counts.doubts(n)
        ]
        for rank, snapshot in evidence.snapshots.items()
    }

    def is_held(awaited: AwaitedCall) -> bool:
        behind = (
            pair for theirs in crossed.get(awaited.ranks[0][0], ()) for pair in theirs.holds_back
        )
        return any(
            counter == awaited.counter and first <= awaited.number for counter, first in behind
        )

    while True:
        held = {
            r: kept
            for r, awaited_calls in crossed.items()
            if (kept := [*filter(is_held, awaited_calls)])
        }
        if held == crossed:
            return held
        crossed = held


def rows_of(edges: Iterable[Edge]) -> dict[int, tuple[str, ...]]:
    """Return one row for each rank, which shows a call in preference to a wait for its GPU."""
    rows: dict[int, tuple[str, ...]] = {}
    for edge in sorted(edges, key=lambda edge: edge.awaited is None):
        if edge.node.rank not in rows:
            rows[edge.node.rank] = edge.cells()
    return rows
