"""Host time of small safe calls, with the checks off: python -m benchmarks.host_time"""

from functools import partial

import torch
import torch.distributed as torch_dist

import safecoll
from benchmarks import harness
from benchmarks.harness import clone_then_reduce, heading, on_path, report, timed


def main(join):
    def compare(case, baseline, plain, safe, targets):
        measures = {baseline: on_path("torch", timed(plain, 200))}
        measures |= {name: on_path(path, timed(safe, 200)) for name, path in paths.items()}
        report(case, measures, 200, targets)

    device = join(torch_dist)
    paths, tensor = harness.paths(device), torch.zeros(4, device=device)
    outputs = [tensor.clone() for _ in range(torch_dist.get_world_size())]
    calls = {
        "all_reduce": (tensor,),
        "all_gather": (outputs, tensor),
        "gather": (tensor, None if torch_dist.get_rank() else outputs),
    }
    if device.type == "cpu":  # On a GPU, a barrier is a wait and not host time.
        calls["barrier"] = ()
    heading("Call", "Variant", "Time", "Ratio")
    for name, args in calls.items():
        on_nccl = {"safecoll, direct": 0.50} if name == "all_reduce" else {}
        both = [partial(getattr(module, name), *args) for module in (torch_dist, safecoll)]
        compare(f"`{name}`", "torch", *both, {"safecoll": 0.90} if tensor.is_cpu else on_nccl)
    both = partial(clone_then_reduce, tensor), partial(safecoll.all_reduce, tensor, out=outputs[0])
    compare("`all_reduce(out=)`", "torch, on a clone", *both, {})


if __name__ == "__main__":
    # NCCL skips most of its work for a single rank.
    chosen = harness.arguments(__doc__, ranks={"gloo": 1, "nccl": 2})
    harness.launch(main, chosen.ranks, backend=chosen.backend)
