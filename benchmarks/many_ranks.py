"""The watchdog's protocol with simulated ranks: python -m benchmarks.many_ranks [RANKS...]

Each rank is a real watchdog with real call logs, on a host of its own. One loop records calls
for every rank and steps each watchdog in turn, by a simulated clock. Their store is a dict that
counts requests, and what one costs is measured on a real TCPStore's server.
"""

import collections
import functools
import logging
import multiprocessing
import os
import sys
import time

from benchmarks.harness import heading, say, serve_store
from safecoll._checks.exchange import tcp
from safecoll._checks.exchange.channel import Channel
from safecoll._checks.exchange.store import JobStore
from safecoll._checks.observer import GroupObserver
from safecoll._checks.precheck import Precheck
from safecoll._checks.record.call_log import CallLog
from safecoll._checks.record.events import Receipt
from safecoll._checks.record.fingerprint import Fingerprint
from safecoll._checks.record.shared_table import SharedTable
from safecoll._checks.watchdog.loop import Watchdog
from safecoll._faults.logs import Warnings
from safecoll._faults.ranges import to_ranges

TICK = 0.5
GRADIENTS = Fingerprint("all_reduce", "float32", numel=74, shape=(74,), op="SUM")


class SimulatedStore(JobStore):
    def __init__(self):
        super().__init__(object, "")
        self.values, self.traffic = {}, collections.Counter()

    def request(self, method, key, *arguments):
        if self._thread.limit:
            self._thread.limit.requests += 1
        found = self.values.get(key)
        if method == "compare_set" and (found or b"") == arguments[0]:
            self.values[key] = found = arguments[1]
        elif method in ("set", "append"):
            self.values[key], found = (found or b"") * (method == "append") + arguments[0], None
        elif method == "delete_key":
            self.values.pop(key, None)
        self.traffic.update(requests=1, bytes=sum(map(len, (key, *arguments, found or b""))))
        return found or (arguments[0] if method == "compare_set" else None)


def _hold_without_waiting(precheck, calling, check, may_wait=True):
    Precheck._hold(precheck, calling, check, may_wait=False)


class Simulation:
    """Beside the default group, each rank is in one group of each of `sizes`."""

    tick_seconds = TICK

    def __init__(self, size, sizes=()):
        self.store, self.now = SimulatedStore(), 0.0
        boards = [SharedTable(rank) for rank in range(size)]
        self.watchdogs = [Watchdog(Channel(size, b, self.store, Warnings())) for b in boards]
        self._prechecks = [Precheck(watchdog) for watchdog in self.watchdogs]
        for precheck in self._prechecks:  # One loop runs all ranks, so none can wait for another.
            precheck._hold = functools.partial(_hold_without_waiting, precheck)
        self.observers = self._group("the default group", range(size))
        self.call_logs = [observer.call_log for observer in self.observers]
        self._others = []
        for number, part in enumerate(sizes):
            for first in range(size // part):
                self._others += self._group(f"group {number}", range(first, size, size // part))

    def _group(self, title, members):
        observers, ranges = [], to_ranges(members)
        for precheck in map(self._prechecks.__getitem__, members):
            call_log = CallLog(f"{title} {members}", title, members, precheck.channel.shm, bool)
            call_log.ranges = ranges
            precheck.adopt(call_log)
            observers.append(GroupObserver(call_log, precheck))
        return observers

    def tick(self):
        self.now += self.tick_seconds
        for watchdog in self.watchdogs:
            watchdog.step(self.now)

    def work(self, seconds, is_ever_new=False):
        """The job's requests and bytes per second, at 4 collectives per second on every group.

        With `is_ever_new`, each call is taken for new, and each rank has 2 barriers a second.
        """
        self.store.traffic.clear()
        for _ in range(round(seconds / TICK)):
            for observer in self.observers + self._others:
                for _ in range(2):
                    if is_ever_new:  # Calls that really differ would not fit in one process.
                        observer._familiar.clear()
                        observer.call_log.event_at(observer.call_log.count).familiar_after = None
                    observer.record(GRADIENTS, Receipt())
            for call_log, precheck in zip(self.call_logs, self._prechecks, strict=True):
                if is_ever_new:
                    precheck.check_barrier(call_log, is_new=False)
            self.tick()
        return [self.store.traffic[unit] / seconds for unit in ("requests", "bytes")]

    def spend_savings(self):
        """As long after start-up, when the ranks live on what they earn."""
        for precheck in self._prechecks:
            precheck.budget.spend(precheck.budget.left)

    @staticmethod
    def record_as_familiar(observer, call):
        """Only the watchdogs compare it, which is the slowest way for a mismatch to be found."""
        observer._is_new = lambda *_: False
        observer.record(call, Receipt())

    def mismatch(self, call_of_rank, enough=all):
        """The simulated seconds until every rank has the error, or with `any` until one has."""
        for rank, observer in enumerate(self.observers):
            self.record_as_familiar(observer, call_of_rank(rank))
        start = self.now
        while not enough(call_log.error for call_log in self.call_logs):
            assert self.now - start < 60, "some rank never learned"
            self.tick()
        # The error is the simulated ranks', and not this process's.
        for call_log in self.call_logs:
            call_log.was_raised.set()
        return self.now - start


def _serve(pipe):
    server = serve_store()
    pipe.send(server.port)
    while pipe.recv():
        pipe.send(time.process_time())


def seconds_per_request(size):
    """Of the server's processor, for 64 clients that publish `size` bytes and read them."""
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.get_context("fork").Process(target=_serve, args=[theirs], daemon=True)
    server.start()
    connect = functools.partial(tcp._new_client, ("127.0.0.1", ours.recv()), 10)
    clients, value = [connect() for _ in range(64)], os.urandom(size)
    for client in clients:  # The server looks up each client's host name, which can take seconds.
        client.add("ready", 1, seconds=120)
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
        period = simulation.watchdogs[0].monitor.pace.window_seconds
        requests, volume = simulation.work(max(TICK * round(period / TICK), 8))
        simulation.spend_savings()
        simulation.work(TICK, is_ever_new=True)  # Ranks say that they rest.
        most, _ = simulation.work(120, is_ever_new=True)  # Rests end once a minute.
        # The worst case: the odd rank has only just published its calls.
        key, store = simulation.call_logs[0].key, simulation.store
        before = dict(store.values)
        while store.values.get(f"{key}/window/5") is before.get(f"{key}/window/5"):
            simulation.work(TICK)
        delay = simulation.mismatch(
            lambda rank: Fingerprint("barrier") if rank == 5 else GRADIENTS, any
        )
        error = next(call_log.error for call_log in simulation.call_logs if call_log.error)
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
