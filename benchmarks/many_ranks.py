"""The watchdog's protocol with simulated ranks on a real TCPStore: python -m benchmarks.many_ranks

Each rank is a real watchdog and ledger on a host of its own. Only the clock and the collectives are
simulated: one loop posts fingerprints for every rank and steps each watchdog in turn.
"""

import collections
import logging
import secrets
import time

from benchmarks.harness import heading, say, serve_store
from safecoll._checks.board import Board
from safecoll._checks.channel import Channel, JobStore, Warnings
from safecoll._checks.fingerprint import Fingerprint
from safecoll._checks.ledger import Ledger
from safecoll._checks.watchdog import Watchdog

TICK = 0.25
GRADIENTS = Fingerprint("all_reduce", "float32", numel=74, shape=(74,), op="SUM")


class CountingStore:
    def __init__(self, store):
        self.store, self.traffic = store, collections.Counter()

    def __getattr__(self, method):
        def call(key, *values):
            returned = getattr(self.store, method)(key, *values)
            self.traffic.update(
                requests=1, bytes=len(key) + sum(map(len, (*values, returned or b"")))
            )
            return returned

        return call


class Simulation:
    def __init__(self, size):
        self.server, self.now = serve_store(), 0.0
        self.stores = [CountingStore(self.server) for _ in range(size)]
        self.watchdogs, self.ledgers = [], []
        job, members = secrets.token_hex(8), list(range(size))
        for rank, store in enumerate(self.stores):
            board, warnings = Board(rank), Warnings()
            shared = JobStore(lambda store=store: store, job, warnings)
            watchdog = Watchdog(rank, size, Channel(size, board, shared, warnings))
            ledger = Ledger("world", "the default group", members, board, shared, watchdog, bool)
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
                    ledger.post(GRADIENTS)
            self.tick()
        return [
            max(s.traffic[unit] for s in self.stores) / seconds for unit in ("requests", "bytes")
        ]

    def mismatch(self, call_of_rank):
        """The simulated seconds until every rank has the error."""
        for rank, ledger in enumerate(self.ledgers):
            ledger.post(call_of_rank(rank))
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
