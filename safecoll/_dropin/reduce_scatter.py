"""Reductions that leave each rank one part of the result.

Gloo builds these from all_reduce calls behind a handle that never completes, has no future and
writes again on each `wait()`; before torch 2.10 it also ignores the op. Issuing the same
all_reduce calls from here sends the same bytes and has none of those faults.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from safecoll import _compat
from safecoll._backends.direct import Direct
from safecoll._backends.route import Route, fast_route, options
from safecoll._buffers.layout import is_safe_list, is_safe_whole, is_tracked
from safecoll._buffers.reductions import Op, known_op_name
from safecoll._checks.fingerprint import of_list, of_tensor
from safecoll._compat import REDUCE_SCATTER_METHOD, REDUCE_SCATTER_SINGLE, ReduceOp, is_compiling
from safecoll._dropin.arguments import entries
from safecoll._dropin.call import Call, Group, MaybeWork, shaped
from safecoll._dropin.compiled import traced
from safecoll._dropin.elsewhere import answered_elsewhere
from safecoll._dropin.reduce import native_op


def reduce_scatter(
    output: Tensor,
    input_list: Sequence[Tensor],
    op: Op = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    **kwargs: Any,
) -> MaybeWork:
    """Reduce entry r of every rank's `input_list` into rank r's `output`. Sizes may differ."""
    if is_compiling():
        reads = {"input_list": input_list}
        return traced(reduce_scatter, {"output": output}, reads, {}, op, group, async_op, kwargs)
    route = None if kwargs else fast_route(group, output)
    if (
        route
        and (name := _native_op(route, op, output, async_op))
        and (route.backend != "gloo" or _compat.GLOO_REDUCE_SCATTER_HONOURS_OP)
        and is_safe_list(input_list, route.size, output, route.rank)
    ):
        if route.ledger:
            route.ledger.post_tensor("reduce_scatter", output, name, None)
        reducing = options("ReduceScatter", async_op, name)
        return route.finish(route.group.reduce_scatter([output], [input_list], reducing), async_op)

    if answer := answered_elsewhere("reduce_scatter", locals()):
        return answer.value
    with Call("reduce_scatter", group, async_op, kwargs) as call:
        call.tensor("output", output)
        call.tensors("input_list", input_list, exact=True)
        call.one_per_rank("input_list", input_list)
        own = call.route.rank
        call.same_size("output", output, f"input_list[{own}]", input_list[own])
        call.reducing(op)
        call.identify(of_list, "reduce_scatter", input_list, call.op_name)
        stage, inputs = call.writes({"output": output}), entries("input_list", input_list)
        if call.route.backend == "gloo":
            buffers = [
                stage.updated(output, "output", source=entry.reshape(output.shape))
                if rank == own
                else stage.scratch(entry, name)
                for rank, (name, entry) in enumerate(inputs.items())
            ]
            for buffer in buffers:
                call.collective("all_reduce", buffer, call.op)
        else:
            result = stage.written(output, "output")
            sources = [stage.read(entry, name) for name, entry in inputs.items()]
            if len({source.numel() for source in sources}) == 1:
                sources = [shaped(source, result.shape) for source in sources]
            call.collective("reduce_scatter", shaped(result, sources[own].shape), sources, call.op)
        return call.finish()


def reduce_scatter_single(
    output: Tensor,
    input: Tensor,
    op: Op = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    **kwargs: Any,
) -> MaybeWork:
    """Reduce `input` over the group, and write its r-th equal part to rank r's `output`."""
    return _reduce_scatter_flat(REDUCE_SCATTER_SINGLE, output, input, op, group, async_op, kwargs)


def reduce_scatter_tensor(
    output: Tensor,
    input: Tensor,
    op: Op = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    **kwargs: Any,
) -> MaybeWork:
    """Reduce `input` over the group, and write its r-th equal part to rank r's `output`."""
    return _reduce_scatter_flat("reduce_scatter_tensor", output, input, op, group, async_op, kwargs)


def _reduce_scatter_flat(
    function: str,
    output: Tensor,
    input: Tensor,
    op: Op,
    group: Group,
    async_op: bool,
    kwargs: dict[str, Any],
) -> MaybeWork:
    if is_compiling():
        writes, reads = {"output": output}, {"input": input}
        return traced(reduce_scatter_tensor, writes, reads, {}, op, group, async_op, kwargs)
    route = None if kwargs else fast_route(group, output)
    if (
        route
        and (name := _native_op(route, op, output, async_op))
        and is_safe_whole(input, output, route.size, route.rank)
        and not input.requires_grad
    ):
        if route.ledger:
            route.ledger.post_tensor("reduce_scatter", output, name, None)
        if route.direct and not async_op and route.direct.reduce_scatter(output, input, name):
            return None
        method = getattr(route.group, REDUCE_SCATTER_METHOD)
        work = method(output, input, options("ReduceScatter", async_op, name))
        return route.finish(work, async_op)

    if answer := answered_elsewhere(function, locals()):
        return answer.value
    with Call(function, group, async_op, kwargs) as call:
        call.tensor("output", output)
        call.tensor("input", input, exact=True)
        call.same_size("input", input, "output", output, call.route.size)
        call.reducing(op)
        call.identify(of_tensor, "reduce_scatter", output, call.op_name)
        stage = call.writes({"output": output})
        # A coalescing block has to queue the call as what it is.
        is_queued = call.queue is not None and _honours(call.route, known_op_name(call.op))
        if call.route.backend == "gloo" and not is_queued:
            buffer = stage.chunk_of(input, "input", call.route.rank, output)
            call.collective("all_reduce", buffer, call.op)
        else:
            result = stage.written(output, "output").view(-1)
            whole = stage.read(input, "input", (result, call.route.rank)).view(-1)
            if not call.sent_directly(Direct.reduce_scatter, result, whole, call.sent_op_name):
                call.collective(REDUCE_SCATTER_SINGLE, result, whole, call.op)
        return call.finish()


def _honours(route: Route, op: str | None) -> bool:
    return route.backend != "gloo" or op == "SUM" or _compat.GLOO_REDUCE_SCATTER_HONOURS_OP


def _native_op(route: Route, op: Any, output: Tensor, async_op: bool) -> str | None:
    if is_tracked(output) or (async_op and route.backend == "gloo"):
        return None
    name = native_op(route, op, output)
    return name if _honours(route, name) else None
