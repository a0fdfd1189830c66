"""Hosts only queue their calls, so stalls, deadlocks and lost ranks show in how far GPUs are."""

import os
import re
import signal
import time

import pytest
import torch

import safecoll as dist
from safecoll._faults.text import name_ranks
from tests import job
from tests.gpu import gpus
from tests.gpu.gpus import keep_busy, needs_a_gpu, on_both_paths, on_gpus, ones, take
from tests.ranks import eventually, record_log

pytestmark = needs_a_gpu


def outputs_of(body, *arguments, ranks=2):
    options = {"ranks": ranks, "join": gpus.join, "env": gpus.VISIBLE, "seconds": 60}
    statuses, outputs = job.run(body, *arguments, **options)
    assert "hung" not in statuses and "went on" not in "".join(outputs), outputs
    return statuses, outputs


def connect(rank):
    for sender in (0, 1):
        (dist.send if rank == sender else dist.recv)(ones(1), 1 - rank)
    torch.cuda.synchronize()


@on_both_paths
@pytest.mark.parametrize("async_op", [False, True])
@on_gpus(2)
def test_a_late_gpu_is_named_though_every_host_has_queued_the_call(rank, join, path, async_op):
    reports = []
    join()
    take(path)
    value = ones(2)
    dist.configure(stall_after=0.8, on_report=reports.append)
    for _ in range(6 * rank):
        keep_busy()
    handle = dist.all_reduce(value, async_op=async_op)
    assert not handle or handle.wait()
    assert value.tolist() == [2, 2]
    report = eventually(lambda: reports)[0]
    assert (report["kind"], report["suspects"], report["is_fatal"]) == ("stall", [1], False)
    assert re.search(
        r"rank 1 +its GPU is still busy .*all_reduce.*test_verdicts.py", report["text"]
    )


@on_gpus(2)
def test_gpus_that_are_all_busy_or_all_idle_get_no_report(rank, join):
    reports = []
    join()
    take("torch")
    connect(rank)
    value = ones(2)
    dist.configure(stall_after=1, on_report=reports.append)
    for _ in range(5):
        keep_busy()
    dist.all_reduce(value)
    torch.cuda.synchronize()
    time.sleep(2)
    dist.barrier()
    assert not reports


def wait_for_each_other(rank, join, cycle):
    join()
    take("torch")
    connect(rank)
    groups, value = [dist.new_group(), dist.new_group()], ones(2)
    for group in groups:
        dist.barrier(group)
    dist.configure(stall_after=1)
    if cycle == "groups":
        for group in groups[:: 1 - 2 * rank]:
            dist.all_reduce(value, group=group)
    else:
        dist.recv(value, 1 - rank)
        dist.send(value, 1 - rank)
    print("went on with", value.tolist())


@pytest.mark.parametrize("cycle", ["groups", "receives"])
def test_a_deadlock_of_gpus_ends_the_job(cycle):
    statuses, outputs = outputs_of(wait_for_each_other, cycle)
    assert statuses == [1, 1]
    for output in outputs:
        assert len(re.findall(r"MismatchError: deadlock: .* rank 0 -> 1 -> 0", output)) == 1
        assert "(on its GPU)" in output


def one_rank_goes(rank, join, path, how):
    join()
    take(path)
    value = ones(2)
    if rank and how == "is killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if rank:
        raise KeyError("label")
    dist.all_reduce(value)
    dist.barrier()
    print("went on with", value.tolist())


@on_both_paths
@pytest.mark.parametrize(
    ("how", "words"), [("is killed", "has died"), ("raises", "raised KeyError")]
)
def test_a_lost_rank(path, how, words):
    statuses, outputs = outputs_of(one_rank_goes, path, how)
    assert statuses[0] and f"LostRankError: rank 1 {words}" in outputs[0]


@on_gpus(2)
def test_tags_that_differ_get_a_warning_and_sizes_an_error(rank, join):
    lines = record_log()
    join()
    connect(rank)
    for step in range(4):
        time.sleep(0.2 * rank)
        (dist.recv if rank else dist.send)(ones(2), 1 - rank, tag=step + rank)
        torch.cuda.synchronize()
    assert len(lines) == rank and all("NCCL ignores tags" in line for line in lines)
    with pytest.raises(dist.MismatchError, match=r"recv from rank 0 float32\[4\]"):
        time.sleep(0.2 * rank)
        (dist.recv if rank else dist.send)(ones(2 + 2 * rank), 1 - rank)
        time.sleep(2)
        dist.barrier()


@pytest.mark.parametrize(("received", "hosts"), [((2, 1, 3), 1), ((2, 3, 1), 1), ((1, 3, 2), 2)])
@on_gpus(2)
def test_receives_in_another_order_than_their_tags(rank, join, received, hosts):
    join(hosts=hosts)
    connect(rank)
    values = [ones(2) for _ in received]
    with pytest.raises(dist.MismatchError, match="NCCL ignores tags") as caught:
        for tag, value in zip(received if rank else (1, 2, 3), values, strict=True):
            (dist.recv if rank else dist.send)(value, 1 - rank, tag=tag)
        dist.barrier()
    assert caught.value.report["suspects"] == [0, 1]
    dist.destroy_process_group()


