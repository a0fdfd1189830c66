"""A cause is stated only as far as the lines and the last calls show it."""

import time

import pytest
import torch
from torch import ones

import safecoll as dist
from tests import planted
from tests.ranks import on_ranks


def skips_a_backward(odd):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    for step in range(5):
        loss = model(ones(2)).sum()
        if not (odd and step == 3):
            loss.backward()
        dist.all_reduce(loss.detach())


def logs_a_metric(odd):
    for step in range(4):
        dist.all_reduce(ones(8))
        if odd and step == 2:
            dist.all_reduce(torch.tensor(1))


def logs_a_metric_that_looks_like_the_next_call(odd):
    for step in range(4):
        if odd and step == 2:
            dist.all_reduce(ones(8))
        dist.all_reduce(ones(8))
        dist.barrier()


def has_fewer_batches(odd):
    for _ in range(3 - odd):
        dist.all_reduce(ones(8))
    dist.barrier()


def has_other_data(odd):
    for step in range(3):
        dist.all_reduce(torch.tensor(0 if odd and step == 2 else 0.5))


def fails_before_a_clean_up(odd):
    try:
        dist.all_reduce(ones(1 // (not odd)))
    finally:
        dist.barrier()


CAUSES = {
    skips_a_backward: "rank 1 skipped a backward pass.",
    logs_a_metric: "rank 1 made an extra call",
    logs_a_metric_that_looks_like_the_next_call: "rank 1 made an extra call",
    has_fewer_batches: "rank 1 left the loop at test_causes.py:",
    has_other_data: "the tensor's dtype depends on the rank's data",
    fails_before_a_clean_up: "rank 1 raised ZeroDivisionError",
}


def report_of(program, odd):
    with pytest.raises(RuntimeError):
        program(odd)
    with pytest.raises(dist.MismatchError) as caught:
        dist.barrier()
    return caught.value.report


@pytest.mark.parametrize("program", CAUSES)
@on_ranks(2, 3)
def test_the_odd_rank_and_its_cause(rank, join, program):
    join()
    report = report_of(program, rank == 1)
    assert report["suspects"] == [1] and report["cause"].startswith(CAUSES[program])
    assert report["text"].splitlines()[1].startswith("  rank 1 ")


@on_ranks(2)
def test_two_ranks_with_no_past_are_both_suspects(rank, join):
    def program(odd):
        if odd:
            dist.barrier()
        dist.all_reduce(ones(1))

    join()
    report = report_of(program, rank)
    assert report["suspects"] == [0, 1] and report["cause"].startswith("control flow differs")


@on_ranks(3)
def test_the_report_waits_for_the_rank_that_makes_a_majority(rank, join):
    join()
    dist.barrier()
    time.sleep([0, 0.1, 1.8][rank])
    assert report_of(lambda odd: dist.all_reduce(ones(1 + odd)), rank == 1)["suspects"] == [1]


@on_ranks(2)
def test_splits_are_in_rows_and_names_are_whole(rank, join):
    join()
    side, name = dist.new_group(), "époque 3: " + "x" * 80
    with pytest.raises(dist.MismatchError, match=r"sends \[1,1\] receives \[2,1\] rows of 5"):
        dist.all_to_all_single(ones(2 + rank, 5), ones(2, 5), [1 + rank, 1], [1, 1])
    with pytest.raises(dist.MismatchError, match=f"(?s){name}0'.*{name}1'"):
        dist.barrier(side, name=f"{name}{rank}")


@pytest.mark.slow
@pytest.mark.survey
@pytest.mark.timeout(1500)
def test_a_hundred_planted_faults():
    totals = planted.survey(range(100))
    assert totals["culprit among the suspects"] == 100
    assert totals["cause wrong"] == 0 and totals["cause stated"] >= 60
    assert not totals["false alarm"]


@pytest.mark.slow
@pytest.mark.survey
def test_planted_faults_fail_their_jobs_across_hosts_with_no_setting():
    quick = [seed for seed in range(30) if planted.plan(seed).kind not in ("sleep", "order")]
    assert planted.endings_across_hosts(quick) == {"fails": len(quick)}
