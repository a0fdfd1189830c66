"""What a safe call does while `torch.compile` traces it. Dynamo runs this code symbolically.

The call becomes one opaque operator that makes the ordinary safe call at run time. A compiled
rank therefore keeps the guarantees, and sends exactly what an eager rank sends.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from safecoll._buffers.reductions import OP_NAMES
from safecoll._compat import (
    DYNAMO_GUARDS_REDUCE_OPS,
    ReduceOp,
    is_compiling,
    never_compiled,
    recompile_if_replaced,
)


@never_compiled
def run_eagerly(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Break the graph, as torch does for async calls."""
    return function(*args, **kwargs)


def traced(
    function: Callable[..., Any],
    writes: Mapping[str, Any],
    reads: Mapping[str, Any],
    numbers: Mapping[str, Any],
    op: Any,
    group: Any,
    async_op: bool,
    kwargs: dict[str, Any],
    label: str | None = None,
) -> Any:
    """Trace `function`. The three mappings hold its arguments: values, lists of them, or None."""
    # Importing registers the operator, which a program that never compiles should not pay for.
    from safecoll._dropin import graph_op

    name = None if op is None else op_name(op)
    if async_op or kwargs or (op is not None and name is None):
        extras: dict[str, Any] = {} if op is None else {"op": op}
        if label is not None:
            extras["name"] = label
        if async_op:
            extras["async_op"] = True
        return run_eagerly(function, **writes, **reads, **numbers, **extras, group=group, **kwargs)
    if isinstance(group, int):  # This rank is not a member.
        return None

    outputs: list[Tensor] = []
    inputs: list[Tensor] = []
    integers: list[int] = []
    fields = [function.__name__, "" if group is None else group.group_name, name or ""]
    fields += [_flatten(writes, outputs), _flatten(reads, inputs), _flatten(numbers, integers)]
    fields.append("" if label is None else "=" + label)
    results = graph_op.call(
        "|".join(fields),
        graph_op.order,
        [tensor.detach() for tensor in outputs],
        [tensor.detach() for tensor in inputs],
        integers,
    )
    graph_op.order.copy_(results[0])
    for index, destination in enumerate(outputs):
        destination.detach().copy_(results[index + 1])
    return None


def op_name(op: Any) -> str | None:
    if isinstance(op, str):
        return op
    if not DYNAMO_GUARDS_REDUCE_OPS and is_compiling():
        recompile_if_replaced(op)
    for name in OP_NAMES:
        if op is getattr(ReduceOp, name):
            return name
    return None


def _flatten(arguments: Mapping[str, Any], leaves: list[Any]) -> str:
    """Append the values to `leaves`, and describe them as JSON with a 0 for each."""
    described = [f'"{name}":{_outline(value, leaves)}' for name, value in arguments.items()]
    return "{" + ",".join(described) + "}"


def _outline(value: Any, leaves: list[Any]) -> str:
    if value is None:
        return "null"
    if isinstance(value, (list, tuple)):
        return "[" + ",".join([_outline(entry, leaves) for entry in value]) + "]"
    leaves.append(value)
    return "0"
