"""Around a graph break, and past its limit of recompilations, Dynamo leaves our code eager."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as torch_dist

import safecoll as dist
from safecoll import functional
from tests.ranks import on_ranks, record_log


def torchs_async_call(x):
    torch_dist.all_reduce(y := x + 1, async_op=True).wait()
    return y - 2


def async_calls(x):
    y, peer = torch.stack([x, x], -1)[..., 0], 1 - dist.get_rank()
    dist.all_reduce(y, async_op=True).wait()
    handle = dist.irecv(z := torch.empty_like(x), peer)
    dist.send(y, peer)
    handle.wait()
    return z + 0


def break_in_a_loop(x):
    for _ in range(1):
        print(end="")
        dist.broadcast(y := functional.all_reduce(x), 0)
    return y


def nested_data(x):
    both = functional.all_reduce({"x": x, "one": 1})
    print(end="")
    return functional.all_gather_cat(both["x"])[: len(x)] + functional.broadcast(0, 0)


def reduced(x, op="sum"):
    return functional.all_reduce(x, op)


@pytest.mark.slow
@pytest.mark.parametrize(
    "double", [torchs_async_call, async_calls, break_in_a_loop, nested_data, reduced]
)
@on_ranks(2, timeout=120)
def test_nothing_that_sends_or_records_is_compiled(join, double):
    from torch._dynamo import convert_frame

    join()
    torch._dynamo.reset()
    lines, compiled = record_log(), torch.compile(double, backend="aot_eager")
    dtypes = torch.float32, torch.float64, torch.int32, torch.int64
    with mock.patch.object(convert_frame, "_compile", wraps=convert_frame._compile) as spy:
        if double.__name__ == "reduced":  # A refusal makes Dynamo give up on the function.
            with pytest.raises(ValueError, match="median"):
                compiled(torch.ones(2), "median")
        for size, dtype, dims in itertools.product((2, 2, 2, 3), dtypes, (1, 2, 3)):
            x = torch.full((size,) * dims, 3, dtype=dtype)
            assert torch.equal(compiled(x), x * 2)
    files = {call.args[0].co_filename for call in spy.call_args_list}
    inner = "safecoll/_checks", "safecoll/_core/buffers", "safecoll/_core/backends", "_core/comm"
    assert files and not [file for file in files if any(part in file for part in inner)]
    assert not lines


@on_ranks(2, timeout=120)
def test_a_functional_call_can_itself_be_compiled_whole(join):
    join()
    torch._dynamo.reset()
    compiled = torch.compile(functional.all_reduce, fullgraph=True, backend="aot_eager")
    assert compiled(torch.ones(2)).tolist() == [2, 2]


@on_ranks(2, timeout=120)
def test_a_collective_can_itself_be_compiled_whole(rank, join):
    def compiled(call):
        return torch.compile(call, fullgraph=True, backend="aot_eager")

    join()
    torch._dynamo.reset()
    matrix = torch.full((2, 2), rank + 1.0)
    compiled(dist.all_reduce)(matrix[:, 0])
    compiled(dist.broadcast)(matrix[:, 1], 1)
    assert matrix.tolist() == [[3, 2], [3, 2]]
