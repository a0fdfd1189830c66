"""Under checks="warn" every report comes, and the job goes as it would on plain torch."""

import json
import os
import signal
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as torch_dist
from torch import ones

import safecoll as dist
from tests import job
from tests.programs import python, run
from tests.ranks import eventually, on_ranks, record_log


def start(join, **options):
    reports, lines = [], record_log()
    dist.configure(checks="warn", on_report=reports.append)
    join(**options)
    return reports, lines


@pytest.mark.parametrize("hosts", [1, 2])
@pytest.mark.parametrize("module", [dist.__name__, torch_dist.__name__])
@on_ranks(2)
def test_a_mismatch_is_reported_and_the_group_goes_on(rank, join, tmp_path, hosts, module):
    dist.configure(report_dir=tmp_path)
    reports, lines = start(join, hosts=hosts)
    dist.barrier()
    # Gloo adds the bits of a float to those of an int, and neither rank notices.
    sys.modules[module].all_reduce(torch.zeros(2, dtype=torch.int32 if rank else torch.float32))
    eventually(lambda: reports and lines)
    for _ in range(3):
        dist.all_reduce(total := ones(1))
        assert total == 2
    dist.barrier()
    dist.all_reduce(ones(1), group=dist.new_group())
    dist.destroy_process_group()
    [report], [line], [file] = reports, lines, tmp_path.glob("*.json")
    assert report["kind"] == "mismatch" and report["text"] in line
    assert json.loads(file.read_text()) == report


@on_ranks(2)
def test_no_call_waits_for_a_comparison(rank, join, tmp_path):
    start(join, hosts=2)
    dist.barrier()
    sleeps, original = [], time.sleep
    if rank:
        time.sleep(1)
    time.sleep = lambda seconds: (sleeps.append(seconds), original(seconds))
    for length in range(1, 4):
        dist.broadcast(ones(length), 0)
        dist.barrier()
    dist.destroy_process_group(dist.new_group())
    assert not sleeps


@on_ranks(2)
def test_a_deadlock_is_reported_and_left_to_the_program(rank, join):
    dist.configure(stall_after=0.5)
    lines = record_log()
    dist.configure(checks="warn")
    join()
    groups = [dist.new_group(timeout=timedelta(seconds=5)) for _ in range(2)]
    with pytest.raises(RuntimeError) as caught:
        dist.all_reduce(ones(1), group=groups[rank])
    assert not hasattr(caught.value, "report")
    assert sum("deadlock: ranks have waited" in line for line in lines) == 1
    dist.barrier()


@on_ranks(2)
def test_a_lost_rank_gives_the_backends_own_error(rank, join):
    reports, _ = start(join)
    dist.barrier()
    if rank:
        dist.destroy_process_group()
        return
    with pytest.raises(RuntimeError, match=r"Connection|Broken pipe") as caught:
        dist.all_reduce(ones(1))
    assert not isinstance(caught.value, dist.LostRankError)
    assert eventually(lambda: reports)[0]["suspects"] == [1]


@on_ranks(2)
def test_replicas_that_part_are_reported_once_and_train_on(rank, join):
    dist.configure(replicas_every=1)
    reports, _ = start(join)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1 + rank)
    for _ in range(20):
        model(ones(1, 2)).sum().backward()
        optimizer.step()
        time.sleep(0.1)
    assert [report["kind"] for report in eventually(lambda: reports)] == ["divergence"]


def differing_last_call(rank, join):
    dist.configure(checks="warn")
    join(hosts=2)
    dist.barrier()
    dist.all_reduce(ones(1), "max" if rank else "sum")


def differing_sizes(rank, join):
    dist.configure(checks="warn")
    join()
    dist.barrier()
    time.sleep(0.3 * (rank == 0))  # The rank that finds the conflict is the one that Gloo aborts.
    dist.all_gather([ones(4 + 4000 * rank) for _ in range(2)], ones(4 + 4000 * rank))


def test_a_fault_in_the_last_call_is_logged_and_the_status_stays_0():
    statuses, outputs = job.run(differing_last_call)
    assert statuses == [0, 0] and "ranks disagree on collective #2" in "".join(outputs)


def test_the_survivor_explains_a_rank_that_gloo_aborts():
    statuses, outputs = job.run(differing_sizes)
    assert statuses[0] == -signal.SIGABRT and "ranks disagree on collective #2" in outputs[1]


@pytest.mark.parametrize(
    ("first", "second"),
    [({"checks": "warn"}, {"fail_after": 60}), ({"fail_after": 60}, {"checks": " Warn "})],
)
@on_ranks(1)
def test_fail_after_is_refused_beside_it_and_nothing_changes(join, first, second):
    from safecoll._core.settings import settings

    dist.configure(**first)
    before = dict(vars(settings))
    with pytest.raises(ValueError, match='fail_after is 60, but checks is "warn"'):
        dist.configure(stall_after=1, **second)
    assert vars(settings) == before
    dist.configure(checks="warn", fail_after="off")


def test_the_same_from_variables_and_flags():
    variables = {"SAFECOLL_CHECKS": "warn", "SAFECOLL_FAIL_AFTER": "60"}
    assert "never stops a job" in python("import safecoll", env=variables, status=1)
    command = [sys.executable, "-m", "safecoll", "run", "--checks", "warn", "--fail-after", "60"]
    assert "never stops a job" in run([*command, os.devnull], status=2)
