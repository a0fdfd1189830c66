"""Out-of-place collectives on one tensor, each with its adjoint for the backward pass."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from safecoll._core.collectives.gather import all_gather_into_tensor, gather
from safecoll._core.collectives.reduce import all_reduce, reduce
from safecoll._core.collectives.reduce_scatter import reduce_scatter_tensor
from safecoll._core.collectives.scatter import broadcast, scatter
from safecoll._torch.compiler import is_compiling, traced_whole_or_eager, while_tracing
from safecoll.functional._group_info import GroupInfo, carrying_device, info_of

_PAIRS = {"all_gather": "reduce_scatter", "gather": "scatter", "broadcast": "reduce"}
_ADJOINTS = {"all_reduce": "all_reduce", **_PAIRS, **{b: a for a, b in _PAIRS.items()}}


@traced_whole_or_eager
def primitive(kind: str, tensor: Tensor, info: GroupInfo, op: str = "SUM", root: int = 0) -> Tensor:
    """Gathers add a leading dimension for the ranks, and scatters remove it."""
    if is_compiling():
        return _traced(kind, tensor, info, op, root)
    if tensor.requires_grad and torch.is_grad_enabled():
        result: Tensor = _differentiably(tensor, kind, info, op, root)
        return result
    return run(kind, tensor, info, op, root)


def result_like(kind: str, tensor: Tensor, size: int, is_root: bool) -> Tensor:
    shape = tuple(tensor.shape)
    if kind in ("all_gather", "gather"):
        shape = (size if is_root or kind == "all_gather" else 0, *shape)
    elif kind in ("reduce_scatter", "scatter"):
        shape = shape[1:]
    return tensor.new_empty(shape)


def run(kind: str, tensor: Tensor, info: GroupInfo, op: str, root: int) -> Tensor:
    group, is_root, home = info.group, info.rank == root, tensor.device
    if info.is_alone():
        alone = result_like(kind, tensor, 1, True)
        return alone.copy_(tensor.detach().reshape(alone.shape))
    tensor = tensor.detach().to(carrying_device(group, home))
    result = result_like(kind, tensor, info.size, is_root)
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
    def forward(ctx: Any, tensor: Tensor, kind: str, info: GroupInfo, op: str, root: int) -> Tensor:
        ctx.call = kind, info, op, root
        return run(kind, tensor, info, op, root)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        kind, info, op, root = ctx.call
        kind, gradient, op = adjoint(kind, gradient, info.size, op)
        return primitive(kind, gradient, info, op, root), None, None, None, None


_differentiably: Any = _Differentiable.apply


# While compiling

_CALLS = {
    "all_reduce": "all_reduce",
    "all_gather": "all_gather_into_tensor",
    "reduce_scatter": "reduce_scatter_tensor",
}


def _traced(kind: str, tensor: Tensor, info: GroupInfo, op: str, root: int) -> Tensor:
    from safecoll._core import compiling

    if info.is_alone():
        return tensor.reshape(result_like(kind, tensor, 1, True).shape).clone()
    name, plans = compiling.name_of(info.group), []
    is_tracked = tensor.requires_grad and torch.is_grad_enabled()
    if kind in _CALLS and (op in ("SUM", "AVG") or not is_tracked):
        kinds = [(kind, op), (_ADJOINTS[kind], op if kind == "all_reduce" else "SUM")]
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
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, call: Any, plans: Any) -> Tensor:
        ctx.call, ctx.plan = call, plans[-1]
        return _exchanged(call[0], tensor, plans[0], call[4])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        kind, op, _, _, size, _ = ctx.call
        kind, gradient, _ = adjoint(kind, gradient, size, op)
        return _exchanged(kind, gradient, ctx.plan, size), None, None


def _exchanged(kind: str, tensor: Tensor, plan: Any, size: int) -> Tensor:
    from safecoll._core import compiling

    sent = tensor if kind == "all_reduce" else tensor.reshape(-1)
    shape = result_like(kind, tensor, size, True).shape
    return compiling.exchange(_CALLS[kind], plan, sent).reshape(shape).clone()


class _Opaque(torch.autograd.Function):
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
            kind, op = _ADJOINTS[kind], kind + " " + op
        return (
            _eagerly(gradient, ctx.saved_tensors[0], kind, op, root, rank, size, name)[0],
            None,
            None,
        )


def _eagerly(
    tensor: Tensor, token: Tensor, kind: str, op: str, root: int, rank: int, size: int, name: str
) -> tuple[Tensor, Tensor]:
    from safecoll._core import compiling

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
