"""Order between streams, barriers and graph capture."""

import os
import time

import pytest
import torch

import safecoll as dist
from tests.gpu.gpus import keep_busy, needs_a_gpu, on_both_paths, on_gpus, ones, take
from tests.ranks import eventually

pytestmark = needs_a_gpu


@on_both_paths
@pytest.mark.parametrize("async_op", [False, True])
@on_gpus(2)
def test_a_barrier_finishes_work_on_a_side_stream(async_op, path):
    take(path)
    dist.barrier()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        keep_busy()
    assert not side.query()
    if handle := dist.barrier(async_op=async_op):
        handle.wait()
    assert side.query()


@pytest.mark.parametrize("async_op", [False, True])
@on_gpus(2)
def test_a_barrier_holds_the_host_until_a_peers_work_is_done(rank, async_op, tmp_path):
    take("torch")
    dist.barrier()
    if rank:
        eventually((tmp_path / "waiting").exists)
        time.sleep(0.5)
        (tmp_path / "ready").touch()
    else:
        (tmp_path / "waiting").touch()
    if handle := dist.barrier(async_op=async_op):
        handle.wait()
    assert (tmp_path / "ready").exists()


@on_both_paths
@on_gpus(2)
def test_a_call_runs_in_the_order_of_the_current_stream(path):
    take(path)
    with torch.cuda.stream(torch.cuda.Stream()):
        matrix = torch.zeros(2, 2, device="cuda")
        keep_busy()
        matrix += 1
        dist.all_reduce(matrix)
        dist.all_reduce(matrix[:, 0])
        assert matrix.tolist() == [[4, 2], [4, 2]]


@on_both_paths
@pytest.mark.parametrize("finish", ["wait", "future"])
@on_gpus(2)
def test_a_temporary_is_not_reused_before_another_stream_has_read_it(finish, path):
    take(path)
    matrix = torch.ones(2**16, 2, device="cuda")
    handle = dist.all_reduce(matrix[:, 0], async_op=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_busy()
        (handle if finish == "wait" else handle.get_future()).wait()
    del handle
    reusers = [torch.full((2**16,), 7.0, device="cuda") for _ in range(8)]
    torch.cuda.synchronize()
    assert matrix.unique(dim=0).tolist() == [[2, 1]]
    assert all((each == 7).all() for each in reusers)


@on_both_paths
@on_gpus(2)
def test_calls_are_captured_in_a_graph_and_replayed(rank, join, path):
    def step():
        dist.all_reduce(matrix[:, 0])
        dist.all_reduce(matrix[0], "mean", out=mean)
        dist.all_reduce(matrix[:, 1], "max", async_op=True).wait()
        dist.all_gather(parts, mean)

    join()
    take(path)
    matrix, mean = torch.zeros(2, 2, device="cuda"), torch.zeros(2, device="cuda")
    parts = [torch.zeros(2, device="cuda") for _ in range(2)]
    step()  # NCCL connects on first use, which cannot be captured.
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        step()
    for base in (1, 10):
        matrix.fill_(base + rank)
        graph.replay()
        assert matrix.tolist() == [[2 * base + 1, base + 1]] * 2
        assert [part.tolist() for part in parts] == [[2 * base + 1, base + 0.5]] * 2
    graph.reset()  # NCCL cannot end a communicator that a graph still uses.
    dist.destroy_process_group()


@on_both_paths
@on_gpus(2)
def test_a_barrier_in_a_capture_does_not_wait_for_the_device(join, path):
    join()
    take(path)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        dist.barrier(async_op=True)
        doubled = dist.functional.all_gather(dist.functional.all_reduce(ones(2)))
    graph.replay()
    assert doubled.tolist() == [[2, 2], [2, 2]]
    graph.reset()


@on_gpus(2)
def test_copy_back_follows_the_call_and_happens_once(rank):
    take("torch")
    matrix = ones(2, 2)
    if rank:
        keep_busy()
    handle = dist.all_reduce(matrix[:, 0], async_op=True)
    assert rank or (not handle.is_completed() and matrix.sum() == 4)
    handle.wait()
    assert matrix.tolist() == [[2, 1], [2, 1]]
    matrix.zero_()
    with torch.cuda.stream(torch.cuda.Stream()):
        handle.wait()
    torch.cuda.synchronize()
    assert not matrix.any()


@pytest.mark.parametrize("finish", ["drop", "later handle", "later call", "barrier", "device"])
@on_both_paths
@on_gpus(2)
def test_a_handle_that_nobody_waits_on_is_still_copied_back(rank, finish, path):
    take(path)
    matrix = ones(2, 2)
    time.sleep(0.2 * rank)
    handles = [dist.all_reduce(matrix[:, 0], async_op=True)]
    if finish == "drop":
        handles.clear()
    if finish in ("drop", "device"):
        torch.cuda.synchronize()
    elif finish == "barrier":
        dist.barrier()
    elif later := dist.all_reduce(ones(1), async_op=finish == "later handle"):
        later.wait()
    assert matrix.tolist() == [[2, 1], [2, 1]]


@pytest.mark.parametrize("blocking_wait", ["0", "1"])
@on_gpus(2)
def test_a_call_that_has_to_copy_holds_up_neither_the_host_nor_its_stream(
    rank, join, blocking_wait
):
    os.environ["TORCH_NCCL_BLOCKING_WAIT"] = blocking_wait
    join()
    side, matrix, counts = dist.new_group(), ones(2, 2), ones(2, dtype=torch.int16)
    dist.barrier(side)
    dist.barrier()
    for is_first in (True, False):
        if is_first == (rank == 0):
            dist.all_reduce(matrix[:, 0], group=side, async_op=True)
            dist.all_reduce(counts, group=side, async_op=True)
        if is_first:
            dist.all_reduce(total := ones(1))
            assert total.item() == 2
    torch.cuda.synchronize()
    assert (matrix.tolist(), counts.tolist()) == ([[2, 1], [2, 1]], [2, 2])


@on_gpus(2)
def test_a_call_sees_what_an_earlier_one_of_its_group_has_yet_to_copy_back(rank):
    take("torch")
    matrix = ones(2, 2)
    time.sleep(0.2 * rank)
    handles = [
        dist.all_reduce(part, async_op=True) for part in (matrix[:, 0], matrix[:, 0], matrix)
    ]
    handles[-1].wait()
    assert matrix.tolist() == [[8, 2], [8, 2]]


@on_gpus(2)
def test_memory_is_recorded_for_the_stream_that_copies_back(join):
    join()
    recorded, record = [], torch.Tensor.record_stream
    torch.Tensor.record_stream = lambda t, stream: (
        recorded.append(t.data_ptr()),
        record(t, stream),
    )
    matrix = ones(2, 2)
    dist.all_reduce(matrix, async_op=True).wait()
    assert not recorded
    [result] = dist.all_reduce(matrix[:, 0], async_op=True).get_future().wait()
    assert result.tolist() == [4, 4]
    assert len(set(recorded)) == 2 and matrix.data_ptr() in recorded
