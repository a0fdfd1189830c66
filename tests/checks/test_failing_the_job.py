"""A rank that took part in a proven fault gets the error, or ends with a status other than 0."""

import atexit
import multiprocessing
import time

import pytest
import torch.distributed as torch_dist
from torch import ones

import safecoll as dist
from tests import job
from tests.checks.test_across_hosts import go_wrong_unseen, transfer_wrongly_unseen
from tests.ranks import eventually, on_ranks, record_log


def one_of_many_queued(rank, odd):
    time.sleep(0.5 * rank)
    ops = ["max" if (rank, length) == (odd, 5) else "sum" for length in range(300)]
    for handle in [dist.all_reduce(ones(n + 1), op, async_op=True) for n, op in enumerate(ops)]:
        handle.wait()


FAULTS = {
    "a last call": go_wrong_unseen,
    "a side group": lambda rank, odd: go_wrong_unseen(rank, odd, dist.new_group()),
    "a last transfer": transfer_wrongly_unseen,
    "one of many queued calls": one_of_many_queued,
}


def ends_after_a_fault(rank, join, fault, hosts, how):
    def work():
        join(hosts=hosts)
        FAULTS[fault](rank, 1)

    atexit.register(print, "the handler has run", flush=True)
    if how == "returns":
        return work()
    (child := multiprocessing.get_context("fork").Process(target=work)).start()
    child.join()
    raise SystemExit(child.exitcode)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "hosts", "how"),
    [
        *((fault, 2, "returns") for fault in FAULTS),
        ("one of many queued calls", 1, "returns"),
        ("a last call", 2, "is a child of multiprocessing"),
    ],
)
def test_a_rank_that_makes_no_further_call(fault, hosts, how):
    statuses, outputs = job.run(ends_after_a_fault, fault, hosts, how)
    assert statuses == [1, 1], outputs
    assert all("ranks disagree" in each and "the handler has run" in each for each in outputs)


def catches(rank, join):
    join(hosts=2)
    with pytest.raises(dist.MismatchError):
        go_wrong_unseen(rank, 1)
        dist.barrier()


@pytest.mark.slow
def test_a_program_that_catches_the_error_decides_for_itself():
    statuses, outputs = job.run(catches)
    assert statuses == [0, 0], outputs


@pytest.mark.parametrize("module", ["safecoll", "torch"])
@on_ranks(3)
def test_the_next_call_on_any_group_raises_it_once_and_only_where_it_was_made(rank, join, module):
    lines, d = record_log(), dist if module == "safecoll" else torch_dist
    join(hosts=3)
    pair = dist.new_group([1, 2])
    if rank:
        go_wrong_unseen(rank, 2, pair)
        eventually(lambda: lines)
        with pytest.raises(dist.MismatchError):
            d.all_reduce(ones(1))
    d.all_reduce(total := ones(1))
    assert total == 3
    dist.destroy_process_group()
