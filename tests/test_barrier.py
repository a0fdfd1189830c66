"""The barrier on Gloo. Its NCCL side is in tests/nccl."""

import time
from unittest import mock

import pytest
import torch

import safecoll as dist
from safecoll._buffers import devices
from tests.nccl.doubles.gpu import GpuDouble
from tests.ranks import on_ranks


@on_ranks(2)
def test_a_gloo_barrier_syncs_a_gpu_in_use_and_leaves_an_unused_one_alone():
    for contexts, expected in (([], []), ([1], ["host waits for device 1"])):
        gpu = GpuDouble(contexts=contexts)
        with mock.patch.object(devices, "default_accelerator", return_value=gpu):
            dist.barrier()
        assert (gpu.log, gpu.contexts) == (expected, set(contexts))
    dist.barrier(device_ids=[0])
    assert not torch.cuda.is_initialized()


@pytest.mark.parametrize("async_op", [False, True])
@on_ranks(3)
def test_barrier_holds_every_rank(rank, async_op, tmp_path):
    if rank == 1:
        time.sleep(0.2)
        (tmp_path / "ready").touch()
    if handle := dist.barrier(async_op=async_op):
        handle.wait()
    assert (tmp_path / "ready").exists()
