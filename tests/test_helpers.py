"""Objects, dataclasses, padding, wider sums, routing, and turns within a group."""

import dataclasses
import random
import threading
import time

import pytest
import torch
from torch import ones

import safecoll as dist
from safecoll import functional
from tests.ranks import on_ranks, subgroup


class Fussy:
    """It unpickles on any rank but 2."""

    def __reduce__(self):
        return eval, ("1 / (__import__('torch').distributed.get_rank() - 2)",)


@on_ranks(3)
def test_objects(rank):
    own = {"name": "é" * rank, "tensor": torch.arange(rank)}
    gathered = functional.all_gather_object(own)
    assert [(each["name"], len(each["tensor"])) for each in gathered] == [
        ("", 0),
        ("é", 1),
        ("éé", 2),
    ]
    assert gathered[rank] is not own
    assert functional.gather_object(rank, 2) == ([0, 1, 2] if rank == 2 else [])
    assert functional.broadcast_object(None if rank == 1 else threading.Lock(), 1) is None
    group = subgroup(1, 2)
    if rank:
        assert functional.broadcast_object(rank, 2, group=group) == 2
        assert functional.gather_object(rank, group=group) == ([1, 2] if rank == 1 else [])


@on_ranks(3)
def test_an_object_that_does_not_travel_raises_everywhere(rank):
    for call in (
        functional.all_gather_object,
        functional.gather_object,
        lambda x: functional.broadcast_object(x, 1),
    ):
        with pytest.raises(TypeError, match=r"does not pickle on rank 1: .*lock"):
            call(threading.Lock() if rank == 1 else 0)
    with pytest.raises(TypeError, match="does not unpickle on rank 2: ZeroDivisionError"):
        functional.broadcast_object(Fussy())
    assert functional.all_gather_object(rank) == [0, 1, 2]


@dataclasses.dataclass(frozen=True)
class Metrics:
    loss: object
    extra: object = None

    def __post_init__(self):
        assert isinstance(self.loss, float)


@on_ranks(2)
def test_dataclasses_and_none(rank):
    given = [Metrics(1.0 + rank, {"inner": Metrics(2.0), "skipped": None}), None]
    summed, nothing = functional.all_reduce(given)
    assert type(summed) is Metrics and (summed.loss, summed.extra["inner"].loss) == (3, 4)
    assert nothing is summed.extra["skipped"] is summed.extra["inner"].extra is None
    assert given[0].loss == 1 + rank and functional.all_gather(None) is None
    assert functional.all_gather_cat(Metrics(1.0, ones(rank))).extra.tolist() == [1]
    with pytest.raises(dist.MismatchError, match=r"rank 1 +also has .extra"):
        functional.all_reduce(Metrics(1.0, 2 if rank else None))


@on_ranks(3)
def test_padding(rank):
    def own(r):
        return torch.arange(1.0, 1 + [2, 0, 1][r] * (r + 2) * 2).view([2, 0, 1][r], r + 2, 2)

    expected = torch.cat(
        [torch.nn.functional.pad(own(r), (0, 0, 0, 2 - r), value=-1) for r in range(3)]
    )
    given = own(rank).requires_grad_()
    joined, lengths = functional.all_gather_cat(
        {"x": given, "n": rank}, pad=-1, return_lengths=True
    )
    assert joined["x"].equal(expected) and lengths["x"] == [2, 0, 1]
    joined["x"].sum().backward()
    assert given.grad.equal(torch.full_like(given, 3))
    on_root = functional.gather_cat(own(rank).permute(1, 2, 0), 0, dim=-1, pad=-1)
    assert on_root.equal(expected.permute(1, 2, 0)) if rank == 0 else not on_root.numel()
    tokens = torch.full((1, rank), 2**60) if rank else torch.tensor([], dtype=torch.int64)
    assert functional.all_gather_cat(tokens, pad=2**60 + 1).tolist() == [
        [2**60, 2**60 + 1],
        [2**60] * 2,
    ]
    with pytest.raises(dist.MismatchError):
        functional.all_gather_cat(ones([2] * (2 + rank)), pad=0)
    with pytest.raises(ValueError, match="cannot hold"):
        functional.all_gather_cat(ones(1, 1 + rank, dtype=torch.uint8), pad=300)


