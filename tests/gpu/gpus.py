"""Runs the body of a test on ranks joined by NCCL. They share GPUs if there are too few."""

import functools
import os

import pytest
import torch
import torch.distributed as torch_dist

import safecoll
from safecoll._core.communicator import communicator_of
from safecoll.testing._rank import SHARED_GPU
from tests import ranks

IS_DOUBLE = "CUDA_DOUBLE_DEVICES" in os.environ
GPUS = int(os.environ["TEST_GPUS"])
VISIBLE = {"CUDA_VISIBLE_DEVICES": os.environ["TEST_VISIBLE_DEVICES"]}
# Before, making a subgroup of a group that is bound to a device hangs in plain torch.
CAN_BIND = torch.__version__ >= "2.6"


def _why_not():
    if not torch_dist.is_nccl_available():
        return f"needs a GPU, and torch {torch.__version__} was built without NCCL"
    return "" if GPUS else "needs a GPU, and torch finds none"


needs_a_gpu = pytest.mark.skipif(bool(_why_not()), reason=_why_not())
needs_the_doubles = pytest.mark.skipif(not IS_DOUBLE, reason="it drives the test doubles")
needs_the_direct_path = pytest.mark.skipif(
    torch.__version__ < "2.8", reason="the direct path needs torch 2.8"
)
on_both_paths = pytest.mark.parametrize(
    "path", ["torch", pytest.param("direct", marks=needs_the_direct_path)]
)


def join(rank, size, folder, backend="nccl", *, is_bound=CAN_BIND, **options):
    if size > GPUS:
        os.environ.update({name: value.format(rank=rank) for name, value in SHARED_GPU.items()})
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ["LOCAL_RANK"] = str(rank % GPUS)
    torch.cuda.set_device(device := torch.device("cuda", rank % GPUS))
    ranks.join(
        rank, size, folder, backend, **options, **({"device_id": device} if is_bound else {})
    )


def ones(*shape, dtype=None):
    return torch.ones(shape, dtype=dtype, device="cuda")


def warm_up():
    """Connect, and give the direct path's self-check time to pass. Every rank must call this."""
    for module in (torch_dist, safecoll, safecoll):
        module.all_reduce(torch.zeros(1, device="cuda"))
        torch.cuda.synchronize()


def take(path):
    """Choose a path, and make sure that calls take it. Every rank must call this."""
    safecoll.configure(nccl=path)
    warm_up()
    is_torchs = went_through_torch(safecoll.all_reduce, torch.zeros(1, device="cuda"))
    assert is_torchs == (path == "torch"), why_not_direct()


def transport(group=None):
    return communicator_of(group or torch_dist.group.WORLD, "cuda").transport


def why_not_direct(group=None):
    return transport(group).why_not_direct


def went_through_torch(call, *args, **kwargs):
    """Whether torch's backend counted the call."""
    backend = torch_dist.group.WORLD._get_backend(torch.device("cuda"))
    before = backend._get_sequence_number_for_group()
    call(*args, **kwargs)
    return backend._get_sequence_number_for_group() != before


on_gpus = functools.partial(
    ranks.on_ranks,
    timeout=60 if IS_DOUBLE else 240,
    fabric=ranks.Fabric(join, tuple(VISIBLE.items())),
)


def keep_busy(device=None):
    """Occupy the current stream for about half a second."""
    with torch.cuda.device(device):
        torch.cuda._sleep(10**9)


def compiled_with_graphs(function):
    if IS_DOUBLE:
        from tests.nccl.doubles import kernels

        kernels.allow_inductor()
    return torch.compile(function, mode="reduce-overhead", fullgraph=True, dynamic=False)
