"""Times variants of one operation side by side, on real ranks."""

import argparse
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
from safecoll._core.communicator import communicator_of
from safecoll.testing._rank import SHARED_GPU

IS_DOUBLE = "CUDA_DOUBLE_DEVICES" in os.environ


def arguments(description, ranks=None):
    """The command line. `ranks` has the default number for each backend, if it can be chosen."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--backend", choices=["gloo", "nccl"], default="gloo")
    if ranks:
        parser.add_argument("--ranks", type=int, help=f"default: {ranks}")
    parsed = parser.parse_args()
    parsed.ranks = (parsed.ranks or ranks[parsed.backend]) if ranks else 2
    if parsed.backend == "nccl":
        if not (torch.distributed.is_nccl_available() and torch.cuda.device_count()):
            parser.error("--backend nccl needs a GPU and a CUDA build of torch")
        if torch.cuda.device_count() < parsed.ranks:
            print("Ranks share a GPU and take turns on it, so these times mean little.\n")
    return parsed


def launch(function, ranks, *args, backend="gloo"):
    """Call `function(join, *args)` on new processes. `join(module)` returns the rank's device."""
    server = serve_store()
    torch.multiprocessing.spawn(_start, (function, ranks, server.port, backend, args), ranks)


def serve_store():
    return torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


def join_group(rank, ranks, port, module, backend="gloo"):
    torch.set_num_threads(1)
    device = torch.device("cpu")
    if backend == "nccl":
        if torch.cuda.device_count() < ranks:
            os.environ.update({name: value.format(rank=rank) for name, value in SHARED_GPU.items()})
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
    elif ranks > 1 and sys.platform == "linux":
        # Gloo's socket thread spins. With few cores, letting it preempt adds milliseconds of noise.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    store = torch.distributed.TCPStore("127.0.0.1", port)
    bound = {"device_id": device} if backend == "nccl" else {}
    module.init_process_group(backend, store=store, rank=rank, world_size=ranks, **bound)
    return device


def _start(rank, function, ranks, port, backend, args):
    function(functools.partial(join_group, rank, ranks, port, backend=backend), *args)
    safecoll.destroy_process_group()


def why_not_direct():
    return communicator_of(torch.distributed.group.WORLD, "cuda").transport.why_not_direct


def paths(device):
    """By the name of each variant of safecoll that can run here: its value of the setting nccl."""
    if device.type == "cpu":
        return {"safecoll": "torch"}
    safecoll.configure(nccl="direct")
    if not why_not_direct():
        return {"safecoll": "torch", "safecoll, direct": "direct"}
    if torch.distributed.get_rank() == 0:
        print(f"The direct path is left out, because {why_not_direct()}.", file=sys.stderr)
    return {"safecoll": "torch"}


def on_path(path, measure):
    def measure_on_path():
        safecoll.configure(nccl=path)
        # The first call after a change of setting looks the group up again.
        safecoll.all_reduce(torch.zeros(1, device="cuda" if _has_gpu() else "cpu"))
        return measure()

    return measure_on_path


def _has_gpu():
    return torch.cuda.is_initialized()


def timed(call, repeats, *, until_done=False):
    """Seconds per call. That is the host's time alone, unless `until_done` waits for the GPU."""

    def measure():
        if _has_gpu():
            torch.cuda.synchronize()
        # On the doubles other threads play the GPU, and their time is not the host's.
        clock = time.thread_time if IS_DOUBLE and not until_done else time.perf_counter
        start = clock()
        for _ in range(repeats):
            call()
        if until_done and _has_gpu():
            torch.cuda.synchronize()
        return (clock() - start) / repeats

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


def report(case, measures, rounds, targets, *more):
    """Print a row for each variant. Each of `more` gives a further cell, from a name and a time."""
    for name, (seconds, ratio) in compare(measures, rounds).items():
        shown = f"{seconds * 1e3:.1f} ms" if seconds > 0.002 else f"{seconds * 1e6:.1f} µs"
        judged = verdict(ratio, targets[name]) if name in targets else f"{ratio:.2f}x"
        say(case, name, shown, judged, *(cell(name, seconds) for cell in more))


def clone_then_reduce(tensor):
    torch.distributed.all_reduce(tensor.clone())


def at_level(checks, call, repeats, path="torch", until_done=False):
    """Plain torch is measured with no trace of the checks, so they restart for each sample."""

    def measure():
        timed(call, min(repeats // 4, 20) or 1)()  # The checks learn a call by its line.
        return timed(call, repeats, until_done=until_done)()

    def restart_and_measure():
        safecoll.configure(checks=checks)
        safecoll.watch()
        torch.distributed.barrier()
        return on_path(path, measure)()

    return restart_and_measure
