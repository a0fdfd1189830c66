"""What watches a group's calls in torch sees safecoll's too, on a Gloo group."""

import pickle

import pytest
import torch
import torch.distributed as torch_dist
from torch import ones

import safecoll as dist
from tests.ranks import on_ranks

needs_hooks = pytest.mark.skipif(torch.__version__ < "2.14", reason="needs group hooks")
needs_the_recorders_hook = pytest.mark.skipif(
    not hasattr(torch_dist.distributed_c10d, "_maybe_attach_flight_recorder"),
    reason="this torch does not record Gloo's transfers",
)


def transfer_twice(rank):
    value = ones(1) * rank
    dist.send(value, 0) if rank else dist.recv(value, 1)
    (dist.isend(value, 0) if rank else dist.irecv(value, 1)).wait()
    assert value == 1


def recorded():
    trace = pickle.loads(torch._C._distributed_c10d._dump_fr_trace())
    return [entry["profiling_name"].split()[0] for entry in trace.get("entries", ())]


@needs_hooks
@pytest.mark.parametrize("kind", ["pre", "post"])
@pytest.mark.parametrize("is_before_the_checks", [False, True])
@on_ranks(2)
def test_a_hook_sees_every_call(rank, join, kind, is_before_the_checks):
    join(init=torch_dist.init_process_group if is_before_the_checks else None)
    if not is_before_the_checks:
        transfer_twice(rank)
    seen = []
    getattr(dist.group.WORLD, f"register_{kind}_hook")(1, lambda call: seen.append(call.name))
    dist.watch()
    transfer_twice(rank)
    dist.all_reduce(ones(1))
    dist.all_gather([ones(1), ones(1)], ones(1))
    dist.barrier()
    transfer_twice(rank)
    assert len(seen) == 7


@on_ranks(2)
def test_the_profiler_sees_transfers(rank, join):
    join()
    transfer_twice(rank)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        transfer_twice(rank)
    names = [event.name for event in profile.events()]
    assert names.count("c10d::send" if rank else "c10d::recv_") == 2


@needs_the_recorders_hook
@on_ranks(2)
def test_the_flight_recorder_has_collectives_and_transfers(rank, join):
    join()
    dist.all_reduce(ones(1))
    transfer_twice(rank)
    assert recorded() == ["gloo:all_reduce", *["gloo:send" if rank else "gloo:recv"] * 2]


@needs_the_recorders_hook
@on_ranks(2)
def test_under_the_patch_other_code_keeps_its_transfers_in_the_recorder(rank, join):
    join()
    with dist.patch():
        torch_dist.send(ones(1), 0) if rank else torch_dist.recv(ones(1), 1)
    assert recorded() == ["gloo:send" if rank else "gloo:recv"]
