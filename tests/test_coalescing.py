"""Inside `_coalescing_manager` a call is right, or refused."""

import pytest
import torch
from torch import ones, zeros
from torch.distributed import _coalescing_manager

import safecoll as dist
from tests.ranks import on_ranks


@pytest.mark.parametrize("async_ops", [False, True])
@on_ranks(2)
def test_calls_that_need_no_copy_back_are_coalesced(rank, async_ops):
    column = (torch.arange(4.0).view(2, 2) + 10 * rank)[:, 0]
    first, second, gathered, part = ones(2) * rank, zeros(2), zeros(2, 2), zeros(1)
    for calls in (
        lambda: (dist.all_reduce(first, "max"), dist.all_reduce(column, "max", out=second)),
        lambda: dist.all_gather_into_tensor(gathered, column),
        lambda: dist.reduce_scatter_tensor(part, column),
    ):
        with _coalescing_manager(async_ops=async_ops) as manager:
            calls()
        manager.wait()
    assert (first.tolist(), second.tolist()) == ([1, 1], [10, 12])
    assert gathered.tolist() == [[0, 2], [10, 12]]
    assert part.item() == [10, 14][rank]


REFUSED = {
    "strided": (lambda t: dist.all_reduce(t[::2]), "cannot copy back"),
    "widened": (lambda t: dist.all_reduce(t.view(torch.float16), "avg"), "cannot copy back"),
    "other op": (lambda t: dist.all_reduce(t, "max"), "all_reduce SUM. Use one block"),
    "other call": (lambda t: dist.all_gather_into_tensor(t, ones(2)), "Use one block"),
    "bad argument": (lambda t: dist.all_reduce(t, "median"), "op is 'median'"),
}


@pytest.mark.parametrize("case", REFUSED)
@on_ranks(2)
def test_the_block_goes_on_after_a_refusal_caught_inside_it(case):
    (call, words), queued, refused = REFUSED[case], ones(1), ones(4)
    with _coalescing_manager():
        dist.all_reduce(queued)
        with pytest.raises(ValueError, match=words):
            call(refused)
    assert (queued.item(), refused.tolist()) == (2, [1] * 4)


@pytest.mark.parametrize("case", REFUSED)
@on_ranks(2)
def test_the_group_works_after_a_refusal_ends_the_block(case):
    (call, words), queued, later = REFUSED[case], ones(1), ones(1)
    with pytest.raises(ValueError, match=words), _coalescing_manager():
        dist.all_reduce(queued)
        call(ones(4))
    torch.distributed.all_reduce(later)
    assert (queued.item(), later.item()) == (1, 2)
