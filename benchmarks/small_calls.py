"""Host time of calls on four floats, beside plain torch: python -m benchmarks.small_calls"""

import functools
import os
import time

import torch
import torch.distributed as torch_dist

import safecoll
from benchmarks import harness
from benchmarks.harness import IS_DOUBLE, at_level, heading, report, timed
from safecoll._nccl import libnccl
from safecoll._torch import direct, groups

OFF, ON = "safecoll, checks off", "safecoll, checks on"
ROUNDS = int(os.environ.get("ROUNDS", 40))
FLAT_GATHER = (
    "all_gather_single" if hasattr(torch_dist, "all_gather_single") else "all_gather_into_tensor"
)
_PACKAGE = """
def reduce(module, tensor):
    module.all_reduce(tensor)

def deep(measure, depth):
    return deep(measure, depth - 1) if depth else measure()

def repeat(module, tensor, count):
    for _ in range(count):
        reduce(module, tensor)
"""


def compare(case, plain, safe, baseline="torch", targets=()):
    measures = {
        baseline: at_level("off", plain, 200),
        OFF: at_level("off", safe, 200, "auto"),
        ON: at_level("on", safe, 200, "auto"),
    }
    report(case, measures, ROUNDS, dict(targets))


def both(name, *arguments):
    return [
        functools.partial(getattr(module, name), *arguments) for module in (torch_dist, safecoll)
    ]


def from_a_package(tensor):
    """The descent is made once for 100 calls, so that it does not dilute the ratio."""
    exec(compile(_PACKAGE, "/site-packages/trainer.py", "exec"), package := {})

    def per_call(level, module):
        calls = functools.partial(package["repeat"], module, tensor, 100)
        measure = at_level(level, lambda: package["deep"](calls, 27), 4)
        return lambda: measure() / 100

    measures = {"torch": per_call("off", torch_dist), ON: per_call("on", safecoll)}
    report("`all_reduce` in a package, 30 frames deep", measures, 100, {})


def by_hand(tensor):
    copy = tensor.contiguous()
    torch_dist.all_reduce(copy)
    tensor.copy_(copy)


def on_gloo(join):
    tensor = torch.zeros(4, device=join(torch_dist))
    whole, column = tensor.repeat(torch_dist.get_world_size()), torch.zeros(4, 2)[:, 0]
    compare("`all_reduce`", *both("all_reduce", tensor), targets={OFF: 1.0, ON: 1.05})
    compare("`all_gather_into_tensor`", *both(FLAT_GATHER, whole, tensor))
    compare("`barrier`", *both("barrier"))
    strided = functools.partial(safecoll.all_reduce, column)
    compare("strided `all_reduce`", lambda: by_hand(column), strided, "torch, copied by hand")
    from_a_package(tensor)


def bare_call(tensor):
    """The least that Python can do: libnccl through ctypes, with every argument known."""
    function = libnccl.load().ncclAllReduce
    communicator = direct.internals(groups.default_group()).communicator()
    stream, address = torch.cuda.current_stream().cuda_stream, tensor.data_ptr()
    dtype, op = libnccl.DTYPES[tensor.dtype], libnccl.OPS["SUM"]
    return lambda: function(address, address, tensor.numel(), dtype, op, communicator, stream)


def plain_wrapper():
    """What a user could write in safecoll's place, as inference servers do. It checks nothing."""
    library = libnccl.load()
    communicator = direct.internals(groups.default_group()).communicator()

    def all_reduce(tensor):
        address, dtype = tensor.data_ptr(), libnccl.DTYPES[tensor.dtype]
        stream = torch.cuda.current_stream().cuda_stream
        arguments = address, address, tensor.numel(), dtype, libnccl.OPS["SUM"]
        library.check("ncclAllReduce", library.ncclAllReduce(*arguments, communicator, stream))

    return all_reduce


def on_nccl(join):
    tensor = torch.zeros(4, device=join(safecoll))
    size, rank = torch_dist.get_world_size(), torch_dist.get_rank()
    plain, safe = both("all_reduce", tensor)
    at_level("off", safe, 8, "auto")()
    if harness.why_not_direct():
        raise RuntimeError(f"the calls did not go direct, because {harness.why_not_direct()}")
    parts = None if rank else [tensor.clone() for _ in range(size)]
    whole = tensor.repeat(size)
    if IS_DOUBLE:  # Moving the data would cost the host more than the call that is measured.
        from tests.nccl.doubles import kernels, libnccl

        libnccl.load().mute()
        kernels.uninstall()
    measures = {
        "torch": at_level("off", plain, 200),
        "bare ctypes": at_level("off", bare_call(tensor), 200),
        "a plain wrapper": at_level("off", functools.partial(plain_wrapper(), tensor), 200),
        OFF: at_level("off", safe, 200, "auto"),
        ON: at_level("on", safe, 200, "auto"),
        "torch, checks on": at_level("on", plain, 200),
    }
    report("`all_reduce`", measures, ROUNDS, {OFF: 0.45, ON: 0.75})
    cases = {
        "all_gather_into_tensor": both(FLAT_GATHER, whole, tensor),
        "broadcast": both("broadcast", tensor, 0),
        "gather": both("gather", tensor, parts, 0),
    }
    for name, (plain, safe) in cases.items():
        compare(f"`{name}`", plain, safe, targets={ON: 0.85})
    cloning = functools.partial(harness.clone_then_reduce, tensor)
    out_of_place = functools.partial(safecoll.functional.all_reduce, tensor)
    compare("`functional.all_reduce`", cloning, out_of_place, "torch, on a clone", {ON: 0.75})


def transfers(join):
    """Rank 0's time. Its peer has posted the other halves, so that it waits as little as it can."""
    tensor, rank, count = torch.zeros(4, device=join(torch_dist)), torch_dist.get_rank(), 100

    def variant(level, module, name):
        call, other = getattr(module, name), module.irecv if "send" in name else module.isend
        once = (lambda: call(tensor, 1).wait()) if name[0] == "i" else lambda: call(tensor, 1)

        def transfer(repeats):
            handles = [other(tensor, 0) for _ in range(repeats * rank)]
            torch_dist.barrier()
            time.sleep(0.002)
            seconds = 1 if rank else timed(once, repeats)()
            assert all(handle.wait() for handle in handles)
            return seconds

        restart = at_level(level, bool, 1)
        return lambda: (restart(), transfer(5), transfer(count))[-1]

    for name in ("send", "isend"):
        sides = {"torch": ("off", torch_dist), ON: ("on", safecoll)}
        measures = {label: variant(*side, name) for label, side in sides.items()}
        report(f"`{name}`" + " and `wait()`" * (name[0] == "i"), measures, 60, {})


if __name__ == "__main__":
    chosen = harness.arguments(__doc__, ranks={"gloo": 2, "nccl": 2})
    heading("Call", "Variant", "Time", "Ratio")
    if chosen.backend == "nccl":
        harness.launch(on_nccl, chosen.ranks, backend="nccl")
    else:
        harness.launch(on_gloo, chosen.ranks)
        harness.launch(transfers, 2)
