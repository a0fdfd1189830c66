"""Under "strict": compares every call across hosts before it is sent, and waits for nobody."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TypeAlias

from safecoll._checks.exchange import messages
from safecoll._checks.exchange.channel import Channel
from safecoll._checks.exchange.messages import Arrival, Half
from safecoll._checks.record import fingerprint
from safecoll._checks.record.call_log import CallLog
from safecoll._checks.record.events import Event, Issued, PeerCall
from safecoll._faults.site import Where

_SLOTS = 1024
_TRANSFER_SLOTS = 256


# Given a group rank and its call. It raises if that proves to differ.
CompareWith: TypeAlias = Callable[[int, PeerCall], None]


class Strict:
    """One group's, on the caller's thread. The later of two ranks sees what the other has put."""

    def __init__(
        self, call_log: CallLog, channel: Channel, is_trusted: Callable[[int], bool]
    ) -> None:
        self._call_log = call_log
        self._channel = channel
        self._is_trusted = is_trusted
        self._arrivals: dict[int, bytes] = {}
        self._transfer_keys: set[str] = set()

    def erase(self) -> None:
        call_log = self._call_log
        store = self._channel.store
        while self._transfer_keys:
            store.delete(self._transfer_keys.pop())
        for slot in self._arrivals:
            if slot % len(call_log.members) == call_log.index:
                store.delete(f"{call_log.key}/strict/{slot}")

    def compare(self, number: int, event: Event, compare_with: CompareWith) -> None:
        """Compare with the first rank to reach this number. The keys form a ring."""
        call_log = self._call_log
        store = self._channel.store
        slot = number % _SLOTS
        key = f"{call_log.key}/strict/{slot}"
        index = call_log.index
        head = b"[%d," % number
        tail = b",%s]" % event.brief
        ours = b"%s%d%s" % (head, index, tail)
        expected = self._arrivals.get(slot, b"")
        while found := store.compare_set(key, expected, ours):
            self._arrivals[slot] = found
            is_alike = found.startswith(head) and found.endswith(tail)
            if is_alike or found == expected or self._settles(number, compare_with, found):
                break
            expected = found
        if event.balance is not None:  # Splits have to pair up with every rank's.
            store.put(f"{key}/{index}", messages.encode(Arrival(number, index, event.fingerprint)))
            for other in set(range(len(call_log.members))) - {index}:
                self._settles(number, compare_with, store.get(f"{key}/{other}") or b"")
        # Until a call has finished, a rank of this host may not be on the board yet.
        if store.failure and not call_log.is_on_one_host and number > 2:
            self._channel.warn_of_the_store()

    def _settles(self, number: int, compare_with: CompareWith, found: bytes) -> bool:
        """Compare with an `Arrival`. False if it is to be replaced: old, taken back, or junk."""
        call_log = self._call_log
        theirs = None
        with contextlib.suppress(ValueError):
            their_number, index, text = found[1:-1].split(b",", 2)
            theirs = Arrival(int(their_number), int(index), messages.decode_fingerprint(text))
        others = range(len(call_log.members))
        if not theirs or theirs.group_rank == call_log.index or theirs.group_rank not in others:
            return False
        if theirs.number == number and self._is_trusted(theirs.group_rank):
            compare_with(theirs.group_rank, PeerCall(theirs.fingerprint, Where("line unknown")))
        return theirs.number >= number

    def other_half(self, own: Issued) -> PeerCall | None:
        """Post a send or a receive, and read its peer's if that is there."""
        assert own.route
        call_log = self._call_log
        store = self._channel.store
        is_send, peer, tag = own.route
        ends = (call_log.index, peer) if is_send else (peer, call_log.index)
        key = f"{call_log.key}/pair/{ends[0]}/{ends[1]}/{hash((tag, own.number)) % _TRANSFER_SLOTS}"
        call = PeerCall(fingerprint.decode(own.event.brief), own.event.origin.text)
        self._transfer_keys.add(f"{key}/{is_send}")
        store.put(f"{key}/{is_send}", messages.encode(Half(tag, own.number, own.tag, call)))
        theirs = None
        with contextlib.suppress(ValueError):
            theirs = messages.decode(Half, store.get(f"{key}/{not is_send}") or b"")
        if not (theirs and theirs.tag_of_route == tag and theirs.number == own.number):
            return None
        their_call, site = theirs.call
        return PeerCall(their_call._replace(tag=theirs.tag), site)
