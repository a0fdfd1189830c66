"""What a call log keeps of a call."""

import collections
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from safecoll._checks.record.fingerprint import Fingerprint, decode
from safecoll._faults.site import Place, Site, Where
from safecoll._torch import frames

LONGEST_SWAP = 64

_T = TypeVar("_T")


class Route(NamedTuple):
    """A direction, a peer and a tag. Sends and receives on one route pair up in order."""

    is_send: bool
    # A group rank.
    peer: int
    tag: int


class PeerCall(NamedTuple):
    """One rank's call, as another sees it."""

    fingerprint: Fingerprint
    site: Where


@dataclass(slots=True)
class Receipt:
    """Takes the id of a call that has no `Step`."""

    call_id: Any = None


# The peer of a receive from any rank, a *wildcard*, until its sender is known.
ANY_RANK = -1


class Origin(NamedTuple):
    """Where calls come from. Many events share one."""

    site: Site
    text: Where
    identity: tuple[object, ...]
    # The lines that led to the site when the call was first made.
    path: tuple[Place, ...]
    # The thread that made it then: 0 for the main one, and None in a backward pass, for which
    # autograd chooses the thread.
    thread: int | None = 0
    # Whether FSDP makes its calls, each for one of its modules.
    is_fsdps: bool = False

    @property
    def is_ddps_own(self) -> bool:
        """Whether DDP makes its calls outside a backward pass. It waits for those at once."""
        code = self.site.inside
        return self.thread is not None and code is not None and frames.is_of_ddp(code)


@dataclass(slots=True, eq=False)
class Event:
    """A call from one line. A job may have thousands, so it holds its fingerprint as text."""

    encoded: bytes
    # What fits in shared memory, and is published.
    brief: bytes
    origin: Origin
    # The low part of its entry in shared memory.
    code: int
    slot: int
    # A peer's entry needs a closer look if its XOR with this one's is at least so large.
    least_difference: int
    # A digest of a p2p call's dtype and size, and 0 for a collective.
    size_code: int
    # That of an all_to_all's splits.
    balance: int | None
    # Whether shared memory is not enough for it even on one host: a barrier, or an abridged call.
    needs_more: bool
    # Equal for calls that are alike, from whichever line.
    kind: int
    # The kind of a collective after which it is known to be familiar, and to need nothing more.
    familiar_after: int | None = None

    @property
    def fingerprint(self) -> Fingerprint:
        return decode(self.encoded)

    @property
    def site(self) -> Site:
        return self.origin.site


def indexed(events: Sequence[_T]) -> tuple[list[_T], list[int]]:
    """The distinct ones, and each one's index among those."""
    indices = {event: index for index, event in enumerate(dict.fromkeys(events))}
    return list(indices), [indices[event] for event in events]


class RecordedCall(NamedTuple):
    """One call of a call log. A p2p call's number is along its route, or 0 if it is not paired."""

    key: str
    event: Event
    number: int
    route: Route | None = None
    tag: int = 0
    # For a p2p call, the number of the group's latest collective.
    after: int = 0

    def position(self) -> tuple[int, bool]:
        """A stable sort by this puts one group's calls in the order in which they were made."""
        if self.route:
            return (self.after, True)
        return (self.number, False)

    @property
    def call(self) -> Fingerprint:
        return self.event.fingerprint._replace(tag=self.tag)

    @property
    def peer(self) -> int | None:
        if self.route and self.route.peer != ANY_RANK:
            return self.route.peer
        return None


class Conflict(NamedTuple):
    """A peer's call that cannot meet this rank's. For a sum of splits, the peer is this rank."""

    number: int
    peer: int
    theirs: PeerCall
    # What is read from the store could be left from an attempt before a restart.
    is_certain: bool
    # This rank's half, if it is a send or a receive.
    p2p: RecordedCall | None = None
    # Whether the two are alike, and their tags show that NCCL swaps their data with another pair's.
    is_a_swap: bool = False
    # Whether this rank has yet to send the call.
    is_held_back: bool = False


def closes_a_swap(tags: Iterable[tuple[int, int]]) -> bool:
    """Whether the latest pairs, newest first, have the same tags at both ends in another order."""
    surplus: collections.Counter[int] = collections.Counter()
    for ours, theirs in tags:
        surplus[ours] += 1
        surplus[theirs] -= 1
        if not any(surplus.values()):
            return True
    return False


class Position(NamedTuple):
    """How far one stream has got. `mark` changes whenever it gets to another call."""

    mark: tuple[int, int]
    # The calls that it does not pass until they end, which they may have.
    awaited: list[RecordedCall]
    unreached: list[RecordedCall]
    # Whether it has yet to get to its last mark.
    is_behind: bool
