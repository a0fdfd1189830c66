"""The direct path beside torch's real NCCL backends."""

import os
import sys

import pytest
import torch
import torch.distributed as torch_dist

import safecoll as dist
from safecoll import ReduceOp
from tests import interruptions
from tests.gpu.gpus import (
    VISIBLE,
    needs_a_gpu,
    needs_the_direct_path,
    needs_the_doubles,
    on_both_paths,
    on_gpus,
    ones,
    take,
    went_through_torch,
    why_not_direct,
)
from tests.nccl.doubles import libnccl
from tests.programs import run
from tests.test_dropin import assert_works_under_torch_func

pytestmark = needs_a_gpu


def direct_calls(rank, dtype=None):
    def t(length):
        return ones(length, dtype=dtype)

    return [
        *(
            lambda d, op=op: d.all_reduce(t(2), op)
            for op in (ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN)
        ),
        lambda d: d.reduce(t(2), 1, ReduceOp.MAX),
        lambda d: d.broadcast(t(2), 1),
        lambda d: d.all_gather_into_tensor(t(4), t(2)),
        lambda d: d.reduce_scatter_tensor(t(2), t(4)),
        lambda d: d.all_gather([t(2), t(2)], t(2)),
        lambda d: d.all_gather(list(t(4).chunk(2)), t(2)),
        lambda d: d.all_gather([t(1), t(2)], t(1 + rank)),
        lambda d: d.gather(t(2), [t(2), t(2)] if rank else None, 1),
        lambda d: d.barrier(),
    ]


@on_both_paths
@on_gpus(2)
def test_each_call_takes_the_path_and_can_meet_a_plain_rank(rank, path):
    take(path)
    for call in direct_calls(rank):
        assert went_through_torch(call, dist) == (path == "torch")
        call(dist if rank else torch_dist)
    dist.all_reduce(total := ones(1))
    assert total.item() == 2


@needs_the_direct_path
@needs_the_doubles
@on_gpus(2)
def test_both_paths_make_the_same_nccl_calls(rank):
    def recorded(call, module):
        call(module)
        records = nccl.records()
        return [
            (
                r.function,
                r.count,
                r.dtype,
                r.op,
                r.peer,
                r.comm,
                r.stream,
                r.launch - records[0].launch,
            )
            for r in records
        ]

    take("direct")
    (nccl := libnccl.load()).records()
    with torch.cuda.stream(torch.cuda.Stream()):
        for dtype in (torch.bfloat16, torch.bool, torch.int64):
            for call in direct_calls(rank, dtype):
                assert recorded(call, dist) == recorded(call, torch_dist) != []


@needs_the_direct_path
@pytest.mark.parametrize("is_bound", [False, True])
@on_gpus(2)
def test_the_first_call_is_torchs_and_the_current_device_does_not_matter(rank, join, is_bound):
    dist.configure(nccl="direct")
    join(is_bound=is_bound)
    x, other = ones(1), torch.cuda.device_count() - 1 - torch.cuda.current_device()
    with torch.cuda.device(other):
        assert went_through_torch(dist.all_reduce, x)
        torch.cuda.synchronize(x.device)  # The self-check does not wait long for a busy stream.
        assert [went_through_torch(dist.all_reduce, x) for _ in range(2)] == [False, False]
        assert torch.cuda.current_device() == other
    assert x.item() == 8
    group = torch_dist.group.WORLD
    dist.destroy_process_group()
    with pytest.raises((RuntimeError, ValueError)):
        dist.all_reduce(x, group=group)


@needs_the_direct_path
@on_gpus(2)
def test_a_non_blocking_communicator(rank, join):
    os.environ["TORCH_NCCL_USE_COMM_NONBLOCKING"] = "1"
    join()
    take("direct")
    for call in direct_calls(rank):
        call(dist)
    dist.all_reduce(total := ones(1))
    assert total.item() == 2


@needs_the_direct_path
@on_gpus(2)
def test_coalescing_goes_through_torch():
    def coalesced():
        with torch_dist._coalescing_manager():
            for tensor in tensors:
                dist.all_reduce(tensor)

    take("direct")
    tensors = [ones(1), ones(2)]
    assert went_through_torch(coalesced)
    assert torch.cat(tensors).tolist() == [2] * 3


@needs_the_direct_path
@on_gpus(2)
def test_detail_goes_through_torch(join):
    torch_dist.set_debug_level(torch_dist.DebugLevel.DETAIL)
    dist.configure(nccl="direct")
    join(is_bound=False)
    x = ones(1)
    dist.all_reduce(x)
    dist.all_reduce(x)
    assert x.item() == 4 and "DETAIL" in why_not_direct()


@on_both_paths
@on_gpus(2)
def test_safe_input_is_not_copied(path):
    take(path)
    x, y, whole = ones(4), ones(4), ones(8)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    dist.all_reduce(x)
    dist.all_reduce(x, out=y)
    dist.reduce(x, 0)
    dist.broadcast(x, 0)
    dist.all_gather_into_tensor(whole, x)
    dist.reduce_scatter_tensor(y, whole)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
    assert y.tolist() == [8] * 4


@on_both_paths
@on_gpus(2)
def test_cpu_values_beside_nccl(rank, join, path):
    join("cpu:gloo,cuda:nccl")
    take(path)
    dist.all_reduce(on_cpu := torch.ones(2, 2)[:, 0])
    only_nccl = dist.new_group(backend="nccl")
    means = dist.functional.all_reduce({"a": rank, "b": on_cpu}, "mean", group=only_nccl)
    assert (means["a"].item(), means["b"].tolist(), means["b"].is_cpu) == (0.5, [2, 2], True)
    assert dist.any_rank(rank == 1, group=only_nccl)


@on_both_paths
@on_gpus(2)
def test_helpers_and_their_gradients(rank, path):
    take(path)
    x = torch.full((rank + 1,), rank + 1.0, device="cuda", requires_grad=True)
    joined = dist.functional.all_gather_cat(x)
    dist.functional.all_reduce(joined, "mean").sum().backward()
    assert (joined.tolist(), x.grad.tolist()) == ([1, 2, 2], [2] * (rank + 1))
    assert dist.run_on_main(lambda: rank + 7) == 7
    assert len(list(dist.in_lockstep(range(2 + rank)))) == 2


@on_both_paths
@on_gpus(2)
def test_calls_inside_torch_func(path):
    take(path)
    assert_works_under_torch_func("cuda")


@pytest.mark.parametrize("path", ["torch", pytest.param("", marks=needs_the_direct_path)])
def test_the_self_test_passes_names_its_path_and_proves_the_deadline(path):
    variables = {"SAFECOLL_NCCL": path, "PYTHONPATH": os.environ.get("PYTHONPATH", ""), **VISIBLE}
    output = run([sys.executable, "-m", "safecoll", "selftest"], env=variables, timeout=280)
    said = 'through torch, because the setting nccl is "torch"' if path else "direct to libnccl, b"
    assert f"Path: {said}" in output.partition("\nnccl ")[2]
    assert ("of 2 s: ok, it ended its process" in output) == (not path)


@pytest.mark.survey
@on_both_paths
@on_gpus(2, timeout=240)
def test_a_call_is_finished_exactly_if_it_is_counted_wherever_a_signal_falls(rank, join, path):
    join()
    take(path)
    interruptions.assert_each_is_finished_exactly_if_counted(rank, "cuda")
