"""The audit names the lines at which plain torch would behave differently, and no others."""

import logging
import re

import pytest
import torch
import torch.distributed as torch_dist

import safecoll as dist
from tests import audit_cases, job
from tests.ranks import eventually, on_ranks, record_log


@pytest.mark.parametrize("seeds", [range(52), pytest.param(range(52, 400), marks=pytest.mark.slow)])
@on_ranks(2, timeout=100)
def test_it_names_just_the_calls_that_plain_torch_gets_wrong(rank, join, seeds):
    join()
    found = audit_cases.disagreements(seeds, rank, "cpu")
    assert not found, "\n".join(found)


def has_two_hazards(rank, join, checks):
    dist.configure(audit=True, checks=checks)
    join()
    for _ in range(5):
        dist.all_reduce(torch.ones(3, 2)[:, 0])
        dist.reduce(torch.ones(4), dst=0)
        dist.all_reduce(torch.ones(4))
    dist.destroy_process_group()


@pytest.mark.parametrize("checks", ["on", "off"])
def test_each_line_is_named_by_one_rank_and_counted(checks):
    statuses, (first, second) = job.run(has_two_hazards, checks)
    assert statuses == [0, 0], first + second
    assert re.search(
        r"safecoll: at test_audit.py:\d+ in has_two_hazards, plain torch gives wrong values\n"
        r"  all_reduce float32\[3\] SUM is given tensor as a view with strides \(2,\)\. Gloo",
        first,
    )
    assert re.search(r"has_two_hazards +5 +plain torch gives wrong values", first)
    assert re.search(r"has_two_hazards +5 +plain torch changes an input", second)
    assert [(first + second).count(each) for each in ("ignores strides", "partial")] == [1, 1]


def has_no_hazard(rank, join):
    dist.configure(audit=True)
    join()
    column, weight = torch.ones(3, 2)[:, 0], torch.ones(3, requires_grad=True)
    dist.all_reduce(column, out=torch.empty(3))
    dist.functional.all_reduce(column)
    dist.functional.all_gather(weight * 2)
    dist.assert_same(column)
    dist.all_gather([torch.empty(3, 2)[:, 0] for _ in range(2)], column)  # Gloo copies these.
    dist.all_gather([torch.empty(3) for _ in range(2)], (weight * 2).detach())
    dist.all_gather([torch.empty(()) for _ in range(2)], weight.sum())
    dist.broadcast(weight, 0)
    whole = torch.ones(2, 3)
    dist.all_reduce(whole.contiguous())
    dist.all_reduce(whole[0].float())
    dist.all_reduce(torch.ones(2).double())
    kept = column.contiguous()
    dist.all_reduce(kept)
    dist.all_reduce(column.contiguous(), async_op=True).get_future().wait()
    dist.broadcast(kept if rank else column.contiguous(), 0)
    dist.barrier()


def test_it_says_so_if_it_finds_nothing():
    statuses, outputs = job.run(has_no_hazard)
    lines = [[line for line in each.splitlines() if "Gloo" not in line] for each in outputs]
    assert lines == [["audit: rank 0 found no line that behaves differently on plain torch."], []]
    assert statuses == [0, 0]


@on_ranks(2)
def test_mistakes_that_cannot_be_repaired(join):
    reports = []
    dist.configure(audit=True, on_report=reports.append)
    join()
    layer, matrix = torch.nn.Linear(2, 2), torch.ones(2, 2)
    layer.bias.grad = torch.ones(2)
    with dist.patch():
        torch_dist.all_gather([torch.empty(2, 2) for _ in range(2)], layer(matrix))
        torch_dist.all_reduce(matrix[:, 0].contiguous())
    dist.all_reduce(op="max", tensor=layer.bias.grad.double())
    eventually(lambda: len(reports) == 3)
    texts = sorted(report["text"] for report in reports)
    assert "a gradient is cut" in texts[0] and "safecoll.functional" in texts[0]
    assert "writes to matrix[:, 0].contiguous(), which is a copy" in texts[1]
    assert "writes to layer.bias.grad.double(), which is a copy" in texts[2]


@on_ranks(2)
def test_a_kind_of_report_has_a_logger_that_can_be_silenced(rank, join):
    records, handler, lines = [], logging.Handler(), record_log()
    handler.emit = records.append
    logging.getLogger("safecoll.hazard").addHandler(handler)
    dist.configure(audit=True)
    join()
    dist.all_reduce(torch.ones(2, 2)[:, 0])
    assert [record.report["kind"] for record in records] == ["hazard"] * (rank == 0)
    logging.getLogger("safecoll.hazard").setLevel(logging.ERROR)
    dist.broadcast(torch.ones(2, 2)[:, 0], 0)
    assert len(lines) == (rank == 0)


@on_ranks(2)
def test_a_batch_is_audited_and_the_audit_can_be_switched_off(rank, join):
    lines = record_log()
    join()
    for is_on in (False, True, False):
        dist.configure(audit=is_on)
        lines.clear()
        entry = dist.P2POp(dist.irecv if rank else dist.isend, torch.ones(2, 2)[:, 0], 1 - rank)
        dist.batch_isend_irecv([entry])[0].wait()
        assert dist.any_rank(any("raises an error" in line for line in lines)) == is_on
