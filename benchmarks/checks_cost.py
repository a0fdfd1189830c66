"""What the checks cost, beside plain torch and its DETAIL mode: python -m benchmarks.checks_cost"""

import functools
import tempfile

import torch
import torch.distributed as torch_dist

import safecoll
from benchmarks import harness
from benchmarks.harness import at_level, heading, paths, report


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


if __name__ == "__main__":
    launch = functools.partial(harness.launch, backend=harness.arguments(__doc__).backend)
    heading("Case", "Variant", "Time", "Ratio")
    launch(small_all_reduce, 1, "`all_reduce`, 1 rank", {"safecoll, checks on": 1.10})
    strict = {"safecoll, strict": 1.40}
    launch(small_all_reduce, 2, "`all_reduce`, 2 ranks", strict)
    launch(small_all_reduce, 2, "the same, no shared memory", strict, True)
