"""What the checks cost, beside plain torch and its DETAIL mode: python -m benchmarks.checks_cost"""

import functools
import os
import tempfile

import torch
import torch.distributed as torch_dist

import safecoll
from benchmarks.harness import compare, heading, launch, say, timed, verdict


def at_level(checks, call, repeats):
    """Plain torch is measured with no trace of the checks, so they restart for each sample."""

    def measure():
        safecoll.configure(checks=checks)
        safecoll.watch()
        torch_dist.barrier()
        for _ in range(min(repeats // 4, 20)):
            call()
        return timed(call, repeats)()

    return measure


def detail_group():
    torch_dist.set_debug_level(torch_dist.DebugLevel.DETAIL)
    group = torch_dist.new_group()
    torch_dist.set_debug_level(torch_dist.DebugLevel.OFF)
    return group


def report(case, measures, rounds, targets):
    for name, (seconds, ratio) in compare(measures, rounds).items():
        shown = f"{seconds * 1e3:.1f} ms" if seconds > 0.01 else f"{seconds * 1e6:.1f} µs"
        say(
            case, name, shown, verdict(ratio, targets[name]) if name in targets else f"{ratio:.2f}x"
        )


def small_all_reduce(join, case, targets, separate_memory=False):
    join(torch_dist)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as own_folder:
        if separate_memory:
            safecoll.configure(shm_dir=own_folder)
        tensor, repeats = torch.zeros(4), 400 if torch_dist.get_world_size() == 1 else 100
        plain, safe = (functools.partial(m.all_reduce, tensor) for m in (torch_dist, safecoll))
        measures = {
            "torch": at_level("off", plain, repeats),
            "torch, DETAIL": at_level(
                "off", functools.partial(plain, group=detail_group()), repeats
            ),
            "torch, checks on": at_level("on", plain, repeats),
            "safecoll, checks on": at_level("on", safe, repeats),
            "safecoll, strict": at_level("strict", safe, repeats),
        }
        report(case, measures, 80, targets)
        safecoll.configure(checks="off")


def ddp_step(join, case, options):
    join(torch_dist)
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[torch_dist.get_rank() % len(cores)]})
    layers = [m for _ in range(4) for m in (torch.nn.Linear(512, 512), torch.nn.BatchNorm1d(512))]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers), **options)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0), torch.randn(768, 512)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    measures = {"torch": at_level("off", step, 12), "checks on": at_level("on", step, 12)}
    report(case, measures, 40, {"checks on": 1.01})


if __name__ == "__main__":
    heading("Case", "Variant", "Time", "Ratio")
    launch(small_all_reduce, 1, "`all_reduce`, 1 rank", {"safecoll, checks on": 1.10})
    strict = {"safecoll, strict": 1.40}
    launch(small_all_reduce, 2, "`all_reduce`, 2 ranks", strict)
    launch(small_all_reduce, 2, "the same, no shared memory", strict, True)
    launch(ddp_step, 2, "DDP step, 3 collectives", {})
    launch(ddp_step, 2, "the same in small buckets, 6 collectives", {"bucket_cap_mb": 1})
