"""safecoll.functional beside other libraries, on two ranks: python -m benchmarks.helpers"""

import functools
import os

import accelerate
import torch
from lightning.fabric.utilities.distributed import _sync_ddp
from torch.profiler import ProfilerActivity, profile
from torchmetrics.utilities.distributed import gather_all_tensors

import safecoll
from benchmarks.harness import compare, heading, launch, say, timed
from safecoll import functional


def collectives(call):
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        call()
    return sum(event.name.startswith("c10d::") for event in profiler.events())


def report(case, calls, targets):
    """safecoll runs with its default checks, and the others with none."""

    def sample(name):
        safecoll.configure(checks="on" if name == "safecoll" else "off")
        safecoll.watch()
        calls[name]()
        return timed(calls[name], 10)()

    results = compare({name: functools.partial(sample, name) for name in calls}, rounds=30)
    for name, (seconds, ratio) in results.items():
        missed = ", MISSED" if ratio < targets.get(name, 0) else ""
        target = f" (target {targets[name]}x{missed})" if name in targets else ""
        say(
            case, name, collectives(calls[name]), f"{seconds * 1e3:.2f} ms", f"{ratio:.1f}x{target}"
        )


def main(join):
    join(torch.distributed)
    rank = torch.distributed.get_rank()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    assert accelerate.PartialState(cpu=True).num_processes == 2
    metrics = {f"metric{number}": torch.tensor(float(number)) for number in range(20)}
    uneven, plain = torch.ones(100 + rank, 8), torch.ones(4)

    heading("Case", "Library", "Collectives", "Time", "Against safecoll")
    means = {
        "safecoll": lambda: functional.all_reduce(metrics, "mean"),
        "Lightning": lambda: {k: _sync_ddp(v, reduce_op="mean") for k, v in metrics.items()},
        "Accelerate": lambda: accelerate.utils.reduce(metrics, "mean"),
    }
    report("mean of 20 scalars", means, {"Lightning": 5, "Accelerate": 2})
    gathers = {
        "safecoll": lambda: functional.all_gather_cat(uneven),
        "torchmetrics": lambda: torch.cat(gather_all_tensors(uneven)),
    }
    report("uneven gather", gathers, {})
    report("mean of a tensor", {"safecoll": lambda: functional.all_reduce(plain, "mean")}, {})


if __name__ == "__main__":
    launch(main, 2)
