"""What the checks cost, beside plain torch and its DETAIL mode: python -m benchmarks.checks_cost"""

import functools
import os
import tempfile

import torch
import torch.distributed as torch_dist

import safecoll
from benchmarks import harness
from benchmarks.harness import heading, on_path, paths, report, timed


def at_level(checks, call, repeats, path="torch", until_done=False):
    """Plain torch is measured with no trace of the checks, so they restart for each sample."""

    def measure():
        for _ in range(min(repeats // 4, 20)):
            call()
        return timed(call, repeats, until_done=until_done)()

    def restart_and_measure():
        safecoll.configure(checks=checks)
        safecoll.watch()
        torch_dist.barrier()
        return on_path(path, measure)()

    return restart_and_measure


def detail_group():
    torch_dist.set_debug_level(torch_dist.DebugLevel.DETAIL)
    group = torch_dist.new_group()
    torch_dist.set_debug_level(torch_dist.DebugLevel.OFF)
    return group


def small_all_reduce(join, case, targets, separate_memory=False):
    device = join(torch_dist)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as own_folder:
        if separate_memory:
            safecoll.configure(shm_dir=own_folder)
        tensor, repeats = (
            torch.zeros(4, device=device),
            400 if torch_dist.get_world_size() == 1 else 100,
        )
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
        if direct := paths(device).get("safecoll, direct"):
            measures["safecoll, direct, checks on"] = at_level("on", safe, repeats, direct)
        report(case, measures, 80, targets if tensor.is_cpu else {})  # They are set for Gloo.
        safecoll.configure(checks="off")


def ddp_step(join, case, options):
    device = join(torch_dist)
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[torch_dist.get_rank() % len(cores)]})
    layers = [m for _ in range(4) for m in (torch.nn.Linear(512, 512), torch.nn.BatchNorm1d(512))]
    network = torch.nn.Sequential(*layers).to(device)
    model = torch.nn.parallel.DistributedDataParallel(network, **options)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0), torch.randn(768, 512).to(device)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    measures = {
        name: at_level(level, step, 12, until_done=True)
        for name, level in (("torch", "off"), ("checks on", "on"))
    }
    report(case, measures, 40, {"checks on": 1.01})


if __name__ == "__main__":
    launch = functools.partial(harness.launch, backend=harness.arguments(__doc__).backend)
    heading("Case", "Variant", "Time", "Ratio")
    launch(small_all_reduce, 1, "`all_reduce`, 1 rank", {"safecoll, checks on": 1.10})
    strict = {"safecoll, strict": 1.40}
    launch(small_all_reduce, 2, "`all_reduce`, 2 ranks", strict)
    launch(small_all_reduce, 2, "the same, no shared memory", strict, True)
    launch(ddp_step, 2, "DDP step, 3 collectives", {})
    launch(ddp_step, 2, "the same in small buckets, 6 collectives", {"bucket_cap_mb": 1})
