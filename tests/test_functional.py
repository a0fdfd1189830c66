"""The out-of-place collectives, against values and gradients computed in one process."""

import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import math
import random

import numpy
import pytest
import torch
from torch import ones, tensor
from torch.profiler import ProfilerActivity
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import safecoll as dist
from safecoll import functional
from safecoll._checks import session
from tests.ranks import on_ranks, subgroup

Pair = collections.namedtuple("Pair", "first second")

# The arguments of a call, and its result on group rank `me` from the list of all ranks' inputs.
# `root` is the global rank of the group's last member.
ORACLES = {
    "sum": ("all_reduce", {}, lambda xs, me: sum(xs)),
    "mean": ("all_reduce", {"op": "mean"}, lambda xs, me: sum(xs) / len(xs)),
    "weighted": (
        "all_reduce",
        {"weight": "own"},
        lambda xs, me: sum(x * (r + 1) for r, x in enumerate(xs)) / sum(range(1, len(xs) + 1)),
    ),
    "stack": ("all_gather", {}, lambda xs, me: torch.stack(xs)),
    "gather": (
        "gather",
        {"dst": "root"},
        lambda xs, me: torch.stack(xs)[: len(xs) * (me == len(xs) - 1)],
    ),
    "cat": ("all_gather_cat", {"dim": -1}, lambda xs, me: torch.cat(xs, -1)),
    "gather_cat": (
        "gather_cat",
        {"dst": "root", "dim": 1},
        lambda xs, me: torch.cat(xs, 1)[:, : None if me == len(xs) - 1 else 0],
    ),
    "broadcast": ("broadcast", {"src": "root"}, lambda xs, me: xs[-1] + 0 * sum(xs)),
    "scatter_sum": ("reduce_scatter", {}, lambda xs, me: sum(xs).chunk(len(xs))[me]),
    "scatter_mean": (
        "reduce_scatter",
        {"op": "avg"},
        lambda xs, me: sum(xs).chunk(len(xs))[me] / len(xs),
    ),
}


def inputs_for(case, count, seed, even=False):
    generator, rng = torch.Generator().manual_seed(seed), random.Random(seed)
    widths = [rng.randrange(3) if case.endswith("cat") and not even else 2 for _ in range(count)]
    draws = [torch.randn(w, 2 * count, generator=generator, dtype=torch.float64) for w in widths]
    return [values.t().requires_grad_() for values in draws]


def bound(case, members, me, group):
    name, arguments, _ = ORACLES[case]
    given = {key: {"root": members[-1], "own": me + 1}.get(v, v) for key, v in arguments.items()}
    function = getattr(functional, name)
    return lambda data: function(data, **given, group=group)


def loss_of(result, rank):
    return (result.square() * (rank + 1)).sum()


def assert_matches(case, call, everyone, me, nested):
    oracle = ORACLES[case][2]
    expected = [oracle(everyone, rank) for rank in range(len(everyone))]
    total = sum(loss_of(result, rank) for rank, result in enumerate(expected))
    [gradient] = torch.autograd.grad(total, everyone[me])
    own = everyone[me].detach().clone().requires_grad_()
    if nested:
        entries = [("x", Pair(own, [own.detach()])), ("narrow", own.detach().float())]
        results = call(dict(entries[:: 1 if me % 2 else -1]))
        assert list(results) == [key for key, _ in entries[:: 1 if me % 2 else -1]]
        result, [twin] = results["x"]
        assert type(results["x"]) is Pair and not twin.requires_grad
        assert_close((twin, results["narrow"]), (expected[me], expected[me].float()))
    else:
        result = call(own)
    assert_close(result, expected[me])
    loss_of(result, me).backward()
    assert_close(own.grad, gradient)
    result.detach().fill_(7)
    assert own.equal(everyone[me])


@pytest.mark.parametrize("case", ORACLES)
@on_ranks(1, 2, 3)
def test_values_and_gradients(rank, size, case):
    teams = [(tuple(range(size)), None), *([((0, 2), subgroup(0, 2))] if size == 3 else [])]
    for seed, (members, group) in enumerate(teams * 6):
        if rank in members:
            me = members.index(rank)
            everyone = inputs_for(case, len(members), seed)
            assert_matches(case, bound(case, members, me, group), everyone, me, nested=seed % 4 > 1)


@pytest.mark.parametrize("case", ORACLES)
@on_ranks(1)
def test_without_a_group_the_world_has_one_rank(join, case):
    for nested in (False, True):
        assert_matches(case, bound(case, [0], 0, None), inputs_for(case, 1, 0, True), 0, nested)


