"""Out-of-place collectives on one tensor, each with its adjoint for the backward pass."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from safecoll._compat import is_compiling
from safecoll._dropin.gather import all_gather_into_tensor, gather
from safecoll._dropin.reduce import all_reduce, reduce
from safecoll._dropin.reduce_scatter import reduce_scatter_tensor
from safecoll._dropin.scatter import broadcast, scatter
from safecoll._functional.team import Team, carrying_device

_PAIRS = {"all_gather": "reduce_scatter", "gather": "scatter", "broadcast": "reduce"}
_ADJOINTS = {"all_reduce": "all_reduce", **_PAIRS, **{b: a for a, b in _PAIRS.items()}}


def primitive(kind: str, tensor: Tensor, team: Team, op: str = "SUM", root: int = 0) -> Tensor:
    """Gathers add a leading dimension for the ranks, and scatters remove it."""
    if is_compiling():
        from safecoll._functional import graph_op

        return graph_op.traced(kind, tensor, team, op, root)
    if tensor.requires_grad and torch.is_grad_enabled():
        result: Tensor = _differentiably(tensor, kind, team, op, root)
        return result
    return run(kind, tensor, team, op, root)


def result_like(kind: str, tensor: Tensor, size: int, is_root: bool) -> Tensor:
    shape = tuple(tensor.shape)
    if kind in ("all_gather", "gather"):
        shape = (size if is_root or kind == "all_gather" else 0, *shape)
    elif kind in ("reduce_scatter", "scatter"):
        shape = shape[1:]
    return tensor.new_empty(shape)


def run(kind: str, tensor: Tensor, team: Team, op: str, root: int) -> Tensor:
    group, is_root, home = team.group, team.rank == root, tensor.device
    if group is None and not torch.distributed.is_initialized():
        alone = result_like(kind, tensor, 1, True)
        return alone.copy_(tensor.detach().reshape(alone.shape))
    tensor = tensor.detach().to(carrying_device(group, home))
    result = result_like(kind, tensor, team.size, is_root)
    if kind == "all_reduce":
        all_reduce(tensor, op, group, out=result)
    elif kind == "all_gather":
        all_gather_into_tensor(result.view(-1), tensor.reshape(-1), group)
    elif kind == "reduce_scatter":
        reduce_scatter_tensor(result.view(-1), tensor.reshape(-1), op, group)
    elif kind == "gather":
        gather(tensor, list(result) or None, group=group, group_dst=root)
    elif kind == "scatter":
        scatter(result, list(tensor) or None, group=group, group_src=root)
    elif kind == "broadcast":
        broadcast(result.copy_(tensor) if is_root else result, group=group, group_src=root)
    else:
        reduce(result.copy_(tensor) if is_root else tensor, group=group, group_dst=root)
        if not is_root:
            result.zero_()
    return result.to(home)


def no_gradient(kind: str, op: str) -> RuntimeError:
    return RuntimeError(
        f"safecoll.functional.{kind} has no gradient for op {op}; only sum and mean have one. "
        "Detach its input, or use all_gather and reduce the result with torch."
    )


def adjoint(kind: str, gradient: Tensor, size: int, op: str) -> tuple[str, Tensor, str]:
    """The kind, input and op of the primitive that carries a gradient back."""
    if op not in ("SUM", "AVG"):
        raise no_gradient(kind, op)
    if op == "AVG" and kind != "all_reduce":
        return _ADJOINTS[kind], gradient / size, "SUM"
    return _ADJOINTS[kind], gradient, op


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, kind: str, team: Team, op: str, root: int) -> Tensor:
        ctx.call = kind, team, op, root
        return run(kind, tensor, team, op, root)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        kind, team, op, root = ctx.call
        kind, gradient, op = adjoint(kind, gradient, team.size, op)
        return primitive(kind, gradient, team, op, root), None, None, None, None


_differentiably: Any = _Differentiable.apply
