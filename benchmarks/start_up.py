"""What the start-up check adds to a start: python -m benchmarks.start_up [RANKS...]

Simulated ranks come within 10 s of each other, and make their first calls 20 s later. Each has a
real `StartUpCheck`, on a simulated clock and store. Then two real ranks start with and without it.
"""

import heapq
import logging
import random
import sys
import tempfile
import time

import torch.distributed as torch_dist
import torch.multiprocessing

import safecoll
from benchmarks.harness import heading, report, say, serve_store
from benchmarks.many_ranks import SimulatedStore, seconds_per_request
from safecoll._checks.start_up.check import StartUpCheck
from safecoll._checks.start_up.detector import Process


def simulate(places, seconds=30):
    """`places` has each process's rank and world size. Returns the requests, and the callers."""
    store, chance = SimulatedStore(), random.Random(0)
    callers, due = [], []
    for index, (rank, size) in enumerate(places):
        own = Process(
            rank, size, f"node{rank // 8}", index + 1, "", "2", str(index), "0", "train.py"
        )
        callers.append(StartUpCheck(own, None, 1800, lambda: store))
        arrival = chance.uniform(0, 10)
        heapq.heappush(due, (arrival, arrival, index))
    while due and due[0][0] < seconds:
        now, arrival, index = heapq.heappop(due)
        caller = callers[index]
        caller.step(now - arrival)
        if not caller.fatal:
            heapq.heappush(due, (now + caller.pause, arrival, index))
    return store.traffic["requests"], callers


def start_again_and_again(rank, port, folder):
    store, starts = torch_dist.TCPStore("127.0.0.1", port), iter(range(10**6))
    safecoll.configure(shm_dir=folder)

    def start(with_the_check):
        options = {"store": torch_dist.PrefixStore(str(next(starts)), store), "rank": rank}
        began = time.perf_counter()
        module = safecoll if with_the_check else torch_dist
        module.init_process_group("gloo", world_size=2, **options)
        safecoll.watch()
        safecoll.barrier()
        seconds = time.perf_counter() - began
        safecoll.destroy_process_group()
        return seconds

    measures = {
        "checks alone": lambda: start(False),
        "with the start-up check": lambda: start(True),
    }
    sys.stdout = None if rank else sys.stdout
    report("start and a barrier, 2 ranks", measures, 40, {})


if __name__ == "__main__":
    logging.getLogger("safecoll").setLevel(logging.CRITICAL)
    cost = seconds_per_request(200)
    heading("Ranks", "Requests of each", "Store's time in all", "Store busy")
    for ranks in map(int, sys.argv[1:] or (64, 1024, 16384)):
        requests, _ = simulate([(rank, ranks) for rank in range(ranks)])
        say(
            ranks,
            f"{requests / ranks:.0f}",
            f"{requests * cost:.2f} s",
            f"{requests * cost / 30:.1%}",
        )
    print()
    heading("Case", "Variant", "Time", "Ratio")
    server = serve_store()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(start_again_and_again, (server.port, folder), 2)
