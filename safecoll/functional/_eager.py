"""Out-of-place collectives on one tensor, and the adjoint of each."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from safecoll._core.collectives.gather import all_gather_into_tensor, gather
from safecoll._core.collectives.reduce import all_reduce, reduce
from safecoll._core.collectives.reduce_scatter import reduce_scatter_tensor
from safecoll._core.collectives.scatter import broadcast, scatter
from safecoll.functional._group_info import GroupInfo, carrying_device

_PAIRS = {"all_gather": "reduce_scatter", "gather": "scatter", "broadcast": "reduce"}


ADJOINTS = {"all_reduce": "all_reduce", **_PAIRS, **{b: a for a, b in _PAIRS.items()}}


def result_like(kind: str, tensor: Tensor, size: int, is_root: bool) -> Tensor:
    shape = tuple(tensor.shape)
    if kind in ("all_gather", "gather"):
        shape = (size if is_root or kind == "all_gather" else 0, *shape)
    elif kind in ("reduce_scatter", "scatter"):
        shape = shape[1:]
    return tensor.new_empty(shape)


def run(kind: str, tensor: Tensor, info: GroupInfo, op: Any, root: int) -> Tensor:
    group = info.group
    is_root = info.rank == root
    home = tensor.device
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
        return ADJOINTS[kind], gradient / size, "SUM"
    return ADJOINTS[kind], gradient, op
