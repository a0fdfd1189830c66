"""The operator that stands for a primitive in a compiled graph, forward and backward."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from safecoll import _compat
from safecoll._backends.direct import through_torch
from safecoll._dropin.graph_op import order
from safecoll._functional import agreement, primitives
from safecoll._functional.team import Team


def traced(kind: str, tensor: Tensor, team: Team, op: str, root: int) -> Tensor:
    group = "" if team.group is None else team.group.group_name
    returned: list[Tensor] = _operator(tensor, order, kind, op, group, root, team.rank, team.size)
    order.copy_(returned[1])
    return returned[0]


@through_torch
def _run(
    tensor: Tensor, token: Tensor, kind: str, op: str, group: str, root: int, rank: int, size: int
) -> tuple[Tensor, Tensor]:
    team = Team(_compat.group_named(group) if group else None, rank, size)
    if kind == "agree":
        agreement.require_even(op, tensor, team)
        return tensor.new_empty(0), token.clone()
    if " " in op:
        raise primitives.no_gradient(*op.split())
    return primitives.run(kind, tensor, team, op, root), token.clone()


def _fake(
    tensor: Tensor, token: Tensor, kind: str, op: str, group: str, root: int, rank: int, size: int
) -> tuple[Tensor, Tensor]:
    if kind == "agree":
        return tensor.new_empty(0), torch.empty_like(token)
    return primitives.result_like(kind, tensor, size, rank == root), torch.empty_like(token)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.call = inputs[2:]
    ctx.save_for_backward(output[1])


def _backward(ctx: Any, gradient: Tensor, _: object) -> tuple[Tensor | None, ...]:
    kind, op, group, root, rank, size = ctx.call
    if op in ("SUM", "AVG"):
        kind, gradient, op = primitives.adjoint(kind, gradient, size, op)
    else:  # The compiler traces a backward pass that may never run, so fail only if it does.
        kind, op = {"reduce_scatter": "all_gather"}.get(kind, kind), f"{kind} {op}"
    return _operator(gradient, *ctx.saved_tensors, kind, op, group, root, rank, size)[0], *[
        None
    ] * 7


_library = torch.library.Library("safecoll", "FRAGMENT")
_library.define(
    "primitive(Tensor tensor, Tensor token, str kind, str op, str group, int root, int rank, "
    "int size) -> (Tensor, Tensor)"
)
_library.impl("primitive", _run, "CompositeExplicitAutograd")
torch.library.register_fake("safecoll::primitive", _fake, lib=_library)
torch.library.register_autograd(
    "safecoll::primitive", _backward, setup_context=_remember, lib=_library
)
_operator = _compat.operators("safecoll").primitive