@pytest.mark.slow
@on_ranks(2, timeout=200)
def test_even_calls_compile_whole_and_meet_an_eager_rank(rank, join):
    join()
    for case in ORACLES:
        torch._dynamo.reset()
        call = bound(case, [0, 1], rank, dist.group.WORLD if case == "broadcast" else None)
        backend = "inductor" if case == "cat" else "aot_eager"
        call = torch.compile(call, fullgraph=True, backend=backend) if rank else call
        assert_matches(case, call, inputs_for(case, 2, 0, True), rank, nested=False)
    compiled = torch.compile(functional.all_gather_cat, backend="aot_eager")
    assert compiled(ones(rank), return_lengths=True)[1] == [0, 1]
    with pytest.raises(RuntimeError, match="compiled code needs equal ones"):
        compiled(ones(rank + 2))


@on_ranks(2)
def test_numbers_and_integer_means(rank):
    data = {
        "step": rank + 1,
        "loss": 0.5 if rank else 0,
        "hits": tensor([rank + 1]),
        "ok": bool(rank),
    }
    assert tree_map(torch.Tensor.tolist, functional.all_reduce(data, "mean")) == {
        "step": 1.5,
        "loss": 0.25,
        "hits": [1.5],
        "ok": 0.5,
    }
    assert functional.all_reduce(tensor(100, dtype=torch.int8), "mean").dtype is torch.float32
    assert functional.all_reduce(2**53 + rank).item() == 2**54 + 1
    assert (
        functional.all_gather_cat(rank).tolist() == functional.all_gather(rank).tolist() == [0, 1]
    )
    assert functional.all_reduce({"none": {}}) == {"none": {}}


@on_ranks(2)
def test_a_rank_with_no_weight_contributes_nothing(rank):
    value = tensor([60000.0 if rank else math.nan], dtype=torch.float16, requires_grad=True)
    mean = functional.all_reduce(value, "mean", weight=tensor(1000 * rank))
    mean.backward()
    assert (mean.item(), mean.dtype, value.grad.item()) == (60000, torch.float16, 2 * rank)


@on_ranks(3)
def test_an_empty_rank_needs_no_shape_dtype_or_gradient(rank):
    own = tensor([]) if rank == 1 else ones(2, rank + 1, dtype=torch.float64, requires_grad=True)
    joined, lengths = functional.all_gather_cat(own, dim=1, return_lengths=True)
    joined.sum().backward()
    assert (joined.shape, joined.dtype, lengths) == ((2, 4), torch.float64, [1, 0, 3])
    assert rank == 1 or (own.grad == 3).all()
    many, lengths = functional.all_gather_cat(
        [ones(rank) * n for n in range(40)], return_lengths=True
    )
    assert lengths == [[0, 1, 2]] * 40 and many[39].tolist() == [39] * 3


@pytest.mark.parametrize("checks", ["off", "on", "strict"])
@on_ranks(3)
def test_data_that_differs_is_named_on_every_rank(rank, join, checks):
    dist.configure(checks=checks)
    join()
    for data, words in (
        (
            {"loss": 1, "acc" if rank else "f1": 2},
            r"rank 0 +also has \['f1'\].*\n.*1-2 +also has \['acc'\]",
        ),
        ({"loss": 1} if rank else {}, r"ranks 1-2 +also has \['loss'\]"),
        ([ones(1 + (rank == 2))], r"data\[0\] of all_reduce.*\n +rank 2 +float32\[2\] +test_func"),
    ):
        with pytest.raises(dist.MismatchError, match=words) as caught:
            functional.all_reduce(data)
        assert sorted(caught.value.calls) == [0, 1, 2]
    assert functional.all_reduce(1) == 3


@on_ranks(2)
def test_bad_arguments_are_refused_before_anything_is_sent(rank):
    for error, words, call in (
        (ValueError, "op is 'median'", lambda: functional.all_reduce(1, "median")),
        (TypeError, r"data\['name'\] is of type str", lambda: functional.all_gather({"name": "x"})),
        (TypeError, "BAND on torch.float64", lambda: functional.all_reduce([1, 0.5], "band")),
        (ValueError, "weight gives a mean", lambda: functional.all_reduce(1, "sum", weight=1)),
        (ValueError, "weight is -1", lambda: functional.all_reduce(1, weight=-1)),
        (ValueError, "weight has shape", lambda: functional.all_reduce(1, weight=ones(2))),
        (ValueError, "src is 2", lambda: functional.broadcast(1, 2)),
        (ValueError, "dim is 1", lambda: functional.all_gather_cat(ones(2), 1)),
        (ValueError, r"data\[0\] has shape \[3\]", lambda: functional.reduce_scatter([ones(3)])),
    ) * (rank == 0):
        with pytest.raises(error, match=words):
            call()
    assert functional.all_reduce(ones(1)) == 2