@on_ranks(4)
def test_a_wider_dtype(rank):
    x = torch.full((4,), 1 if rank else 256, dtype=torch.bfloat16, requires_grad=True)
    total = functional.all_reduce(x, dtype=torch.float32)
    part = functional.reduce_scatter({"x": x}, dtype=torch.float32)["x"]
    assert (total.dtype, total.tolist(), part.tolist()) == (torch.float32, [259] * 4, [259])
    (total.sum() + part.sum()).backward()
    assert (x.grad.dtype, x.grad.tolist()) == (torch.bfloat16, [5] * 4)
    assert functional.all_reduce([torch.tensor(True)], dtype=torch.int64) == [4]
    mean = functional.all_reduce(torch.tensor(rank), "mean", dtype=torch.float64)
    assert (mean, mean.dtype) == (1.5, torch.float64)
    for bad in ({"dtype": "float32"}, {"op": "mean", "dtype": torch.int64}):
        with pytest.raises(TypeError, match="dtype is"):
            functional.all_reduce(x, **bad)


def assert_matches_one_process(rank, inputs, distributed, alone):
    """`inputs` has a list for each rank. The loss is the sum of all ranks' losses."""

    def loss(results, r):
        return sum(((r + 2) * (n + 1) * each**2).sum() for n, each in enumerate(results))

    own = [each.clone().requires_grad_() for each in inputs[rank]]
    everyones = [[each.clone().requires_grad_() for each in held] for held in inputs]
    results, expected = distributed(own), [alone(everyones, r) for r in range(len(inputs))]
    torch.testing.assert_close(results, expected[rank], rtol=0, atol=0)
    loss(results, rank).backward()
    sum(loss(each, r) for r, each in enumerate(expected)).backward()
    torch.testing.assert_close([each.grad for each in own], [e.grad for e in everyones[rank]])


@on_ranks(1, 2, 3)
def test_all_to_all_and_shift_match_one_process(rank, size):
    chance = random.Random(0)
    torch.manual_seed(0)
    for _ in range(10):
        parts = [
            [torch.randn(2, chance.randrange(4)).t() for _ in range(size)] for _ in range(size)
        ]
        assert_matches_one_process(
            rank, parts, functional.all_to_all, lambda x, r: [held[r] for held in x]
        )
        by, shape = chance.randint(-4, 4), chance.choice([(), (3,), (2, 2)])
        assert_matches_one_process(
            rank,
            [[torch.randn(shape), torch.randn(1)] for _ in range(size)],
            lambda own, by=by: [functional.shift(own[0], by), *functional.shift(own[1:], by)],
            lambda x, r, by=by: x[(r - by) % size],
        )


@on_ranks(3)
def test_bad_parts_fail_on_every_rank(rank):
    for bad in ([ones(1)], [ones(1, 2)] * 3, [ones(1).int()] * 3, [ones(1), None, ones(1)]):
        with pytest.raises(dist.MismatchError):
            functional.all_to_all(bad if rank == 1 else [ones(1)] * 3)
    with pytest.raises(ValueError, match="one tensor for each of the 3 ranks"):
        functional.all_to_all(ones(3))
    group = subgroup(0, 2)
    assert functional.get_rank(group) == [0, -1, 1][rank]
    if rank != 1:
        assert functional.shift(torch.tensor(rank), group=group) == 2 - rank


@on_ranks(3)
def test_main_first_within_a_group(rank, tmp_path):
    group = subgroup(1, 2)
    assert dist.is_main(group=group) == (rank == 1)
    if rank:
        with dist.main_first(group=group):
            assert (tmp_path / "cache").exists() == (rank == 2)
            time.sleep(0.1)
            (tmp_path / "cache").touch()
        with pytest.raises(KeyError, match=r"failed on rank 2|'x'"), dist.main_first(group=group):
            {"x": 1} if rank == 1 else {}["x"]


def test_with_no_process_group():
    x = ones(2, 3, requires_grad=True)
    assert functional.all_gather_object({1}) == functional.gather_object({1}) == [{1}]
    assert functional.broadcast_object("a") == "a"
    results = [
        *functional.all_to_all([x]),
        functional.shift(x),
        functional.all_gather_cat(x, pad=0),
    ]
    sum(each.mul_(2).sum() for each in results).backward()
    assert x.equal(ones(2, 3)) and x.grad.equal(6 * ones(2, 3))
    with pytest.raises(TypeError, match="does not pickle on rank 0"):
        functional.all_gather_object(threading.Lock())
