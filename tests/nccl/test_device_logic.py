"""Streams, lifetimes and the barrier's choice of device, on the test doubles."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from safecoll._functional.team import carrying_device
from torch import ones

import safecoll as dist
from tests.nccl.doubles.backend import BACKENDS, on_legacy


def has_finished(nccl):
    return nccl.variable("finished").value == nccl.variable("launched").value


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
    doubles, monkeypatch, state, local_rank, bound, device_ids, expected
):
    gpu, group = doubles("legacy", "cuda", **state)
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


def test_a_first_barrier_creates_a_context_only_on_the_ranks_own_device(doubles, monkeypatch):
    gpu, group = doubles("legacy", "cuda")
    monkeypatch.setenv("LOCAL_RANK", "6")
    dist.barrier(group)
    assert gpu.contexts == {2}


def test_barrier_does_not_move_a_used_group_to_a_guessed_device(doubles):
    gpu, group = doubles("legacy", "cuda", contexts=[0, 1])
    group.calls_run = 5
    dist.barrier(group)
    assert "barrier on []" in gpu.log


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize(("device_ids", "synced"), [(None, 2), ([1], 1)])
def test_on_the_newer_backend_the_host_waits_on_the_groups_own_device(
    doubles, nccl, device_ids, synced, async_op
):
    gpu, group = doubles("nccl2", "cuda", current=3, contexts=[1, 2, 3], bound=2, name="alone")
    if handle := dist.barrier(group, async_op, device_ids):
        assert not has_finished(nccl)
        handle.wait()
    assert has_finished(nccl) and gpu.device == 3
    assert gpu.log == [
        *(f"host waits for device {synced}", "barrier on [2]"),
        *("main waits for NCCL", "host waits for main"),
    ]


@pytest.mark.parametrize("kind", BACKENDS)
def test_work_on_a_side_stream_ends_before_the_ranks_meet(doubles, kind):
    gpu, group = doubles(kind, "cuda", contexts=[0])
    gpu.queued["side", 0].append(lambda: gpu.log.append("side work ends"))
    group.barrier(opts=dist.distributed_c10d.BarrierOptions()).wait()
    assert "side work ends" not in gpu.log
    gpu.log.clear()
    dist.barrier(group)
    assert gpu.log[:3] == ["host waits for device 0", "side work ends", "barrier on [0]"]


@pytest.mark.parametrize("kind", BACKENDS)
def test_an_async_barrier_blocks_the_host_in_wait(doubles, kind):
    gpu, group = doubles(kind, "cuda", contexts=[0])
    handle = dist.barrier(group, async_op=True)
    assert gpu.log == ["host waits for device 0", "barrier on [0]"]
    assert handle.wait()
    assert gpu.log[2:] == ["main waits for NCCL", "host waits for main"]


@pytest.mark.parametrize("kind", BACKENDS)
def test_the_device_sync_can_be_turned_off(doubles, kind):
    gpu, group = doubles(kind, "cuda", contexts=[0])
    dist.barrier(group, sync_device=False)
    dist.configure(sync_device=False)
    try:
        dist.barrier(group)
    finally:
        dist.configure(sync_device=True)
    assert gpu.log == ["barrier on [0]", "main waits for NCCL", "host waits for main"] * 2


@pytest.mark.parametrize("kind", BACKENDS)
def test_barrier_does_not_block_the_host_during_graph_capture(doubles, kind):
    gpu, group = doubles(kind, "cuda", contexts=[0])
    gpu.capturing = True
    dist.barrier(group)
    assert gpu.log == ["barrier on [0]", "main waits for NCCL"]


def test_a_cpu_value_travels_on_the_ranks_gpu_if_the_group_has_only_nccl(doubles):
    _, group = doubles("legacy", "cuda", current=2, contexts=[2])
    assert carrying_device(group, torch.device("cpu")) == torch.device("cuda", 2)


# Async calls, on two ranks that hold the same values


@pytest.mark.usefixtures("nccl")
@on_legacy(2)
def test_copy_back_follows_the_wait_and_happens_once(join):
    gpu, matrix = join(), ones(2, 2)
    handle = dist.all_reduce(matrix[:, 0], async_op=True)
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


@pytest.mark.usefixtures("nccl")
@on_legacy(2)
def test_memory_is_kept_alive_for_a_stream_that_did_not_allocate_it(join):
    gpu, matrix = join(), ones(2, 2)
    dist.all_reduce(matrix[:, 0], async_op=True).wait()
    assert not gpu.kept
    handle = dist.all_reduce(matrix[:, 0], async_op=True)
    with gpu.on_side_stream():  # Where torch runs a future's callback.
        [result] = handle.get_future().wait()
    assert result.tolist() == [4, 4]
    assert len(set(gpu.kept)) == 2 and (matrix.data_ptr(), "side") in gpu.kept


def test_a_temporary_lives_as_long_as_its_handle_and_no_longer(doubles):
    _, group = doubles(name="alone")
    allreduce, seen = group.allreduce, []

    def forgetful(tensors, opts):
        seen.append(weakref.ref(tensors[0]))
        work = allreduce(tensors, opts)
        work.tensors = ()
        return work

    group.allreduce = forgetful
    handle = dist.all_reduce(ones(2, 2)[:, 0], group=group, async_op=True)
    gc.collect()
    assert seen[0]() is not None
    handle.wait()
    del handle
    assert seen[0]() is None


@pytest.mark.usefixtures("nccl")
@pytest.mark.parametrize("finish", ["drop", "later handle", "later call", "barrier"])
@on_legacy(2)
def test_a_handle_that_nobody_waits_on_still_lands(finish):
    matrix = ones(2, 2)
    handles = [dist.all_reduce(matrix[:, 0], async_op=True)]
    assert matrix.sum() == 4
    if finish == "drop":
        handles.clear()
    elif finish == "barrier":
        dist.barrier()
    elif later := dist.all_reduce(ones(1), async_op=finish == "later handle"):
        later.wait()
    assert matrix.tolist() == [[2, 1], [2, 1]]


@pytest.mark.usefixtures("nccl")
@pytest.mark.parametrize("path", ["torch", "direct"])
@on_legacy(2)
def test_calls_can_be_captured_in_a_graph(join, path):
    def forbidden(*_):
        raise AssertionError("the host read a tensor during capture")

    dist.configure(nccl=path)
    gpu, matrix = join(), ones(2, 2)
    dist.barrier()
    gpu.capturing = True
    reads = dict.fromkeys(["item", "tolist", "cpu", "__bool__", "__int__", "__float__"], forbidden)
    with mock.patch.multiple(torch.Tensor, **reads):
        dist.all_reduce(matrix)
        dist.all_reduce(matrix[:, 0], "mean")
        dist.all_reduce(matrix[:, 1], async_op=True).wait()
        dist.barrier()
        gathered = dist.functional.all_gather(dist.functional.all_reduce(matrix[0]))
    assert gathered.tolist() == [[4, 8], [4, 8]]
