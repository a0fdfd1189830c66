"""The primitives while `torch.compile` traces them. Dynamo runs this symbolically."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from safecoll._core import compiling
from safecoll._torch.tracing import while_tracing
from safecoll.functional._eager import ADJOINTS, adjoint, no_gradient, result_like, run
from safecoll.functional._group_info import GroupInfo, info_of

_CALLS = {
    "all_reduce": "all_reduce",
    "all_gather": "all_gather_into_tensor",
    "reduce_scatter": "reduce_scatter_tensor",
}


def primitive(kind: str, tensor: Tensor, info: GroupInfo, op: str, root: int) -> Tensor:
    if info.is_alone():
        return tensor.reshape(result_like(kind, tensor, 1, True).shape).clone()
    name = compiling.name_of(info.group)
    plans = []
    is_tracked = tensor.requires_grad and torch.is_grad_enabled()
    if kind in _CALLS and (op in ("SUM", "AVG") or not is_tracked):
        kinds = [(kind, op), (ADJOINTS[kind], op if kind == "all_reduce" else "SUM")]
        plans = [
            while_tracing(
                compiling.plan_of, _CALLS[k], tensor, None if k == "all_gather" else o, name
            )
            for k, o in kinds[: 1 + is_tracked]
        ]
    call = kind, op, root, info.rank, info.size, name
    if plans and all([plan is not None for plan in plans]):  # noqa: C419
        result: Tensor = _functionally(compiling.in_order(tensor), call, plans)
        compiling.note_functional_call(result)
    else:
        result, token = _opaquely(tensor, compiling.next_token(), call)
        compiling.finish_opaque_call(token)
    return result


class _Functional(torch.autograd.Function):
    """A collective that is compiled as one of torch's functional collectives."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, call: Any, plans: Any) -> Tensor:
        ctx.call = call
        ctx.plan = plans[-1]
        kind, _, _, _, size, _ = call
        return _exchanged(kind, tensor, plans[0], size)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        kind, op, _, _, size, _ = ctx.call
        kind, gradient, _ = adjoint(kind, gradient, size, op)
        return _exchanged(kind, gradient, ctx.plan, size), None, None


def _exchanged(kind: str, tensor: Tensor, plan: Any, size: int) -> Tensor:
    sent = tensor if kind == "all_reduce" else tensor.reshape(-1)
    shape = result_like(kind, tensor, size, True).shape
    return compiling.exchange(_CALLS[kind], plan, sent).reshape(shape).clone()


class _Opaque(torch.autograd.Function):
    """A collective as an opaque operator, which makes the eager call."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, token: Tensor, call: Any) -> tuple[Tensor, Tensor]:
        result, token = _eagerly(tensor, token, *call)
        ctx.call = call
        ctx.save_for_backward(token)
        return result, token

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: object) -> tuple[Tensor | None, ...]:
        kind, op, root, rank, size, name = ctx.call
        if op in ("SUM", "AVG"):
            kind, gradient, op = adjoint(kind, gradient, size, op)
        else:  # The compiler traces a backward pass that may never run, so fail only if it does.
            kind, op = ADJOINTS[kind], kind + " " + op
        return (
            _eagerly(gradient, ctx.saved_tensors[0], kind, op, root, rank, size, name)[0],
            None,
            None,
        )


def _eagerly(
    tensor: Tensor, token: Tensor, kind: str, op: str, root: int, rank: int, size: int, name: str
) -> tuple[Tensor, Tensor]:
    result = result_like(kind, tensor, size, rank == root)
    given = {"result": result, "tensor": tensor, "kind": kind, "op": op, "root": root}
    results, token = compiling.opaque(_run_into, token, name, "result", given)
    return results[0], token


def _run_into(result: Tensor, tensor: Tensor, kind: str, op: str, root: int, group: Any) -> None:
    if " " in op:
        raise no_gradient(*op.split())
    result.copy_(run(kind, tensor, info_of(kind, group), op, root))


_functionally: Any = _Functional.apply
_opaquely: Any = _Opaque.apply
