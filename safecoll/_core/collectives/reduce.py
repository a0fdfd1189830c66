"""Reductions whose result has the shape of their input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, is_grad_enabled

from safecoll._core.buffers.overlap import overlap, overlapping_pair, region_of
from safecoll._core.buffers.reductions import SUM, Op, known_op_name
from safecoll._core.buffers.specs import is_safe_list, spec_of
from safecoll._core.collectives.arguments import entries
from safecoll._core.collectives.call import Call, Group, MaybeWork, as_future, traced
from safecoll._core.collectives.general import general_route
from safecoll._core.communicator import for_safe
from safecoll._torch import ReduceOp
from safecoll._torch.compiler import is_compiling
from safecoll._torch.operations import ALL_REDUCE, ALL_REDUCE_INTO, ALL_REDUCE_MANY, REDUCE, Step


def all_reduce(
    tensor: Tensor,
    op: Op = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    *,
    out: Tensor | None = None,
    **kwargs: Any,
) -> MaybeWork:
    """Reduce `tensor` over the group, in place. Autograd does not see this call.

    Args:
        tensor: the input, and the destination unless there is `out`.
        op: a `ReduceOp` or its name, such as "mean".
        group: by default all ranks.
        async_op: return a `Work` at once, in place of waiting.
        out: a tensor of the same shape and dtype for the result.

    Raises:
        TypeError, ValueError: for a bad argument, before anything is sent.
        MismatchError, LostRankError: if the ranks disagree, or one is gone.

    Examples:
        >>> dist.all_reduce(loss := torch.tensor(2.0 * rank), "mean")
        >>> assert loss == 1
    """
    if is_compiling():
        written = "tensor" if out is None else "out"
        return traced(all_reduce, written, (tensor, op, group, async_op), kwargs, out=out)
    spec = spec_of(tensor)
    name = "SUM" if op is SUM else known_op_name(op)
    fast = for_safe(group, spec, name)
    if fast and not (kwargs or (spec.requires_grad and is_grad_enabled())):
        if out is None:
            return fast.send(Step(ALL_REDUCE, ([tensor],), name), spec, async_op)
        if is_safe_list([out], 1, tensor, spec, 0):
            return fast.send(Step(ALL_REDUCE_INTO, (out, tensor), name), spec, async_op)

    arguments = {"tensor": tensor, "op": op, "out": out}
    return general_route("all_reduce", _all_reduce, group, async_op, kwargs, **arguments)


def _all_reduce(call: Call, tensor: Tensor, op: Op, out: Tensor | None) -> MaybeWork:
    call.tensor("tensor", tensor)
    call.reducing(op)
    step = _into(call, tensor, tensor if out is None else out)
    return call.send([step], call.describe_reduction(ALL_REDUCE, [tensor]))


def _into(call: Call, tensor: Tensor, out: Tensor) -> Step:
    if out is tensor or _is_the_input(call, out, tensor):
        buffer = call.writes({"tensor": tensor}).updated(tensor, "tensor")
        return Step(ALL_REDUCE, ([buffer],), call.op)
    source, target = call.writes({"out": out}).apart(tensor, "tensor", out, "out")
    return Step(ALL_REDUCE_INTO, (target, source), call.op)


def _is_the_input(call: Call, out: Tensor, tensor: Tensor) -> bool:
    """Check `out`. It is either the very view that `tensor` is, or separate from it."""
    call.tensor("out", out, exact=True)
    if out.shape != tensor.shape:
        call.refuse(
            f"out has shape {list(out.shape)}, but tensor has shape {list(tensor.shape)}. "
            "Pass torch.empty_like(tensor)."
        )
    views = [(region_of(t), t.is_conj(), t.is_neg()) for t in (out, tensor)]
    shared = overlap(views[0][0], views[1][0])
    if shared and views[0] != views[1]:
        call.refuse("out overlaps tensor, which must stay intact. Pass a separate tensor.")
    return shared


def all_reduce_coalesced(
    tensors: Sequence[Tensor] | Tensor,
    op: Op = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    **kwargs: Any,
) -> Any:
    """Reduce each of `tensors` in place, in one call. Returns a future if `async_op`.

    Args:
        tensors: of one dtype.
        op: a `ReduceOp` or its name, such as "mean".
        group: by default all ranks.
        async_op: return a `Work` at once, in place of waiting.

    Raises:
        TypeError, ValueError: for a bad argument, before anything is sent.
        MismatchError, LostRankError: if the ranks disagree, or one is gone.

    Examples:
        >>> dist.all_reduce_coalesced([torch.ones(2), torch.ones(3)])
    """
    if isinstance(tensors, Tensor):
        tensors = [tensors]
    if is_compiling():
        return traced(all_reduce_coalesced, "tensors", (tensors, op, group, async_op), kwargs)
    arguments = {"tensors": tensors, "op": op}
    return general_route(
        "all_reduce_coalesced", _all_reduce_coalesced, group, async_op, kwargs, **arguments
    )


def _all_reduce_coalesced(call: Call, tensors: Sequence[Tensor], op: Op) -> Any:
    call.tensors("tensors", tensors)
    call.reducing(op)
    named = entries("tensors", tensors)
    regions = call.regions(named)
    stage = call.open_stage(regions)
    # A tensor listed twice must be reduced once, not twice over.
    repeats = overlapping_pair(regions) is not None
    buffers = [stage.updated(tensor, name, copy=repeats) for name, tensor in named.items()]
    step = Step(ALL_REDUCE_MANY, (buffers,), call.op)
    return as_future(call.send([step], call.describe_reduction(ALL_REDUCE_MANY, tensors)))


def reduce(
    tensor: Tensor,
    dst: int | None = None,
    op: Op = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
    **kwargs: Any,
) -> MaybeWork:
    """Reduce `tensor` into itself on the destination rank. On the others it is only read.

    Args:
        tensor: the input.
        dst, group_dst: the destination, as a global rank or as a rank of the group.
        op: a `ReduceOp` or its name, such as "mean".
        group: by default all ranks.
        async_op: return a `Work` at once, in place of waiting.

    Raises:
        TypeError, ValueError: for a bad argument, before anything is sent.
        MismatchError, LostRankError: if the ranks disagree, or one is gone.

    Examples:
        >>> dist.reduce(torch.ones(2), dst=0)
    """
    if is_compiling():
        return traced(reduce, "tensor", (tensor, dst, op, group, async_op, group_dst), kwargs)
    spec = spec_of(tensor)
    name = known_op_name(op)
    fast = for_safe(group, spec, name)
    if fast and not kwargs:
        root = fast.peer(dst, group_dst)
        if root == fast.rank or (root is not None and fast.backend.keeps_reduce_inputs):
            return fast.send(Step(REDUCE, ([tensor],), name, root), spec, async_op)

    arguments = {"tensor": tensor, "op": op, "dst": dst, "group_dst": group_dst}
    return general_route("reduce", _reduce, group, async_op, kwargs, **arguments)


def _reduce(
    call: Call, tensor: Tensor, op: Op, dst: int | None, group_dst: int | None
) -> MaybeWork:
    call.tensor("tensor", tensor)
    call.reducing(op)
    root = call.peer("dst", dst, group_dst)
    if root == call.rank:
        buffer = call.writes({"tensor": tensor}).updated(tensor, "tensor")
    else:
        buffer = call.backend.reduce_input(call.writes({}), tensor)
    step = Step(REDUCE, ([buffer],), call.op, root)
    return call.send([step], call.describe_reduction(REDUCE, [tensor], root))
