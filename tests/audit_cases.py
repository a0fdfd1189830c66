"""Random calls, each made once on plain torch and once under the audit."""

import contextlib
import random
import warnings
from unittest import mock

import torch
import torch.distributed as torch_dist

import safecoll
from safecoll._core.collectives.call import Call
from safecoll._diagnostics.audit import rules
from tests.views import View

CALLS = [
    *("all_reduce", "all_reduce_coalesced", "reduce", "broadcast", "gather", "scatter", "send"),
    *("all_gather", "all_gather_into_tensor", "reduce_scatter", "reduce_scatter_tensor"),
    *("all_to_all", "all_to_all_single"),
]
LAYOUTS = ["stepped", "permuted", "channels_last", "neg", "conj"]
DTYPES = [torch.float32, torch.complex64, torch.int16, torch.int32, torch.bfloat16, torch.bool]
SHAPE = 2, 3, 4, 5


class Case:
    """Two ranks, of which 0 is the root. One thing is odd: a layout, a dtype, an op or a shape."""

    def __init__(self, seed, device):
        rng = random.Random(seed)
        self.seed, self.device, self.call = seed, device, CALLS[seed % len(CALLS)]
        self.odd = rng.randrange(2), rng.choice(["input", "output"])
        self.layout, self.dtype, self.op, self.is_stacked = "plain", torch.float32, "SUM", False
        if rng.random() < 0.7:
            self.layout = rng.choice(LAYOUTS)
            self.dtype = torch.complex64 if self.layout == "conj" else self.dtype
        else:
            self.dtype = rng.choice(DTYPES)
            if self.dtype in (torch.float32, torch.int32):
                self.op = rng.choice(["AVG", "MAX"])
                self.is_stacked = self.call == "all_gather_into_tensor"

    def __repr__(self):
        return f"{self.seed} {self.call} {self.odd} {self.layout} {self.dtype} {self.op}"

    def values(self):
        drawn = torch.randint(1, 50, (2, *SHAPE), generator=self.generator) * 2
        if self.dtype is torch.bool:
            return drawn[0] > 50
        return (drawn[0] + 1j * drawn[1] if self.dtype.is_complex else drawn[0]).to(self.dtype)

    def reduced(self, one, other):
        if self.op == "MAX":
            return torch.maximum(one, other)
        return ((one + other) / 2).to(self.dtype) if self.op == "AVG" else one + other

    def view(self, values, role):
        layout = self.layout if self.odd == (self.rank, role) else "plain"
        rng = random.Random(self.seed)
        while True:
            view = View(values, layout, rng, self.device)
            if view.tensor.is_contiguous() == (layout in ("plain", "neg", "conj")):
                return view

    def read(self, values):
        self.inputs.append(self.view(values, "input"))
        return self.inputs[-1].tensor

    def written(self, expected, start=None):
        view = self.view(torch.zeros_like(expected) if start is None else start, "output")
        self.outputs.append((view, expected))
        return view.tensor

    def make(self, dist, rank, group, async_op=False):
        self.generator = torch.Generator().manual_seed(self.seed)
        self.rank, self.inputs, self.outputs = rank, [], []
        read, written, reduced = self.read, self.written, self.reduced
        op = getattr(dist.ReduceOp, self.op)
        own = [self.values(), self.values()]
        parts = [[self.values(), self.values()] for _ in range(2)]
        mine = parts[0][rank], parts[1][rank]
        join = torch.stack if self.is_stacked else torch.cat
        arguments = {
            "all_reduce": lambda: (written(reduced(*own), own[rank]), op),
            "all_reduce_coalesced": lambda: ([written(reduced(*own), own[rank])], op),
            "reduce": lambda: (read(own[1]) if rank else written(reduced(*own), own[0]), 0, op),
            "broadcast": lambda: ((written if rank else read)(own[0]), 0),
            "gather": lambda: (read(own[rank]), None if rank else [*map(written, own)], 0),
            "scatter": lambda: (written(own[rank]), None if rank else [*map(read, own)], 0),
            "send": lambda: ((written if rank else read)(own[0]), 1 - rank),
            "all_gather": lambda: ([*map(written, own)], read(own[rank])),
            "all_gather_into_tensor": lambda: (written(join(own)), read(own[rank])),
            "reduce_scatter": lambda: (written(reduced(*mine)), [*map(read, parts[rank])], op),
            "reduce_scatter_tensor": lambda: (written(reduced(*mine)), read(join(parts[rank])), op),
            "all_to_all": lambda: ([*map(written, mine)], [*map(read, parts[rank])]),
            "all_to_all_single": lambda: (written(join(mine)), read(join(parts[rank]))),
        }[self.call]()
        name, options = self.call, {"async_op": async_op}
        if name == "send":
            name, options = "i" * async_op + ("recv" if rank else "send"), {}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return getattr(dist, name)(*arguments, group=group, **options)

    def outcome(self):
        for outcome, check in (
            (rules.WRONG, lambda: [view.assert_holds(expected) for view, expected in self.outputs]),
            (rules.CHANGES, lambda: [view.assert_untouched() for view in self.inputs]),
        ):
            try:
                check()
            except AssertionError:
                return outcome
        return None


def claims_of_the_audit(case, rank):
    claims = []

    def inspector(call, description):
        claims.append(rules.hazard_of(call, description))

    with mock.patch.object(Call, "inspector", inspector):
        case.make(safecoll, rank, None)
    assert (len(claims), case.outcome()) == (1, None), (case, claims, case.outcome())
    return claims[0] and claims[0].outcome


def disagreements(seeds, rank, device, dry_run=None):
    """A rank must not wait for a peer that has refused its call.

    So each call is first made in `dry_run`, a block in which nothing is sent, or else as async.
    """
    safecoll.configure(checks="off", audit=True, nccl="torch")
    sides = torch_dist.new_group(backend="gloo")

    def on_either_rank(outcome):
        torch_dist.all_gather_object(both := [None, None], outcome, sides)
        return set(both) - {None}

    def is_refused(attempt):
        with contextlib.suppress(RuntimeError, TypeError, ValueError):
            attempt()
            return None
        return True

    def on_plain_torch(case):
        if dry_run:
            with dry_run():
                is_mine = is_refused(lambda: case.make(torch_dist, rank, None))
            if on_either_rank(is_mine):
                return {rules.RAISES}
            case.make(torch_dist, rank, None)
        elif on_either_rank(
            is_refused(lambda: works.append(case.make(torch_dist, rank, groups[-1], True)))
        ) or on_either_rank(is_refused(works[-1].wait)):
            groups.append(torch_dist.new_group())  # The old one may hold half of a call.
            return {rules.RAISES}
        return on_either_rank(case.outcome())

    groups, works, found = [None], [], []
    if not dry_run:
        groups.append(torch_dist.new_group())
    for case in (Case(seed, device) for seed in seeds):
        claimed = on_either_rank(claims_of_the_audit(case, rank))
        plain = on_plain_torch(case)
        if not agree(claimed, plain):
            found.append(f"{case}: claimed {claimed}, but found {plain}")
    return found


def agree(claimed, plain):
    if rules.RAISES in claimed | plain:
        return rules.RAISES in claimed & plain
    if rules.WRONG in claimed:
        return rules.WRONG in plain
    return bool(claimed) if plain else claimed <= {rules.MAY_BE_WRONG}
