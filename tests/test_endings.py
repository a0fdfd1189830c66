"""A correct job ends with status 0 and in silence, however it ends."""

import re
import time

import pytest
import torch
import torch.distributed as torch_dist

import safecoll as dist
from tests import job, ranks
from tests.ranks import tcp_store

pytestmark = pytest.mark.slow


def assert_ends_in_silence(body, *arguments, **options):
    statuses, outputs = job.run(body, *arguments, **options)
    said = [re.sub(r"\[Gloo\] Rank \d+ is connected.*\n", "", output) for output in outputs]
    assert (statuses, said) == ([0] * len(statuses), [""] * len(statuses))


def exit_with_a_call_in_flight(rank, join, call):
    join()
    time.sleep(0.5 * rank)
    column = torch.ones(2**20, 2)[:, 0]
    if call == "reduce_scatter":
        dist.reduce_scatter(column, [column.clone(), column.clone()], async_op=True)
    elif call == "destroy":
        dist.all_reduce(column, async_op=True)
        dist.destroy_process_group()
    else:
        dist.all_reduce(column, async_op=True).get_future()


@pytest.mark.parametrize("call", ["all_reduce", "reduce_scatter", "destroy"])
def test_with_a_call_in_flight(call):
    assert_ends_in_silence(exit_with_a_call_in_flight, call)


def leave_in_turn(rank, join, first, how, folder):
    store = tcp_store(rank, folder)
    ranks.servers.clear()  # As with env://, the server lives only as long as rank 0's group.
    join(store=store, hosts=3)
    del store
    for _ in range(15):
        time.sleep(0.1)
        dist.all_reduce(torch.ones(2))
    time.sleep(0 if first in (rank, None) else 2.5)
    if how != "exit":
        (dist if how == "safecoll" else torch_dist).destroy_process_group()


@pytest.mark.parametrize(
    ("first", "how"), [(0, "safecoll"), (0, "torch"), (0, "exit"), (1, "exit"), (None, "safecoll")]
)
def test_whichever_rank_leaves_first(first, how, tmp_path):
    assert_ends_in_silence(leave_in_turn, first, how, str(tmp_path), ranks=3)
