"""Checksums and looks for NaNs are made on the GPU, and read without waiting for it."""

import time

import pytest
import torch

import safecoll as dist
from safecoll._core.buffers import checksum
from safecoll._diagnostics.reading import Reading
from tests.gpu.gpus import IS_DOUBLE, keep_busy, needs_a_gpu, on_gpus, ones
from tests.ranks import eventually
from tests.replicas import models

pytestmark = needs_a_gpu


@on_gpus(2)
def test_a_value_is_the_same_on_any_device(rank):
    torch.manual_seed(0)
    tensors = [torch.randn(3000, 700).t(), torch.randn(7).half(), torch.zeros(0)]
    on_gpu = [tensor.cuda() for tensor in tensors]
    cpu = torch.device("cpu")
    assert checksum.of_each(on_gpu, cpu).equal(checksum.of_each(tensors, cpu))
    dist.assert_same(on_gpu[:1] + tensors[1:] if rank else tensors[:1] + on_gpu[1:])
    with pytest.raises(dist.DivergenceError, match="by up to 1"):
        dist.assert_same(ones(2) + rank)


@pytest.mark.skipif(IS_DOUBLE, reason="the doubles' kernels wait for their stream")
@on_gpus(1)
def test_the_host_does_not_wait():
    tensors = [ones(2**20), ones(3)]
    Reading(checksum.of_each(tensors, tensors[0].device))
    torch.cuda.synchronize()
    keep_busy()
    reading = Reading(checksum.of_each(tensors, tensors[0].device))
    assert reading.values() is None and eventually(reading.values)


@on_gpus(2)
def test_a_nan_and_then_a_drift(rank, join):
    reports = []
    dist.configure(replicas_every=1, trace_nans=True, on_report=reports.append)
    join()
    dist.all_reduce(ones(2) * (float("nan") if rank else 1))
    assert eventually(lambda: reports)[0]["suspects"] == [1]
    model = torch.nn.parallel.DistributedDataParallel(models.network().cuda())
    optimizer = torch.optim.SGD(model.parameters(), 0.1 + 0.1 * rank, foreach=False)
    model(ones(2, 4))[0, 0].backward()
    with pytest.raises(dist.DivergenceError, match="after optimizer step 1"):
        for _ in range(200):
            optimizer.step()
            time.sleep(0.05)
