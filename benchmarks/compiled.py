"""Host time of a compiled step with collectives: python -m benchmarks.compiled

Eight matrix products, each followed by an all_reduce. On NCCL the step is a CUDA graph.
"""

import os

import torch
import torch.distributed as torch_dist

import safecoll
from benchmarks import harness
from benchmarks.harness import at_level, heading, report


def plain_step(x, weight):
    for _ in range(8):
        x = x @ weight
        torch_dist.all_reduce(x)
    return x


def safe_step(x, weight):
    for _ in range(8):
        x = x @ weight
        safecoll.all_reduce(x)
    return x


def main(join):
    device = join(torch_dist)
    if "CUDA_DOUBLE_DEVICES" in os.environ:
        from tests.nccl.doubles import kernels

        kernels.allow_inductor()
    has_graphs, x = device.type == "cuda", torch.zeros(64, 64, device=device)
    options = {"fullgraph": True, "mode": "reduce-overhead" if has_graphs else "default"}
    plain, safe = (torch.compile(step, **options) for step in (plain_step, safe_step))
    measures = {
        "torch": at_level("off", lambda: plain(x, x), 40),
        "safecoll, checks off": at_level("off", lambda: safe(x, x), 40),
        "safecoll, checks on": at_level("on", lambda: safe(x, x), 40),
    }
    targets = dict.fromkeys(list(measures)[1 : 2 + has_graphs], 1.03)
    heading("Case", "Variant", "Time", "Ratio")
    report("CUDA graph" if has_graphs else "Inductor", measures, 100, targets)


if __name__ == "__main__":
    chosen = harness.arguments(__doc__, ranks={"gloo": 1, "nccl": 2})
    harness.launch(main, chosen.ranks, backend=chosen.backend)
