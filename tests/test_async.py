import gc
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as torch_dist
from torch import ones, zeros

import safecoll as dist
from tests.ranks import on_ranks, subgroup


def finishing_calls(rank):
    """Calls that each leave 3 in the first column of `matrix`."""
    return [
        lambda m: dist.all_reduce(m[:, 0].fill_(2 + 2 * rank), "avg", async_op=True),
        lambda m: dist.reduce_scatter_tensor(m[:, 0], ones(4).half() + rank, async_op=True),
        lambda m: dist.reduce_scatter(m[:, 0], [ones(2).half() + rank] * 2, async_op=True),
        lambda m: dist.all_gather_into_tensor(m[:, 0], 3 * ones(1).half(), async_op=True),
    ]


@on_ranks(2)
def test_a_handle_finishes_exactly_once(rank):
    for call in finishing_calls(rank):
        matrix = zeros(2, 2, dtype=torch.float16)
        handle = call(matrix)
        assert isinstance(handle, torch_dist.Work)
        assert handle.wait()
        assert handle.is_completed()
        assert matrix.tolist() == [[3, 0], [3, 0]]
        matrix.fill_(8)
        handle.wait()
        [result] = handle.get_future().wait()
        assert result.data_ptr() == matrix.data_ptr() == handle.result()[0].data_ptr()
        assert matrix.tolist() == [[8, 8], [8, 8]]


@on_ranks(2)
def test_a_future_callback_sees_the_final_values(rank):
    for call in finishing_calls(rank):
        handle = call(zeros(2, 2, dtype=torch.float16))
        assert handle.get_future().then(lambda done: done.value()[0].tolist()).wait() == [3, 3]


@on_ranks(2)
def test_a_dropped_handle_has_landed_after_a_barrier(rank):
    for call in finishing_calls(rank):
        matrix = zeros(2, 2, dtype=torch.float16)
        call(matrix)
        torch_dist.barrier()
        assert matrix.tolist() == [[3, 0], [3, 0]]


@on_ranks(2)
def test_cpp_code_can_wait_on_a_handle():
    matrix = ones(2, 2)
    handle = dist.all_reduce(matrix[:, 0], async_op=True)
    assert torch_dist.Work.wait(torch_dist.Work.unbox(handle.boxed()))
    assert matrix.tolist() == [[2, 1], [2, 1]]


@on_ranks(2)
def test_an_async_call_does_not_wait_for_a_peer_and_survives_a_timeout(rank):
    side, matrix = subgroup(0, 1), ones(2, 2)
    if rank:
        dist.barrier(side)
    handles = [dist.all_reduce(matrix[:, 0], async_op=True)]
    handles.append((dist.isend if rank else dist.irecv)(matrix[:, 1].fill_(5 * rank), 1 - rank))
    if not rank:
        for handle in handles:
            assert not handle.is_completed()
            with pytest.raises(RuntimeError, match=r"(?i)timed out"):
                handle.wait(timedelta(milliseconds=20))
        assert matrix.tolist() == [[1, 0], [1, 0]]
        dist.barrier(side)
    assert all(handle.wait() for handle in handles)
    assert matrix.tolist() == [[2, 5], [2, 5]]


@on_ranks(2)
def test_a_failed_call_raises_and_writes_nothing_back(rank, join):
    join(timeout=timedelta(seconds=2))
    dist.barrier()
    if rank == 0:
        matrix = ones(2, 2)
        handle = dist.all_reduce(matrix[:, 0].fill_(7), "avg", out=matrix[:, 1], async_op=True)
        for wait in (handle.wait, handle.get_future().wait):
            with pytest.raises(RuntimeError, match="Timed out"):
                wait()
        assert handle.is_completed()
        assert matrix.tolist() == [[7, 1], [7, 1]]


@on_ranks(2)
def test_a_receive_can_be_waited_on_twice_and_names_its_sender(rank):
    value = ones(2) * rank
    handle = dist.isend(value, 0) if rank else dist.irecv(value)
    assert handle.wait() and handle.wait() and handle.is_completed()
    assert value.tolist() == [1, 1]
    assert rank or handle._source_rank() == 1


@on_ranks(2)
def test_a_dropped_send_is_delivered_and_then_freed(rank):
    from safecoll._buffers.transfer import _background

    for number in range(50) if rank else ():
        dist.isend(
            torch.full((1000, 2), number)[:, 0] if number % 2 else ones(1000).long() * number, 0
        )
    gc.collect()
    dist.barrier()
    for number in () if rank else range(50):
        received = zeros(1000, dtype=torch.int64)
        dist.recv(received, 1)
        assert (received == number).all()
    while _background._open:
        time.sleep(0.01)


@on_ranks(2)
def test_a_staged_call_serves_as_a_ddp_comm_hook(rank):
    def hook(_, bucket):
        halves = bucket.buffer().half()
        future = dist.all_reduce(halves, "mean", async_op=True).get_future()
        return future.then(lambda done: done.value()[0].float())

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    model.register_comm_hook(None, hook)
    model(ones(1, 1) * (40000 + 64 * rank)).backward()
    assert model.module.weight.grad.item() == 40032


@on_ranks(2)
def test_torchs_batch_accepts_our_operations(rank):
    value = ones(2) * rank
    for handle in torch_dist.batch_isend_irecv(
        [dist.P2POp(dist.isend if rank else dist.irecv, value, 1 - rank)]
    ):
        handle.wait()
    assert value.tolist() == [1, 1]
