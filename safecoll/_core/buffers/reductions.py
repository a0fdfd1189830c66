"""What each reduce op means, and on which dtypes."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, TypeAlias

import torch

from safecoll._faults.errors import ArgumentTypeError, ArgumentValueError, DtypeError
from safecoll._torch import ReduceOp

OpName: TypeAlias = Literal["sum", "mean", "avg", "product", "min", "max", "band", "bor", "bxor"]
_Capitals: TypeAlias = Literal["SUM", "MEAN", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"]
Op: TypeAlias = ReduceOp | ReduceOp.RedOpType | OpName | _Capitals

BITWISE = ("BAND", "BOR", "BXOR")
OP_NAMES = ("SUM", "AVG", "PRODUCT", "MIN", "MAX", *BITWISE)
OPS: dict[str, Any] = {name: getattr(ReduceOp, name) for name in OP_NAMES}
_NAME_BY_WORD = {name.lower(): name for name in OP_NAMES} | {"mean": "AVG"}
SUM = OPS["SUM"]
_NAME_BY_ID = {id(op): name for name, op in OPS.items()}

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_FLOAT8S = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
_INTEGERS = (torch.uint8, torch.int8, torch.int32, torch.int64)
# No backend reduces these. Narrowing the result again wraps it just as the narrow type would.
_WIDER = {
    torch.int16: torch.int32,
    torch.uint16: torch.int32,
    torch.uint32: torch.int64,
    torch.uint64: torch.int64,
    **{getattr(torch, name): torch.float32 for name in _FLOAT8S},
}


class Reduction(NamedTuple):
    """Send `op` over real values in `dtype`, then divide by the group's size if `divides`."""

    op: str
    dtype: torch.dtype
    divides: bool = False


def known_op_name(op: Any) -> str:
    """The name, in capitals, of any spelling of a reduce op; empty for anything else."""
    if op is SUM:
        return "SUM"
    name = _NAME_BY_ID.get(id(op))
    if name:
        return name
    if isinstance(op, str):
        return _NAME_BY_WORD.get(op.strip().lower(), "")
    # Not isinstance(op, ReduceOp): torch makes that true for the enum as well.
    kind = op.op if issubclass(type(op), ReduceOp) else op
    if isinstance(kind, ReduceOp.RedOpType) and kind.name != "UNUSED":
        return str(kind.name)
    return ""


def op_name(call: str, op: Any) -> str:
    name = known_op_name(op)
    if name:
        return name
    error = ArgumentValueError if isinstance(op, str) else ArgumentTypeError
    raise error(f"{call}: op is {op!r}. Pass a ReduceOp or one of {', '.join(_NAME_BY_WORD)}.")


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return dtype.to_real()
    return dtype


def is_integer(dtype: torch.dtype) -> bool:
    return dtype in _INTEGERS or _WIDER.get(dtype) in _INTEGERS


def wire_dtype(dtype: torch.dtype) -> torch.dtype:
    """The real dtype in which a backend reduces it."""
    return _WIDER.get(dtype, real_dtype(dtype))


def require_defined(call: str, op: str, dtype: torch.dtype) -> None:
    reason = _why_undefined(op, dtype)
    if reason:
        family = call.removesuffix("_coalesced")  # Torch's wording, which programs match on.
        raise DtypeError(f"{family} does not support op {op} on {dtype} tensors: {reason}.")


def _why_undefined(op: str, dtype: torch.dtype) -> str | None:
    if dtype.is_complex:
        if op in ("SUM", "AVG", "PREMUL_SUM"):
            return None
        return "use SUM or AVG, or real tensors"
    if _WIDER.get(dtype, dtype) in _FLOATS:
        if op in BITWISE:
            return "bitwise ops need an integer or bool dtype"
        return None
    if dtype is not torch.bool and not is_integer(dtype):
        return "convert them to a dtype that has arithmetic"
    if op == "PREMUL_SUM" or (op == "AVG" and dtype is torch.bool):
        return "convert them to a floating-point dtype"
    if dtype is torch.uint64 and op in ("AVG", "MIN", "MAX"):
        return "convert them to int64"
    return None
