"""Order between streams, barriers and graph capture. Most of it only a real GPU can show."""

import time

import pytest
import torch

import safecoll as dist
from tests.gpu.gpus import needs_a_gpu, needs_real_streams, on_both_paths, on_gpus, take
from tests.ranks import eventually

pytestmark = needs_a_gpu


def keep_busy():
    """Occupy the current stream for about half a second."""
    torch.cuda._sleep(10**9)


@needs_real_streams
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


@needs_real_streams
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


@needs_real_streams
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


@needs_real_streams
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
