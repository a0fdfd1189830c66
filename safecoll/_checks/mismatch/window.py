"""What a rank publishes of its calls for other hosts, and how its sends and receives are paired."""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from safecoll._checks.exchange.channel import Channel
from safecoll._checks.exchange.messages import decode
from safecoll._checks.record import fingerprint
from safecoll._checks.record.call_log import CallLog
from safecoll._checks.record.events import (
    LONGEST_SWAP,
    Conflict,
    PeerCall,
    Receipt,
    RecordedCall,
    Route,
    closes_a_swap,
)
from safecoll._checks.record.fingerprint import Fingerprint, as_users_see_it
from safecoll._faults.logs import Warnings
from safecoll._faults.site import Where

WINDOW = 256


class PostedP2P(NamedTuple):
    """A send or a receive in a `Window`."""

    route: Route
    number: int
    tag: int
    # Its index in the window's `calls`.
    call: int


class Window(NamedTuple):
    """A call log's latest collectives and p2p calls. Each distinct call is spelled out once."""

    last: int
    # The collectives up to number `last`, as indices into `calls`.
    order: list[int]
    # The p2p calls with other hosts.
    halves: list[PostedP2P]
    # Encoded fingerprints. Most are only compared with this rank's, and never decoded.
    calls: list[str]
    # For each call, its index in `sites` and the balance of its splits.
    site_of: list[int]
    balances: list[int]
    sites: list[Where]
    # In one that a call posts: by budget, the time until which its rank posts no more.
    paused_until: dict[str, float] = {}  # noqa: RUF012
    # Whether its rank has made its last call.
    is_final: bool = False
    # Whether it has receives that it publishes only once they have ended, or never.
    has_unseen_receives: bool = False

    @property
    def start(self) -> int:
        """The number before its first collective."""
        return self.last - len(self.order)

    def call(self, index: int) -> PeerCall:
        return PeerCall(
            decode_fingerprint(self.calls[index].encode()), self.sites[self.site_of[index]]
        )


@functools.lru_cache(maxsize=256)  # The same few come at every step.
def decode_fingerprint(text: bytes) -> Fingerprint:
    return decode(Fingerprint, text)


class Pairing:
    """Which of one group's p2p calls have been paired. Its `Comparison` guards it."""

    def __init__(self, call_log: CallLog, channel: Channel) -> None:
        self._call_log = call_log
        self._shm = channel.shm
        self._warnings = channel.warnings
        # By route: the number of the latest that has been paired.
        self._paired: dict[Route, int] = {}

    def remote(self, count: int = WINDOW) -> list[RecordedCall]:
        """Return those of this rank's latest sends and receives that are with other hosts."""
        p2p_log = self._call_log.p2p_log
        members = self._call_log.members
        return [
            each
            for each in (p2p_log.last(min(count, WINDOW)) if p2p_log else ())
            if each.number and members[each.peer or 0] not in self._shm.peers
        ]

    def unpaired_peers(self) -> set[int]:
        return {each.peer or 0 for each in self.remote() if not self.is_paired(each)}

    def is_paired(self, own: RecordedCall) -> bool:
        return own.route is not None and own.number <= self._paired.get(own.route, 0)

    def conflict_in(self, peer: int, window: Window, is_posted: bool) -> Conflict | None:
        """A window that a call has posted may leave out what the peer's watchdog has published."""
        theirs = {
            (Route(not half.route.is_send, peer, half.route.tag), half.number): half
            for half in window.halves
            if half.route.peer == self._call_log.index
        }
        if not theirs:
            return None
        ours = {(each.route, each.number): each for each in self.remote() if each.route}
        self._paired = {route: n for route, _ in ours if (n := self._paired.get(route))}

        def earlier_tags(route: Route, number: int) -> Iterator[tuple[int, int]]:
            for earlier in range(number - 1, number - LONGEST_SWAP, -1):
                if (route, earlier) not in ours or (route, earlier) not in theirs:
                    return
                yield ours[route, earlier].tag, theirs[route, earlier].tag

        for (route, number), own in ours.items():
            if (route, number) not in theirs or self.is_paired(own):
                continue
            tag = theirs[route, number].tag
            call, site = window.call(theirs[route, number].call)
            half = PeerCall(call._replace(tag=tag), site)
            earlier = earlier_tags(route, number)
            conflict = conflict_of_pair(self._call_log, own, half, earlier, self._warnings)
            if conflict:
                return conflict
            follows_on = number == self._paired.get(route, 0) + 1
            if (follows_on and tag == own.tag) or not is_posted:
                self._paired[route] = number
        return None


def conflict_of_pair(
    call_log: CallLog,
    ours: RecordedCall,
    theirs: PeerCall,
    earlier_tags: Iterable[tuple[int, int]],
    warnings: Warnings,
) -> Conflict | None:
    """Compare a send with its receive. `earlier_tags` are of the pairs before, the newest first."""
    peer = call_log.members[ours.peer or 0]
    found = Conflict(ours.number, peer, theirs, is_certain=False, p2p=ours)
    if fingerprint.difference(ours.event.fingerprint, 0, theirs.fingerprint, 0):
        return found
    if ours.tag == theirs.fingerprint.tag:
        return None
    if closes_a_swap([(ours.tag, theirs.fingerprint.tag), *earlier_tags]):
        return found._replace(is_a_swap=True)
    halves = PeerCall(ours.call, ours.event.origin.text), theirs
    pair = " meets ".join(
        f"{as_users_see_it(call, call_log.members)} ({at})" for call, at in halves
    )
    rank = call_log.members[call_log.index]
    message = f"on rank {rank}, {pair}. NCCL ignores tags, and pairs them by order."
    warnings.once(f"tags {call_log.key} {ours.event.site}", message)
    return None


def conflicts_of_wildcards(call_log: CallLog, warnings: Warnings) -> Iterator[Conflict]:
    """Compare each finished receive from any rank with the send that it took."""
    p2p_log = call_log.p2p_log
    while p2p_log and p2p_log.wildcards:
        ended = p2p_log.wildcards.take_ended()
        if not ended:
            return
        receipt = Receipt()
        theirs = p2p_log.post_as_named(ended, call_log.count, receipt)
        conflict = theirs and conflict_of_pair(call_log, receipt.call_id, theirs, (), warnings)
        if conflict:
            yield conflict._replace(is_certain=True)
