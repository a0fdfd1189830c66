"""Real processes on the doubles for torch's NCCL backends, which exchange raw memory."""

import re
import time

import pytest
import torch
import torch.distributed as torch_dist
from torch import ones, zeros

import safecoll as dist
from tests import oracle
from tests.checks.test_stalls import start
from tests.nccl import wheel
from tests.nccl.doubles import libnccl
from tests.nccl.doubles.backend import on_legacy, on_nccl2
from tests.nccl.doubles.gpu import STREAMS
from tests.ranks import eventually

pytestmark = pytest.mark.usefixtures("nccl")
on_both_paths = pytest.mark.parametrize("path", ["torch", "direct"])


def take(path):
    dist.configure(nccl=path)
    for _ in range(2):
        before = torch_dist.group.WORLD.calls_run
        dist.all_reduce(ones(1))
    assert (torch_dist.group.WORLD.calls_run == before) == (path == "direct")


@on_both_paths
@on_legacy(2)
def test_gathering_a_column(rank, path):
    def gathered(module):
        outputs = [zeros(2), zeros(2)] if rank == 0 else None
        module.gather(torch.tensor([[0.0, 0.0], [1.0, 1.0]])[:, 0], outputs, dst=0)
        return outputs and torch.cat(outputs).tolist()

    take(path)
    plain, safe = gathered(torch_dist), gathered(dist)
    assert rank or (plain, safe) == ([0, 1, 0, 0], [0, 1, 0, 1])


@on_both_paths
@oracle.each_of(oracle.DIRECT_CALLS)
@on_legacy(3)
def test_the_legacy_backend_matches_the_oracle(rank, size, call, path):
    take(path)  # Each rank draws its own async_op, so the two paths also meet here.
    oracle.assert_matches(call, rank, size, on_nccl=True)


@on_both_paths
@oracle.each_of([oracle.all_gather, oracle.all_gather_coalesced, oracle.gather])
@on_nccl2(3)
def test_the_newer_backend_matches_the_oracle(rank, size, call, path):
    take(path)
    oracle.assert_matches(call, rank, size, on_nccl=True)


@on_both_paths
@on_legacy(3)
def test_means_bools_and_int16(rank, path):
    def reduced(values, dtype, op):
        dist.all_reduce(tensor := torch.tensor(values[rank], dtype=dtype), op)
        return tensor

    take(path)
    assert reduced([40000] * 3, torch.float16, "avg") == pytest.approx(40000, rel=1e-3)
    assert libnccl.load().calls()[-1].op == wheel.numbers()["ncclAvg"]
    assert reduced([-100, -100, -102], torch.int8, "avg") == -100
    assert reduced([True] * 3, torch.bool, "sum").view(torch.uint8) == 1
    assert not reduced([True, True, False], torch.bool, "band")
    assert reduced([300, -7, 1], torch.int16, "sum") == 294
    with pytest.raises(TypeError, match="not supported for NCCL"):
        torch_dist.all_reduce(ones(1, dtype=torch.int16))
    with pytest.raises(ValueError, match="NCCL has no op BXOR"):
        dist.all_reduce(ones(1).int(), "bxor")


@on_legacy(2)
def test_functional_all_reduce_makes_no_clone_in_either_direction(rank):
    take("direct")
    nccl, x, gradient = libnccl.load(), ones(3, requires_grad=True), torch.full((3,), rank + 1.0)
    nccl.records()
    total = dist.functional.all_reduce(x)
    [grad] = torch.autograd.grad(total, x, gradient)
    pairs = [(x.data_ptr(), total.data_ptr()), (gradient.data_ptr(), grad.data_ptr())]
    assert [(call.send, call.receive) for call in nccl.calls()] == pairs
    assert (x.tolist(), total.tolist(), grad.tolist()) == ([1] * 3, [2] * 3, [3] * 3)


@on_legacy(2)
def test_a_direct_call_follows_async_ones_and_lands_them():
    take("direct")
    matrix, first = ones(2, 2), ones(2)
    handles = [dist.all_reduce(tensor, async_op=True) for tensor in (first, matrix[:, 0])]
    assert first.tolist() == [1, 1]
    dist.all_reduce(first)
    assert (first.tolist(), matrix.tolist()) == ([4, 4], [[2, 1], [2, 1]])
    assert all(handle.wait() for handle in handles)


@on_legacy(2, timeout=120)
def test_a_compiled_rank_goes_through_torch_and_meets_a_direct_one(rank, join):
    def step(x):
        dist.all_reduce(x)
        return dist.functional.all_reduce(x)

    join()
    take("direct")
    before = torch_dist.group.WORLD.calls_run
    result = (torch.compile(step, fullgraph=True, backend="eager") if rank else step)(ones(2))
    assert (result.tolist(), torch_dist.group.WORLD.calls_run - before) == ([4, 4], 2 * rank)


# The checks


@pytest.mark.parametrize("hosts", [1, 2])
@on_legacy(2)
def test_ranks_whose_setting_differs_get_an_error(rank, join, hosts):
    join(hosts=hosts)
    take("torch")
    dist.configure(nccl="direct" if rank else "torch")
    with pytest.raises(dist.MismatchError) as caught:
        eventually(lambda: dist.all_reduce(zeros(1)))
    assert re.search(r"collective #3.*\n.*SUM  .*\n.*SUM \(nccl=direct\)", str(caught.value))
    assert "the same SAFECOLL_NCCL" in str(caught.value)
    dist.destroy_process_group()


@on_legacy(2)
def test_without_the_checks_they_still_meet(rank, size, join):
    dist.configure(checks="off", nccl="direct" if rank else "torch")
    join()
    oracle.assert_matches(oracle.all_gather, rank, size, on_nccl=True)


@pytest.mark.parametrize("is_staged", [False, True])
@on_nccl2(2)
def test_a_direct_call_that_disagrees_is_stopped_before_it_is_sent(rank, join, is_staged):
    join()
    take("direct")
    (nccl := libnccl.load()).records()
    time.sleep(0.2 * rank)
    with pytest.raises(dist.MismatchError, match=r"rank 1 +all_reduce float32\[3\].*test_ranks"):
        dist.all_reduce(ones(2 + rank, 1 + is_staged)[:, 0])
        dist.barrier()
    assert not (rank and nccl.calls())


@on_legacy(2)
def test_a_barrier_whose_device_wait_was_aborted_raises_the_mismatch(rank, join, tmp_path):
    gpu = join()
    if rank:
        eventually((tmp_path / "waiting").exists)
    else:  # Work that only the abort ends.
        group = torch_dist.group.WORLD
        gpu.queued["side", 0] += [(tmp_path / "waiting").touch]
        gpu.queued["side", 0] += [lambda: eventually(lambda: group.is_aborted)]
    with pytest.raises(dist.MismatchError, match="left the training loop"):
        dist.all_reduce(ones(1)) if rank else dist.barrier()


@pytest.mark.parametrize("waits_in", ["libnccl", "a later wait for the GPU"])
@on_legacy(2)
def test_a_stalled_direct_call_is_reported(rank, join, tmp_path, waits_in):
    warnings = start(join, tmp_path)
    take("direct")
    if waits_in != "libnccl":  # The call returns at once, as it does when NCCL only queues it.
        libnccl.load().variable("late_stream").value = STREAMS["main"]
    if rank:
        eventually(warnings)
    dist.all_reduce(ones(4))
    assert re.search(
        r"rank 0 all_reduce float32\[4\] SUM \(nccl=direct\), #3 .* for rank 1 test_ranks.py",
        eventually(warnings),
    )
