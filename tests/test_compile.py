import pytest
import torch
import torch.utils.checkpoint
from torch import ones, zeros

import safecoll as dist
from safecoll import ReduceOp
from tests.ranks import on_ranks, record_log, subgroup
from tests.test_arguments import refusals

INDUCTOR = pytest.param("inductor", marks=pytest.mark.slow)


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


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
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


def operators_in(function, *args):
    """Compile and call it. Returns the names of the collective and opaque operators traced."""
    from torch._dynamo.backends.common import aot_autograd

    def keep(module, _):
        names.extend(str(node.target) for node in module.graph.nodes)
        return module

    names = []
    torch._dynamo.reset()
    torch.compile(function, fullgraph=True, backend=aot_autograd(fw_compiler=keep))(*args)
    return [name for name in names if name.startswith(("_c10d_functional", "safecoll.call"))]


@on_ranks(2, timeout=120)
def test_what_torch_traces_becomes_the_same_functional_collectives(join):
    def step(d, x):
        y, whole, parts = x + 1, torch.empty(4, 2), [torch.empty_like(x), torch.empty_like(x)]
        d.all_reduce(y)
        d.all_gather_into_tensor(whole, y, dist.group.WORLD)
        d.reduce_scatter_tensor(y, whole, group=dist.group.WORLD)
        d.all_gather(parts, y)
        d.all_to_all_single(y, parts[1])
        return y

    join()
    plain = operators_in(step, torch.distributed, ones(2, 2))
    assert operators_in(step, dist, ones(2, 2)) == plain and len(plain) == 10
    for name in ("all_reduce", "all_gather", "reduce_scatter"):
        traced = operators_in(getattr(dist.functional, name), ones(2, requires_grad=True))
        assert len(traced) == 2 and name in traced[0]


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
@on_ranks(2, timeout=240)
def test_emulated_arithmetic_meets_an_eager_rank_with_no_alarm(rank, join, backend):
    def step(values):
        results = []
        for value, op in zip(values, ["avg", "avg", "sum", "sum", "avg", "max"]):  # noqa: B905
            dist.all_reduce(value, op, out=(total := torch.empty_like(value)))
            dist.reduce_scatter_tensor(part := value.new_empty(()), value, op)
            dist.all_gather_into_tensor(whole := value.new_empty(2, 2), value)
            results += [total, part, whole]
        return results

    lines = record_log()
    dist.configure(stall_after="off")  # One rank waits while the other compiles.
    join()
    values = [
        torch.tensor(numbers, dtype=dtype)
        for dtype, numbers in [
            (torch.float16, [40000, rank]),
            (torch.int8, [-100 - rank, 127]),
            (torch.bool, [True, rank]),
            (torch.int16, [300, rank]),
            (torch.complex64, [1j, rank]),
            (torch.uint8, [rank, 2]),
        ]
    ]
    expected = step(values)
    found = (torch.compile(step, fullgraph=True, backend=backend) if rank else step)(values)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert [total.tolist() for total in found[:6:3]] == [[40000, 0.5], [-100, 127]] and not lines


@pytest.mark.slow
@on_ranks(2, timeout=240)
def test_inductor_keeps_the_order_of_functional_and_opaque_calls(rank, join):
    def step(x):
        a, b, c, d, e = x + 1, x[:2] * 2, x[:3] * 3, x[:1] * 4, x[:2].double()
        dist.barrier()
        dist.all_reduce(a)
        dist.all_reduce(e)
        dist.broadcast(b, 0)
        c = dist.functional.all_reduce(c)
        return dist.functional.gather(d, 1).sum() + c.sum() + b.sum() + e.sum() + a.sum()

    join()
    expected = step(ones(4))
    assert (torch.compile(step, fullgraph=True) if rank else step)(ones(4)) == expected


@pytest.mark.slow
@on_ranks(2, timeout=240)
def test_a_compiled_call_refuses_what_the_eager_one_does(rank, join):
    join()
    subgroup(0)
    functional = [
        (ValueError, "weight gives a mean", "all_reduce", (ones(2), "sum"), {"weight": ones(())}),
        (ValueError, "op is 'median'", "all_reduce", (ones(2), "median"), {}),
        (TypeError, "BAND on torch.float32", "all_reduce", (ones(2), "band"), {}),
        (ValueError, "dim is 1", "all_gather_cat", (ones(2), 1), {}),
        (ValueError, "src is 2", "broadcast", (ones(2), 2), {}),
    ]
    for module, cases in ((dist, refusals()), (dist.functional, functional)) * (rank == 0):
        for error, words, name, args, kwargs in cases:
            torch._dynamo.reset()
            function = getattr(module, name)
            call = torch.compile(lambda f, a, k: f(*a, **k), backend="aot_eager")
            with pytest.raises(error, match=words):
                call(function, args, kwargs)
    dist.barrier()


@pytest.mark.skipif(torch.__version__ < "2.8", reason="its Dynamo drops the exception's text")
@on_ranks(1, timeout=120)
def test_a_refusal_in_a_whole_graph_gives_its_reason(join):
    join()
    compiled = torch.compile(lambda x: dist.all_reduce(x), fullgraph=True, backend="aot_eager")
    with pytest.raises(Exception, match="overlaps itself"):
        compiled(ones(1).expand(4))


@on_ranks(2, timeout=120)
def test_a_compiled_function_follows_a_new_default_group(rank, join, tmp_path):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def mean(x):
        dist.all_reduce(x := x + rank, "avg")
        return x

    join()
    assert mean(torch.tensor([4])) == 4
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    assert mean(torch.tensor([4])) == 4 + rank


@pytest.mark.skipif(torch.__version__ < "2.8", reason="its Dynamo cannot trace such sizes")
@on_ranks(2, timeout=120)
def test_split_sizes_that_depend_on_the_data(rank, join):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def route(tokens, counts):
        dist.all_to_all_single(incoming := torch.empty_like(counts), counts)
        sent, received = counts.tolist(), incoming.tolist()
        for size in sent + received:
            torch._check(size >= 0)
        result = tokens.new_empty(sum(received), 2)
        dist.all_to_all_single(result, tokens, received, sent)
        return result

    join()
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        for first in (1, 2):
            result = route(ones(3, 2) * rank, torch.tensor([first, 3 - first]))
            rows = [first, 3 - first][rank]
            assert result[:, 0].tolist() == [0] * rows + [1] * rows


@on_ranks(2, timeout=120)
def test_a_call_inside_a_checkpointed_block(rank, join):
    def block(x):
        return dist.functional.all_reduce(x.square()).sin()

    def loss(x):
        return torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False).sum()

    join()
    x = torch.full((2,), rank + 1.0, requires_grad=True)
    torch.compile(loss, fullgraph=True, backend="aot_eager")(x).backward()
    torch.testing.assert_close(x.grad, 4 * x.detach() * torch.tensor(5.0).cos())
