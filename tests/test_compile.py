import pytest
import torch
from torch import ones, zeros

import safecoll as dist
from safecoll import ReduceOp
from tests.ranks import on_ranks, subgroup


def everything(x, rank, group, op):
    """Every synchronous call, on strided tensors. `x` is a 2x2 matrix."""
    y, root = x + 1, rank == 0
    dist.all_reduce(y[:, 0], op, group)
    dist.barrier()
    mean, half = torch.empty_like(x), (x + 40000).half()
    dist.all_reduce(x.t(), "mean", out=mean)
    dist.all_reduce(half, ReduceOp.AVG)
    dist.all_reduce_coalesced([y[0], y[1]], ReduceOp.MAX)
    pieces, stacked, gathered = [zeros(2), zeros(2)], zeros(2, 2), [zeros(2), zeros(2)]
    dist.all_gather(pieces, x[:, 1], group=dist.group.WORLD)
    dist.all_gather_into_tensor(stacked.t(), x[:, 0])
    dist.gather(x[:, 0], gathered if root else None)
    told, reduced, dealt, received = x * 2, x * 3, zeros(2), zeros(2)
    dist.broadcast(told, 1)
    dist.reduce(reduced, 0)
    dist.scatter(dealt, [x[:, 0], x[:, 1]] if root else None)
    part, listed, swapped = zeros(2), zeros(2), zeros(2, 2)
    dist.reduce_scatter_tensor(part, x.t(), ReduceOp.MAX)
    dist.reduce_scatter(listed, [x[:, 0], x[:, 1]])
    dist.all_to_all_single(swapped, x.t(), [1, 1], [1, 1])
    if root:
        dist.send(x[:, 1], 1)
    else:
        received = received + dist.recv(received, group_src=0)
    dist.all_reduce(x[:, 1])
    results = [x, y, mean, half, *pieces, stacked, *gathered, told, reduced, dealt]
    return [*results, part, listed, swapped, received]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@on_ranks(2, timeout=240)
def test_a_compiled_rank_matches_eager_and_meets_an_eager_rank(rank, join, backend):
    join()
    group = dist.new_group([0, 1])
    compiled = torch.compile(everything, fullgraph=True, backend=backend)
    mixed = [(ReduceOp.SUM, {0, 1}), (ReduceOp.MIN, {0}), ("max", {1})]
    for op, compiling in mixed if backend == "aot_eager" else [(ReduceOp.SUM, {1})]:
        x = torch.arange(4.0).view(2, 2) * (rank + 1) + rank
        expected = everything(x.clone(), rank, group, op)
        found = (compiled if rank in compiling else everything)(x, rank, group, op)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@on_ranks(2, timeout=120)
def test_gradients_and_changing_shapes(rank):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def loss_of(weight, data):
        scale = data.sum(0)
        dist.all_reduce(scale, "mean")
        loss = (weight * scale).sum()
        dist.all_reduce(loss)
        return loss

    for length in (2, 3, 4):
        weight = ones(length, requires_grad=True)
        loss = loss_of(weight, ones(2, length) * (rank + 1))
        loss.backward()
        assert (loss.item(), weight.grad.tolist()) == (6 * length, [3] * length)


@on_ranks(2, timeout=120)
def test_async_calls_break_the_graph_and_stay_right(rank):
    group = subgroup(0)

    @torch.compile(backend="aot_eager")
    def step(x):
        y = x + 1
        dist.all_reduce(y[:, 0], async_op=True).wait()
        dist.all_gather_into_tensor(y[:, 1], x[0, :1], async_op=True).wait()
        dist.all_reduce(y, "mean", group)
        (dist.irecv if rank else dist.isend)(x, 1 - rank).wait()
        return y + x

    for _ in range(2):
        assert step(ones(2, 2) * rank).tolist() == [[3, 0], [3, 1]]
