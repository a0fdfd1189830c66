"""The dispatcher's c10d operators, and what stands between a call and them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch.overrides import has_torch_function_unary

from safecoll._torch import C, ReduceOp, c10d, features, find, untyped_torch
from safecoll._torch.groups import GROUPS_HAVE_HOOKS

has_torch_function: Callable[[object], bool] = has_torch_function_unary
dispatch_modes: Callable[[], int] = features.FAST_PATHS.function(
    "torch._C:_len_torch_dispatch_stack", fallback=1
)
# Under `torch.func`, a tensor of the plain type may be a wrapper with no memory of its own.
is_transforming: Callable[[], bool] = features.FAST_PATHS.function(
    "torch._C:_are_functorch_transforms_active", fallback=True
)
is_jit_tracing: Callable[[], bool] = find(
    "torch._C:_is_tracing", find("torch.jit:is_tracing", bool)
)
# Without the flag it is taken to be running, which only costs time.
is_profiling: Callable[[], bool] = functools.partial(
    getattr, torch.autograd.profiler, "_is_profiler_enabled", True
)

_OP_NAMES = {int(op): name for name, op in c10d.ReduceOp.RedOpType.__members__.items()}
# Torch 2.14 cannot box an op, so there one of each is kept as it passes a kernel.
_seen_boxed_ops: dict[str | None, Any] | None = (
    {} if GROUPS_HAVE_HOOKS and not hasattr(ReduceOp, "boxed") else None
)
_unbox_op = getattr(ReduceOp, "unbox", None)
unbox_work: Callable[[Any], Any] = getattr(c10d.Work, "unbox", id)


class Operator(NamedTuple):
    """An operator of the dispatcher. Only the checks, and the calls below their kernel, need it."""

    arguments: list[str]
    redispatch: Callable[..., Any]
    returns_tensors: bool  # Before its work.


@functools.cache
def c10d_operator(name: str) -> Operator | None:
    if not hasattr(untyped_torch.ops.c10d, name):
        return None
    operator = getattr(untyped_torch.ops.c10d, name).default
    names = [argument.name for argument in operator._schema.arguments]
    if "process_group" not in names:
        raise RuntimeError(f"torch's operator {name} has no argument process_group")
    return Operator(names, operator._handle.redispatch_boxed, len(operator._schema.returns) > 1)


def trailing_arguments(
    operator: Operator, op: str | None, root: int | None, async_op: bool
) -> list[Any] | None:
    """Return the arguments after the group, unless one is unknown or the op cannot be boxed yet."""
    values = {"sparse_indices": None, "root_rank": root, "root_tensor": 0, "async_op": async_op}
    if op is not None:
        if _seen_boxed_ops is None:
            values["reduce_op"] = untyped_torch.distributed.ReduceOp(getattr(ReduceOp, op)).boxed()
        elif op in _seen_boxed_ops:
            values["reduce_op"] = _seen_boxed_ops[op]
        else:
            return None
    names = operator.arguments
    names = names[names.index("process_group") + 1 : names.index("async_op") + 1]
    if not values.keys() >= set(names):
        return None
    return [values[name] for name in names]


@functools.lru_cache(maxsize=16)
def barrier_arguments(options: Any) -> tuple[Any, ...]:
    """Return a barrier's argument before the group, followed by those after it."""
    tensor = torch.empty(0, dtype=torch.uint8, device=options.device)
    milliseconds = options.timeout // timedelta(milliseconds=1)
    return tensor, options.device_ids, options.asyncOp, milliseconds


def device_keys(device_type: str) -> Any:
    return C.DispatchKeySet(getattr(C.DispatchKey, C._dispatch_key_for_device(device_type)))


def boxed_op_name(op: Any) -> str | None:
    """Return the name of an op in a kernel, or None up to torch 2.9, which cannot read it there."""
    name = None
    if _unbox_op:
        name = _OP_NAMES.get(hash(_unbox_op(op)))  # An op hashes as its number.
    elif can_read_boxed_ops():
        name = _OP_NAMES.get(op._get_method("op")())
    if _seen_boxed_ops is not None:
        _seen_boxed_ops.setdefault(name, op)
    return name


@functools.cache
def can_read_boxed_ops() -> bool:
    boxed = untyped_torch.classes.c10d.ReduceOp()
    return (
        hasattr(boxed, "_get_method") and hasattr(boxed, "_has_method") and boxed._has_method("op")
    )


def is_only_unable_to_fake(error: BaseException) -> bool:
    """Older torch has no kernels for collectives on fake tensors, which would have nothing to do.

    A tracer does need them, or its graph would lack the call.
    """
    unsupported = find("torch._subclasses.fake_tensor:UnsupportedOperatorException", ())
    mode_of = find("torch._C:_get_dispatch_mode")
    tracer = find("torch._C:_TorchDispatchModeKey.PROXY")
    if mode_of is None or tracer is None:
        return False
    return isinstance(error, unsupported) and mode_of(tracer) is None
