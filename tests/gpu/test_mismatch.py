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
from tests.gpu.gpus import needs_a_gpu, needs_the_direct_path, on_both_paths, on_gpus, ones, take
from tests.ranks import eventually

pytestmark = needs_a_gpu


def assert_told(call, words):
    """NCCL only queues a call, so the rank that came first may learn of it in the next one."""
    began = time.monotonic()
    with pytest.raises(RuntimeError):
        call()
        dist.barrier()
    with pytest.raises(dist.MismatchError, match=re.escape(words)) as caught:
        dist.all_reduce(ones(1))
    torch.cuda.synchronize()
    assert sorted(caught.value.calls) == [0, 1] and time.monotonic() - began < 30


@on_both_paths
@pytest.mark.parametrize("fault", FAULTS)
@on_gpus(2)
def test_on_one_host(rank, join, fault, path):
    join()
    take(path)
    call, words = FAULTS[fault]
    assert_told(lambda: call(dist, rank == 1, ones), words)


@on_both_paths
@on_gpus(2)
def test_strict_across_hosts(rank, join, path):
    dist.configure(checks="strict")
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
    assert_told(lambda: rank or model(ones(2)).sum().backward(), "left the training loop")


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
