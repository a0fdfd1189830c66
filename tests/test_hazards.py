"""Calls that plain torch gets wrong, crashes on or needlessly refuses, with their right values."""

import contextlib
import warnings

import pytest
import torch
from torch import arange, ones, tensor, zeros

import safecoll as dist
from safecoll import ReduceOp
from tests.ranks import on_ranks, subgroup


@on_ranks(2)
def test_gather_of_a_column(rank):
    outputs = [zeros(2, dtype=torch.int64) for _ in range(2)] if rank == 0 else None
    dist.gather(tensor([[0, 0], [1, 1]])[:, 0], outputs)
    assert rank or torch.cat(outputs).tolist() == [0, 1, 0, 1]


@on_ranks(4)
def test_a_mean_leaves_no_sum_behind(rank):
    value, mean = tensor(float(rank)), zeros(())
    dist.all_reduce(value, "mean", out=mean)
    assert (value.item(), mean.item()) == (rank, 1.5)
    dist.all_reduce(value, ReduceOp.AVG)
    assert value.item() == 1.5


@on_ranks(4)
def test_a_mean_divides_by_the_size_of_the_group(rank):
    group, value = subgroup(1, 3), tensor([rank], dtype=torch.float16)
    if rank in (1, 3):
        dist.all_reduce(value, "avg", group)
        assert value.item() == 2


@on_ranks(3)
def test_all_gather_of_ranks_after_static_graph_ddp(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1), static_graph=True)
    for _ in range(3):
        model(ones(1, 2)).sum().backward()
        outputs = [tensor([-1]) for _ in range(3)]
        dist.all_gather(outputs, tensor([rank]))
        assert torch.cat(outputs).tolist() == [0, 1, 2]


@on_ranks(2)
def test_nothing_outside_a_view_is_written():
    matrix = arange(6).view(3, 2)
    dist.all_reduce(matrix[:, 0])
    assert matrix.flatten().tolist() == [0, 1, 4, 3, 8, 5]


@on_ranks(2)
def test_layouts_may_differ_between_ranks(rank):
    matrix, image = arange(6).view(2, 3), arange(24).view(1, 2, 3, 4)
    if rank == 0:
        matrix = matrix.t().contiguous().t()
        image = image.contiguous(memory_format=torch.channels_last)
    dist.all_reduce(matrix)
    dist.all_reduce(image)
    assert matrix.flatten().tolist() == [0, 2, 4, 6, 8, 10]
    assert image.flatten().tolist() == list(range(0, 48, 2))


@on_ranks(2)
def test_scatter_of_columns(rank):
    output = zeros(2, 1, dtype=torch.int64)
    dist.scatter(output, None if rank else list(arange(4).view(2, 2).chunk(2, dim=1)))
    assert output.flatten().tolist() == [[0, 2], [1, 3]][rank]


@on_ranks(2)
def test_conj_and_neg_bits(rank):
    imaginary, conjugate = tensor([1j]).conj().imag, tensor([1 + 1j]).conj()
    dist.all_reduce(imaginary)
    dist.reduce(conjugate, 0)
    assert imaginary.item() == -2
    assert conjugate.item() == [2 - 2j, 1 - 1j][rank]


@on_ranks(2)
def test_the_neg_bit_survives_a_widened_mean(rank):
    value = torch._neg_view(ones(64, dtype=torch.float16)) if rank else -3 * ones(64).half()
    dist.all_reduce(value, "avg")
    assert value.resolve_neg().tolist() == [-2] * 64


@on_ranks(2)
def test_reduce_only_reads_the_other_ranks_inputs(rank):
    values = arange(1, 5) + 10 * rank
    dist.reduce(values, 0)
    assert values.tolist() == [[12, 14, 16, 18], [11, 12, 13, 14]][rank]


@on_ranks(2, 4)
def test_a_half_precision_mean_neither_overflows_nor_underflows(rank, size):
    for value in (40000.0, 2.0**-24):
        results = [torch.full((1,), value, dtype=torch.float16) for _ in range(5)]
        whole = results[0].repeat(size)
        dist.all_reduce(results[0], "avg")
        dist.reduce(results[1], 0, "avg")
        dist.all_reduce_coalesced([results[2]], "avg")
        dist.reduce_scatter_tensor(results[3].zero_(), whole, "avg")
        dist.reduce_scatter(results[4].zero_(), list(whole.chunk(size)), "avg")
        assert torch.cat(results).tolist() == [value] * 5


@on_ranks(2)
def test_reduce_scatter_tensor_honours_its_op_and_fills_a_scalar(rank):
    output = zeros(())
    dist.reduce_scatter_tensor(output, ones(2) + rank, ReduceOp.MAX)
    assert output.item() == 2


@on_ranks(2)
def test_a_bool_sum_is_a_valid_bool():
    flag = tensor([True])
    dist.all_reduce(flag)
    assert flag.view(torch.uint8).item() == 1


