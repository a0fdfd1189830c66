"""Time and memory of a large all_reduce on two ranks: python -m benchmarks.large"""

from functools import partial

import torch
import torch.distributed as torch_dist
from torch.profiler import ProfilerActivity, profile

import safecoll
from benchmarks import harness
from benchmarks.harness import clone_then_reduce, heading, on_path, report, timed

MIB = 2**20


def by_hand(tensor):
    packed = tensor.contiguous()
    torch_dist.all_reduce(packed)
    tensor.copy_(packed)


def allocated(call, device):
    """The bytes of tensor memory that one call allocates."""
    if device.type == "cuda":
        before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
        call()
        return torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    return sum(max(event.self_cpu_memory_usage, 0) for event in profiler.events())


def in_step(call, repeats):
    def measure():
        torch_dist.barrier()
        return timed(call, repeats, until_done=True)()

    return measure


def main(join):
    def compare(kind, baseline, plain, safe, target=None):
        calls = {baseline: ("torch", plain)} | {name: (path, safe) for name, path in paths.items()}
        measures = {n: on_path(path, in_step(call, repeats)) for n, (path, call) in calls.items()}

        def bandwidth(_, seconds):
            return f"{mebibytes / 1024 / seconds:.2f} GiB/s"

        def memory(name, _):
            path, call = calls[name]
            return f"{on_path(path, partial(allocated, call, device))() / MIB:.0f} MiB"

        targets = dict.fromkeys(paths, target) if target else {}
        report(f"{mebibytes} MiB, {kind}", measures, rounds, targets, bandwidth, memory)

    device = join(torch_dist)
    paths, repeats = harness.paths(device), 1 if device.type == "cpu" else 5
    heading("Input", "Variant", "Time", "Ratio", "Bandwidth", "Allocated")
    for mebibytes, samples in ((16, 400), (160, 60)):
        count, rounds = mebibytes * MIB // 4, samples // repeats
        tensor, out = torch.zeros(count, device=device), torch.zeros(count, device=device)
        column = torch.zeros(count, 2, device=device)[:, 0]
        plain, safe = torch_dist.all_reduce, safecoll.all_reduce
        compare("safe", "torch", partial(plain, tensor), partial(safe, tensor), 1.03)
        compare("strided", "by hand", partial(by_hand, column), partial(safe, column), 1.00)
        cloning = partial(clone_then_reduce, tensor)
        compare("`out=`", "torch, on a clone", cloning, partial(safe, tensor, out=out))


if __name__ == "__main__":
    harness.launch(main, 2, backend=harness.arguments(__doc__).backend)
