"""`trace_nans` names the rank that brought a NaN, and not those that it then spread to."""

import re
import time

import pytest
import torch
import torch.distributed as torch_dist
from torch import ones

import safecoll as dist
from safecoll._diagnostics.nans import check
from tests.ranks import eventually, on_ranks, record_log
from tests.replicas import models

NAN = float("nan")
CALLS = {
    "all_reduce": dist.all_reduce,
    "torch": torch_dist.all_reduce,
    "strided async": lambda x: dist.all_reduce(x[::2], async_op=True).wait(),
    "reduce_scatter": lambda x: dist.reduce_scatter(x[:1].clone(), list(x.view(3, 1))),
    "functional": lambda x: x.copy_(dist.functional.all_reduce(x.half(), "mean")),
}


def start(join, settings=None, **options):
    reports = []
    dist.configure(on_report=reports.append, **settings or {"trace_nans": True})
    join(**options)
    return reports


def only_report(reports):
    eventually(lambda: reports)
    time.sleep(0.6)
    dist.barrier()
    dist.destroy_process_group()
    [report] = reports
    assert (report["kind"], report["is_fatal"]) == ("nan", False)
    return report


@pytest.mark.parametrize(("call", "hosts"), [*((call, 1) for call in CALLS), ("all_reduce", 3)])
@on_ranks(3)
def test_one_report_names_the_origin(rank, join, call, hosts):
    reports, value = start(join, hosts=hosts), ones(3)
    for step in range(20):
        if (rank, step) == (2, 4):
            value[2] = NAN
        CALLS[call](value)
        value /= 3
    report = only_report(reports)
    assert report["suspects"] == [2] and "into collective #5 of the default" in report["text"]
    assert re.search(r"rank 2 +\w+ .*test_nans.py:\d+", report["text"])


@on_ranks(3)
def test_a_rank_that_comes_late_with_a_nan_of_its_own_is_named_too(rank, join):
    reports = start(join, {"checks": "debug"})
    dist.barrier()
    time.sleep(rank == 2)
    dist.all_reduce(ones(2) * [float("inf"), 1, NAN][rank])
    assert only_report(reports)["suspects"] == [0, 2]


@pytest.mark.parametrize("as_view", [False, True])
@on_ranks(2)
def test_ddp_names_the_parameters(rank, join, as_view):
    reports, model = start(join), models.ddp(gradient_as_bucket_view=as_view, bucket_cap_mb=1e-4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(6):
        if (rank, step) == (1, 3):
            model.module[2].bias.register_hook(lambda gradient: gradient * NAN)
        models.step(model, optimizer)
    report = only_report(reports)
    assert report["suspects"] == [1] and "not finite there: 2.bias\n" in report["text"]


@on_ranks(2)
def test_a_nan_that_lasts_is_reported_after_one_that_passed(rank, join):
    check.FIRST_NAN_QUIET, reports = 1.5, start(join)
    for bad in (0, None, 0, None, 1, 1):
        dist.all_reduce(ones(1) * (NAN if rank == bad else 1))
        eventually(lambda: reports)
    assert [r["suspects"] for r in eventually(lambda: reports[1:] and reports)] == [[0], [1]]


@on_ranks(2)
def test_values_that_are_not_finite_on_purpose(rank, join):
    reports, lines = start(join), record_log()
    dist.all_reduce(torch.tensor(float("inf") if rank else 1.0), "min")
    dist.all_reduce(torch.full((9,), 30000.0).half(), "max")
    dist.broadcast(ones(1) * NAN, 0)
    dist.reduce_scatter(ones(1) * NAN, [ones(1), ones(1)])
    dist.reduce_scatter_tensor(ones(1) * NAN, ones(2))
    dist.all_reduce(ones(2), out=ones(2) * NAN)
    dist.all_reduce(torch.tensor([1, NAN, 1])[::2])
    dist.all_reduce(torch.ones(0))
    dist.destroy_process_group()
    assert not reports and not lines
