"""Reductions that leave each rank one part of the result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from safecoll._core.buffers.reductions import Op, known_op_name
from safecoll._core.buffers.specs import TensorSpec, is_safe_list, safe_whole, spec_of
from safecoll._core.collectives.arguments import entries
from safecoll._core.collectives.call import Call, Group, MaybeWork, traced
from safecoll._core.collectives.general import general_route
from safecoll._core.communicator import Communicator, for_safe
from safecoll._torch import ReduceOp
from safecoll._torch.compiler import is_compiling, run_uncompiled_after_graph_break
from safecoll._torch.operations import REDUCE_SCATTER, REDUCE_SCATTER_FLAT, Step


def reduce_scatter(
    output: Tensor,
    input_list: Sequence[Tensor],
    op: Op = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    **kwargs: Any,
) -> MaybeWork:
    """Reduce entry r of every rank's `input_list` into rank r's `output`. Sizes may differ.

    Args:
        output: the destination.
        input_list: an input for each rank.
        op: a `ReduceOp` or its name, such as "mean".
        group: by default all ranks.
        async_op: return a `Work` at once, in place of waiting.

    Raises:
        TypeError, ValueError: for a bad argument, before anything is sent.
        MismatchError, LostRankError: if the ranks disagree, or one is gone.

    Examples:
        >>> dist.reduce_scatter(torch.empty(3), list(torch.ones(2, 3)))
    """
    if is_compiling():
        return traced(reduce_scatter, "output", (output, input_list, op, group, async_op), kwargs)
    spec = spec_of(output)
    name = known_op_name(op)
    fast = _for_safe_output(group, spec, name, async_op)
    if fast and not kwargs and is_safe_list(input_list, fast.size, output, spec, fast.rank):
        return fast.send(Step(REDUCE_SCATTER, ([output], [input_list]), name), spec, async_op)

    arguments = {"output": output, "input_list": input_list, "op": op}
    return general_route("reduce_scatter", _reduce_scatter, group, async_op, kwargs, **arguments)


def _reduce_scatter(call: Call, output: Tensor, input_list: Sequence[Tensor], op: Op) -> MaybeWork:
    call.tensor("output", output)
    call.tensors("input_list", input_list, exact=True)
    call.one_per_rank("input_list", input_list)
    call.same_size("output", output, f"input_list[{call.rank}]", input_list[call.rank])
    call.reducing(op)
    stage = call.writes({"output": output})
    inputs = entries("input_list", input_list)
    steps = call.backend.reduce_scatter(stage, output, inputs, call.op, call.rank)
    return call.send(steps, call.describe_reduction(REDUCE_SCATTER, input_list))


def reduce_scatter_single(
    output: Tensor,
    input: Tensor,
    op: Op = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    **kwargs: Any,
) -> MaybeWork:
    """Reduce `input` over the group, and write its r-th equal part to rank r's `output`.

    Args:
        output: the destination.
        input: with the elements of one `output` for each rank.
        op: a `ReduceOp` or its name, such as "mean".
        group: by default all ranks.
        async_op: return a `Work` at once, in place of waiting.

    Raises:
        TypeError, ValueError: for a bad argument, before anything is sent.
        MismatchError, LostRankError: if the ranks disagree, or one is gone.

    Examples:
        >>> dist.reduce_scatter_single(torch.empty(3), torch.ones(2, 3))
    """
    return _reduce_scatter_flat("reduce_scatter_single", output, input, op, group, async_op, kwargs)


def reduce_scatter_tensor(
    output: Tensor,
    input: Tensor,
    op: Op = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    **kwargs: Any,
) -> MaybeWork:
    """Reduce `input` over the group, and write its r-th equal part to rank r's `output`.

    Args:
        output: the destination.
        input: with the elements of one `output` for each rank.
        op: a `ReduceOp` or its name, such as "mean".
        group: by default all ranks.
        async_op: return a `Work` at once, in place of waiting.

    Raises:
        TypeError, ValueError: for a bad argument, before anything is sent.
        MismatchError, LostRankError: if the ranks disagree, or one is gone.

    Examples:
        >>> dist.reduce_scatter_tensor(torch.empty(3), torch.ones(2, 3))
    """
    return _reduce_scatter_flat("reduce_scatter_tensor", output, input, op, group, async_op, kwargs)


def _reduce_scatter_base(
    output: Tensor,
    input: Tensor,
    op: Op = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
) -> MaybeWork:
    """Torch's former name for `reduce_scatter_tensor`, which trainers still call."""
    return reduce_scatter_tensor(output, input, op, group, async_op)


@run_uncompiled_after_graph_break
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
        return traced(reduce_scatter_tensor, "output", (output, input, op, group, async_op), kwargs)
    spec = spec_of(output)
    name = known_op_name(op)
    fast = _for_safe_output(group, spec, name, async_op)
    if fast and not kwargs:
        whole = safe_whole(input, output, spec, fast.size, fast.rank)
        if whole and not whole.requires_grad:
            return fast.send(Step(REDUCE_SCATTER_FLAT, (output, input), name), spec, async_op)
    arguments = {"output": output, "input": input, "op": op}
    return general_route(function, _reduce_scatter_from, group, async_op, kwargs, **arguments)


def _reduce_scatter_from(call: Call, output: Tensor, input: Tensor, op: Op) -> MaybeWork:
    call.tensor("output", output)
    call.tensor("input", input, exact=True)
    call.same_size("input", input, "output", output, call.size)
    call.reducing(op)
    steps = call.backend.reduce_scatter_flat(
        call.writes({"output": output}), output, input, call.op, call.rank, call.is_deferred
    )
    return call.send(steps, call.describe_reduction(REDUCE_SCATTER_FLAT, [output], inputs=[input]))


def _for_safe_output(
    group: Group, spec: TensorSpec, op: str, async_op: bool
) -> Communicator | None:
    fast = for_safe(group, spec, op)
    if fast and not spec.is_tracked and fast.backend.scatters_natively(async_op):
        return fast
    return None
