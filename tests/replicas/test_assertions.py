"""`assert_same` and `assert_distinct`."""

import argparse
import dataclasses
import threading

import numpy
import pytest
import torch
from torch import nn, ones

import safecoll as dist
from safecoll._checks import session
from tests.ranks import on_ranks, subgroup
from tests.replicas import models

NEEDS_CPU_FSDP = pytest.mark.skipif(torch.__version__ < "2.8", reason="its FSDP2 needs a GPU")


def report_of(value, **options):
    with pytest.raises(dist.DivergenceError) as caught:
        dist.assert_same(value, **options)
    assert isinstance(caught.value, dist.MismatchError)
    assert caught.value.report["kind"] == "divergence"
    return " ".join(str(caught.value).split()), caught.value.report["suspects"]


def calls_made():
    return sum(
        e.count for e in session.current.registry.call_logs if not e.traits.has_optional_calls
    )


@on_ranks(3)
def test_values_that_are_the_same_take_one_collective(rank):
    matrix = torch.tensor([[1, float("nan")], [0.0, 4]])
    model = nn.BatchNorm1d(2)
    model(torch.randn(4, 2) + rank)
    optimizer = torch.optim.Adam(model.parameters())
    model.weight.grad = ones(2)
    optimizer.step()
    value = {
        "layouts": [matrix, matrix.t().contiguous().t(), matrix.to_sparse()][rank],
        "model": model,
        "optimizer": (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3)),
        "plain": [None, float("nan"), "é", b"x", {3, "a"}, torch.float16, numpy.arange(3), []],
        1 if rank else 1.0: argparse.Namespace(size=dataclasses.make_dataclass("Size", "n")(3)),
    }
    before = calls_made()
    dist.assert_same(dict(sorted(value.items(), key=str, reverse=bool(rank))))
    assert calls_made() == before + 1
    assert "['running_mean'] ranks 0-2" in report_of(model.state_dict())[0]


@pytest.mark.parametrize(
    ("usual", "odd", "words"),
    [
        (torch.tensor([1.0, 2]), torch.tensor([2.0, 1]), "x rank 1, by up to 1"),
        (torch.tensor(0.0), torch.tensor(-0.0), "x rank 1, by up to 0"),
        (ones(2), ones(2) * float("nan"), "x rank 1, with NaN"),
        (ones(2), ones(1, 2), "float32[1, 2] on rank 1, but float32[2] on ranks 0,2"),
        (ones(2), ones(2).view(torch.int32), "int32[2] on rank 1"),
        ({"lr": 0.1}, {"lr": 0.2}, "x['lr'] 0.2 on rank 1, but 0.1 on ranks 0,2"),
        ({"a": 1}, {"a": 1, "b": 2}, "x['b'] 2 on rank 1, but nothing on ranks 0,2"),
        ([ones(1), 0 * ones(1)], [0 * ones(1), ones(1)], "x[0] rank 1, by up to 1 x[1] rank 1"),
    ],
)
@on_ranks(3)
def test_a_difference_is_named_and_the_group_goes_on(rank, usual, odd, words):
    text, suspects = report_of(odd if rank == 1 else usual, name="x")
    assert words in text and suspects == [1] and "test_assertions.py" in text
    dist.assert_same(usual)


@on_ranks(3)
def test_a_large_model_takes_a_screen_with_the_largest_difference_first(rank):
    model = nn.ParameterList(torch.full((3,), float(n * (rank == 2))) for n in range(300))
    with pytest.raises(dist.DivergenceError) as caught:
        dist.assert_same(model)
    lines = str(caught.value).splitlines()
    assert len(lines) < 16 and lines[1].split() == ["299", "rank", "2,", "by", "up", "to", "299"]
    assert "299 of 300 differ" in lines[-2]


@on_ranks(3)
def test_what_cannot_be_compared_is_refused_on_every_rank(rank):
    loop = []
    loop.append(loop)
    for bad, words in [
        (threading.Lock(), "is of type lock"),
        (ones(1, device="meta"), "is a meta tensor"),
        (loop, "holds itself"),
        ({object(): 1}, "has a key that"),
    ]:
        for call in (dist.assert_same, dist.assert_distinct):
            with pytest.raises(TypeError, match=rf"on rank 2, value\['a'\]\[1\].* {words}"):
                call({"a": [ones(1), bad if rank == 2 else 0]})
    dist.assert_same(0)


@on_ranks(3)
def test_a_group(rank):
    group = subgroup(1, 2)
    dist.assert_same(bool(rank), group)
    if rank:
        assert report_of(rank, group=group)[1] == [1, 2]


def test_with_no_process_group():
    dist.assert_same(nn.Linear(1, 1))
    dist.assert_distinct(ones(1))
    with pytest.raises(TypeError, match="is of type object"):
        dist.assert_same([object()])


@on_ranks(3)
def test_distinct(rank):
    dist.assert_distinct({"labels": ones(2), "tokens": torch.arange(3).roll(rank)})
    with pytest.raises(
        dist.DivergenceError, match=r"(?s)same batch.*ranks 0,2\n.*Sampler"
    ) as caught:
        dist.assert_distinct([ones(2) * (rank % 2)])
    assert caught.value.report["suspects"] == [0, 2]


def assert_each_flipped_bit_is_named(model, names, culprits):
    dist.assert_same(model)
    for number, name in enumerate(names):
        for culprit in culprits:
            for _ in range(dist.get_rank() == culprit):
                models.flip_a_bit(model.get_parameter(name), number)
            text, suspects = report_of(model)
            assert f"{name} rank {culprit}, by up to" in text and suspects == [culprit]
            for _ in range(dist.get_rank() == culprit):
                models.flip_a_bit(model.get_parameter(name), number)


@on_ranks(3)
def test_ddp(size):
    model = models.ddp()
    models.step(model, torch.optim.Adam(model.parameters()))
    assert_each_flipped_bit_is_named(model, dict(model.named_parameters()), range(size))


@NEEDS_CPU_FSDP
@on_ranks(6, timeout=120)
def test_hsdp(size, join):
    join()
    model = models.hsdp()
    models.step(model, optimizer := torch.optim.Adam(model.parameters()))
    before = calls_made()
    dist.assert_same([model, optimizer])
    assert calls_made() == before + 2
    assert_each_flipped_bit_is_named(model, dict(model.named_parameters()), range(size))


@on_ranks(4)
def test_tensor_parallelism(size):
    model = models.tensor_parallel()
    models.step(model, torch.optim.SGD(model.parameters(), 0.1, foreach=False), seed=0)
    assert_each_flipped_bit_is_named(model, ["2.bias", "3.weight", "3.bias"], range(size))
