"""The watchdog's protocol with simulated ranks: python -m benchmarks.many_ranks [RANKS...]

Each rank is a real watchdog with real ledgers, on a host of its own. One loop records fingerprints
for every rank and steps each watchdog in turn, by a simulated clock. Their store is a dict that
counts requests, and what one costs is measured on a real TCPStore's server.
"""

import collections
import logging
import multiprocessing
import os
import random
import sys
import time
import types

from benchmarks.harness import heading, say, serve_store
from safecoll._checks.monitor.channel import Channel
from safecoll._checks.monitor.store import JobStore
from safecoll._checks.monitor.watchdog import Watchdog
from safecoll._checks.record.board import Board
from safecoll._checks.record.events import to_ranges
from safecoll._checks.record.fingerprint import Fingerprint
from safecoll._checks.record.ledger import Ledger
from safecoll._errors import Warnings
from safecoll._torch import stores, torch_dist

TICK = 0.5
_NO_PATIENCE = types.SimpleNamespace(seconds=0, spend=id)
GRADIENTS = Fingerprint("all_reduce", "float32", numel=74, shape=(74,), op="SUM")


class SimulatedStore(JobStore):
    def __init__(self):
        super().__init__(object, "")
        self.values, self.traffic = {}, collections.Counter()

    def request(self, method, key, *arguments):
        found = self.values.get(key)
        if method == "compare_set" and (found or b"") == arguments[0]:
            self.values[key] = found = arguments[1]
        elif method in ("set", "append"):
            self.values[key], found = (found or b"") * (method == "append") + arguments[0], None
        elif method == "delete_key":
            self.values.pop(key, None)
        self.traffic.update(requests=1, bytes=sum(map(len, (key, *arguments, found or b""))))
        return found or (arguments[0] if method == "compare_set" else None)


