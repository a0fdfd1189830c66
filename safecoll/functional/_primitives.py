"""Out-of-place collectives on one tensor, which autograd and `torch.compile` can follow."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from safecoll._torch.compiler import is_compiling, run_eagerly, traced_whole_or_eager
from safecoll.functional._eager import adjoint, run
from safecoll.functional._group_info import GroupInfo


@traced_whole_or_eager
def primitive(kind: str, tensor: Tensor, info: GroupInfo, op: str = "SUM", root: int = 0) -> Tensor:
    """Gathers add a leading dimension for the ranks, and scatters remove it."""
    if is_compiling():
        from safecoll._torch import tracing

        if not tracing.WORKS:
            return run_eagerly(primitive, kind, tensor, info, op, root)  # type: ignore[no-any-return]
        from safecoll.functional import _traced

        return _traced.primitive(kind, tensor, info, op, root)
    if tensor.requires_grad and torch.is_grad_enabled():
        result: Tensor = _differentiably(tensor, kind, info, op, root)
        return result
    return run(kind, tensor, info, op, root)


class _Differentiable(torch.autograd.Function):
    """A collective whose backward pass is the adjoint collective."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, kind: str, info: GroupInfo, op: str, root: int) -> Tensor:
        ctx.call = kind, info, op, root
        return run(kind, tensor, info, op, root)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        kind, info, op, root = ctx.call
        kind, gradient, op = adjoint(kind, gradient, info.size, op)
        return primitive(kind, gradient, info, op, root), None, None, None, None


_differentiably: Any = _Differentiable.apply
