"""Which device a barrier finishes, and when it must not."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as torch_dist

import safecoll as dist
from safecoll._torch import groups, nccl
from tests import ranks
from tests.gpu.gpus import (
    GPUS,
    keep_busy,
    needs_a_gpu,
    needs_the_direct_path,
    on_gpus,
    ones,
    take,
    went_through_torch,
)

pytestmark = needs_a_gpu
needs_four_gpus = pytest.mark.skipif(GPUS < 4, reason="needs four GPUs")


def contexts():
    return {index for index in range(4) if torch._C._cuda_hasPrimaryContext(index)}


def busy_side_stream(device=None):
    with torch.cuda.stream(stream := torch.cuda.Stream(device)):
        keep_busy(device)
    return stream


@needs_four_gpus
@pytest.mark.parametrize(
    ("current", "used", "local_rank", "bound", "device_ids", "expected"),
    [
        (1, [1, 2, 3], 1, 2, [3], 3),
        (1, [1, 2], 1, 2, None, 2),
        (3, [1, 3], 1, None, None, 3),
        (None, [2], None, None, None, 2),  # Tensors on cuda:2, and no set_device.
        (None, [0, 2], 2, None, None, 2),
        (None, [0], 2, None, None, 0),
    ],
)
@on_gpus(1)
def test_it_finishes_the_right_device(
    join, tmp_path, current, used, local_rank, bound, device_ids, expected
):
    os.environ.pop("LOCAL_RANK", None)
    os.environ.update({} if local_rank is None else {"LOCAL_RANK": str(local_rank)})
    if current is not None:
        torch.cuda.set_device(current)
    ranks.join(0, 1, tmp_path, "gloo")
    if bound is not None:
        torch_dist.group.WORLD.bound_device_id = torch.device("cuda", bound)
    for index in used:
        torch.empty(1, device=f"cuda:{index}")
        for _ in range(1 if index == expected else 6):
            keep_busy(index)
    streams = {index: torch.cuda.current_stream(index) for index in used}
    before = contexts()
    dist.barrier(device_ids=device_ids)
    assert [index for index, stream in streams.items() if stream.query()] == [expected]
    assert (contexts(), torch.cuda.current_device()) == (before, current or 0)


@on_gpus(1)
def test_on_gloo_it_leaves_an_unused_gpu_alone(join, tmp_path):
    ranks.join(0, 1, tmp_path, "gloo")
    dist.barrier()
    dist.barrier(device_ids=[0])
    assert not torch.cuda.is_initialized()


@needs_four_gpus
@on_gpus(1)
def test_a_first_barrier_creates_a_context_only_on_the_ranks_own_device(join, tmp_path):
    os.environ["LOCAL_RANK"] = "6"
    ranks.join(0, 1, tmp_path, "nccl")
    dist.barrier()
    assert contexts() == {2}


@needs_four_gpus
@on_gpus(2)
def test_it_does_not_move_a_used_group_to_a_guessed_device(rank, join, tmp_path):
    os.environ["LOCAL_RANK"] = "0"
    ranks.join(rank, 2, tmp_path, "nccl")
    if groups.backend_name(dist.group.WORLD, "cuda") not in nccl.ONE_DEVICE_BACKENDS:
        torch.ones(1, device="cuda:0")
        dist.all_reduce(torch.ones(1, device=f"cuda:{rank}"))
    assert dist.barrier() is None


@needs_four_gpus
@pytest.mark.skipif(torch.__version__ < "2.15", reason="its backend has no device of its own")
@on_gpus(2)
def test_the_host_waits_on_the_groups_own_device_whatever_device_ids_say(rank, join, tmp_path):
    join()
    torch.ones(1, device="cuda:3")
    if rank:
        time.sleep(0.5)
        (tmp_path / "ready").touch()
    dist.barrier(async_op=True, device_ids=[3]).wait()
    assert (tmp_path / "ready").exists()


@on_gpus(2)
def test_the_device_wait_can_be_turned_off(join):
    join()
    dist.barrier()
    side = busy_side_stream()
    dist.barrier(sync_device=False)
    dist.configure(sync_device=False)
    dist.barrier()
    assert not side.query()


def on_a_side_stream(call):
    with torch.cuda.stream(torch.cuda.Stream()):
        call()


# Each starts a receive from rank 1, and returns its handles.
RECEIVES = {
    "irecv": lambda t, g: [dist.irecv(t, 1, g)],
    "dropped": lambda t, g: [dist.irecv(t, 1, g)][:0],
    "strided": lambda t, g: [dist.irecv(t.repeat(2)[::2], 1, g)],
    "waited on a side stream": lambda t, g: on_a_side_stream(dist.irecv(t, 1, g).wait) or [],
    "recv on a side stream": lambda t, g: on_a_side_stream(lambda: dist.recv(t, 1, g)) or [],
    "batch": lambda t, g: dist.batch_isend_irecv([dist.P2POp(dist.irecv, t, 1, g)]),
    "torch's irecv": lambda t, g: [torch_dist.irecv(t, 1, g)],
    "torch's batch": lambda t, g: torch_dist.batch_isend_irecv(
        [torch_dist.P2POp(torch_dist.irecv, t, 1, g)]
    ),
}


@pytest.mark.parametrize("receive", RECEIVES)
@on_gpus(2)
def test_it_does_not_wait_for_a_receive_whose_send_follows_it(rank, join, receive):
    def send(value):
        if "batch" not in receive:
            return dist.send(value, 0, group)
        dist.batch_isend_irecv([dist.P2POp(dist.isend, value, 0, group)])[0].wait()

    join()
    group, value = dist.new_group(), ones(2) * rank
    dist.barrier(group)
    for is_connected in (False, True):  # The first transfer blocks until both ranks have come.
        handles = [] if rank else RECEIVES[receive](value, group)
        if is_connected:
            dist.barrier()
            assert dist.run_on_main(int) == 0
        if rank:
            send(value)
        assert all(handle.wait() for handle in handles)
        torch.cuda.synchronize()
    assert receive == "strided" or value.tolist() == [1, 1]

    side = busy_side_stream()  # With the transfer over, it waits for the whole device again.
    dist.barrier()
    assert side.query()


# Each starts a sum over the group, and returns its handles.
COLLECTIVES = {
    "safe": lambda t, g: [dist.all_reduce(t, group=g, async_op=True)],
    "dropped": lambda t, g: [dist.all_reduce(t, group=g, async_op=True)][:0],
    "strided": lambda t, g: [dist.all_reduce(t.repeat(2)[::2], group=g, async_op=True, out=t)],
    "waited on a side stream": lambda t, g: (
        on_a_side_stream(dist.all_reduce(t, group=g, async_op=True).wait) or []
    ),
    "torch's": lambda t, g: [torch_dist.all_reduce(t, group=g, async_op=True)],
}


@pytest.mark.parametrize("collective", COLLECTIVES)
@on_gpus(2)
def test_it_does_not_wait_for_a_collective_that_a_peer_joins_after_it(rank, join, collective):
    join()
    group, on_gloo, value = dist.new_group(), dist.new_group(backend="gloo"), ones(2)
    dist.barrier(group)
    dist.barrier()
    handles = [] if rank else COLLECTIVES[collective](value, group)
    dist.barrier()
    dist.barrier(on_gloo)
    assert dist.run_on_main(int) == 0
    if rank:
        dist.all_reduce(value, group=group)
    assert all(handle.wait() for handle in handles)
    torch.cuda.synchronize()
    assert value.tolist() == [2, 2]

    side = busy_side_stream()  # With the call over, it waits for the whole device again.
    dist.barrier()
    assert side.query()


@pytest.mark.parametrize("hosts", [1, 2])
@on_gpus(2)
def test_it_does_not_wait_for_a_call_without_a_handle_that_a_peer_joins_after_it(rank, join, hosts):
    join(hosts=hosts)
    group, on_gloo, value = dist.new_group(), dist.new_group(backend="gloo"), ones(2)
    dist.barrier(group)
    dist.barrier()
    reduce = lambda: dist.all_reduce(value, group=group)  # noqa: E731
    for steps in (
        [reduce, lambda: dist.barrier(on_gloo)],
        [lambda: on_a_side_stream(reduce), dist.barrier],
    ):
        for step in steps[:: 1 - 2 * rank]:
            step()
        torch.cuda.synchronize()
    assert value.tolist() == [4, 4]

    time.sleep(0.2 * rank)  # A peer that is only late does not keep it from finishing the device.
    reduce()
    side = busy_side_stream()
    dist.barrier(on_gloo)
    assert side.query()
    dist.destroy_process_group()


@pytest.mark.parametrize("group", ["its own", "another"])
@on_gpus(2)
def test_a_collective_that_all_ranks_have_made_does_not_keep_it_from_finishing(rank, join, group):
    join()
    dist.barrier(other := dist.new_group())
    value, side = ones(2), busy_side_stream()
    time.sleep(0.1 * rank)
    dist.all_reduce(value, group=other if group == "another" else None, async_op=True)
    dist.barrier()
    assert side.query() and value.tolist() == [2, 2]


@on_gpus(2)
def test_a_transfer_on_the_current_stream_does_not_keep_it_from_finishing_others(rank, join):
    join()
    for _ in range(2):
        value, side = ones(2), busy_side_stream()
        time.sleep(0.1 * rank)
        (dist.send if rank else dist.recv)(value, 1 - rank)
        dist.barrier()
        assert side.query()


@needs_the_direct_path
@on_gpus(2)
def test_a_direct_barrier_waits_for_the_device_and_for_a_late_peer(rank, tmp_path):
    take("auto")
    side = busy_side_stream()
    if rank:
        time.sleep(1)
        (tmp_path / "ready").touch()
    assert not went_through_torch(dist.barrier)
    assert side.query() and (tmp_path / "ready").exists()


@needs_the_direct_path
@on_gpus(2)
def test_a_barrier_that_needs_torchs_backend_meets_a_direct_one(rank):
    take("auto")
    for barrier in (
        lambda: dist.barrier(async_op=True).wait(),
        lambda: dist.barrier(timeout=timedelta(seconds=60)),
    ):
        assert went_through_torch(barrier if rank else dist.barrier) == bool(rank)
    dist.all_reduce(total := ones(1))
    assert total.item() == 2