class Simulation:
    """Beside the default group, each rank is in one group of each of `sizes`."""

    def __init__(self, size, sizes=()):
        self.store, self.now = SimulatedStore(), 0.0
        self._shapes = 0
        boards = [Board(rank) for rank in range(size)]
        self.watchdogs = [Watchdog(Channel(size, b, self.store, Warnings())) for b in boards]
        for watchdog in self.watchdogs:  # One loop runs all ranks, so none can wait for another.
            watchdog.gatekeeper.gate.patience = _NO_PATIENCE
        self.ledgers, self._others = self._group("the default group", range(size)), []
        for number, part in enumerate(sizes):
            for first in range(size // part):
                self._others += self._group(f"group {number}", range(first, size, size // part))

    def _group(self, title, members):
        ledgers, ranges = [], to_ranges(members)
        for watchdog in map(self.watchdogs.__getitem__, members):
            board = watchdog.channel.board
            ledgers.append(Ledger(f"{title} {members}", title, members, board, watchdog, bool))
            ledgers[-1].ranges = ranges
            watchdog.adopt(ledgers[-1])
        return ledgers

    def tick(self):
        self.now += TICK
        for watchdog in self.watchdogs:
            watchdog.step(self.now)

    def work(self, seconds, is_ever_new=False):
        """The job's requests and bytes per second, at 4 collectives per second on every group.

        With `is_ever_new`, no call repeats, and every rank has a check point twice a second.
        """
        self.store.traffic.clear()
        for _ in range(round(seconds / TICK)):
            for _ in range(2):
                self._shapes += 1
                call = GRADIENTS._replace(numel=self._shapes) if is_ever_new else GRADIENTS
                for ledger in self.ledgers + self._others:
                    ledger.record(call, None, [0])
            for ledger, watchdog in zip(self.ledgers, self.watchdogs, strict=False):
                if is_ever_new:
                    watchdog.gatekeeper.check_barrier(ledger, is_new=False)
            self.tick()
        return [self.store.traffic[unit] / seconds for unit in ("requests", "bytes")]

    def spend_savings(self):
        """As long after start-up: each rank is somewhere in the rest that refills a budget."""
        spread = random.Random(0)
        for watchdog in self.watchdogs:
            gate = watchdog.gatekeeper.gate
            states = [gate._state_of(group) for group in watchdog.groups]
            for budget in (gate._for_check_points, *(each.for_new_calls for each in states)):
                budget.spend(budget.left)
                budget.is_resting()
                rested = spread.random() * (budget.rests_until - watchdog.pace.wall_time)
                budget.rests_until -= rested
                budget._filled_at -= rested

    @staticmethod
    def record_as_familiar(ledger, call):
        """Only the watchdogs compare it, which is the slowest way for a mismatch to be found."""
        ledger._is_new = lambda *_: False
        ledger.record(call, None, [0])

    def mismatch(self, call_of_rank, enough=all):
        """The simulated seconds until every rank has the error, or with `any` until one has."""
        for rank, ledger in enumerate(self.ledgers):
            self.record_as_familiar(ledger, call_of_rank(rank))
        start = self.now
        while not enough(ledger.error for ledger in self.ledgers):
            assert self.now - start < 60, "some rank never learned"
            self.tick()
        for ledger in self.ledgers:  # The error is the simulated ranks', and not this process's.
            ledger.was_raised.set()
        return self.now - start


def _serve(pipe):
    server = serve_store()
    pipe.send(server.port)
    while pipe.recv():
        pipe.send(time.process_time())


def seconds_per_request(size):
    """Of the server's processor, for 64 clients that publish `size` bytes and read them."""
    ours, theirs = multiprocessing.Pipe()
    (server := multiprocessing.get_context("fork").Process(target=_serve, args=[theirs])).start()
    connect = stores.connector(torch_dist.TCPStore("127.0.0.1", ours.recv()), 10)
    clients, value = [connect() for _ in range(64)], os.urandom(size)
    ours.send(True)
    before = ours.recv()
    for number in range(20_000):
        clients[number % 64].set(key := f"window/{number}", value)
        time.sleep(0)
        clients[number % 64].compare_set(key, b"?", b"?")
    ours.send(True)
    spent = ours.recv() - before
    ours.send(False)
    server.join()
    return spent / 40_000


if __name__ == "__main__":
    logging.getLogger("safecoll").setLevel(logging.CRITICAL)
    cost = seconds_per_request(200)
    print(f"A request takes {cost * 1e6:.1f} µs of the server's time.\n")
    heading(
        "Ranks",
        "Requests/s",
        "Bytes each",
        "Store busy",
        "With every call new",
        "Mismatch named after",
        "Report",
    )
    for ranks in map(int, sys.argv[1:] or (64, 1024, 16384)):
        simulation = Simulation(ranks, sizes=(8, 8, ranks // 8))
        simulation.work(1)
        period = simulation.watchdogs[0].pace.window_seconds
        requests, volume = simulation.work(max(TICK * round(period / TICK), 8))
        simulation.spend_savings()
        simulation.work(TICK, is_ever_new=True)  # Ranks say that they rest.
        most, _ = simulation.work(max(TICK * round(period / TICK), 8), is_ever_new=True)
        # The worst case: the odd rank has only just published its calls.
        key, store = simulation.ledgers[0].key, simulation.store
        before = dict(store.values)
        while store.values.get(f"{key}/window/5") is before.get(f"{key}/window/5"):
            simulation.work(TICK)
        delay = simulation.mismatch(
            lambda rank: Fingerprint("barrier") if rank == 5 else GRADIENTS, any
        )
        error = next(ledger.error for ledger in simulation.ledgers if ledger.error)
        assert error.report["suspects"] == [5]
        busy, lines = f"{requests * cost:.1%}", len(str(error).splitlines())
        say(
            ranks,
            f"{requests:.0f}",
            f"{volume / requests:.0f}",
            busy,
            f"{most * cost:.1%}",
            f"{delay} s",
            f"{lines} lines",
        )
