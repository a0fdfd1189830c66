"""Host time of small safe calls on one Gloo rank, checks off: python -m benchmarks.host_time"""

import functools

import torch

import safecoll
from benchmarks.harness import compare, heading, launch, say, timed, verdict


def main(join):
    join(torch.distributed)
    tensor, outputs = torch.ones(4), [torch.ones(4)]
    calls = {
        "all_reduce": (tensor,),
        "all_gather": (outputs, tensor),
        "gather": (tensor, outputs),
        "barrier": (),
    }
    heading("Call", "torch", "safecoll", "Ratio")
    for name, args in calls.items():
        measures = {
            module: timed(functools.partial(getattr(module, name), *args), 200)
            for module in (torch.distributed, safecoll)
        }
        (plain, _), (safe, ratio) = compare(measures, rounds=200).values()
        say(f"`{name}`", f"{plain * 1e6:.1f} µs", f"{safe * 1e6:.1f} µs", verdict(ratio, 0.90))


if __name__ == "__main__":
    launch(main, 1)