@on_ranks(2)
def test_an_op_without_a_gradient_says_so(rank):
    for reduce in (
        functional.all_reduce,
        torch.compile(functional.all_reduce, backend="aot_eager"),
    ):
        largest = reduce(ones(1, requires_grad=True) * rank, "max")
        assert largest == 1
        with pytest.raises(RuntimeError, match="no gradient for op MAX"):
            largest.backward()


@on_ranks(2)
def test_the_number_of_collectives(rank):
    scalars = {f"metric{n}": tensor(float(n)) for n in range(20)}
    for expected, call in (
        (1, lambda: functional.all_reduce(ones(2), weight=rank)),
        (2, lambda: functional.all_reduce(scalars, "mean")),
        (3, lambda: functional.all_reduce({**scalars, "count": 3}, "mean")),
        (2, lambda: functional.all_gather_cat(ones(rank, 2))),
    ):
        call_log = session.observer_of(dist.group.WORLD, "cpu").call_log
        before = call_log.count
        call()
        assert call_log.count - before == expected


@on_ranks(2)
def test_a_contrastive_loss_under_ddp_has_the_gradient_of_one_process(rank):
    def loss(queries, keys, first):
        targets = torch.arange(first, first + len(queries))
        return torch.nn.functional.cross_entropy(queries @ keys.t(), targets)

    torch.manual_seed(0)
    views, alone = torch.randn(2, 8, 4), torch.nn.Linear(4, 3)
    loss(*alone(views), 0).backward()
    expected = [parameter.grad.clone() for parameter in alone.parameters()]
    alone.zero_grad()
    queries, keys = (model := torch.nn.parallel.DistributedDataParallel(alone))(
        views.chunk(2, 1)[rank]
    )
    loss(queries, functional.all_gather_cat(keys), 4 * rank).backward()
    assert_close([parameter.grad for parameter in model.parameters()], expected)


class Alike(str):
    def __repr__(self):
        return "Alike"


@dataclasses.dataclass(frozen=True)
class Metric:
    name: str
    owner: int = dataclasses.field(compare=False)


class Split(enum.Enum):
    TRAIN, TEST = range(2)


@on_ranks(2)
def test_keys_match_as_they_do_in_python(rank):
    pairs = [  # Rank 0's key and rank 1's, which are equal.
        (Alike("a"), "a"),
        (Alike("b"), Alike("b")),
        (1, True),
        (2.0, fractions.Fraction(2)),
        (0.5, decimal.Decimal("0.5")),
        (numpy.int64(7), 7 + 0j),
        ("7", numpy.str_("7")),
        ((0, "x"), Pair(0.0, "x")),
        (frozenset([0, 8]), frozenset([8, 0])),
        (Metric("loss", 0), Metric("loss", 1)),
        *(
            (key, key)
            for key in (None, b"a", *Split, torch.float32, datetime.date(2020, 1, 1), int)
        ),
    ]
    data = dict([(pair[rank], 10.0 * n) for n, pair in enumerate(pairs)][:: 1 - 2 * rank])
    assert len(data) == len(pairs)
    for totals in (functional.all_reduce(data), functional.all_reduce([data])[0]):
        assert {key: total.item() / 2 for key, total in totals.items()} == data


class Opaque:
    def __repr__(self):
        return "Opaque"


@on_ranks(2)
def test_keys_that_cannot_be_matched_are_refused(rank):
    for keys, words in (
        ([object()], r"data\[<object>\] has a key that equals none"),
        ([("layer", ones(1))], "<Tensor>"),
        ([math.nan], "nan"),
        ([Opaque(), Opaque()], r"two keys of data print as \[Opaque\]"),
    ) * (rank == 0):
        with pytest.raises(TypeError, match=words):
            functional.all_gather(dict.fromkeys(keys, 1))
    with pytest.raises(dist.MismatchError, match=r"also has \['1'\]"):
        functional.all_reduce({"1" if rank else 1: 0})


def test_alone_any_key_will_do():
    assert functional.all_reduce({(key := object()): 3}) == {key: 3}


@pytest.mark.parametrize("call", ["all_reduce", "all_gather", "reduce_scatter", "all_gather_cat"])
@on_ranks(1)
def test_the_backward_pass_of_a_dict_takes_memory_in_proportion(join, call):
    def allocated(count):
        data = {key: ones(64, requires_grad=True) for key in range(count)}
        results = getattr(functional, call)(data)
        total = sum(value.mul_(2).sum() for value in results.values())
        with torch.profiler.profile(
            activities=[ProfilerActivity.CPU], profile_memory=True
        ) as profiler:
            total.backward()
        assert all((value.grad == 2).all() for value in data.values())
        return sum(max(event.self_cpu_memory_usage, 0) for event in profiler.events())

    assert allocated(100) < 15 * allocated(10)
