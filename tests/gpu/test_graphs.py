"""Collectives in CUDA graphs, which may replay on one rank while another makes the call."""

import pytest
import torch
import torch.distributed as torch_dist

import safecoll as dist
from tests.gpu.gpus import compiled_with_graphs, needs_a_gpu, on_both_paths, on_gpus, ones, take
from tests.gpu.test_mismatch import assert_told
from tests.ranks import record_log

pytestmark = needs_a_gpu


def layers(x, weight):
    for _ in range(2):
        x = x @ weight
        torch_dist.all_reduce(x)
    return x


def is_replaying():
    from torch._inductor.cudagraph_trees import ExecutionState, get_manager

    return get_manager(torch.cuda.current_device()).path_state is ExecutionState.EXECUTION


@pytest.mark.parametrize("has_an_opaque_call", [False, True])
@on_gpus(2, timeout=240)
def test_reduce_overhead_under_the_patch(rank, join, has_an_opaque_call):
    def step(x, weight):
        x = layers(x, weight)
        if has_an_opaque_call:
            torch_dist.broadcast(x, 0)
        return x @ weight

    lines = record_log()
    dist.patch()
    join()
    compiled, weight = compiled_with_graphs(step), torch.eye(4).cuda()
    for value in range(4):
        assert compiled(ones(4, 4) * (value + rank), weight).unique().tolist() == [4 * value + 2]
    assert (has_an_opaque_call or is_replaying()) and not lines


@pytest.mark.parametrize("is_patched", [False, True])
@on_gpus(2, timeout=240)
def test_one_rank_meets_a_new_shape_while_its_peer_replays(rank, join, is_patched):
    lines = record_log()
    dist.configure(stall_after="off")  # One rank waits while the other compiles.
    if is_patched:
        dist.patch()
    join()
    compiled, weight = compiled_with_graphs(lambda a, b, w: layers(a @ b, w)), torch.eye(4).cuda()
    for step in range(8):
        inner = 5 if rank and step > 3 else 3
        result = compiled(ones(4, inner), ones(inner, 4), weight)
        assert result.unique().tolist() == [16 if step > 3 else 12]
        assert rank or step < 2 or is_replaying()
        dist.barrier()
    assert not lines
    assert_told(lambda: dist.all_reduce(ones(1 + rank)), "float32[2]")


def captured(call):
    call()  # NCCL connects on first use, which cannot be captured.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        call()
    return graph


@on_both_paths
@on_gpus(2)
def test_one_rank_captures_again(rank, join, path):
    lines = record_log()
    join()
    take(path)
    value = ones(4)
    graph = captured(lambda: dist.all_reduce(value))
    if rank:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            dist.all_reduce(value)
    graph.replay()
    dist.barrier()
    assert (value.tolist(), lines) == ([4] * 4, [])
    graph.reset()
    assert_told(lambda: dist.all_reduce(ones(1 + rank)), "float32[2]")


@on_gpus(2)
def test_one_rank_replays_while_its_peer_makes_the_call(rank, join):
    lines, value = record_log(), torch.ones(4)
    join()
    value = value.cuda()
    graph = captured(lambda: dist.all_reduce(value))
    for _ in range(3):
        graph.replay() if rank else dist.all_reduce(value)
        dist.barrier()
    graph.reset()
    warnings = dist.functional.all_reduce(len(lines))
    assert (value.tolist(), warnings) == ([16] * 4, 1)
    assert all("rank 1 may have replayed" in line or "ranks 0-1 may" in line for line in lines)
