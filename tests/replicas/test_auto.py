"""With `replicas_every="auto"`, replicas are compared now and then, and that only ever warns."""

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
    dist.configure(on_report=reports.append, replicas_every="auto")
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


def series():
    return list(session.current.registry.listeners["replicas"].sampler.series.values())


def flipping(model, rank, *steps):
    def plant(number):
        if rank == 1 and number in steps:
            models.flip_a_bit(next(model.parameters()), 20)

    return plant


@pytest.mark.parametrize("setting", [{}, {"checks": "debug"}])
@on_ranks(2)
def test_it_is_off_by_default_and_on_under_debug(rank, join, setting):
    reports = []
    dist.configure(on_report=reports.append, **setting)
    join()
    model = models.ddp()
    train(model, rank, plant=flipping(model, rank, 2))
    dist.destroy_process_group()
    assert [report["kind"] for report in reports] == ["divergence"] * bool(setting)


@on_ranks(2)
def test_the_interval_stops_doubling(rank, join):
    start(join)
    optimizer = torch.optim.SGD((model := models.ddp()).parameters(), 0.1)
    for _ in range(4100):
        optimizer.step()
    assert model and [each.step for each in series()[0].samples][-5:] == [
        512,
        1024,
        2048,
        3072,
        4096,
    ]


@pytest.mark.parametrize("ending", ["a drift", "nothing", "rank 1 loads a checkpoint"])
@on_ranks(2)
def test_the_last_comparison(rank, join, ending):
    reports, model = start(join, hosts=2), models.ddp()
    train(model, rank, 7, plant=flipping(model, rank, 6 if ending == "a drift" else 0))
    if rank and "checkpoint" in ending:
        model.module.load_state_dict(models.network().state_dict())
    dist.destroy_process_group()
    assert ["after optimizer step 7" in each["text"] for each in reports] == [True] * (
        "drift" in ending
    )


@on_ranks(2)
def test_replicas_that_agree_again_and_then_part_get_another_warning(rank, join):
    def plant(number):
        flipping(model, rank, 2, 12)(number)
        if number == 6:
            eventually(lambda: reports)
            for parameter in model.parameters():
                dist.broadcast(parameter.data, 0)

    reports, model = start(join), models.ddp()
    train(model, rank, 33, plant=plant)
    dist.destroy_process_group()
    assert [each["text"].partition(",")[0][-7:].strip() for each in reports] == [
        "step 2",
        "step 16",
    ]


@NEEDS_CPU_FSDP
@on_ranks(3)
def test_a_model_of_dtensors_can_be_cast_after_a_step(rank, join):
    start(join)
    model = models.hsdp()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert series() and next(model.to(torch.bfloat16).parameters()).dtype is torch.bfloat16


@on_ranks(2)
def test_frozen_parameters_go_with_one_optimizer_and_unknown_ones_are_named_once(rank, join):
    lines, network, extra = (
        record_log(),
        models.network(),
        nn.ParameterDict({"scale": torch.ones(1)}),
    )
    start(join)
    network[0].requires_grad_(False)
    model = nn.parallel.DistributedDataParallel(network)
    groups = [network[2].parameters(), [*network[3].parameters(), *extra.parameters()]]
    optimizers = [torch.optim.SGD(each, 0.1) for each in groups]
    for optimizer in optimizers[:: 1 - 2 * rank] * 3:
        optimizer.step()
    names = sorted(name for each in series() for name in each.names)
    assert names == sorted(name for name, _ in model.module.named_parameters())
    [line] = lines
    assert "1 of an optimizer's 3 parameters" in line and "scale" in line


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
    dist.configure(replicas_every="auto")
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
def test_a_setting_with_nothing_to_compare_says_so_once(rank, join, every):
    lines = record_log()
    dist.configure(replicas_every=every)
    join()
    train(models.network(), rank, 6)
    assert ["nothing is compared" in line for line in lines] == [True]
