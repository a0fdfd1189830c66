"""Dynamo, and the functional collectives that it traces."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from safecoll._torch import VERSION, C, ReduceOp, untyped_torch

_R = TypeVar("_R")
_F = TypeVar("_F", bound=Callable[..., Any])
_frames = C._dynamo.eval_frame

# Earlier versions keep a whole function out of CUDA graphs if it has a CPU tensor.
UNSAFE_IN_CUDA_GRAPHS = tuple(filter(None, [getattr(C.Tag, "cudagraph_unsafe", None)]))
# Earlier, Inductor moves a collective down to its first use, past others.
KEEPS_COLLECTIVES_IN_ORDER = VERSION >= (2, 8)
# Without this, Dynamo goes on to compile the inner frames of a call that it has given up on.
SKIPS_INNER_FRAMES = hasattr(_frames, "set_code_exec_strategy")
# Earlier, `fullgraph=True` does not mind if nothing was compiled.
_NEEDS_A_FRAME = hasattr(_frames, "set_fullgraph_compiled_frame_count")
# By any optimizer and by DDP, which takes seconds.
IMPORTED_BY_TRAINING = "torch._dynamo"
collectives: Any = untyped_torch.ops._c10d_functional

# Unlike `torch.compiler.is_compiling`, this is false in a thread that runs while another compiles.
is_tracing: Callable[[], bool] = torch.compiler.is_dynamo_compiling


def _is_tracing_or_would_compile_inner_frames() -> bool:
    if is_tracing():
        return True
    _frames.set_eval_frame(callback := _frames.set_eval_frame(None))
    return bool(callback)


# Whether a call must go by `traced` or `run_eagerly`.
is_compiling = is_tracing if SKIPS_INNER_FRAMES else _is_tracing_or_would_compile_inner_frames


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
    return value.node if isinstance(value, torch.fx.Proxy) else value


def example_of(value: Any) -> Any:
    """The fake tensor or symbolic number of a node."""
    return value.meta["example_value"] if isinstance(value, torch.fx.Node) else value


def is_plain_fake(tensor: torch.Tensor) -> bool:
    return type(tensor) is untyped_torch._subclasses.FakeTensor and tensor.layout is torch.strided


def hint_of(number: Any) -> Any:
    """The value that a symbolic number has in this run, at no guard. None if data decides it."""
    return number.node.hint if isinstance(number, torch.SymInt) else number


def op_name(op: Any) -> str | None:
    """In traced code: the op if it is a string, the name of a plain one, and otherwise None."""
    if isinstance(op, str):
        return op
    if VERSION < (2, 13) and is_compiling():
        _recompile_if_replaced(op)
    for name in ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"):
        if op is getattr(ReduceOp, name):
            return name
    return None


def _recompile_if_replaced(op: object) -> None:
    """Older Dynamo guards a reduce op by type, and would run MIN's graph for SUM."""
    from torch._dynamo.comptime import comptime

    comptime(_guard_identity_of_op)


def _guard_identity_of_op(context: Any) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard

    source = context.get_local("op")._i_will_not_complain_if_bc_breaks_VariableTracker().source
    if source is not None:
        install_guard(source.make_guard(GuardBuilder.ID_MATCH))


def traceable_remaps() -> tuple[dict[str, Any], dict[Any, Any]]:
    """The namespace of torch's functional collectives, and what Dynamo swaps for which call."""
    from torch.distributed import _functional_collectives

    namespace = vars(_functional_collectives)
    return namespace, namespace["traceable_collective_remaps"]


# Like `torch.compiler.disable`, but it does not import Dynamo until the first call.
@untyped_torch._disable_dynamo  # type: ignore[misc, untyped-decorator, unused-ignore]
def run_eagerly(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Break the graph, as torch does for async calls."""
    return function(*args, **kwargs)


def run_uncompiled_after_graph_break(function: _F) -> _F:
    """Stop Dynamo from compiling the function, and what it calls, as frames of their own.

    Older torch can spare only the function itself, so it or its caller must ask `is_compiling`.
    """
    if SKIPS_INNER_FRAMES:
        skip = _frames._FrameAction.SKIP
        _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
    else:
        _frames.skip_code(function.__code__)
    return function


run_uncompiled_after_graph_break(_is_tracing_or_would_compile_inner_frames)


def allow_compiling_directly(function: Callable[..., Any]) -> None:
    """Give `torch.compile(function)` a frame to compile, although the function's own is skipped."""
    if not _NEEDS_A_FRAME:
        return

    def calling(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    # Dynamo keeps its graphs, and its limit on them, by code object.
    calling.__code__ = calling.__code__.replace(co_name=function.__name__)
    vars(function).update(_torchdynamo_orig_callable=calling, _torchdynamo_wrapper_id=id(function))


def traced_whole_or_eager(function: _F) -> _F:
    """The same for a function that does not ask. On older torch it costs a frame."""
    if SKIPS_INNER_FRAMES:
        return run_uncompiled_after_graph_break(function)

    @functools.wraps(function)
    def asking(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() and not is_tracing():
            return run_eagerly(function, *args, **kwargs)
        return function(*args, **kwargs)

    return cast("_F", run_uncompiled_after_graph_break(asking))
