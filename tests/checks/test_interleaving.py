"""A group's first call may be interleaved anywhere with another, and both are counted."""

import itertools
import threading

import pytest
import torch.distributed as torch_dist
from torch import ones

import safecoll as dist
from safecoll._checks import session
from tests import interruptions
from tests.ranks import on_ranks, record_log

pytestmark = [pytest.mark.slow, pytest.mark.survey]


def transfer(size, group, rank):
    return dist.irecv(ones(size), 0, group, size) if rank else dist.send(ones(size), 1, group, size)


def all_reduce(module, tensor, group, rank):
    return module.all_reduce(tensor, group=group, async_op=bool(rank))


# The call and the one that cuts in, given two groups. Rank 1's are async, so it needs no order.
PAIRS = {
    "transfers": (lambda g, h, rank: transfer(2, g, rank), lambda g, h, rank: transfer(3, g, rank)),
    "one group": (
        lambda g, h, rank: all_reduce(dist, ones(2), g, rank),
        lambda g, h, rank: transfer(3, g, rank),
    ),
    "subclass": (
        lambda g, h, rank: all_reduce(dist, ones(2).as_subclass(interruptions.Subclass), g, rank),
        lambda g, h, rank: all_reduce(torch_dist, ones(3), h, rank),
    ),
}


def interleave(call, other, args, place, in_a_thread):
    """Whether `call` was long enough to have that place. Both have ended in any case."""
    thread = threading.Thread(target=other, args=args)

    def cut_in():
        if not in_a_thread:
            return thread.run()  # As a signal handler does.
        thread.start()
        thread.join(0.03)  # It may need a lock that this thread holds.

    was_reached = interruptions.run(lambda: call(*args), place, cut_in) is not None
    if not was_reached:
        cut_in()
    if in_a_thread:
        thread.join()
    return was_reached


@pytest.mark.parametrize(
    ("pair", "in_a_thread"), [("transfers", True), ("one group", False), ("subclass", False)]
)
@on_ranks(2, timeout=200)
def test_both_are_counted_and_give_no_alarm(rank, join, pair, in_a_thread):
    join()
    lines = record_log()
    for place in itertools.count(0, 3):
        groups = dist.new_group(), dist.new_group()
        if rank:
            goes_on = all(work.wait() for work in [each(*groups, rank) for each in PAIRS[pair]])
        else:
            goes_on = interleave(*PAIRS[pair], (*groups, rank), place, in_a_thread)
        counts = [
            interruptions.counted(session.observer_of(group, "cpu").call_log) for group in groups
        ]
        assert sum(counts) == 2 and not lines, place
        goes_on = dist.functional.broadcast(goes_on, 0)
        for group in groups:
            dist.destroy_process_group(group)
        if not goes_on:
            break
    assert place > 30
