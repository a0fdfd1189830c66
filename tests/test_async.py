import gc
import itertools
import os
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as torch_dist
from torch import ones, zeros

import safecoll as dist
from tests.ranks import eventually, on_ranks, subgroup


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
    from safecoll._core.buffers.gloo_p2p import _background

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


def thread_count():
    return len(os.listdir("/proc/self/task"))


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
@pytest.mark.parametrize("ask", ["is_completed", "future", "drop"])
@on_ranks(2)
def test_many_open_receives_take_few_threads_and_finish_in_any_order(rank, join, ask):
    join()
    buffers, before = zeros(300, 2, 2), thread_count()
    if rank:
        for tags in ([299, 150], range(150), range(151, 299)):
            dist.barrier()
            for tag in tags:
                dist.send(ones(2) + tag, 0, tag=tag)
        return dist.barrier()
    handles = [dist.irecv(buffer[:, 0], 1, tag=tag) for tag, buffer in enumerate(buffers)]
    if ask == "drop":
        handles, checks = [], [lambda buffer=buffer: buffer.any() for buffer in buffers]
    else:
        checks = [h.is_completed if ask == "is_completed" else h.get_future().done for h in handles]
    for _ in range(20):
        assert not any([check() for check in checks])  # noqa: C419
        time.sleep(0.01)
    assert thread_count() - before < 25
    dist.barrier()
    eventually(lambda: checks[299]() and checks[150](), seconds=3)
    dist.barrier()
    dist.barrier()
    eventually(lambda: all(check() for check in checks))
    dist.barrier()
    assert buffers[:, 1, 0].tolist() == list(range(1, 301))


@on_ranks(2)
def test_a_polled_receive_finishes_even_if_its_data_changes_nothing(rank, join):
    join()
    if rank:
        for tag in (17, *range(17)):
            dist.send(zeros(1), 0, tag=tag)
            if tag == 17:
                dist.barrier()
        return
    handles = [dist.irecv(zeros(1), 1, tag=tag) for tag in range(18)]
    eventually(lambda: [handle.is_completed() for handle in handles][17])
    dist.barrier()
    assert all(handle.wait() for handle in handles)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="this torch has no such context")
@on_ranks(2)
def test_wait_tensor_finds_an_async_call(rank):
    from torch.distributed import _functional_collectives

    wait_tensor = torch.ops._c10d_functional.wait_tensor
    calls = [
        *finishing_calls(rank),
        lambda m: dist.all_reduce(m.fill_(1 + rank), async_op=True),
        lambda m: dist.all_reduce(ones(2, 2).half() + rank, out=m, async_op=True),
        lambda m: dist.isend(m.fill_(3)[0], 0) if rank else dist.irecv(m[:, 0], 1),
    ]
    with _functional_collectives.allow_inflight_collective_as_graph_input_ctx():
        for call, waits_itself in itertools.product(calls, (False, True)):
            time.sleep(0.03 * rank)
            handle = call(matrix := zeros(2, 2, dtype=torch.float16))
            handle.wait() if waits_itself else wait_tensor(matrix)
            assert matrix[:, 0].tolist() == [3, 3]
            assert not torch._C._distributed_c10d._get_work_registry_size()


@pytest.mark.parametrize("name", ["isend", "batch", "broadcast", "all_reduce", "all_gather"])
@on_ranks(2)
def test_a_call_keeps_its_memory_if_the_tensor_is_given_other_data(rank, name):
    """Pipelines do that to free an activation that they have sent."""
    tensor, parts = torch.full((4096,), 7.0 * (rank == 0)), list(torch.zeros(2, 4096))
    transfer = dist.irecv if rank else dist.isend
    time.sleep(0.5 * rank)
    handle = {
        "isend": lambda: transfer(tensor, 1 - rank),
        "batch": lambda: dist.batch_isend_irecv([dist.P2POp(transfer, tensor, 1 - rank)])[0],
        "broadcast": lambda: dist.broadcast(tensor, 0, async_op=True),
        "all_reduce": lambda: dist.all_reduce(tensor, async_op=True),
        "all_gather": lambda: dist.all_gather(parts, tensor, async_op=True),
    }[name]()
    if rank == 0:
        tensor.data = torch.empty(1)
    later = [torch.full((4096,), -1.0) for _ in range(32)]
    handle.wait()
    assert all(each.eq(-1).all() for each in later)
    assert rank == 0 or (parts[0] if name == "all_gather" else tensor).eq(7).all()
