"""Ranks on one GPU, or with a context on another's, are told about `set_device`."""

import os
import time

import pytest
import torch

import safecoll as dist
from tests import ranks
from tests.gpu.gpus import needs_a_gpu, needs_the_doubles, on_gpus
from tests.ranks import eventually

pytestmark = [needs_a_gpu, needs_the_doubles]  # NCCL itself refuses a shared GPU.


def reports_of(rank, folder, own, visited=()):
    reports = []
    dist.configure(on_report=reports.append)
    os.environ["LOCAL_RANK"] = str(own)
    torch.cuda.set_device(own)
    ranks.join(rank, 3, folder, "nccl")
    for index in visited:
        torch.ones(1, device=f"cuda:{index}")
    dist.all_reduce(torch.ones(1, device=f"cuda:{own}"))
    return reports


@on_gpus(3)
def test_two_ranks_on_one_gpu(rank, join, tmp_path):
    reports = reports_of(rank, tmp_path, min(rank, 1))
    [report] = eventually(lambda: reports)
    assert (report["kind"], report["suspects"]) == ("device", [1, 2])
    assert "ranks 1-2  cuda:1 on" in report["text"] and "set_device" in report["text"]


@on_gpus(3)
def test_a_context_on_another_ranks_gpu(rank, join, tmp_path):
    reports = reports_of(rank, tmp_path, rank, visited=[0] * (rank == 2))
    [report] = eventually(lambda: reports)
    assert report["suspects"] == [2] and "which is that of rank 0" in report["text"]


@pytest.mark.parametrize("case", ["own", "a spare", "NCCL_HOSTID", "NCCL_MULTI_RANK_GPU_ENABLE"])
@on_gpus(3)
def test_gpus_of_their_own_or_shared_on_purpose(rank, join, tmp_path, case):
    is_shared = case.startswith("NCCL")
    if is_shared:
        os.environ[case] = str(rank + 1)
    reports = reports_of(rank, tmp_path, 0 if is_shared else rank, [3] * (case == "a spare"))
    time.sleep(2.5)
    assert not reports
