"""Slow ranks on NCCL, where a call returns at once and it is the GPU that waits."""

import random
import time

import pytest
import torch
import torch.distributed as torch_dist
from torch.nn.parallel import DistributedDataParallel

import safecoll as dist
from tests.gpu.gpus import GPUS, needs_a_gpu, on_both_paths, on_gpus, ones, take
from tests.slow_jobs import assert_blames, decode, start, steps_until

pytestmark = [needs_a_gpu, pytest.mark.skipif(GPUS < 2, reason="ranks would take turns on a GPU")]
needs_four = pytest.mark.skipif(GPUS < 4, reason="needs four GPUs")

WORK = 0.06
DELAY = 0.06


def on_the_gpu(seconds):
    torch.cuda._sleep(int(2e9 * seconds))  # A GPU makes about 2e9 cycles a second.


def until_warned(reports):
    return steps_until(lambda: reports, device="cuda")


def synchronous(tensor):
    dist.all_reduce(tensor)


def plain_torchs(tensor):
    torch_dist.all_reduce(tensor)


def asynchronous(tensor):
    dist.all_reduce(tensor, async_op=True).wait()


def functional(tensor):
    """In place, as compiled code makes it."""
    operators = torch.ops._c10d_functional
    operators.wait_tensor(operators.all_reduce_(tensor, "sum", torch_dist.group.WORLD.group_name))


def barrier(tensor):
    dist.barrier()


@pytest.mark.parametrize("call", [synchronous, plain_torchs, asynchronous, functional, barrier])
@on_gpus(2)
def test_a_slow_gpu(rank, join, call):
    if call is plain_torchs and torch.__version__ < "2.8":
        pytest.skip("its wait is in C++")
    reports = start(join)
    take("torch")
    tensor = ones(1) * 0
    for _ in until_warned(reports):
        on_the_gpu(WORK + DELAY * rank)
        call(tensor)
        torch.cuda.synchronize()
    assert_blames(reports, [1], 50, "on its GPU")


@on_both_paths
@pytest.mark.parametrize("hosts", [1, 2])
@on_gpus(2)
def test_a_slow_host_whose_peer_waits_for_its_gpu(rank, join, path, hosts):
    reports = start(join, hosts=hosts)
    take(path)
    tensor = ones(1) * 0
    for _ in until_warned(reports):
        decode(DELAY * (rank == 0))
        on_the_gpu(WORK)
        dist.all_reduce(tensor)
        torch.cuda.synchronize()
    assert_blames(reports, [0], 50)
    assert "arrives last at" in reports[0]["text"]


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
@pytest.mark.parametrize("moment", ["before the forward pass", "before the backward pass"])
@on_gpus(2, timeout=120)
def test_under_torchs_wrappers(rank, join, kind, moment):
    from tests.checks.torch_parts import fully_shard

    reports = start(join)
    model = torch.nn.Linear(4, 2).cuda()
    model = DistributedDataParallel(model) if kind == "ddp" else fully_shard(model)
    batch = ones(1, 4)
    for _ in until_warned(reports):
        time.sleep(2 * WORK)
        decode(2 * DELAY * rank * (moment == "before the forward pass"))
        loss = model(batch).sum()
        decode(2 * DELAY * rank * (moment == "before the backward pass"))
        loss.backward()
        torch.cuda.synchronize()
    assert_blames(reports, [1], 46)


@needs_four
@pytest.mark.parametrize("is_seen", [True, False])
@on_gpus(4)
def test_the_partner_of_a_slow_rank_is_not_blamed(rank, join, is_seen):
    reports = start(join)
    rows = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    columns = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    tensor = ones(1) * 0
    for _ in until_warned(reports):
        decode(DELAY * (rank == 3))
        module = dist if is_seen else torch_dist
        module.all_reduce(tensor, group=rows[rank // 2], async_op=True).wait()
        on_the_gpu(WORK)
        dist.all_reduce(tensor, group=columns[rank % 2])
        torch.cuda.synchronize()
    assert_blames(reports, [3], 50)


@on_gpus(2)
def test_uneven_work(rank, size, join):
    reports = start(join)
    take("torch")
    tensor = ones(1) * 0
    late = random.Random(0)
    for _ in until_warned(reports):
        on_the_gpu(WORK / 3 + DELAY * (late.randrange(size) == rank))
        dist.all_reduce(tensor)
        torch.cuda.synchronize()
    assert reports[0]["text"].startswith("uneven work") and not reports[0]["suspects"]


def balanced(rank, step, tensor):
    on_the_gpu(WORK)
    dist.all_reduce(tensor)
    torch.cuda.synchronize()


def one_checkpoint(rank, step, tensor):
    decode(3 * (step == 20 and rank == 0))
    balanced(rank, step, tensor)


def overlapped(rank, step, tensor):
    on_the_gpu(DELAY * rank)
    handle = dist.all_reduce(tensor, async_op=True)
    on_the_gpu(DELAY * (1.25 - rank))
    handle.wait()
    torch.cuda.synchronize()


def on_a_side_stream(rank, step, tensor):
    side = torch.cuda.Stream()
    on_the_gpu(DELAY * rank)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        dist.all_reduce(tensor)
    on_the_gpu(DELAY * (1.25 - rank))
    torch.cuda.synchronize()


def a_pipeline(rank, step, tensor):
    (dist.recv if rank else dist.send)(tensor, 1 - rank)
    on_the_gpu(DELAY * rank)
    balanced(rank, step, tensor)


def hosts_that_never_wait(rank, step, tensor):
    """Rank 0's GPU spends most of its idle time in the call."""
    time.sleep(WORK * (rank == 1 and step == 0) * 2 / 3)
    time.sleep(WORK)
    dist.all_reduce(tensor)


@pytest.mark.parametrize(
    "habit",
    [balanced, one_checkpoint, overlapped, on_a_side_stream, a_pipeline, hosts_that_never_wait],
)
@on_gpus(2)
def test_no_warning(rank, join, habit):
    reports = start(join)
    take("torch")
    tensor = ones(1) * 0
    for step in range(80):
        habit(rank, step, tensor)
    assert not reports
