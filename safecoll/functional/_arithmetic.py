"""What an op, a dtype or a weight means for a reduction's input and its result."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from safecoll._core.buffers import reductions
from safecoll._torch.compiler import is_compiling
from safecoll.functional._group_info import GroupInfo
from safecoll.functional._primitives import primitive


def op_name(call: str, op: Any) -> str:
    if is_compiling():
        from safecoll._torch import tracing

        name = (tracing.op_name(op) or "").strip().upper()
        name = "AVG" if name == "MEAN" else name
    else:
        name = reductions.op_name(call, op)
    if name not in reductions.OP_NAMES:
        raise ValueError(f"{call}: op is {op!r}. Pass a plain op such as 'sum' or 'mean'.")
    return name


def check_dtype(call: str, dtype: Any, op: str) -> None:
    if dtype is None:
        return
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{call}: dtype is {dtype!r}. Pass one such as torch.float32.")
    if op == "AVG" and not (dtype.is_floating_point or dtype.is_complex):
        raise TypeError(
            f"{call}: dtype is {dtype}, which cannot hold a mean. Pass a floating-point dtype."
        )
    reductions.require_defined(call, op, dtype)


def for_op(tensor: Tensor, op: str) -> Tensor:
    if op == "AVG" and _is_exact(tensor):
        return tensor.double()
    return tensor


def as_result(result: Tensor, given: Tensor, op: str | None, is_number: bool) -> Tensor:
    """The mean of an integer tensor has the dtype that dividing it would give."""
    is_widened = op == "AVG" and _is_exact(given) and not is_number
    if is_widened:
        return result.to(torch.get_default_dtype())
    return result


def check_weight(weight: Any) -> None:
    if isinstance(weight, Tensor):
        if weight.numel() != 1:
            raise ValueError(f"all_reduce: weight has shape {list(weight.shape)}. Pass one number.")
    elif not isinstance(weight, (int, float)) and not hasattr(weight, "__float__"):
        raise TypeError(f"all_reduce: weight is of type {type(weight).__name__}. Pass a number.")
    elif not weight >= 0:
        raise ValueError(f"all_reduce: weight is {weight}. Pass a number that is 0 or more.")


def weighted_mean(tensor: Tensor, weight: float | Tensor, info: GroupInfo) -> Tensor:
    tensor = for_op(tensor, "AVG")
    wide = tensor if tensor.element_size() >= 4 else tensor.float()  # The sums must not overflow.
    if isinstance(weight, Tensor):
        own = weight
    else:
        own = wide.new_full((), weight)
    own = own.to(wide.device, wide.dtype).reshape(1)
    weighted = torch.where(own == 0, 0, wide.reshape(-1)) * own
    sums = primitive("all_reduce", torch.cat([weighted, own]), info)
    return (sums[:-1] / sums[-1]).reshape(tensor.shape).to(tensor.dtype)


def _is_exact(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())
