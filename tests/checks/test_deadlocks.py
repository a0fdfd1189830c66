"""A cycle of waits is an error, unless a thread could still break it."""

import re
import threading
import time
from contextlib import nullcontext
from datetime import timedelta

import pytest
import torch
import torch.distributed as torch_dist
from torch import ones

import safecoll as dist
from tests.ranks import eventually, on_ranks, record_log


def groups_in_another_order(rank, size):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups[:: -1 if rank == 1 else 1]:
        dist.all_reduce(ones(2), group=group)


def all_receive_first(rank, size):
    dist.recv(ones(1), (rank + 1) % size)


def all_wait_for_a_send_first(rank, size):
    dist.isend(ones(1), (rank + 1) % size).wait()


def tags_that_never_meet(rank, size):
    if rank < 2:
        (dist.recv if rank else dist.send)(ones(1), 1 - rank, tag=rank)
    dist.barrier()


def a_transfer_against_a_collective(rank, size):
    dist.recv(ones(1), 0) if rank == 1 else dist.barrier()


def a_collective_on_the_main_rank_alone(rank, size):
    dist.run_on_main(lambda: dist.all_reduce(ones(1)))


CYCLES = {
    groups_in_another_order: [1],
    all_receive_first: [0, 1, 2],
    all_wait_for_a_send_first: [0, 1, 2],
    tags_that_never_meet: [0, 1],
    a_transfer_against_a_collective: [0, 1],
    a_collective_on_the_main_rank_alone: [0],
}


@pytest.mark.parametrize(("program", "hosts"), [*((p, 1) for p in CYCLES), (all_receive_first, 3)])
@on_ranks(3)
def test_every_rank_raises(rank, size, join, program, hosts):
    lines = record_log()
    dist.configure(stall_after=1)
    join(hosts=hosts)
    dist.barrier()
    start = time.monotonic()
    with pytest.raises(dist.MismatchError, match=r"^deadlock: .*: rank \d( -> \d)+\n") as caught:
        program(rank, size)
    assert time.monotonic() - start > 1
    report = caught.value.report
    assert (report["kind"], report["suspects"]) == ("deadlock", CYCLES[program])
    assert re.search(rf"test_deadlocks.py:\d+ in {program.__name__}", report["text"])
    assert not [line for line in lines if "have been waiting" in line]
    dist.destroy_process_group()


@on_ranks(2)
def test_a_backward_pass_in_a_cycle(rank, join):
    lines = record_log()
    dist.configure(stall_after=1)
    join()
    model, side = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2)), dist.new_group()
    with pytest.raises(RuntimeError):
        torch_dist.barrier(side) if rank else model(ones(2)).sum().backward()
    assert re.search(
        r"(?s)MismatchError: deadlock.*inside Tensor.backward", eventually(lambda: lines)[0]
    )


@pytest.mark.parametrize("thread", ["is not a daemon", "has communicated", "is a daemon"])
@on_ranks(2)
def test_a_thread_that_may_break_the_cycle_keeps_it_a_warning(rank, join, thread):
    def send_late():
        if thread == "has communicated":
            dist.barrier(side)
        eventually(lambda: reports)
        time.sleep(1)
        dist.send(ones(1), 1)

    reports = []
    dist.configure(stall_after=0.5, on_report=reports.append)
    join()
    side = dist.new_group()
    if rank == 0:
        threading.Thread(target=send_late, daemon=thread != "is not a daemon").start()
        dist.recv(ones(1), 1)
    else:
        if thread == "has communicated":
            dist.barrier(side)
        dist.recv(ones(1), 0)
        dist.send(ones(1), 0)
    assert {(report["kind"], report["is_fatal"]) for report in reports} == {("stall", False)}
    assert "wait for each other: rank 0 -> 1 -> 0" in reports[0]["text"]


def a_chain_behind_a_slow_rank(rank):
    time.sleep(2) if rank == 0 else dist.recv(ones(1), rank - 1)
    if rank < 2:
        dist.send(ones(1), rank + 1)


def async_calls_in_another_order(rank):
    groups = [dist.new_group(), dist.new_group()][:: -1 if rank else 1]
    first = dist.all_reduce(ones(1), group=groups[0], async_op=True)
    time.sleep(2)
    dist.all_reduce(ones(1), group=groups[1])
    first.wait()


def waits_with_a_timeout(rank):
    handle = dist.irecv(ones(1), (rank + 1) % 3)
    with pytest.raises(RuntimeError, match="Timed out") if rank == 0 else nullcontext():
        handle.wait(timedelta(seconds=2 if rank == 0 else 20))
    dist.send(ones(1), (rank - 1) % 3)
    handle.wait()


def a_callback_breaks_the_cycle(rank, of_a_transfer=False):
    """Ranks 0 and 1 wait for each other, until rank 2 ends the call that has the callback."""
    pair = dist.new_group([0, 2])
    if rank == 2:
        time.sleep(2.5)
        dist.send(ones(1), 0) if of_a_transfer else dist.all_reduce(ones(1), group=pair)
    elif rank == 1:
        dist.recv(ones(1), 0)
        dist.send(ones(1), 0)
    else:
        if of_a_transfer:
            handle = dist.irecv(ones(1), 2)
        else:
            handle = torch_dist.all_reduce(ones(1), group=pair, async_op=True)
        sent = handle.get_future().then(lambda _: dist.send(ones(1), 1))
        dist.recv(ones(1), 1)
        sent.wait()


def a_transfers_callback_breaks_the_cycle(rank):
    a_callback_breaks_the_cycle(rank, of_a_transfer=True)


@pytest.mark.parametrize(
    "program",
    [
        a_chain_behind_a_slow_rank,
        async_calls_in_another_order,
        waits_with_a_timeout,
        a_callback_breaks_the_cycle,
        a_transfers_callback_breaks_the_cycle,
    ],
)
@on_ranks(3)
def test_a_correct_program_that_looks_like_one(rank, join, program):
    reports = []
    dist.configure(stall_after=0.4, on_report=reports.append)
    join()
    program(rank)
    dist.barrier()
    assert not any(report["is_fatal"] for report in reports)
