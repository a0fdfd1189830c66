"""`replicas_every` finds replicas that part, and leaves alone those that do so on purpose."""

import concurrent.futures
import contextlib
import sys
import threading
import time

import pytest
import torch
from torch import nn

import safecoll as dist
from tests.ranks import on_ranks, record_log
from tests.replicas import models
from tests.replicas.test_assertions import NEEDS_CPU_FSDP, calls_made


def start(join, every=1, **options):
    reports = []
    dist.configure(replicas_every=every, on_report=reports.append)
    join(**options)
    return reports


def train_until_it_is_found(model, plant, seed=None, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.01, foreach=False)
    with pytest.raises(RuntimeError):
        for number in range(1, 500):
            plant(number)
            models.step(options.get("forward", model), optimizer, seed)
            time.sleep(0.02)
    with pytest.raises(dist.DivergenceError) as caught:
        dist.barrier()
    return " ".join(str(caught.value).split()), caught.value.report["suspects"]


@pytest.mark.parametrize(
    ("build", "name", "world"),
    [
        (models.ddp, "module.2.weight", 3),
        pytest.param(models.hsdp, "0.bias", 6, marks=NEEDS_CPU_FSDP),
        (models.tensor_parallel, "2.bias", 4),
    ],
)
def test_a_flipped_bit_is_named_with_the_last_step_that_agreed(build, name, world):
    @on_ranks(world, timeout=120)
    def body(rank, join):
        start(join, every=2)
        model = build()

        def plant(number):
            if (rank, number) == (2, 5):
                models.flip_a_bit(model.get_parameter(name), 12)

        text, suspects = train_until_it_is_found(model, plant, 0 if world == 4 else None)
        assert "after optimizer step 6" in text and "Last agreed: step 4" in text
        assert (
            f"{name.removeprefix('module.')} rank 2 The step: models.py" in text and suspects == [2]
        )

    body(world_size=world)


@pytest.mark.parametrize("hosts", [1, 2])
@on_ranks(2)
def test_a_wrapper_that_is_bypassed(join, hosts):
    start(join, hosts=hosts)
    model = models.ddp()
    text, _ = train_until_it_is_found(model, id, forward=model.module)
    assert "after optimizer step 1," in text and "Last agreed: none" in text
    dist.destroy_process_group()


@on_ranks(3)
def test_a_drift_in_the_last_step_is_reported_at_the_end(rank, join):
    reports = start(join)
    model = models.ddp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1 + 0.1 * (rank == 1))
    models.step(model, optimizer)
    with pytest.raises(dist.DivergenceError):
        dist.destroy_process_group()
    assert [report["suspects"] for report in reports] == [[1]] and not dist.is_initialized()


def ignored_parameters(rank):
    network = models.network()
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        network, ["0.bias"]
    )
    model = nn.parallel.DistributedDataParallel(network)
    for _ in range(3):
        models.step(model, torch.optim.SGD(model.parameters(), 0.1))


def uneven_inputs(rank):
    model = models.ddp()
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(2):
        with model.join():
            for _ in range(2 + 2 * (rank == epoch)):
                models.step(model, optimizer)


def local_steps_under_no_sync(rank):
    model = models.ddp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for number in range(6):
        with model.no_sync() if number == 2 else contextlib.nullcontext():
            models.step(model, optimizer)


def zero(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = models.ddp()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    for _ in range(3):
        models.step(model, optimizer)


def post_local_sgd(rank):
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as hooks
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    model = models.ddp()
    state = hooks.PostLocalSGDState(None, None, 2, post_local_gradient_allreduce=False)
    model.register_comm_hook(state, hooks.post_localSGD_hook)
    inner = torch.optim.SGD(model.parameters(), 0.1)
    optimizer = PostLocalSGDOptimizer(inner, PeriodicModelAverager(3, 2))
    for _ in range(7):
        models.step(model, optimizer)


def several_optimizers(rank):
    model, private = models.ddp(), nn.Linear(4, 4)
    optimizers = [torch.optim.SGD(part.parameters(), 0.1) for part in model.module[::2]]
    for _ in range(3):
        models.step(model, optimizers[rank])
        optimizers[1 - rank].step()
        model.zero_grad()
        for _ in range(rank):
            models.step(private, torch.optim.SGD(private.parameters(), 0.1))


def a_scaler_that_skips(rank):
    model, scaler = models.ddp(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for number in range(4):
        optimizer.zero_grad()
        factor = float("inf") if (rank, number) == (1, 1) else rank + 1
        scaler.scale(model(torch.randn(2, 4) + rank)[0, 0] * factor).backward()
        scaler.step(optimizer)
        scaler.update()


@pytest.mark.parametrize(
    "program",
    [
        ignored_parameters,
        uneven_inputs,
        local_steps_under_no_sync,
        zero,
        post_local_sgd,
        several_optimizers,
        a_scaler_that_skips,
    ],
)
@on_ranks(2)
def test_what_differs_on_purpose_or_for_a_moment(rank, join, program):
    reports, lines = start(join), record_log()
    program(rank)
    dist.barrier()
    dist.destroy_process_group()
    assert not reports and not lines


@on_ranks(2)
def test_it_adds_no_collective_and_ends_with_the_checks(join):
    from torch.optim.optimizer import _global_optimizer_post_hooks as hooks

    start(join, every=0)
    model = models.ddp()
    optimizer, counts = torch.optim.SGD(model.parameters(), 0.1), []
    assert not hooks
    for every in (0, 0, 0, 1, 1):
        dist.configure(replicas_every=every)
        models.step(model, optimizer)
        counts.append(calls_made())
    assert [counts[-1] - count for count in counts[1:]] == [3, 2, 1, 0] and hooks
    dist.destroy_process_group()
    assert not hooks


@pytest.mark.parametrize("value", [-1, 1.5, True, "often"])
def test_a_bad_setting(value):
    with pytest.raises(ValueError, match="whole number of steps"):
        dist.configure(replicas_every=value)


@on_ranks(2)
def test_the_search_for_a_model_disturbs_no_other_thread(join):
    """Python cannot finish a tuple that something refers to, as a list of all objects does."""
    start(join)
    model, is_over = models.ddp(), threading.Event()
    sys.setswitchinterval(1e-4)

    def build_tuples():
        while not is_over.is_set():
            tuple([] for _ in range(1000))

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        building, _clutter = pool.submit(build_tuples), [[] for _ in range(100_000)]
        for _ in range(10):  # Each new optimizer starts a search.
            models.step(model, torch.optim.SGD(model.parameters(), 0.01))
        is_over.set()
    assert building.exception() is None
