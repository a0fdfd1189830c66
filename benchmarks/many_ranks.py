"""The watchdog's protocol with simulated ranks on a real TCPStore: python -m benchmarks.many_ranks

Each rank is a real watchdog and ledger on a host of its own. Only the clock and the collectives are
simulated: one loop records fingerprints for every rank and steps each watchdog in turn.
"""

import collections
import logging
import secrets
import time

from benchmarks.harness import heading, say, serve_store
from safecoll._checks.monitor.channel import Channel
from safecoll._checks.monitor.store import JobStore
from safecoll._checks.monitor.watchdog import Watchdog
from safecoll._checks.record.board import Board
from safecoll._checks.record.fingerprint import Fingerprint
from safecoll._checks.record.ledger import Ledger
from safecoll._errors import Warnings
from safecoll._torch import stores

TICK = 0.25
GRADIENTS = Fingerprint("all_reduce", "float32", numel=74, shape=(74,), op="SUM")


class CountingStore(JobStore):
    def __init__(self, client, prefix):
        super().__init__(lambda: client, prefix)
        self.traffic = collections.Counter()

    def request(self, method, key, *values):
        returned = super().request(method, key, *values)
        self.traffic.update(requests=1, bytes=len(key) + sum(map(len, (*values, returned or b""))))
        return returned


class Simulation:
    def __init__(self, size):
        self.server, self.now = serve_store(), 0.0
        client, job = stores.connector(self.server, 10)(), secrets.token_hex(8)
        self.stores = [CountingStore(client, f"safecoll/{job}/") for _ in range(size)]
        self.watchdogs, self.ledgers, members = [], [], list(range(size))
        for rank, store in enumerate(self.stores):
            board = Board(rank)
            watchdog = Watchdog(Channel(size, board, store, Warnings()))
            ledger = Ledger("world", "the default group", members, board, watchdog, bool)
            watchdog.adopt(ledger)
            self.watchdogs.append(watchdog)
            self.ledgers.append(ledger)

    def tick(self):
        self.now += TICK
        for watchdog in self.watchdogs:
            watchdog.step(self.now)

    def healthy_traffic(self, seconds):
        """The most requests and bytes per second of any rank, at 40 collectives per second."""
        for _ in range(round(seconds / TICK)):
            for ledger in self.ledgers:
                for _ in range(10):
                    ledger.record(GRADIENTS, None, [0])
            self.tick()
        return [
            max(s.traffic[unit] for s in self.stores) / seconds for unit in ("requests", "bytes")
        ]

    def mismatch(self, call_of_rank):
        """The simulated seconds until every rank has the error."""
        for rank, ledger in enumerate(self.ledgers):
            ledger.record(call_of_rank(rank), None, [0])
        start = self.now
        while not all(ledger.error for ledger in self.ledgers):
            assert self.now - start < 30, "some rank never learned"
            self.tick()
        return self.now - start


if __name__ == "__main__":
    logging.getLogger("safecoll").setLevel(logging.CRITICAL)
    heading("Ranks", "Requests/s", "Bytes/s", "All know after", "Real time for that", "Report")
    for ranks in (8, 64, 1024):
        simulation = Simulation(ranks)
        requests, volume = simulation.healthy_traffic(10)
        begun = time.monotonic()
        delay = simulation.mismatch(lambda rank: Fingerprint("barrier") if rank == 5 else GRADIENTS)
        lines = len(str(simulation.ledgers[0].error).splitlines())
        spent = f"{time.monotonic() - begun:.2f} s"
        say(ranks, f"{requests:.1f}", f"{volume:.0f}", f"{delay} s", spent, f"{lines} lines")
