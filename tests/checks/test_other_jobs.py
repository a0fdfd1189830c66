"""Only the groups of this job are observed, and a bug in one check costs nothing else."""

import time
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as torch_dist
from torch import ones, zeros
from torch.distributed import distributed_c10d as c10d

import safecoll as dist
from safecoll._checks import running, session
from safecoll._checks.record import blocking
from safecoll._core import communicator
from tests import ranks
from tests.ranks import eventually, on_ranks, record_log


def group_with_the_engine(index, folder):
    """As trainers for reinforcement learning make it, to send weights to another job."""
    store = dist.PrefixStore("weights", dist.FileStore(f"{folder}/weights", 2))
    options = {"group_name": "weights", "timeout": timedelta(seconds=60)}
    group, _ = c10d._new_process_group_helper(2, index, [], dist.Backend("gloo"), store, **options)
    c10d._world.pg_group_ranks[group] = {0: 0, 1: 1}
    return group


@pytest.mark.parametrize("sender", [0, 2])
@on_ranks(4)
def test_a_group_that_reaches_into_another_job(rank, join, sender, tmp_path):
    lines = record_log()
    if rank == 3:
        torch_dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        group = group_with_the_engine(1, tmp_path)
        time.sleep(4)
        torch_dist.broadcast(weights := zeros(4), 0, group=group)
        assert weights.eq(1).all()
        return
    dist.configure(stall_after=1)
    ranks.join(rank, 3, tmp_path)
    for _ in range(2):
        dist.all_reduce(ones(1))
    if rank == sender:
        group = group_with_the_engine(0, tmp_path)
        dist.broadcast(ones(4), 0, group=group)
        assert session.observer_of(group, "cpu") is None
    dist.barrier()
    assert all("have been waiting" in line or "has ended" in line for line in lines), lines


@on_ranks(3)
def test_torch_replaces_the_default_group(rank, join):
    """As `shrink_group` does, which Gloo lacks."""
    lines = record_log()
    join()
    smaller = dist.new_group([1, 2])
    dist.barrier()
    if rank:
        c10d._update_default_pg(smaller)
        c10d._world.pg_group_ranks[smaller] = {0: 0, 1: 1}
        for module in (dist, torch_dist):
            module.all_reduce(total := ones(1))
            assert total == 2
        eventually(lambda: session.current is None)
    assert not lines


@on_ranks(1)
def test_the_fake_backend(join):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    lines = record_log()
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=4)
    dist.all_reduce(ones(2))
    assert session.current is None and not lines


def take_the_internal_error(lines):
    [line] = [line for line in lines if "bug in safecoll" in line]
    assert "Traceback" in line and "ZeroDivisionError" in line and "peer" not in line.split("\n")[0]
    assert ranks.internal_errors
    ranks.internal_errors.clear()


@on_ranks(2)
def test_an_observer_that_cannot_be_set_up_costs_only_its_group(rank, join):
    lines = record_log()
    dist.configure(stall_after=1)
    join()
    dist.barrier()
    group = dist.new_group()
    with mock.patch.object(running, "CallLog", (lambda *_: 1 / 0) if rank else running.CallLog):
        dist.all_reduce(total := ones(1), group=group)
    time.sleep(3 * (not rank))  # Rank 0 has made a call that rank 1 seems not to have made.
    dist.barrier()
    assert total == 2
    if rank:
        take_the_internal_error(lines)
    with pytest.raises(dist.MismatchError, match="default group"):
        dist.all_reduce(ones(1 + rank))


@on_ranks(2)
def test_a_bug_in_one_check_leaves_the_later_ones_running(rank, join):
    lines, reports = record_log(), []
    dist.configure(stall_after=1, on_report=reports.append)
    join()
    dist.barrier()
    checks = session.current.watchdog.checks
    with mock.patch.dict(checks, mismatch=checks["mismatch"]._replace(suspect=lambda _: 1 / 0)):
        if rank:
            eventually(lambda: reports)
        dist.barrier()
    time.sleep(0.5)
    assert reports[0]["kind"] == "stall"
    take_the_internal_error(lines)


def test_peers_are_not_told_of_an_exception_that_safecoll_handles_itself():
    with pytest.raises(AttributeError) as caught:
        communicator.for_safe(None, None)
    error = caught.value
    assert blocking.first_of(error) is error
    error.__traceback__ = error.__traceback__.tb_next  # As if safecoll had caught it.
    assert blocking.first_of(error) is None
