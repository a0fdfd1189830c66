"""Dynamo's inner workings, and the functional collectives that it traces.

It is imported only from code that is being traced, which then reads `WORKS` as a constant.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from safecoll._torch import VERSION, ReduceOp, features, find, untyped_torch
from safecoll._torch.compiler import is_compiling, run_eagerly

_R = TypeVar("_R")

WORKS = features.TRACING.works
_KEEPS_OUT_AFTER_A_BREAK = features.SKIPPING_FRAMES.works  # Asked here so that a loss is logged.

collectives: Any = find("torch:ops._c10d_functional")


def while_tracing(function: Callable[..., _R], *args: Any) -> _R:
    """From traced code: really run `function(graph, *args)` now. Its result is a constant.

    A tensor or a symbolic number arrives as its node in the graph, and a tuple as a list.
    """
    from torch._dynamo.comptime import comptime

    result: Any = None
    comptime(_fill_in_result)
    return result  # type: ignore[no-any-return]


def _fill_in_result(context: Any) -> None:
    from torch._dynamo.variables import ConstantVariable

    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    variables = tracer.symbolic_locals
    result = _value_of(variables["function"])(context.graph(), *_value_of(variables["args"]))
    variables["result"] = ConstantVariable.create(result)


def _value_of(variable: Any) -> Any:
    from torch._dynamo import variables

    variable = variable.realize()
    if isinstance(variable, variables.UserFunctionVariable):
        return variable.fn
    if isinstance(variable, variables.lists.BaseListVariable):
        return [_value_of(item) for item in variable.items]
    value = variable.as_proxy()
    if isinstance(value, torch.fx.Proxy):
        return value.node
    return value


def example_of(value: Any) -> Any:
    """The fake tensor or symbolic number of a node."""
    if isinstance(value, torch.fx.Node):
        return value.meta["example_value"]
    return value


def is_plain_fake(tensor: torch.Tensor) -> bool:
    return type(tensor) is untyped_torch._subclasses.FakeTensor and tensor.layout is torch.strided


def hint_of(number: Any) -> Any:
    """The value that a symbolic number has in this run, at no guard. None if data decides it."""
    if isinstance(number, torch.SymInt):
        return number.node.hint
    return number


def _recompile_if_replaced(op: object) -> None:
    """Older Dynamo guards a reduce op by type, and would run MIN's graph for SUM."""
    from torch._dynamo.comptime import comptime

    comptime(_guard_identity_of_op)


def _guard_identity_of_op(context: Any) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard

    source = context.get_local("op")._i_will_not_complain_if_bc_breaks_VariableTracker().source
    if source is not None:
        install_guard(source.make_guard(GuardBuilder.ID_MATCH))


# Earlier versions keep a whole function out of CUDA graphs if it has a CPU tensor.
UNSAFE_IN_CUDA_GRAPHS = tuple(filter(None, [find("torch:Tag.cudagraph_unsafe")]))


# Earlier, Inductor moves a collective down to its first use, past others.
KEEPS_COLLECTIVES_IN_ORDER = VERSION >= (2, 8)


def op_name(op: Any) -> str | None:
    """In traced code: the op if it is a string, the name of a plain one, and otherwise None."""
    if isinstance(op, str):
        return op
    if not WORKS:
        return run_eagerly(_name_of, op)  # type: ignore[no-any-return]
    if VERSION < (2, 13) and is_compiling():
        _recompile_if_replaced(op)
    return _name_of(op)


def _name_of(op: Any) -> str | None:
    for name in ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"):
        if op is getattr(ReduceOp, name):
            return name
    return None
