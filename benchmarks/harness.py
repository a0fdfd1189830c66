"""Times variants of one operation side by side, on real ranks."""

import functools
import gc
import os
import random
import statistics
import sys
import time

import torch
import torch.multiprocessing

import safecoll


def launch(function, ranks, *args):
    """Call `function(join, *args)` on new processes. `join(module)` forms a Gloo group."""
    server = serve_store()
    torch.multiprocessing.spawn(_start, (function, ranks, server.port, args), ranks)


def serve_store():
    return torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


def join_group(rank, ranks, port, module):
    torch.set_num_threads(1)
    if ranks > 1 and sys.platform == "linux":
        # Gloo's socket thread spins. With few cores, letting it preempt adds milliseconds of noise.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    store = torch.distributed.TCPStore("127.0.0.1", port)
    module.init_process_group("gloo", store=store, rank=rank, world_size=ranks)


def _start(rank, function, ranks, port, args):
    function(functools.partial(join_group, rank, ranks, port), *args)
    safecoll.destroy_process_group()


def timed(call, repeats):
    def measure():
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - start) / repeats

    return measure


def compare(measures, rounds):
    """For each variant: its median seconds, and the median of its ratio to the first variant.

    Each round runs every variant, in an order that is shuffled alike on all ranks. Taking ratios
    within a round cancels the slow drift of a shared machine.
    """
    rng, seconds = random.Random(0), {name: [] for name in measures}
    gc.collect()
    for _ in range(rounds + 1):
        for name in rng.sample(list(measures), len(measures)):
            seconds[name].append(measures[name]())
    baseline = next(iter(seconds.values()))[1:]
    return {
        name: (
            statistics.median(times[1:]),
            statistics.median(a / b for a, b in zip(times[1:], baseline, strict=True)),
        )
        for name, times in seconds.items()
    }


def say(*cells):
    """Print a row of a Markdown table, on rank 0."""
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(*cells):
    say(*cells)
    say(*["---"] * len(cells))


def verdict(ratio, target):
    return f"{ratio:.2f}x (target {target:.2f}x{'' if round(ratio, 2) <= target else ', MISSED'})"
