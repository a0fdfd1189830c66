"""What the checks add to a DDP step: python -m benchmarks.steps"""

import functools
import os

import torch
import torch.distributed as torch_dist

from benchmarks import harness
from benchmarks.harness import at_level, heading, report


def step(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()


def take_a_core():
    if hasattr(os, "sched_setaffinity") and torch_dist.get_world_size() > 1:
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[torch_dist.get_rank() % len(cores)]})


def with_real_compute(join):
    device = join(torch_dist)
    take_a_core()
    layers = [m for _ in range(4) for m in (torch.nn.Linear(512, 512), torch.nn.BatchNorm1d(512))]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).to(device))
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0), torch.randn(768, 512).to(device)
    return functools.partial(step, model, optimizer, batch)


def bound_by_the_host(join):
    """A transformer whose 12 layers are too narrow to keep a core busy, with a bucket for each."""
    device, width = join(torch_dist), 32
    take_a_core()
    layer = torch.nn.TransformerEncoderLayer(width, 2, 4 * width, dropout=0)
    network = torch.nn.TransformerEncoder(layer, 12, enable_nested_tensor=False).to(device)
    cap = sum(each.nbytes for each in layer.parameters()) / 2**20
    model = torch.nn.parallel.DistributedDataParallel(network, bucket_cap_mb=cap)
    optimizer, batch = torch.optim.AdamW(model.parameters(), 0), torch.randn(8, 1, width).to(device)
    return functools.partial(step, model, optimizer, batch)


def compare(join, make_step, case, target):
    one_step = make_step(join)
    measures = {
        "torch": at_level("off", one_step, 8, until_done=True),
        "checks on": at_level("on", one_step, 8, until_done=True),
    }
    report(case, measures, 100, {"checks on": target})


if __name__ == "__main__":
    backend = harness.arguments(__doc__).backend
    heading("Step", "Variant", "Time", "Ratio")
    harness.launch(compare, 2, with_real_compute, "DDP with real compute", 1.01, backend=backend)
    harness.launch(compare, 1, bound_by_the_host, "DDP bound by the host", 1.06, backend=backend)
