"""Host time of the calls that jobs make most, checks on: python -m benchmarks.common_calls

Each is set against what one would write with plain torch, with the checks off.
"""

import functools
import os
import statistics
import time

import torch
import torch.distributed as torch_dist

import safecoll
from benchmarks import harness
from benchmarks.checks_cost import at_level
from benchmarks.harness import heading, report, say, timed
from safecoll._core.buffers.specs import spec_of
from safecoll._core.communicator import communicator_of
from safecoll._torch import dispatcher, groups
from safecoll._torch.operations import ALL_REDUCE

IS_DOUBLE = "CUDA_DOUBLE_DEVICES" in os.environ
_PACKAGE = """
def reduce(module, tensor):
    module.all_reduce(tensor)

def deep(measure, depth):
    return deep(measure, depth - 1) if depth else measure()

def repeat(module, tensor, count):
    for _ in range(count):
        reduce(module, tensor)
"""


def compare(case, plain, safe, target, names=("torch", "safecoll"), path="auto", repeats=200):
    levels = at_level("off", plain, repeats), at_level("on", safe, repeats, path)
    report(case, dict(zip(names, levels, strict=True)), 100, {names[1]: target})


def from_a_package(tensor):
    """The descent is made once for 100 calls, so that it does not dilute the ratio."""
    exec(compile(_PACKAGE, "/site-packages/trainer.py", "exec"), package := {})

    def per_call(level, module):
        calls = functools.partial(package["repeat"], module, tensor, 100)
        measure = at_level(level, lambda: package["deep"](calls, 27), 4)
        return lambda: measure() / 100

    measures = {"torch": per_call("off", torch_dist), "safecoll": per_call("on", safecoll)}
    report("`all_reduce` in a package, 30 frames deep", measures, 100, {"safecoll": 1.10})


def by_hand(tensor):
    copy = tensor.contiguous()
    torch_dist.all_reduce(copy)
    tensor.copy_(copy)


def on_gloo(tensor, whole):
    from_a_package(tensor)
    name = "all_gather_single" if hasattr(torch_dist, "all_gather_single") else None
    plain, safe = (getattr(m, name or "all_gather_into_tensor") for m in (torch_dist, safecoll))
    both = lambda: plain(whole, tensor), lambda: safe(whole, tensor)
    compare("`all_gather_into_tensor`", *both, 1.15)
    column = torch.zeros(4, 2)[:, 0]
    both = lambda: by_hand(column), lambda: safecoll.all_reduce(column)
    compare("strided `all_reduce`", *both, 1.5, ("by hand", "safecoll"))
    both = (
        lambda: torch_dist.all_reduce(tensor.clone()),
        lambda: safecoll.functional.all_reduce(tensor),
    )
    compare("`functional.all_reduce`", *both, 1.25, ("torch, on a clone", "safecoll"))


def on_nccl(tensor):
    both = lambda: torch_dist.all_reduce(tensor), lambda: safecoll.all_reduce(tensor)
    compare("`all_reduce`", *both, 0.60, ("torch", "safecoll, direct"))
    # The doubles' kernels are slow Python, which would flatter safecoll. So torch copies nothing.
    clone = torch.empty_like if IS_DOUBLE else torch.clone
    both = (
        lambda: torch_dist.all_reduce(clone(tensor)),
        lambda: safecoll.functional.all_reduce(tensor),
    )
    compare("`functional.all_reduce`", *both, 0.7, ("torch, on a clone", "safecoll, direct"))
    at_level("on", both[1], 8, "auto")()
    if why_not_direct := communicator_of(torch_dist.group.WORLD, "cuda").transport.why_not_direct:
        raise RuntimeError(f"the calls did not go direct, because {why_not_direct}")
    if not IS_DOUBLE:
        column = tensor.new_zeros(4, 2)[:, 0]
        both = lambda: by_hand(column), lambda: safecoll.all_reduce(column)
        compare("strided `all_reduce`", *both, 1.5, ("by hand", "safecoll"))
    compare("`barrier`", torch_dist.barrier, safecoll.barrier, 1.5, repeats=50)


