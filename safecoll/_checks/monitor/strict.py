"""Under "strict": compares every call across hosts before it is sent, and waits for nobody."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from safecoll._checks.detectors.evidence import Call
from safecoll._checks.monitor import messages
from safecoll._checks.monitor.channel import Channel
from safecoll._checks.monitor.messages import Arrival, Half
from safecoll._checks.record import fingerprint
from safecoll._checks.record.events import Event, Issued
from safecoll._checks.record.ledger import Ledger

_SLOTS, _TRANSFER_SLOTS = 1024, 256


class Strict:
    """One group's, on the caller's thread. The later of two ranks sees what the other has put."""

    def __init__(self, ledger: Ledger, channel: Channel, is_trusted: Callable[[int], bool]) -> None:
        self._ledger, self._channel, self._is_trusted = ledger, channel, is_trusted
        self._arrivals: dict[int, bytes] = {}
        self._transfer_keys: set[str] = set()

    def erase(self) -> None:
        ledger, store = self._ledger, self._channel.store
        while self._transfer_keys:
            store.delete(self._transfer_keys.pop())
        for slot in self._arrivals:
            if slot % len(ledger.members) == ledger.index:
                store.delete(f"{ledger.key}/strict/{slot}")

    def compare(self, number: int, event: Event) -> None:
        """Compare with the first rank to reach this number. The keys form a ring."""
        ledger, store, slot = self._ledger, self._channel.store, number % _SLOTS
        key, index = f"{ledger.key}/strict/{slot}", ledger.index
        head, tail = b"[%d," % number, b",%s]" % event.brief
        ours, expected = b"%s%d%s" % (head, index, tail), self._arrivals.get(slot, b"")
        while found := store.compare_set(key, expected, ours):
            self._arrivals[slot] = found
            is_alike = found.startswith(head) and found.endswith(tail)
            if is_alike or found == expected or self._settles(number, event, found):
                break
            expected = found
        if event.balance is not None:  # Splits have to pair up with every rank's.
            store.put(f"{key}/{index}", messages.encode(Arrival(number, index, event.fingerprint)))
            for other in set(range(len(ledger.members))) - {index}:
                self._settles(number, event, store.get(f"{key}/{other}") or b"")
        # Until a call has finished, a rank of this host may not be on the board yet.
        if store.failure and not ledger.is_on_one_host and number > 2:
            self._channel.warn_of_the_store()

    def _settles(self, number: int, event: Event, found: bytes) -> bool:
        """Compare with an `Arrival`. False if it is to be replaced: old, taken back, or junk."""
        ledger, theirs = self._ledger, None
        with contextlib.suppress(ValueError):
            their_number, index, text = found[1:-1].split(b",", 2)
            theirs = Arrival(int(their_number), int(index), messages.decode_fingerprint(text))
        others = range(len(ledger.members))
        if not theirs or theirs.group_rank == ledger.index or theirs.group_rank not in others:
            return False
        if theirs.number == number and self._is_trusted(theirs.group_rank):
            ledger.compare(number, event, theirs.group_rank, (theirs.fingerprint, "line unknown"))
        return theirs.number >= number

    def pair(self, own: Issued) -> None:
        assert own.route
        ledger, store, (is_send, peer, tag) = self._ledger, self._channel.store, own.route
        ends = (ledger.index, peer) if is_send else (peer, ledger.index)
        key = f"{ledger.key}/pair/{ends[0]}/{ends[1]}/{hash((tag, own.number)) % _TRANSFER_SLOTS}"
        call = Call(fingerprint.decode(own.event.brief), own.event.origin.text)
        self._transfer_keys.add(f"{key}/{is_send}")
        store.put(f"{key}/{is_send}", messages.encode(Half(tag, own.number, own.tag, call)))
        theirs = None
        with contextlib.suppress(ValueError):
            theirs = messages.decode(Half, store.get(f"{key}/{not is_send}") or b"")
        if theirs and theirs[:2] == (tag, own.number):
            their_call, site = theirs.call
            ledger.pair(own, (their_call._replace(tag=theirs.tag), site), is_certain=False)
