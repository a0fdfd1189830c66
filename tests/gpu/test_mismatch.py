"""Ranks that disagree on NCCL are told so, and are not left waiting for their GPU."""

import re
import time

import pytest
import torch
import torch.distributed as torch_dist
from torch.nn.parallel import DistributedDataParallel

import safecoll as dist
from tests.checks.test_mismatch import FAULTS
from tests.checks.test_stalls import start
from tests.gpu.gpus import (
    needs_a_gpu,
    needs_the_direct_path,
    needs_the_doubles,
    on_both_paths,
    on_gpus,
    ones,
    take,
)
from tests.nccl.doubles import libnccl
from tests.ranks import eventually, record_log

pytestmark = needs_a_gpu


def assert_told(call, words, later_rank=1):
    """NCCL only queues a call, so the rank that came first may learn of it in the next one.

    One that blocks on its GPU before that is ended instead: see test_stopping.py.
    """
    time.sleep(0.3 * (dist.get_rank() == later_rank))
    with pytest.raises(RuntimeError):
        call()
        dist.barrier()
    with pytest.raises(dist.MismatchError, match=re.escape(words)) as caught:
        dist.all_reduce(ones(1))
    torch.cuda.synchronize()
    assert sorted(caught.value.calls) == [0, 1]


@on_both_paths
@pytest.mark.parametrize("fault", FAULTS)
@on_gpus(2)
def test_on_one_host(rank, join, fault, path):
    join()
    take(path)
    call, words = FAULTS[fault]
    assert_told(lambda: call(dist, rank == 1, ones), words)


@on_both_paths
@pytest.mark.parametrize("checks", ["on", "strict"])
@on_gpus(2)
def test_across_hosts(rank, join, path, checks):
    dist.configure(checks=checks)
    join(hosts=2)
    take(path)
    assert_told(lambda: dist.all_reduce(ones(4 + rank)), "float32[5]")
    dist.destroy_process_group()


@on_both_paths
@on_gpus(2)
def test_a_barrier_against_ddp(rank, join, path):
    join()
    take(path)
    model = DistributedDataParallel(torch.nn.Linear(2, 2).cuda())
    assert_told(lambda: rank or model(ones(2)).sum().backward(), "inside Tensor.backward", 0)


@needs_the_direct_path
@on_gpus(2)
def test_ranks_whose_setting_differs(rank, join):
    join()
    take("torch")
    dist.configure(nccl="direct" if rank else "torch")
    assert_told(lambda: dist.all_reduce(ones(1)), "the same SAFECOLL_NCCL")


@on_both_paths
@on_gpus(2)
def test_a_slow_rank_gets_a_warning_and_no_error(rank, join, tmp_path, path):
    warnings = start(join, tmp_path)
    take(path)
    if rank:
        eventually(lambda: "all_reduce float32[4] SUM" in warnings())
    dist.all_reduce(value := ones(4))
    assert value.tolist() == [2] * 4
    assert re.search(r"rank 0 all_reduce float32\[4\] SUM.* for rank 1", warnings())
    torch_dist.barrier()


@needs_the_direct_path
@on_gpus(2)
def test_without_the_checks_ranks_whose_setting_differs_still_meet(rank, join):
    dist.configure(checks="off", nccl="direct" if rank else "torch")
    join()
    for _ in range(2):
        dist.all_gather(parts := [ones(1), ones(1)], ones(1) * rank)
        assert torch.cat(parts).tolist() == [0, 1]


@needs_the_doubles
@needs_the_direct_path
@pytest.mark.parametrize("is_staged", [False, True])
@on_gpus(2)
def test_a_direct_call_that_disagrees_is_stopped_before_it_is_sent(rank, join, is_staged):
    join()
    take("direct")
    libnccl.load().records()
    tensor = ones(2 + rank, 1 + is_staged * rank)[:, 0]
    assert_told(lambda: dist.all_reduce(tensor), "float32[3]")
    assert not (rank and libnccl.load().calls())


@on_gpus(2)
def test_a_barrier_whose_device_wait_is_aborted_raises_the_mismatch(rank, join):
    join()
    take("torch")
    time.sleep(0.5 * rank)
    with pytest.raises(dist.MismatchError, match=r"float32\[2\]"):
        with torch.cuda.stream(torch.cuda.Stream()):
            dist.all_reduce(ones(1 + rank))
        dist.barrier()


@pytest.mark.parametrize("module", ["safecoll", "torch"])
@pytest.mark.parametrize("call", ["all_gather", "reduce_scatter"])
@on_gpus(2)
def test_a_list_against_a_flat_tensor_where_they_are_sent_differently(rank, join, call, module):
    join()
    take("torch")
    d, own, whole = dist if module == "safecoll" else torch_dist, ones(2), ones(4)
    parts = list(whole.split(2))
    if call == "all_gather":
        make = lambda: d.all_gather(parts, own) if rank else d.all_gather_into_tensor(whole, own)  # noqa: E731
    else:
        make = lambda: d.reduce_scatter(own, parts) if rank else d.reduce_scatter_tensor(own, whole)  # noqa: E731
    if torch.__version__ >= "2.15":
        return assert_told(make, f"{call} float32[2] (list)")
    make()
    assert own.tolist() == [1 if call == "all_gather" else 2] * 2


# Correct programs that look like these


@on_gpus(2)
def test_one_rank_has_calls_rejected_by_torchs_backend(rank, join):
    lines = record_log()
    join()
    time.sleep(0.3 * (rank == 0))  # Its peer's next call is on the board by then.
    for tensor, op in [(ones(2, 2).t(), "SUM"), (ones(2, dtype=torch.int32), "BXOR")] * (rank == 0):
        with pytest.raises((RuntimeError, TypeError, ValueError)):
            torch_dist.all_reduce(tensor, getattr(dist.ReduceOp, op))
    dist.all_reduce(total := ones(3))
    assert (total.tolist(), lines) == ([2] * 3, [])


@pytest.mark.skipif(not hasattr(torch_dist, "_time_estimator"), reason="this torch has none")
@on_both_paths
@on_gpus(2)
def test_one_rank_estimates_the_time_of_its_calls(rank, join, path):
    lines = record_log()
    join()
    take(path)
    if rank == 0:
        tensor = ones(4)
        with torch_dist._time_estimator(device=tensor.device) as estimate:
            torch_dist.all_reduce(tensor)
            dist.all_reduce(tensor)
        assert estimate.estimated_time >= 0
    dist.all_reduce(total := ones(3))
    assert (total.tolist(), lines) == ([2] * 3, [])
    assert_told(lambda: dist.all_reduce(ones(1 + rank)), "float32[2]")