def under_kernels(call, repeats, until_done=False):
    """The checks' kernel, beside the least that a kernel or a group's hook could cost."""
    plain, checked = (at_level(c, call, repeats, until_done=until_done) for c in ("off", "on"))
    below = dispatcher.c10d_operator("allreduce_").redispatch

    def empty_kernel(keys, *arguments):
        return below(keys & dispatcher.KEYS_BELOW_BACKEND_SELECT, *arguments)

    def with_an_empty_kernel():
        safecoll.configure(checks="off")
        library = torch.library.Library("c10d", "IMPL")
        library.impl("allreduce_", empty_kernel, "BackendSelect", with_keyset=True)
        seconds = plain()
        dispatcher.destroy_library(library)
        return seconds

    def with_an_empty_hook():
        safecoll.configure(checks="off")
        torch_dist.group.WORLD.register_pre_hook(1, lambda _: None)
        seconds = plain()
        torch_dist.group.WORLD.unregister_pre_hook(1)
        return seconds

    hook = {"an empty pre-hook": with_an_empty_hook} if groups.GROUPS_HAVE_HOOKS else {}
    return {"torch": plain, **hook, "an empty kernel": with_an_empty_kernel, "checks on": checked}


def small_calls(join):
    tensor = torch.zeros(4, device=join(torch_dist))
    if IS_DOUBLE:  # A stream of the doubles is a thread, which would compete for a core.
        from tests.nccl.doubles import libnccl

        libnccl.load().mute()
    if tensor.is_cpu:
        on_gloo(tensor, tensor.repeat(torch_dist.get_world_size()))
    else:
        on_nccl(tensor)
    target = 1.5 if torch.__version__ >= "2.14" else 1.8
    measures = under_kernels(lambda: torch_dist.all_reduce(tensor), 200)
    report("a call of DDP or FSDP", measures, 100, {"checks on": target})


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

    for name in ("send", "recv", "isend", "irecv"):
        sides = {"torch": ("off", torch_dist), "safecoll": ("on", safecoll)}
        measures = {label: variant(*side, name) for label, side in sides.items()}
        report(f"`{name}`" + " and `wait()`" * (name[0] == "i"), measures, 60, {"safecoll": 1.25})


def host_bound_step(join):
    """A transformer whose layers are too narrow to keep a core busy, with a bucket for each."""
    device, width = join(torch_dist), 32
    layer = torch.nn.TransformerEncoderLayer(width, 2, 4 * width, dropout=0)
    network = torch.nn.TransformerEncoder(layer, 12, enable_nested_tensor=False).to(device)
    cap = sum(each.nbytes for each in layer.parameters()) / 2**20
    model = torch.nn.parallel.DistributedDataParallel(network, bucket_cap_mb=cap)
    optimizer, batch = torch.optim.AdamW(model.parameters(), 0), torch.randn(8, 1, width).to(device)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    measures = under_kernels(step, 8, until_done=True)
    for _ in range(3):
        step()
    buckets = len(model.reducer._get_zeros_like_grad_buckets())
    report(f"host-bound DDP step, {buckets} buckets", measures, 100, {"checks on": 1.03})


def the_check_alone(join):
    """The ranks take turns to record calls that they do not send. The last sees every peer's."""
    join(safecoll)
    tensor, rank, size = torch.zeros(4), safecoll.get_rank(), safecoll.get_world_size()
    call_log = communicator_of(safecoll.new_group(), "cpu").observer.call_log
    spec, step, times = spec_of(tensor), (ALL_REDUCE, ([tensor],), "SUM", None), []
    # The frames of a call, which the call log looks past because they are safecoll's.
    frames = "def all_reduce(): send()\ndef send(): call_log.record(spec, step, [0])"
    exec(compile(frames, safecoll.__file__, "exec"), names := dict(locals()))
    measure = timed(names["all_reduce"], 500)
    for turn in list(range(size)) * 40:
        times += [measure()] if turn == rank else []
        safecoll.barrier()
    slowest = safecoll.functional.all_reduce(statistics.median(times) * 1e6, "max").item()
    target = f"target 6 µs{', MISSED' * (slowest > 6)}" if size == 8 else ""
    say("the check alone", f"{size} ranks on the host", f"{slowest:.1f} µs", target)


if __name__ == "__main__":
    chosen = harness.arguments(__doc__, ranks={"gloo": 1, "nccl": 1})
    heading("Call", "Variant", "Time", "Ratio")
    harness.launch(small_calls, chosen.ranks, backend=chosen.backend)
    if not IS_DOUBLE:
        harness.launch(host_bound_step, chosen.ranks, backend=chosen.backend)
    if chosen.backend == "gloo":
        harness.launch(transfers, 2)
        for ranks in (2, 8):
            harness.launch(the_check_alone, ranks)
