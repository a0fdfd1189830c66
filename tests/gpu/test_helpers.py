"""The helpers and the test kit on NCCL."""

import os

import pytest
import torch

import safecoll as dist
from safecoll import functional
from safecoll.testing import run
from tests.gpu import gpus
from tests.gpu.gpus import needs_a_gpu, on_gpus, ones
from tests.programs import torchrun

pytestmark = needs_a_gpu


@on_gpus(2)
def test_objects_land_on_this_ranks_device_and_routes_work(rank):
    device = torch.device("cuda", torch.cuda.current_device())
    assert dist.setup() == device
    for on_gpu, on_cpu in functional.all_gather_object([ones(2), torch.ones(2)]):
        assert (on_gpu.device, on_cpu.device.type, on_gpu.tolist()) == (device, "cpu", [1, 1])
    assert [len(part) for part in functional.all_to_all([ones(rank), ones(2)])] == [[0, 1], [2, 2]][
        rank
    ]
    assert functional.shift(ones(1) * rank).item() == 1 - rank


@on_gpus(1)
def test_the_kit_works_after_its_owner_has_used_cuda(join):
    ones(1).item()
    assert run(lambda: functional.all_reduce(ones(1)).item(), backend="nccl") == [2, 2]


@pytest.mark.skipif(gpus.GPUS < 2, reason="it needs two GPUs")
def test_setup_binds_each_ranks_gpu():
    output = torchrun(
        """
        import torch, safecoll as dist
        dist.all_reduce(total := torch.ones(1, device=(device := dist.setup())))
        print(f"<{dist.get_backend()} {device} {total.item()}>")
        """,
        env=gpus.VISIBLE | {"PYTHONPATH": os.environ.get("PYTHONPATH", "")},
    )
    assert "<nccl cuda:0 2.0>" in output and "<nccl cuda:1 2.0>" in output
