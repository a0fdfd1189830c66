"""Reductions whose result has the shape of their input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from safecoll._backends.direct import Direct
from safecoll._backends.route import Route, fast_route, options
from safecoll._buffers.layout import is_safe_list, is_tracked
from safecoll._buffers.overlap import overlap, overlapping_pair, region_of
from safecoll._buffers.reductions import OPS, Op, known_op_name
from safecoll._checks.fingerprint import of_tensor, of_tensors
from safecoll._compat import ReduceOp, is_compiling
from safecoll._dropin.arguments import entries
from safecoll._dropin.call import Call, Group, MaybeWork
from safecoll._dropin.compiled import traced
from safecoll._dropin.elsewhere import answered_elsewhere


def native_op(route: Route, op: Any, destination: Tensor) -> str | None:
    """The op's name, if the backend gets it right in `destination` without help."""
    name = known_op_name(op)
    if (name, destination.dtype) not in route.native:
        return None
    # Gloo averages with an in-place division, which autograd refuses on tracked tensors.
    return None if name == "AVG" and route.backend == "gloo" and is_tracked(destination) else name


def all_reduce(
    tensor: Tensor,
    op: Op = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    *,
    out: Tensor | None = None,
    **kwargs: Any,
) -> MaybeWork:
    """Reduce `tensor` over the group, in place.

    With `out`, a tensor of the same shape and dtype, the result goes there and `tensor` is only
    read. `op` is a `ReduceOp` or its name, such as "mean". Autograd does not see this call.
    """
    if is_compiling():
        writes = {"tensor": tensor} if out is None else {"out": out}
        reads = {} if out is None else {"tensor": tensor}
        return traced(all_reduce, writes, reads, {}, op, group, async_op, kwargs)
    route = None if kwargs else fast_route(group, tensor)
    if route and out is not None and not is_safe_list([out], 1, tensor, 0):
        route = None
    if route and (
        plan := route.all_reduces.get((id(op), tensor.dtype, async_op))
        or _plan_all_reduce(route, op, tensor, async_op)
    ):
        if route.ledger:
            route.ledger.post_tensor("all_reduce", tensor, plan[0], None)
        direct = None if async_op else route.direct
        if direct and direct.all_reduce(tensor, tensor if out is None else out, plan[0]):
            return None
        if out is not None:
            out.data.copy_(tensor.data)  # Through `data`, which autograd does not watch.
            tensor = out
        return route.finish(route.group.allreduce([tensor], plan[1]), async_op)

    if answer := answered_elsewhere("all_reduce", locals()):
        return answer.value
    with Call("all_reduce", group, async_op, kwargs) as call:
        call.tensor("tensor", tensor)
        call.reducing(op)
        call.identify(of_tensor, "all_reduce", tensor, call.op_name)
        if out is None or _is_the_input(call, out, tensor):
            source = buffer = call.writes({"tensor": tensor}).updated(tensor, "tensor")
        elif call.direct:
            source, buffer = call.writes({"out": out}).apart(tensor, "tensor", out, "out")
        else:
            source = buffer = call.writes({"out": out}).updated(out, "out", source=tensor)
        if not call.sent_directly(Direct.all_reduce, source, buffer, call.sent_op_name):
            if source is not buffer:
                buffer.data.copy_(source)
            call.collective("all_reduce", buffer, call.op)
        return call.finish()


def _plan_all_reduce(
    route: Route, op: Any, tensor: Tensor, async_op: bool
) -> tuple[str, Any] | None:
    if (name := native_op(route, op, tensor)) is None:
        return None
    plan = name, options("Allreduce", async_op, name)
    # Only the enum's members keep their id, and on Gloo AVG depends on the tensor too.
    if op is OPS[name] and (name != "AVG" or route.backend != "gloo"):
        route.all_reduces[id(op), tensor.dtype, async_op] = plan
    return plan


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
    return shared or out is tensor


def all_reduce_coalesced(
    tensors: Sequence[Tensor] | Tensor,
    op: Op = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    **kwargs: Any,
) -> Any:
    """Reduce each of `tensors` in place, in one call. Returns a future if `async_op`."""
    if isinstance(tensors, Tensor):
        tensors = [tensors]
    if is_compiling():
        return traced(
            all_reduce_coalesced, {"tensors": tensors}, {}, {}, op, group, async_op, kwargs
        )
    if answer := answered_elsewhere("all_reduce_coalesced", locals()):
        return answer.value
    with Call("all_reduce_coalesced", group, async_op, kwargs) as call:
        call.tensors("tensors", tensors)
        call.reducing(op, tensors)
        call.identify(of_tensors, "all_reduce", tensors, call.op_name)
        named = entries("tensors", tensors)
        regions = call.regions(named)
        stage = call.open_stage(regions)
        # A tensor listed twice must be reduced once, not twice over.
        repeats = overlapping_pair(regions) is not None
        buffers = [stage.updated(tensor, name, copy=repeats) for name, tensor in named.items()]
        call.collective("all_reduce_coalesced", buffers, call.op)
        return call.finish()


def reduce(
    tensor: Tensor,
    dst: int | None = None,
    op: Op = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
    **kwargs: Any,
) -> MaybeWork:
    """Reduce `tensor` into itself on the destination rank. On the others it is only read."""
    if is_compiling():
        ranks = {"dst": dst, "group_dst": group_dst}
        return traced(reduce, {"tensor": tensor}, {}, ranks, op, group, async_op, kwargs)
    route = None if kwargs else fast_route(group, tensor)
    if route and (name := native_op(route, op, tensor)):
        root = route.peer(dst, group_dst)
        if root == route.rank or (root is not None and route.backend == "nccl"):
            if route.ledger:
                route.ledger.post_tensor("reduce", tensor, name, root)
            if route.direct and not async_op and route.direct.reduce(tensor, name, root):
                return None
            work = route.group.reduce([tensor], options("Reduce", async_op, name, root))
            return route.finish(work, async_op)

    if answer := answered_elsewhere("reduce", locals()):
        return answer.value
    with Call("reduce", group, async_op, kwargs) as call:
        call.tensor("tensor", tensor)
        call.reducing(op)
        root = call.peer("dst", dst, group_dst)
        call.identify(of_tensor, "reduce", tensor, call.op_name, root)
        if root == call.route.rank:
            buffer = call.writes({"tensor": tensor}).updated(tensor, "tensor")
        elif call.route.backend == "nccl":
            buffer = call.writes({}).read(tensor, "tensor")
        else:  # Gloo leaves partial sums in every rank's buffer.
            buffer = call.writes({}).scratch(tensor, "tensor")
        if not call.sent_directly(Direct.reduce, buffer, call.sent_op_name, root):
            call.collective("reduce", buffer, op=call.op, **call.address("dst", root))
        return call.finish()
