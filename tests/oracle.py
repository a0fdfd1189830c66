"""Random calls against an oracle that one process computes from every rank's values.

All ranks draw the same case from its seed, and each draws its own layouts.
"""

import functools
import random
import time
import warnings

import pytest
import torch
import torch.distributed as torch_dist

import safecoll as dist
from tests.ranks import subgroup
from tests.views import WRITABLE_LAYOUTS, View

CASES = 120
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e5m2]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
INTEGERS += [torch.uint16, torch.uint32, torch.uint64]
COMPLEX = [torch.complex64, torch.complex128]
DTYPES = [*FLOATS, *INTEGERS, *COMPLEX, torch.bool, *[torch.float32] * 3]
SHAPES = [(), (1,), (5,), (0,), (2, 0), (3, 2), (1, 4), (2, 3, 2), (2, 3, 2, 2)]
GROUPS = {1: [(0,)], 2: [(0, 1), (1,)], 3: [(0, 2), (1, 2)], 4: [(1, 2, 3), (1, 3), (2,)]}
FOLDS = {
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


def ops_for(dtype, on_nccl):
    if dtype in COMPLEX:
        return ["sum", "avg"]
    if dtype in FLOATS:
        return ["sum", "avg", "product", "min", "max"]
    undefined = {torch.bool: ["avg"], torch.uint64: ["avg", "min", "max"]}.get(dtype, [])
    if on_nccl:
        undefined += ["bxor"] if dtype is torch.bool else ["band", "bor", "bxor"]
    return [op for op in FOLDS if op not in undefined]


class Case:
    def __init__(self, seed, rank, size, device, on_nccl):
        self.device, self.on_nccl = device, on_nccl
        self.rng, self.own_rng = random.Random(seed), random.Random(f"{seed} on {rank}")
        groups = {members: subgroup(*members) for members in GROUPS[size]}
        members = self.rng.choice([None, None, *groups])
        self.group, self.members = groups.get(members), members or tuple(range(size))
        self.n = len(self.members)
        self.me = self.members.index(rank) if rank in self.members else None
        self.dtype, self.shape = self.rng.choice(DTYPES), self.rng.choice(SHAPES)
        self.op_name = self.rng.choice(ops_for(self.dtype, on_nccl))
        self.root = self.rng.randrange(self.n)
        enum = getattr(dist.ReduceOp, self.op_name.upper())
        self.op = self.own_rng.choice([enum, dist.ReduceOp(enum), self.op_name.title()])
        self.finish = self.own_rng.choice(["sync", "sync", "wait", "poll", "future"])
        self.all_safe = self.own_rng.random() < 0.3
        self.generator = torch.Generator().manual_seed(self.rng.getrandbits(32))
        self.inputs, self.outputs = [], []

    def values(self, shape=None):
        """Small floats, whose sums and products are exact; integers that overflow when narrow."""
        shape = self.shape if shape is None else shape
        low, high = (-3, 4) if self.dtype in FLOATS + COMPLEX else (-120, 120)
        if self.dtype is torch.bool:
            low, high = 0, 2
        drawn = torch.randint(low, high, (2, *shape), generator=self.generator)
        return (drawn[0] + 1j * drawn[1] if self.dtype in COMPLEX else drawn[0]).to(self.dtype)

    def per_rank(self, shape=None):
        return [self.values(shape) for _ in range(self.n)]

    def uneven_shapes(self):
        if self.rng.random() < 0.5:
            return [self.shape] * self.n
        return [(self.rng.randrange(4), *self.shape) for _ in range(self.n)]

    def reduced(self, tensors):
        wide = torch.int64 if self.dtype not in FLOATS + COMPLEX else torch.float64
        wide = torch.cdouble if self.dtype in COMPLEX else wide
        total = functools.reduce(FOLDS[self.op_name], [tensor.to(wide) for tensor in tensors])
        if self.op_name == "avg":
            total = total.div(self.n, rounding_mode="trunc" if wide is torch.int64 else None)
        return total.to(self.dtype)

    def _view(self, values):
        layouts = ("plain", "offset") if self.all_safe else WRITABLE_LAYOUTS
        return View(values, self.own_rng.choice(layouts), self.own_rng, self.device)

    def read(self, values):
        self.inputs.append(self._view(values))
        return self.inputs[-1].tensor

    def written(self, expected, start=None):
        """A destination that must end up holding `expected`."""
        view = self._view(torch.ones(expected.shape).to(self.dtype) if start is None else start)
        self.outputs.append((view, expected))
        return view.tensor

    def peer(self, name, index=None):
        index = self.root if index is None else index
        by_group_rank = self.own_rng.random() < 0.5
        return {f"group_{name}": index} if by_group_rank else {name: self.members[index]}

    def call(self, function, *args, **kwargs):
        handle = function(*args, group=self.group, async_op=self.finish != "sync", **kwargs)
        if self.finish == "sync":
            assert handle is None
        elif function.__name__.endswith("_coalesced"):
            handle.wait()
        else:
            self.complete(handle)

    def complete(self, handle):
        assert isinstance(handle, torch_dist.Work)
        if self.finish == "future":
            handle.get_future().wait()
        elif self.finish == "poll":
            while not handle.is_completed():
                time.sleep(0.0002)
        else:
            assert handle.wait() is True

    def check(self):
        for view in self.inputs:
            view.assert_untouched()
        for view, expected in self.outputs:
            # NCCL rounds each rank's share of a mean, so a mean of zero need not be exact.
            view.assert_holds(expected, self.op_name != "avg", self.on_nccl and self.n == 3)


def all_reduce(c):
    given = c.per_rank()
    c.call(dist.all_reduce, c.written(c.reduced(given), given[c.me]), c.op)


def all_reduce_out(c):
    given = c.per_rank()
    c.call(dist.all_reduce, c.read(given[c.me]), c.op, out=c.written(c.reduced(given)))


def all_reduce_coalesced(c):
    batches = [c.per_rank(c.rng.choice(SHAPES)) for _ in range(3)]
    tensors = [c.written(c.reduced(given), given[c.me]) for given in batches]
    c.call(dist.all_reduce_coalesced, tensors, c.op)


def reduce(c):
    given = c.per_rank()
    tensor = c.written(c.reduced(given), given[c.me]) if c.me == c.root else c.read(given[c.me])
    c.call(dist.reduce, tensor, op=c.op, **c.peer("dst"))


def broadcast(c):
    c.call(dist.broadcast, (c.read if c.me == c.root else c.written)(c.values()), **c.peer("src"))


def all_gather(c):
    given = [c.values(shape) for shape in c.uneven_shapes()]
    c.call(dist.all_gather, [c.written(values) for values in given], c.read(given[c.me]))


def _joined(c, parts):
    """The parts as one tensor: stacked, concatenated or flat."""
    stacked = torch.empty((c.n, *c.shape), dtype=c.dtype)
    for index, part in enumerate(parts):
        stacked[index].copy_(part)
    forms = [stacked, stacked.flatten(), *[stacked.flatten(0, min(1, len(c.shape)))] * 2]
    return c.own_rng.choice(forms)


def all_gather_into_tensor(c):
    given = c.per_rank()
    function = getattr(dist, c.rng.choice(["all_gather_single", ""]), dist.all_gather_into_tensor)
    c.call(function, c.written(_joined(c, given)), c.read(given[c.me]))


def all_gather_coalesced(c):
    batches = [c.per_rank(c.rng.choice(SHAPES)) for _ in range(2)]
    outputs = [[c.written(given[rank]) for given in batches] for rank in range(c.n)]
    c.call(dist.all_gather_coalesced, outputs, [c.read(given[c.me]) for given in batches])


def gather(c):
    given = c.per_rank()
    outputs = [c.written(values) for values in given] if c.me == c.root else None
    c.call(dist.gather, c.read(given[c.me]), outputs, **c.peer("dst"))


def gather_single(c):
    given = c.per_rank()
    output = c.written(_joined(c, given)) if c.me == c.root else None
    function = c.rng.choice([dist.gather_single, dist.gather_into_tensor])
    c.call(function, c.read(given[c.me]), output, **c.peer("dst"))


def scatter(c):
    given = c.per_rank()
    inputs = [c.read(values) for values in given] if c.me == c.root else None
    c.call(dist.scatter, c.written(given[c.me]), inputs, **c.peer("src"))


def reduce_scatter(c):
    by_owner = [c.per_rank(shape) for shape in c.uneven_shapes()]
    inputs = [c.read(given[c.me]) for given in by_owner]
    c.call(dist.reduce_scatter, c.written(c.reduced(by_owner[c.me])), inputs, c.op)


def reduce_scatter_tensor(c):
    by_owner = [c.per_rank() for _ in range(c.n)]
    whole = c.read(_joined(c, [given[c.me] for given in by_owner]))
    name = c.rng.choice(["reduce_scatter_single", ""])
    function = getattr(dist, name, dist.reduce_scatter_tensor)
    c.call(function, c.written(c.reduced(by_owner[c.me])), whole, c.op)


def all_to_all(c):
    sent = [[c.values(shape) for shape in c.uneven_shapes()] for _ in range(c.n)]
    outputs = [c.written(row[c.me]) for row in sent]
    c.call(dist.all_to_all, outputs, [c.read(values) for values in sent[c.me]])


def all_to_all_single(c):
    even = c.rng.random() < 0.5
    rows = [[2 if even else c.rng.randrange(3) for _ in range(c.n)] for _ in range(c.n)]
    wholes = [c.values((sum(splits), *c.shape)) for splits in rows]
    received = [splits[c.me] for splits in rows]
    expected = torch.empty((sum(received), *c.shape), dtype=c.dtype)
    for part, whole, splits in zip(expected.split(received), wholes, rows, strict=True):
        part.copy_(whole.split(splits)[c.me])
    splits = () if even else (received, rows[c.me])
    c.call(dist.all_to_all_single, c.written(expected), c.read(wholes[c.me]), *splits)


def send_and_recv(c):
    values, receiver, tag = c.values(), (c.root + 1) % c.n, c.rng.randrange(5)
    if c.n == 1:
        with pytest.raises(ValueError, match="this rank itself"):
            dist.send(c.read(values), group=c.group, **c.peer("dst"))
    elif c.me == c.root:
        arguments = {"group": c.group, "tag": tag, **c.peer("dst", receiver)}
        if c.finish == "sync":
            assert dist.send(c.read(values), **arguments) is None
        else:
            c.complete(dist.isend(c.read(values), **arguments))
    elif c.me == receiver:
        sources = [c.peer("src")] if c.on_nccl else [c.peer("src"), {}]  # NCCL needs it named.
        arguments = {"group": c.group, "tag": tag, **c.own_rng.choice(sources)}
        if c.finish == "sync":
            assert dist.recv(c.written(values), **arguments) == c.members[c.root]
        else:
            c.complete(dist.irecv(c.written(values), **arguments))
    dist.barrier(c.group)  # A receive from any rank must not take the next case's message.


def batch_isend_irecv(c):
    given, after, before = c.per_rank(), (c.me + 1) % c.n, (c.me - 1) % c.n
    if c.n > 1:
        module = c.own_rng.choice([dist, torch_dist])
        sending = dist.P2POp(
            module.isend, c.read(given[c.me]), group=c.group, **c.peer("peer", after)
        )
        receiving = module.P2POp(module.irecv, c.written(given[before]), c.members[before], c.group)
        for handle in dist.batch_isend_irecv([sending, receiving]):
            c.complete(handle)


CALLS = [
    *(all_reduce, all_reduce_out, all_reduce_coalesced, reduce, broadcast, scatter, gather),
    *(all_gather, all_gather_into_tensor, all_gather_coalesced),
    *(reduce_scatter, reduce_scatter_tensor, all_to_all, all_to_all_single),
    *(send_and_recv, batch_isend_irecv),
    *([gather_single] if hasattr(torch_dist, "gather_single") else []),
]


# Those that have a direct path to NCCL.
DIRECT_CALLS = [
    *(all_reduce, all_reduce_out, reduce, broadcast, gather),
    *(all_gather, all_gather_into_tensor, reduce_scatter_tensor),
]


def each_of(calls):
    return pytest.mark.parametrize("call", calls, ids=lambda call: call.__name__)


def assert_matches(call, rank, size, device="cpu", on_nccl=False):
    for number in range(CASES):
        assert_case_matches(call, f"{call.__name__} {size} {number}", rank, size, device, on_nccl)


def assert_case_matches(call, seed, rank, size, device="cpu", on_nccl=False):
    case = Case(seed, rank, size, device, on_nccl)
    if case.me is None:
        return
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(AVG of an integer|will be deprecated)")
            call(case)
        case.check()
    except Exception as error:
        layouts = [view.layout for view in case.inputs + [v for v, _ in case.outputs]]
        drawn = case.dtype, case.shape, case.op_name, case.members, case.finish, layouts
        raise AssertionError(f"seed {seed!r}: {drawn}") from error
