"""The time of a test on two ranks, after the first: python -m benchmarks.kit"""

import functools
import tempfile

import torch
import torch.multiprocessing

from benchmarks.harness import compare, heading, say, timed
from safecoll.testing import run


def reduce():
    torch.distributed.all_reduce(torch.ones(1))


def train():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    model(torch.ones(2)).sum().backward()
    torch.optim.SGD(model.parameters()).step()


def on_a_spawned_rank(rank, folder, body):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    body()
    torch.distributed.destroy_process_group()


def spawn(body):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(on_a_spawned_rank, (folder, body), 2)


if __name__ == "__main__":
    heading("Test", "Harness", "Time", "Ratio")
    for case, body in {"an `all_reduce`": reduce, "a DDP step": train}.items():
        harnesses = {"`torch.multiprocessing.spawn`": spawn, "`safecoll.testing.run`": run}
        measures = {
            name: timed(functools.partial(each, body), 1) for name, each in harnesses.items()
        }
        for name, (seconds, ratio) in compare(measures, 3).items():
            target = f" (target 0.5 s{', MISSED' * (seconds > 0.5)})" * ("safecoll" in name)
            say(case, name, f"{seconds:.2f} s{target}", f"{ratio:.2f}x")
