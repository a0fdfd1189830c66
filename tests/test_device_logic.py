"""Streams, lifetimes and the barrier's choice of device, on the GPU test double."""

import time
from unittest import mock

import pytest
import torch
from torch import ones

import safecoll as dist
from safecoll import _compat
from safecoll._buffers import devices
from tests.gpu_double import GpuDouble, NcclDouble
from tests.ranks import on_ranks


@pytest.fixture
def nccl(monkeypatch):
    def build(served="cpu", **state):
        gpu = GpuDouble(**state)
        monkeypatch.setattr(devices, "accelerator", lambda device_type: gpu)
        monkeypatch.setattr(devices, "default_accelerator", lambda: gpu)
        monkeypatch.setattr(_compat, "device_types", lambda group: [served])
        monkeypatch.setattr(_compat, "backend_of", lambda group, device_type: group)
        return gpu, NcclDouble(gpu)

    monkeypatch.delenv("LOCAL_RANK", raising=False)
    return build


@pytest.mark.parametrize(
    ("state", "local_rank", "bound", "device_ids", "expected"),
    [
        ({"current": 1, "contexts": [1, 2, 3]}, 1, 2, [3], 3),
        ({"current": 1, "contexts": [1, 2]}, 1, 2, None, 2),
        ({"current": 3, "contexts": [1, 3]}, 1, None, None, 3),
        ({"contexts": [2]}, None, None, None, 2),  # Tensors on cuda:2, and no set_device.
        ({"contexts": [0, 2]}, 2, None, None, 2),
        ({"contexts": [0]}, 2, None, None, 0),
    ],
)
def test_barrier_finishes_the_right_device_then_meets_then_blocks(
    nccl, monkeypatch, state, local_rank, bound, device_ids, expected
):
    gpu, group = nccl("cuda", **state)
    if local_rank is not None:
        monkeypatch.setenv("LOCAL_RANK", str(local_rank))
    if bound is not None:
        group.bound_device_id = torch.device("cuda", bound)
    assert dist.barrier(group, device_ids=device_ids) is None
    assert gpu.log == [
        f"host waits for device {expected}",
        f"barrier on [{expected}]",
        "main waits for NCCL",
        "host waits for main",
    ]
    assert (gpu.contexts, gpu.device) == (set(state["contexts"]), state.get("current", 0))


def test_a_first_barrier_creates_a_context_only_on_the_ranks_own_device(nccl, monkeypatch):
    gpu, group = nccl("cuda")
    monkeypatch.setenv("LOCAL_RANK", "6")
    dist.barrier(group)
    assert gpu.contexts == {2}


def test_barrier_does_not_move_a_used_group_to_a_guessed_device(nccl):
    gpu, group = nccl("cuda", contexts=[0, 1])
    group.collectives_run = 5
    dist.barrier(group)
    assert "barrier on []" in gpu.log


def test_an_async_barrier_blocks_the_host_in_wait(nccl):
    gpu, group = nccl("cuda", contexts=[0])
    handle = dist.barrier(group, async_op=True)
    assert gpu.log == ["host waits for device 0", "barrier on [0]"]
    assert handle.wait()
    assert gpu.log[2:] == ["main waits for NCCL", "host waits for main"]


def test_the_device_sync_can_be_turned_off(nccl):
    gpu, group = nccl("cuda", contexts=[0])
    dist.barrier(group, sync_device=False)
    dist.configure(sync_device=False)
    try:
        dist.barrier(group)
    finally:
        dist.configure(sync_device=True)
    assert gpu.log == ["barrier on [0]", "main waits for NCCL", "host waits for main"] * 2


def test_barrier_does_not_block_the_host_during_graph_capture(nccl):
    gpu, group = nccl("cuda", contexts=[0])
    gpu.capturing = True
    dist.barrier(group)
    assert gpu.log == ["barrier on [0]", "main waits for NCCL"]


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


def test_copy_back_follows_the_wait_and_happens_once(nccl):
    gpu, group = nccl()
    matrix = ones(2, 2)
    handle = dist.all_reduce(matrix[:, 0], group=group, async_op=True)
    assert not handle.is_completed()
    assert (gpu.log, matrix.sum()) == ([], 4)
    handle.wait()
    assert matrix.tolist() == [[2, 1], [2, 1]]
    matrix.zero_()
    with gpu.on_side_stream():
        handle.wait()
    assert not matrix.any()
    assert gpu.log == [
        *("main waits for NCCL", "event on main"),
        *("side waits for NCCL", "side waits for the event on main"),
    ]


def test_memory_is_kept_alive_for_a_stream_that_did_not_allocate_it(nccl):
    gpu, group = nccl()
    matrix = ones(2, 2)
    dist.all_reduce(matrix[:, 0], group=group, async_op=True).wait()
    assert not gpu.kept
    handle = dist.all_reduce(matrix[:, 0], group=group, async_op=True)
    with gpu.on_side_stream():  # Where torch runs a future's callback.
        [result] = handle.get_future().wait()
    assert result.tolist() == [4, 4]
    assert len(set(gpu.kept)) == 2 and (matrix.data_ptr(), "side") in gpu.kept


@pytest.mark.parametrize("finish", ["drop", "later handle", "later call"])
def test_a_handle_that_nobody_waits_on_still_lands(nccl, finish):
    _, group = nccl()
    matrix = ones(2, 2)
    handles = [dist.all_reduce(matrix[:, 0], group=group, async_op=True)]
    if finish == "drop":
        handles.clear()
    elif later := dist.all_reduce(ones(1), group=group, async_op=finish == "later handle"):
        later.wait()
    assert matrix.tolist() == [[2, 1], [2, 1]]


def test_what_each_reduction_sends_to_nccl(nccl, monkeypatch):
    monkeypatch.setattr("safecoll._dropin.call._warned_of_truncation", True)
    _, group = nccl()
    sent = {
        ("avg", torch.float16): ("AVG", torch.float16),
        ("avg", torch.int8): ("AVG", torch.int64),
        ("sum", torch.bool): ("SUM", torch.bool),
        ("band", torch.bool): ("MIN", torch.bool),
        ("max", torch.int16): ("MAX", torch.int32),
    }
    for op, dtype in sent:
        dist.all_reduce(ones(2, dtype=dtype), op, group)
    assert group.sent == list(sent.values())
    with pytest.raises(ValueError, match="NCCL has no op BXOR"):
        dist.all_reduce(ones(2).int(), "bxor", group)
