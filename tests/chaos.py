"""Random correct programs, while everything that the checks rely on goes wrong.

    python -m tests.chaos --jobs 20

Each job draws its ranks, hosts and level of checks from its seed, and then runs the oracle's random
calls. Meanwhile signals arrive, the shared folder is deleted, the store's server is stopped, ranks
are paused or hold the GIL, and the collector runs at almost every allocation.
"""

import argparse
import collections
import ctypes
import gc
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
import warnings

import torch
import torch.distributed as torch_dist

import safecoll as dist
from tests import job, oracle
from tests.ranks import subgroup, tcp_store

_ROUND_SECONDS = 0.3


def _serve_the_store(folder, parent):
    tcp_store(0, folder)
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(0)


def _make_trouble(seed, folder, server, pids, report):
    """In a process of its own, so that it can stop every rank."""
    rng = random.Random(seed)

    def pause(pid, seconds):
        os.kill(pid, signal.SIGSTOP)
        time.sleep(seconds)
        os.kill(pid, signal.SIGCONT)

    troubles = {
        "signals": lambda: [os.kill(rng.choice(pids), signal.SIGUSR1) for _ in range(50)],
        "deleted folders": lambda: shutil.rmtree(f"{folder}/shm", ignore_errors=True),
        "store stalls": lambda: pause(server, rng.choice([0.3, 1, 4])),
        "paused ranks": lambda: pause(rng.choice(pids), rng.choice([0.1, 0.5, 3])),
    }
    while True:
        for name in rng.sample(list(troubles), len(troubles)):
            time.sleep(rng.random() * _ROUND_SECONDS)
            if os.path.exists(f"{folder}/calm") or os.getppid() != pids[0]:
                os._exit(0)
            troubles[name]()
            os.write(report, f"{name}\n".encode())


def survive(rank, join, seed, size, seconds, folder):
    rng = random.Random(seed)
    hosts, checks = rng.choice([1, 2, size]), rng.choice(["on", "strict"])
    if rank == 0:
        server = os.fork() or _serve_the_store(folder, os.getppid())
    os.makedirs(shm_dir := f"{folder}/shm/{rank * hosts // size}", exist_ok=True)
    dist.configure(checks=checks, stall_after=1, slow_after=1)
    join(store=tcp_store(1, folder), shm_dir=shm_dir)
    for members in oracle.GROUPS[size]:
        subgroup(*members)
    signal.signal(signal.SIGUSR1, lambda *_: gc.collect(0))
    torch_dist.all_gather_object(pids := [None] * size, os.getpid())
    if rank == 0:
        report = os.open(f"{folder}/troubles", os.O_WRONLY | os.O_CREAT)
        troublemaker = os.fork() or _make_trouble(seed, folder, server, pids, report)
    warnings.simplefilter("ignore")
    gc.freeze()
    gc.set_threshold(1)
    threading.excepthook = sys.unraisablehook = lambda failure: os._exit(3)

    calls, deadline = 0, time.monotonic() + seconds
    while not dist.any_rank(time.monotonic() > deadline):
        for _ in range(20):
            call, calls = rng.choice(oracle.CALLS), calls + 1
            oracle.assert_case_matches(call, f"{seed} {calls}", rank, size)
            if rng.random() < 0.01 and rng.randrange(size) == rank:
                ctypes.PyDLL(None).usleep(300_000)
        torch_dist.all_reduce(total := torch.tensor(rank))  # Through the kernel.
        assert total == sum(range(size)) and dist.run_on_main(lambda: rank) == 0

    if rank == 0:
        open(f"{folder}/calm", "w").close()
        os.waitpid(troublemaker, 0)
    dist.barrier()
    try:  # The checks must still be working.
        dist.barrier() if rank else dist.all_reduce(torch.ones(1))
    except dist.MismatchError as error:
        assert error.calls[rank]["site"].endswith("in survive")
        print(json.dumps({"calls": calls}))
    dist.destroy_process_group()


def run(seed, seconds):
    """Raises unless the job survives. Returns how many calls it made, and of each trouble."""
    size = random.Random(seed).choice([2, 3, 4])
    with tempfile.TemporaryDirectory() as folder:
        statuses, outputs = job.run(
            survive, seed, size, seconds, folder, ranks=size, seconds=seconds + 90
        )
        assert statuses == [0] * size, f"seed {seed}: {statuses}\n" + "\n".join(outputs)
        for output in outputs:
            assert '{"calls": ' in output and output.count("ranks disagree") <= 1, output
            assert "carries on" not in output and "Traceback" not in output, output
        with open(f"{folder}/troubles") as file:
            counts = collections.Counter(file.read().splitlines())
    return counts + collections.Counter(
        json.loads(outputs[0][outputs[0].index('{"calls') :].splitlines()[0])
    )


if __name__ == "__main__":
    from tests import chaos  # The ranks find `survive` by its module's name.

    parser = argparse.ArgumentParser(description="Runs jobs of 30 seconds each.")
    parser.add_argument("--jobs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="the first job's")
    chosen, totals = parser.parse_args(), collections.Counter()
    for number in range(chosen.seed, chosen.seed + chosen.jobs):
        totals += chaos.run(number, 30)
        print(f"after seed {number}:", dict(totals), flush=True)