@on_gpus(2)
def test_debug_allows_what_the_order_of_calls_makes_right(rank, join):
    dist.configure(checks="debug")
    join()
    lines, first, second = record_log(), ones(2), ones(4)[:2]
    handles = [dist.all_reduce(t, async_op=True) for t in (first, second, second)]
    handles[-1].wait()
    assert (first.div_(2).tolist(), second.tolist()) == ([1, 1], [4, 4]) and handles[0].wait()
    del handles
    assert not lines
    handle = dist.all_reduce(first, async_op=True)
    first.zero_()
    with pytest.raises(RuntimeError, match="written while the call was in flight"):
        handle.wait()


def pass_on(rank, order, size=2, length=2):
    """Post a receive and a send round a ring, and have the stream wait for both."""
    mine, theirs = ones(length) * rank, ones(length)
    calls = [(dist.irecv, theirs, (rank - 1) % size), (dist.isend, mine, (rank + 1) % size)]
    if order == "sends first" or (order == "mixed" and rank == 1):
        calls.reverse()
    if order == "batched":
        handles = dist.batch_isend_irecv([dist.P2POp(*call) for call in calls])
    else:
        handles = [call(*arguments) for call, *arguments in calls]
    assert all(handle.wait() for handle in handles[:: 1 - 2 * (rank % 2)])
    return theirs


def pass_on_in_one_order(rank, join, order, size):
    join()
    for _ in range(2):
        pass_on(rank, "mixed", size).tolist()
    dist.configure(stall_after=1, fail_after=4)
    theirs = pass_on(rank, order, size, 2**25)
    print("went on with", float(theirs[0]))


@pytest.mark.parametrize(
    ("order", "size"), [("receives first", 2), ("sends first", 2), ("receives first", 3)]
)
def test_async_transfers_that_hold_each_other_back_are_explained(order, size):
    if size > 2 and torch.__version__ < "2.8":
        pytest.skip("each pair has a communicator of its own")
    statuses, outputs = outputs_of(pass_on_in_one_order, order, size, ranks=size)
    text = "".join(outputs)
    assert statuses == [1] * size
    assert f"On {name_ranks(range(size))}, the matching send or receive is queued behind" in text
    assert "only a warning. They seem to wait for each other: rank 0 -> " in text
    for rank in range(size):
        assert re.search(rf"rank {rank} +{order[:3]}\w (from|to) rank .*test_verdicts.py", text)


def wait_for_two_that_hold_each_other_back(rank, join):
    join()
    dist.all_reduce(ones(1))
    if rank < 2:
        pass_on(rank, "mixed").tolist()
    dist.configure(stall_after=1, fail_after=4)
    if rank < 2:
        pass_on(rank, "receives first").tolist()
    dist.barrier()


def test_a_rank_that_only_waits_for_such_transfers_is_not_said_to_have_one():
    _, outputs = outputs_of(wait_for_two_that_hold_each_other_back, ranks=3)
    text = "".join(outputs)
    assert re.search("rank 2 +barrier", text)
    assert set(re.findall("On (.*), the matching send", text)) == {name_ranks([0, 1])}


@pytest.mark.parametrize("order", ["batched", "mixed"])
@on_gpus(2, 3)
def test_correct_transfers_before_long_work_get_no_report(rank, size, join, order):
    reports = []
    join()
    take("torch")
    pass_on(rank, order, size).tolist()
    dist.configure(stall_after=0.8, on_report=reports.append)
    received = [pass_on(rank, order, size) for _ in range(3)]
    for _ in range(5):
        keep_busy()
    torch.cuda.synchronize()
    assert [each.tolist() for each in received] == [[(rank - 1) % size] * 2] * 3
    dist.barrier()
    assert not reports


@pytest.mark.parametrize("receivers", [[0], []])
@on_gpus(2)
def test_correct_transfers_that_overlap_long_work_get_no_report(rank, join, receivers):
    """Those in `receivers` post their receive first. NCCL buffers so small a send."""
    reports = []
    join()
    connect(rank)
    mine, theirs = ones(2), ones(2)
    dist.configure(stall_after=0.8, on_report=reports.append)
    calls = [(dist.irecv, theirs), (dist.isend, mine)][:: 1 if rank in receivers else -1]
    handles = [call(tensor, 1 - rank) for call, tensor in calls]
    for _ in range(5):
        keep_busy()
    assert all(handle.wait() for handle in handles)
    torch.cuda.synchronize()
    dist.barrier()
    assert not reports


@pytest.mark.parametrize("is_async", [False, True])
@on_gpus(2)
def test_a_late_sender_is_named_wherever_the_receivers_host_waits(rank, join, is_async):
    reports = []
    join()
    connect(rank)
    value = ones(1) * rank
    dist.configure(stall_after=0.8, on_report=reports.append)
    if rank:
        eventually(lambda: reports)
        dist.send(value, 0)
    else:
        _ = dist.irecv(value, 1).wait() if is_async else dist.recv(value, 1)
    assert value > 0
    [report] = eventually(lambda: reports)
    assert report["suspects"] == [1] and re.search(r"rank 0 +recv from rank 1", report["text"])
