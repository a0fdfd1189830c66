"""With no setting, replicas and batches are compared, and that only ever warns."""

import contextlib
import copy
import io
import time

import pytest
import torch
import torch.distributed as torch_dist
from torch import nn

import safecoll as dist
from safecoll._checks import session
from tests.ranks import eventually, on_ranks, record_log
from tests.replicas import models
from tests.replicas.test_assertions import NEEDS_CPU_FSDP


def start(join, **options):
    reports = []
    dist.configure(on_report=reports.append)
    join(**options)
    return reports


def train(model, seed, steps=5, forward=None, plant=id):
    optimizer = torch.optim.SGD(model.parameters(), 0.01, foreach=False)
    data = torch.Generator().manual_seed(seed)
    for number in range(1, steps + 1):
        plant(number)
        optimizer.zero_grad()
        (forward or model)(torch.randn(3, 4, generator=data))[:, 0].sum().backward()
        optimizer.step()


def nothing_comes(reports):
    time.sleep(2.5)
    dist.barrier()
    return not reports


def first_fsdp():
    from torch.distributed import fsdp

    options = {"sharding_strategy": fsdp.ShardingStrategy.NO_SHARD, "use_orig_params": True}
    return fsdp.FullyShardedDataParallel(models.network(), device_id=torch.device("cpu"), **options)


@pytest.mark.parametrize(
    ("build", "hosts"),
    [
        (models.ddp, 1),
        (models.ddp, 3),
        pytest.param(models.hsdp, 1, marks=NEEDS_CPU_FSDP),
        pytest.param(first_fsdp, 1, marks=NEEDS_CPU_FSDP),
    ],
)
@on_ranks(3)
def test_replicas_that_part_get_one_warning(rank, join, build, hosts):
    reports, model = start(join, hosts=hosts), build()

    def plant(number):
        if (rank, number) == (2, 5):
            models.flip_a_bit(next(model.parameters()), 20)

    train(model, rank, 17, plant=plant)
    eventually(lambda: reports)
    assert nothing_comes(reports[1:])
    [report] = reports
    assert (report["kind"], report["suspects"], report["is_fatal"]) == ("divergence", [2], False)
    assert "after optimizer step 8" in report["text"] and "agreed: step 4" in report["text"]


@pytest.mark.parametrize("hosts", [1, 3])
@on_ranks(3)
def test_ranks_with_the_same_batches_get_one_warning(rank, join, hosts):
    reports = start(join, hosts=hosts)
    train(models.ddp(), rank % 2, 9)
    eventually(lambda: reports)
    assert nothing_comes(reports[1:])
    [report] = reports
    assert (report["kind"], report["suspects"]) == ("same_batches", [0, 2])
    assert "DistributedSampler" in report["text"]


class Wrapped(nn.Linear):
    def forward(self, shared, own=None):
        return super().forward(shared)


class Batch:
    pass


LOOK_ALIKES = {
    "batches of their own": lambda model, x, rank: model(x + rank),
    "a constant input": lambda model, x, rank: model(torch.ones(3, 4)) * rank,
    "another number": lambda model, x, rank: model(x, own=rank),
    "an object that may differ": lambda model, x, rank: model(x, own=Batch()),
}


@on_ranks(2)
def test_inputs_that_only_look_the_same(rank, join):
    reports = start(join)
    for width, call in enumerate(LOOK_ALIKES.values(), 1):
        model = nn.parallel.DistributedDataParallel(Wrapped(4, width))
        train(model, 0, forward=lambda x, call=call, model=model: call(model, x, rank))
    assert len(session.current.registry.series) == len(LOOK_ALIKES) and nothing_comes(reports)


@on_ranks(2)
def test_a_model_that_follows_an_alike_one_with_uneven_steps(rank, join):
    reports = start(join)
    train(models.ddp(), rank, 4)
    with (uneven := models.ddp()).join():
        train(uneven, rank, 1 + rank)
    train(models.ddp(), rank, 12)
    assert nothing_comes(reports)


@on_ranks(2)
def test_local_steps_and_0_are_silent(rank, join):
    reports, model = start(join), models.ddp()
    with model.no_sync():
        train(model, rank)
    dist.configure(replicas_every=0)
    other = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
    train(other, 0, forward=lambda x: other.module(x + rank))
    assert nothing_comes(reports)


@on_ranks(2)
def test_it_adds_no_collective_changes_no_value_and_leaves_the_model_as_it_was(rank, join):
    join()
    results = []
    for every in ("auto", 0):
        dist.configure(replicas_every=every)
        model, call_log = models.ddp(), session.observer_of(dist.group.WORLD, "cpu").call_log
        before = call_log.count
        train(model, rank)
        weights = [each.tolist() for each in model.parameters()]
        results.append((call_log.count - before, weights, torch.get_rng_state().tolist()))
        torch.save(copy.deepcopy(model), io.BytesIO())
    assert results[0] == results[1]


@pytest.mark.slow
@on_ranks(2, timeout=180)
def test_compiled_code_gets_the_same_graphs(rank, join):
    join(init=torch_dist.init_process_group)
    found = []
    for context in (contextlib.nullcontext, dist.watch):
        context()
        torch._dynamo.reset()
        graphs, model = [], models.ddp()
        optimizer = torch.optim.Adam(model.parameters(), foreach=False)

        def backend(graph, _, graphs=graphs):
            graphs.append(len(graph.graph.nodes))
            return graph

        forward, step = (torch.compile(each, backend=backend) for each in (model, optimizer.step))
        for _ in range(4):
            forward(torch.randn(3, 4)).sum().backward()
            step()
        found.append(graphs)
    assert found[0] == found[1] != []


@pytest.mark.parametrize("every", [2, "auto"])
@on_ranks(2)
def test_a_number_with_nothing_to_compare_says_so_once(rank, join, every):
    lines = record_log()
    dist.configure(replicas_every=every)
    join()
    train(models.network(), rank, 6)
    assert ["nothing is compared" in line for line in lines] == [True] * (every == 2)
