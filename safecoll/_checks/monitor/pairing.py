"""Pairs sends with receives where the board cannot: between hosts."""

from __future__ import annotations

import contextlib

from safecoll._checks.detectors.evidence import Call
from safecoll._checks.monitor import messages
from safecoll._checks.monitor.channel import Channel
from safecoll._checks.monitor.messages import Half, Halves
from safecoll._checks.record import fingerprint
from safecoll._checks.record.events import Conflict, Event, Issued, indexed
from safecoll._checks.record.ledger import Ledger

_WINDOW, _STRICT_SLOTS = 256, 256
_PEERS_AT_A_TIME = 2


class Pairing:
    def __init__(self, ledger: Ledger, channel: Channel) -> None:
        self._ledger, self._channel = ledger, channel
        self._published = 0
        # By group rank: this rank's latest transfer with it, once that has been paired.
        self._paired: dict[int, Issued] = {}
        self._visits: dict[int, int] = {}
        self._keys: set[str] = set()

    def erase(self) -> None:
        while self._keys:
            self._channel.store.delete(self._keys.pop())

    def publish(self) -> None:
        transfers = self._ledger.transfers
        if not transfers or (total := transfers.total) == self._published:
            return
        if own := self._remote():
            distinct, order = indexed([each.event for each in own])
            pairs = zip(own, order, strict=True)
            halves = [(each.route, each.number, each.tag, at) for each, at in pairs if each.route]
            window = Halves(list(map(published, distinct)), halves)
            self._put(self._window_key(self._ledger.index), window)
        self._published = self._published if self._channel.store.failure else total

    def find_conflict(self) -> Conflict | None:
        own = self._remote()
        latest = {each.peer: each for each in own if each.peer is not None}
        unpaired = [peer for peer, each in latest.items() if self._paired.get(peer) != each]
        for peer in sorted(unpaired, key=lambda p: self._visits.get(p, 0))[:_PEERS_AT_A_TIME]:
            self._visits[peer] = max(self._visits.values(), default=0) + 1
            if not (found := self._channel.store.get(self._window_key(peer))):
                continue
            calls, halves = messages.decode(Halves, found)
            theirs = {
                (not is_send, tag_of_route, number): (calls[at][0]._replace(tag=tag), calls[at][1])
                for (is_send, to, tag_of_route), number, tag, at in halves
                if to == self._ledger.index
            }
            for each in own:
                half = each.route and theirs.get((each.route[0], each.route[2], each.number))
                if half and each.peer == peer:
                    self._paired[peer] = each
                    if conflict := self._ledger.conflict_in(each, half, is_certain=False):
                        return conflict
        return None

    def pair_before_sending(self, own: Issued) -> None:
        """Under "strict", on the caller's thread. The later of the two sees the other's half."""
        if not (own.route and self._is_remote(own)):
            return
        ledger, (is_send, peer, tag) = self._ledger, own.route
        ends = (ledger.index, peer) if is_send else (peer, ledger.index)
        key = f"{ledger.key}/pair/{ends[0]}/{ends[1]}/{hash((tag, own.number)) % _STRICT_SLOTS}"
        self._put(f"{key}/{is_send}", Half(tag, own.number, own.tag, published(own.event)))
        theirs = None
        with contextlib.suppress(ValueError):
            theirs = messages.decode(Half, self._channel.store.get(f"{key}/{not is_send}") or b"")
        if theirs and theirs[:2] == (tag, own.number):
            call, site = theirs.call
            ledger.pair(own, (call._replace(tag=theirs.tag), site), is_certain=False)

    def _remote(self) -> list[Issued]:
        transfers = self._ledger.transfers
        return list(filter(self._is_remote, transfers.last(_WINDOW))) if transfers else []

    def _is_remote(self, own: Issued) -> bool:
        peer = own.peer
        is_paired = own.number and peer is not None
        return bool(is_paired) and self._ledger.members[peer or 0] not in self._channel.board.peers

    def _window_key(self, index: int) -> str:
        return f"{self._ledger.key}/transfers/{index}"

    def _put(self, key: str, message: object) -> None:
        self._keys.add(key)
        self._channel.store.put(key, messages.encode(message))


def published(event: Event) -> Call:
    return Call(fingerprint.fitted(event.fingerprint), str(event.site))
