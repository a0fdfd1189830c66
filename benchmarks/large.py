"""Time and memory of a large all_reduce on two Gloo ranks: python -m benchmarks.large"""

import functools

import torch
import torch.distributed as torch_dist
from torch.profiler import ProfilerActivity, profile

import safecoll
from benchmarks.harness import compare, heading, launch, say, timed, verdict

MIB = 2**20


def by_hand(tensor):
    packed = tensor.contiguous()
    torch_dist.all_reduce(packed)
    tensor.copy_(packed)


def allocated(call):
    """The bytes of tensor memory that one call allocates."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    return sum(max(event.self_cpu_memory_usage, 0) for event in profiler.events())


def in_step(call):
    def measure():
        torch_dist.barrier()
        return timed(call, 1)()

    return measure


def main(join):
    join(torch_dist)
    heading("Input", "Baseline", "safecoll", "Ratio", "Allocated: baseline", "safecoll")
    for mebibytes, rounds in ((16, 400), (160, 60)):
        count = mebibytes * MIB // 4
        for kind, tensor, baseline, target in (
            ("safe", torch.zeros(count), torch_dist.all_reduce, 1.03),
            ("strided", torch.zeros(count, 2)[:, 0], by_hand, 1.00),
        ):
            calls = [functools.partial(f, tensor) for f in (baseline, safecoll.all_reduce)]
            (plain, _), (safe, ratio) = compare({c: in_step(c) for c in calls}, rounds).values()
            times = [f"{seconds * 1e3:.1f} ms" for seconds in (plain, safe)]
            memory = [f"{allocated(call) / MIB:.0f} MiB" for call in calls]
            say(f"{mebibytes} MiB, {kind}", *times, verdict(ratio, target), *memory)


if __name__ == "__main__":
    launch(main, 2)