@on_ranks(2)
def test_an_integer_mean_truncates_without_wrapping_and_warns_once(rank, join):
    join()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for dtype in (torch.int8, torch.int64):
            values = tensor([[1, -1, 127, -128], [2, -2, 127, -127]][rank], dtype=dtype)
            dist.all_reduce(values, "avg")
            assert values.tolist() == [1, -1, 127, -127]
    assert [(w.filename, "functional" in str(w.message)) for w in caught] == [(__file__, True)]


@on_ranks(2)
def test_an_input_may_be_a_destination_too(rank):
    count = 100_000
    for _ in range(10):
        both = arange(2).repeat_interleave(count) + 10 * rank
        dist.all_to_all_single(both, both)
        assert both.equal(tensor([rank, 10 + rank]).repeat_interleave(count))

        parts = [zeros(count), ones(count)]
        dist.scatter(parts[1 - rank], None if rank else parts)
        assert (parts[1 - rank] == rank).all()

        parts = [ones(count), 2 * ones(count)]
        dist.reduce_scatter(parts[1 - rank], parts)
        assert (parts[1 - rank] == 2 * (rank + 1)).all()

        mine = torch.full((count,), rank)
        swap = [dist.P2POp(op, mine, 1 - rank) for op in (dist.irecv, dist.isend)]
        for handle in dist.batch_isend_irecv(swap):
            handle.wait()
        assert (mine == 1 - rank).all()


@on_ranks(2)
def test_a_tensor_listed_twice_is_reduced_once():
    value = ones(2)
    dist.all_reduce_coalesced([value, value, value[:1]])
    assert value.tolist() == [2, 2]


@on_ranks(2)
def test_interleaved_outputs_are_not_a_repeat(rank):
    matrix = zeros(3, 2)
    dist.all_gather(list(matrix.unbind(1)), arange(3.0) + 10 * rank)
    assert matrix.tolist() == [[0, 10], [1, 11], [2, 12]]


@on_ranks(2)
def test_an_expanded_input_is_fine(rank):
    expanded, output = ones(1).expand(4), zeros(4)
    dist.all_reduce(expanded, out=output)
    assert output.tolist() == [2] * 4
    dist.broadcast(output if rank else expanded, 0)
    assert output.tolist() == [2 - rank] * 4


@on_ranks(2)
def test_out_may_be_the_input_itself():
    matrix = ones(2, 2)
    dist.all_reduce(matrix[:, 0], out=matrix[:, 0])
    assert matrix.tolist() == [[2, 1], [2, 1]]


@on_ranks(2)
def test_a_complex_tensor_may_meet_its_real_view_as_in_torch(rank):
    outputs = [zeros(1, 2), zeros(1, 2)]
    dist.all_gather(outputs, tensor([rank + 2j]))
    assert torch.cat(outputs).tolist() == [[0, 2], [1, 2]]


@on_ranks(2)
def test_writing_back_does_not_break_a_later_backward():
    weight, data = ones(2, 2, requires_grad=True), ones(2, 2)
    loss = (weight * data).sum()
    dist.all_reduce(data[:, 0])
    dist.all_reduce(weight.t(), "avg")
    loss.backward()
    assert weight.grad.tolist() == [[2, 1], [2, 1]]


@pytest.mark.parametrize("async_op", [False, True])
@on_ranks(2)
def test_calls_work_in_inference_mode(rank, async_op):
    with torch.inference_mode():
        matrix, outputs, part = ones(2, 2) * rank, [zeros(2), zeros(2)], zeros(1)
        for call in (
            lambda: dist.all_reduce(matrix.t(), "avg", async_op=async_op),
            lambda: dist.all_gather(outputs, matrix[:, 0], async_op=async_op),
            lambda: dist.reduce_scatter_tensor(part, outputs[0], async_op=async_op),
        ):
            if handle := call():
                handle.wait()
    assert (torch.cat(outputs).tolist(), part.item()) == ([0.5] * 4, 1)


@pytest.mark.parametrize(("op", "oracle"), [("sum", torch.add), ("max", torch.maximum)])
@on_ranks(2)
def test_large_float16_values(rank, op, oracle):
    """Before torch 2.8, Gloo gets about one pair in 8,000 wrong."""
    draws = [torch.rand(2, 10**5, generator=torch.Generator().manual_seed(r)) for r in range(2)]
    parts = [((each - 0.5) * 60000).half() for each in draws]
    expected = oracle(*(each.float() for each in parts)).half()
    dist.all_reduce(total := parts[rank].clone(), op)
    dist.reduce_scatter_tensor(part := torch.empty_like(total[0]), parts[rank], op)
    assert torch.equal(total, expected) and torch.equal(part, expected[rank])


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("is_patched", [False, True])
@on_ranks(2)
def test_the_former_names_that_trainers_still_call(rank, is_patched):
    module, columns = (torch.distributed if is_patched else dist), torch.arange(8.0).view(4, 2)
    with dist.patch() if is_patched else contextlib.nullcontext():
        module._all_gather_base(whole := torch.empty(8), columns[:, rank])
        module._reduce_scatter_base(part := torch.empty(2), columns[:, 0], dist.ReduceOp.MAX)
    assert whole.tolist() == [0, 2, 4, 6, 1, 3, 5, 7] and part.tolist() == [[0, 2], [4, 6]][rank]
