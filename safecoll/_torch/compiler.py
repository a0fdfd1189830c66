"""Whether Dynamo is at work, and how safecoll's own code stays out of its way."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from safecoll._torch import VERSION, features, find

_F = TypeVar("_F", bound=Callable[..., Any])
_frames = find("torch._C:_dynamo.eval_frame")
_CAN_SKIP = features.SKIPPING_FRAMES.is_there

# Without this, Dynamo goes on to compile the inner frames of a call that it has given up on.
SKIPS_INNER_FRAMES = _CAN_SKIP and VERSION >= (2, 7)
# Earlier, `fullgraph=True` does not mind if nothing was compiled.
_NEEDS_A_FRAME = hasattr(_frames, "set_fullgraph_compiled_frame_count")
# By any optimizer and by DDP, which takes seconds.
IMPORTED_BY_TRAINING = "torch._dynamo"

# Unlike `torch.compiler.is_compiling`, this is false in a thread that runs while another compiles.
is_tracing: Callable[[], bool] = torch.compiler.is_dynamo_compiling


def _is_tracing_or_would_compile_inner_frames() -> bool:
    if is_tracing():
        return True
    callback = _frames.set_eval_frame(None)
    _frames.set_eval_frame(callback)
    return bool(callback)


# Whether a call must go by `traced` or `run_eagerly`.
is_compiling = is_tracing
if _CAN_SKIP and not SKIPS_INNER_FRAMES:
    is_compiling = _is_tracing_or_would_compile_inner_frames


# Torch's private form does not import Dynamo until the first call.
_disable = find("torch:_disable_dynamo", torch.compiler.disable)


@_disable  # type: ignore[misc, untyped-decorator, unused-ignore]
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
    elif _CAN_SKIP:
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
    """Keep Dynamo from compiling a function that does not ask `is_compiling` as a frame of its own.

    On older torch that costs one more frame.
    """
    if SKIPS_INNER_FRAMES:
        return run_uncompiled_after_graph_break(function)

    @functools.wraps(function)
    def asking(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() and not is_tracing():
            return run_eagerly(function, *args, **kwargs)
        return function(*args, **kwargs)

    return cast("_F", run_uncompiled_after_graph_break(asking))


def traceable_remaps() -> tuple[dict[str, Any], dict[Any, Any]]:
    """The namespace of torch's functional collectives, and what Dynamo swaps for which call."""
    if not features.EARLIER_REFERENCES.works:
        return {}, {}
    namespace = vars(find("torch.distributed._functional_collectives"))
    return namespace, namespace["traceable_collective_remaps"]
