"""Nothing stays alive for longer than in plain torch, and nothing is used after its group."""

import gc
import time

import pytest
import torch
import torch.distributed as torch_dist
from torch.nn.parallel import DistributedDataParallel

import safecoll
from tests.gpu.gpus import keep_busy, needs_a_gpu, on_gpus, ones, warm_up
from tests.ranks import eventually

pytestmark = needs_a_gpu
MEGABYTE = 2**18  # In float32 elements.


def transfers(dist, rank):
    for _ in range(6):
        (dist.recv if rank else dist.send)(ones(MEGABYTE), 1 - rank)
        (dist.irecv if rank else dist.isend)(ones(MEGABYTE), 1 - rank).wait()


def transfers_ahead_of_the_gpu(dist, rank):
    keep_busy()
    for _ in range(12):
        (dist.recv if rank else dist.send)(torch.empty(MEGABYTE, device="cuda"), 1 - rank)


def collectives(dist, rank):
    keep_busy()
    for _ in range(12):
        dist.all_reduce(torch.empty(MEGABYTE, device="cuda"), async_op=True).wait()


def let_torch_release_finished_calls():
    """Its watchdog looks ten times a second, and the older backend frees at the next async call."""
    torch.cuda.synchronize()
    time.sleep(0.4)
    torch_dist.all_reduce(ones(1), async_op=True).wait()
    torch.cuda.synchronize()


def train(wrap):
    model = wrap(torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(3))).cuda())
    for _ in range(3):
        let_torch_release_finished_calls()
        model(ones(4, 256)).sum().backward()


def ddp(dist, rank):
    train(DistributedDataParallel)


def fsdp2(dist, rank):
    from tests.checks.torch_parts import fully_shard

    train(fully_shard)


def peak_of(loop, dist, rank):
    gc.collect()
    let_torch_release_finished_calls()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    loop(dist, rank)
    torch.cuda.synchronize()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("loop", [transfers, transfers_ahead_of_the_gpu, collectives, ddp, fsdp2])
@on_gpus(2)
def test_peak_memory_is_plain_torchs(rank, join, loop):
    join(init=torch_dist.init_process_group)
    peak_of(loop, torch_dist, rank)  # A first run also allocates workspaces.
    plain = peak_of(loop, torch_dist, rank)
    safecoll.watch()
    assert 0 < peak_of(loop, torch_dist, rank) <= plain
    with safecoll.patch():
        assert 0 < peak_of(loop, safecoll, rank) <= plain


@pytest.mark.parametrize("module", ["safecoll", "torch"])
@pytest.mark.parametrize("call", ["collective", "strided", "transfer", "async transfer"])
@on_gpus(2)
def test_a_finished_call_keeps_no_memory(rank, module, call):
    dist = safecoll if module == "safecoll" else torch_dist
    warm_up()
    gc.collect()
    before = torch.cuda.memory_allocated()
    if call == "transfer":
        (dist.recv if rank else dist.send)(ones(MEGABYTE), 1 - rank)
    elif call == "async transfer":
        (dist.irecv if rank else dist.isend)(ones(MEGABYTE), 1 - rank).wait()
    else:
        step = 2 if call == "strided" and dist is safecoll else 1
        dist.all_reduce(ones(MEGABYTE)[::step], async_op=True).wait()
    torch.cuda.synchronize()
    eventually(lambda: torch.cuda.memory_allocated() - before < MEGABYTE)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="needs a way to abort a group")
@pytest.mark.parametrize("module", ["safecoll", "torch"])
@pytest.mark.parametrize("call", ["all_reduce", "irecv", "strided irecv"])
@on_gpus(2)
def test_a_barrier_after_a_group_was_aborted_with_a_call_in_flight(rank, join, module, call):
    join()
    dist = safecoll if module == "safecoll" else torch_dist
    group = dist.new_group()
    dist.all_reduce(ones(1), group=group)
    (dist.recv if rank else dist.send)(ones(1), 1 - rank, group=group)
    torch.cuda.synchronize()
    value = ones(2, 2)[:, 0] if call == "strided irecv" and dist is safecoll else ones(2)
    if rank and call == "all_reduce":
        dist.all_reduce(value, group=group, async_op=True)
    elif rank:
        dist.irecv(value, 0, group=group)
    torch_dist.distributed_c10d._abort_process_group(group)
    del group
    gc.collect()
    safecoll.barrier()
    assert safecoll.functional.all_reduce(ones(1)).item() == 2
