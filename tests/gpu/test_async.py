"""An async call that has to copy holds up nothing, however CUDA loads kernels and queues work."""

import os

import pytest
import torch

import safecoll as dist
from tests.gpu.gpus import IS_DOUBLE, needs_a_gpu, on_gpus, ones
from tests.ranks import eventually

pytestmark = needs_a_gpu
_LAZY = {"CUDA_MODULE_LOADING": "LAZY", "CUDA_DOUBLE_LAZY_LOADING": "1"}
_ONE_QUEUE = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
_MODES = {
    "eager": {"CUDA_MODULE_LOADING": "EAGER"},
    "lazy": _LAZY,
    "one queue": _ONE_QUEUE,
    "lazy, one queue": _LAZY | _ONE_QUEUE,
}
in_every_mode = pytest.mark.parametrize("mode", _MODES)


def start(join, mode):
    """Connect, and load the kernels that the tests themselves use while a call is pending."""
    os.environ.update(_MODES[mode])
    join()
    rank = dist.get_rank()
    dist.all_reduce(ones(1))
    (dist.recv if rank else dist.send)(ones(1), 1 - rank)
    assert (ones(2, 2) @ ones(2, 2)).tolist() == [[2, 2], [2, 2]]


def compute_while_the_peer_waits(factor, path):
    assert (factor @ factor).tolist() == [[2, 2], [2, 2]]
    path.touch()


@in_every_mode
@on_gpus(2)
def test_first_strided_receives_return_before_the_peer_sends(rank, join, mode, tmp_path):
    start(join, mode)
    dtypes, factor = (torch.float32, torch.float64, torch.int32), ones(2, 2)
    matrices = [torch.zeros(2, 2, dtype=dtype).cuda() for dtype in dtypes]
    if rank:
        handles = [dist.irecv(matrix[:, 0], 0) for matrix in matrices]
        compute_while_the_peer_waits(factor, tmp_path / "computed")
        assert all(handle.wait() for handle in handles)
        assert [matrix.tolist() for matrix in matrices] == [[[1, 0], [1, 0]]] * 3
    else:
        eventually((tmp_path / "computed").exists)
        for dtype in dtypes:
            dist.send(ones(2, dtype=dtype), 1)
    torch.cuda.synchronize()


@in_every_mode
@pytest.mark.parametrize("finish", ["wait", "last handle", "later call", "barrier", "device"])
@on_gpus(2)
def test_compute_goes_on_beside_reductions_that_wait_for_a_peer(rank, join, mode, finish, tmp_path):
    start(join, mode)
    first, second, factor, total = ones(2, 2), ones(2, 2), ones(2, 2), ones(1)
    if not rank:
        eventually((tmp_path / "computed").exists)
    # In a real GPU's one queue, a second reduction may hold up later kernels in plain torch too.
    early = 1 if "one queue" in mode and not IS_DOUBLE else 2
    handles = []
    for matrix in (first, second):
        handles.append(dist.all_reduce(matrix[:, 0], async_op=True))
        if rank and len(handles) == early:
            compute_while_the_peer_waits(factor, tmp_path / "computed")
    if finish in ("wait", "last handle"):
        assert all(handle.wait() for handle in handles[finish == "last handle" :])
    elif finish == "later call":
        dist.all_reduce(total)
    elif finish == "barrier":
        dist.barrier()
    else:
        handles.clear()
        torch.cuda.synchronize()
    assert first.tolist() == second.tolist() == [[2, 1], [2, 1]]


@in_every_mode
@on_gpus(2)
def test_a_future_gives_the_result_and_torch_is_left_as_it_was(join, mode):
    start(join, mode)
    matrix, synchronize = ones(2, 2), torch._C._cuda_synchronize
    [result] = dist.all_reduce(matrix[:, 0], async_op=True).get_future().wait()
    assert result.tolist() == [2, 2] and matrix.tolist() == [[2, 1], [2, 1]]
    assert torch._C._cuda_synchronize is synchronize
