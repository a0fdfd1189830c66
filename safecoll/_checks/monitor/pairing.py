"""Pairs sends with receives where the board cannot: between hosts."""

from __future__ import annotations

from collections.abc import Iterator

from safecoll._checks.monitor.messages import Window
from safecoll._checks.record.board import Board
from safecoll._checks.record.events import Conflict, Issued, Route
from safecoll._checks.record.ledger import Ledger
from safecoll._checks.record.transfers import LONGEST_SWAP

WINDOW = 256


class Pairing:
    """Which of one group's transfers have been paired. Its `Comparison` guards it."""

    def __init__(self, ledger: Ledger, board: Board) -> None:
        self._ledger, self._board = ledger, board
        # By route: the number of the latest that has been paired.
        self._paired: dict[Route, int] = {}

    def remote(self, count: int = WINDOW) -> list[Issued]:
        """Among this rank's latest transfers, those with other hosts."""
        transfers, members = self._ledger.transfers, self._ledger.members
        return [
            each
            for each in (transfers.last(min(count, WINDOW)) if transfers else ())
            if each.number and members[each.peer or 0] not in self._board.peers
        ]

    def unpaired_peers(self) -> set[int]:
        return {each.peer or 0 for each in self.remote() if not self.is_paired(each)}

    def is_paired(self, own: Issued) -> bool:
        return own.route is not None and own.number <= self._paired.get(own.route, 0)

    def conflict_in(self, peer: int, window: Window, is_posted: bool) -> Conflict | None:
        """A window that a call has posted may leave out what the peer's watchdog has published."""
        theirs = {
            ((not is_send, peer, tag_of_route), number): (tag, index)
            for is_send, to, tag_of_route, number, tag, index in window.halves
            if to == self._ledger.index
        }
        if not theirs:
            return None
        ours = {(each.route, each.number): each for each in self.remote() if each.route}
        self._paired = {route: n for route, _ in ours if (n := self._paired.get(route))}

        def earlier_tags(route: Route, number: int) -> Iterator[tuple[int, int]]:
            for earlier in range(number - 1, number - LONGEST_SWAP, -1):
                if (route, earlier) not in ours or (route, earlier) not in theirs:
                    return
                yield ours[route, earlier].tag, theirs[route, earlier][0]

        for (route, number), own in ours.items():
            if (route, number) not in theirs or self.is_paired(own):
                continue
            tag, index = theirs[route, number]
            call, site = window.call(index)
            half = call._replace(tag=tag), site
            if conflict := self._ledger.conflict_in(own, half, False, earlier_tags(route, number)):
                return conflict
            follows_on = number == self._paired.get(route, 0) + 1
            if (follows_on and tag == own.tag) or not is_posted:
                self._paired[route] = number
        return None
