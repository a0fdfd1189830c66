"""Calls that collect every rank's tensor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from safecoll._backends.direct import Direct
from safecoll._backends.route import fast_route, options
from safecoll._buffers.layout import is_safe_list, is_safe_whole, is_tracked
from safecoll._checks.fingerprint import of_list, of_tensor, of_tensors
from safecoll._compat import ALL_GATHER_METHOD, ALL_GATHER_SINGLE, is_compiling
from safecoll._dropin.arguments import byte_size, entries
from safecoll._dropin.call import Call, Group, MaybeWork, shaped
from safecoll._dropin.compiled import traced
from safecoll._dropin.elsewhere import answered_elsewhere


def all_gather(
    tensor_list: Sequence[Tensor],
    tensor: Tensor,
    group: Group = None,
    async_op: bool = False,
    **kwargs: Any,
) -> MaybeWork:
    """Write each rank's `tensor` to its entry of `tensor_list`. Sizes may differ by rank."""
    if is_compiling():
        writes = {"tensor_list": tensor_list}
        return traced(all_gather, writes, {"tensor": tensor}, {}, None, group, async_op, kwargs)
    route = None if kwargs else fast_route(group, tensor)
    if route and is_safe_list(tensor_list, route.size, tensor, route.rank):
        if route.ledger:
            route.ledger.post_tensor("all_gather", tensor, None, None)
        if route.direct and not async_op and route.direct.all_gather_list(tensor_list, tensor):
            return None
        work = route.group.allgather([tensor_list], [tensor], options("Allgather", async_op))
        return route.finish(work, async_op)

    if answer := answered_elsewhere("all_gather", locals()):
        return answer.value
    with Call("all_gather", group, async_op, kwargs) as call:
        call.tensor("tensor", tensor)
        call.tensors("tensor_list", tensor_list)
        call.one_per_rank("tensor_list", tensor_list)
        own = call.route.rank
        call.same_size(f"tensor_list[{own}]", tensor_list[own], "tensor", tensor)
        call.identify(of_list, "all_gather", tensor_list)
        outputs, source = _stage_list(call, entries("tensor_list", tensor_list), tensor)
        if is_even := len(set(map(byte_size, tensor_list))) == 1:
            outputs = [shaped(output, source.shape) for output in outputs]
        source = shaped(source, outputs[own].shape)
        if call.route.backend == "gloo" and not is_even:
            # Gloo refuses uneven sizes. NCCL serves them with broadcasts too.
            call.stage.prefill(outputs[own], source)
            for root, output in enumerate(outputs):
                call.collective("broadcast", output, **call.address("src", root))
        elif not call.sent_directly(Direct.all_gather_list, outputs, source):
            call.collective("all_gather", outputs, source)
        return call.finish()


def _stage_list(
    call: Call, destinations: Mapping[str, Tensor], tensor: Tensor
) -> tuple[list[Tensor], Tensor]:
    stage = call.writes(destinations)
    outputs = [stage.written(output, name) for name, output in destinations.items()]
    return outputs, stage.read(tensor, "tensor", (outputs[call.route.rank], 0) if outputs else None)


def all_gather_single(
    output_tensor: Tensor,
    input_tensor: Tensor,
    group: Group = None,
    async_op: bool = False,
    **kwargs: Any,
) -> MaybeWork:
    """Write every rank's `input_tensor`, in rank order, to `output_tensor` of any shape."""
    return _all_gather_flat(ALL_GATHER_SINGLE, output_tensor, input_tensor, group, async_op, kwargs)


def all_gather_into_tensor(
    output_tensor: Tensor,
    input_tensor: Tensor,
    group: Group = None,
    async_op: bool = False,
    **kwargs: Any,
) -> MaybeWork:
    """Write every rank's `input_tensor`, in rank order, to `output_tensor` of any shape."""
    name = "all_gather_into_tensor"
    return _all_gather_flat(name, output_tensor, input_tensor, group, async_op, kwargs)


def _all_gather_flat(
    name: str,
    output_tensor: Tensor,
    input_tensor: Tensor,
    group: Group,
    async_op: bool,
    kwargs: dict[str, Any],
) -> MaybeWork:
    if is_compiling():
        writes, reads = {"output_tensor": output_tensor}, {"input_tensor": input_tensor}
        return traced(all_gather_into_tensor, writes, reads, {}, None, group, async_op, kwargs)
    route = None if kwargs else fast_route(group, input_tensor)
    if (
        route
        and is_safe_whole(output_tensor, input_tensor, route.size, route.rank)
        and not is_tracked(output_tensor)
    ):
        if route.ledger:
            route.ledger.post_tensor("all_gather", input_tensor, None, None)
        if route.direct and not async_op and route.direct.all_gather(output_tensor, input_tensor):
            return None
        method = getattr(route.group, ALL_GATHER_METHOD)
        return route.finish(
            method(output_tensor, input_tensor, options("Allgather", async_op)), async_op
        )

    if answer := answered_elsewhere(name, locals()):
        return answer.value
    with Call(name, group, async_op, kwargs) as call:
        call.tensor("input_tensor", input_tensor)
        call.identify(of_tensor, "all_gather", input_tensor)
        whole, source = _stage_whole(
            call, "output_tensor", output_tensor, "input_tensor", input_tensor
        )
        if not call.sent_directly(Direct.all_gather, whole, source):
            call.collective(ALL_GATHER_SINGLE, whole, source)
        return call.finish()


def _stage_whole(
    call: Call, output_name: str, output: Tensor, name: str, tensor: Tensor
) -> tuple[Tensor, Tensor]:
    call.tensor(output_name, output)
    call.same_size(output_name, output, name, tensor, call.route.size)
    stage = call.writes({output_name: output})
    whole = stage.written(output, output_name).view(-1)
    return whole, stage.read(tensor, name, (whole, call.route.rank)).view(-1)


def all_gather_coalesced(
    output_tensor_lists: Sequence[Sequence[Tensor]],
    input_tensor_list: Sequence[Tensor],
    group: Group = None,
    async_op: bool = False,
    **kwargs: Any,
) -> Any:
    """Write rank r's inputs to `output_tensor_lists[r]`. Returns a future if `async_op`."""
    if is_compiling():
        writes = {"output_tensor_lists": output_tensor_lists}
        reads = {"input_tensor_list": input_tensor_list}
        return traced(all_gather_coalesced, writes, reads, {}, None, group, async_op, kwargs)
    if answer := answered_elsewhere("all_gather_coalesced", locals()):
        return answer.value
    with Call("all_gather_coalesced", group, async_op, kwargs) as call:
        call.tensors("input_tensor_list", input_tensor_list)
        call.sequence("output_tensor_lists", output_tensor_lists)
        call.one_per_rank("output_tensor_lists", output_tensor_lists)
        inputs, rows = entries("input_tensor_list", input_tensor_list), []
        for rank, outputs in enumerate(output_tensor_lists):
            row = f"output_tensor_lists[{rank}]"
            call.tensors(row, outputs)
            if len(outputs) != len(inputs):
                call.refuse(f"{row} has {len(outputs)} entries. Pass one per input: {len(inputs)}.")
            rows.append(entries(row, outputs))
            for destination, source in zip(rows[-1].items(), inputs.items(), strict=True):
                call.same_size(*destination, *source)
        call.identify(of_tensors, "all_gather", input_tensor_list)
        stage = call.writes({name: output for row in rows for name, output in row.items()})
        sources = [stage.read(tensor, name) for name, tensor in inputs.items()]
        buffers = [
            [
                shaped(stage.written(output, name), source.shape)
                for (name, output), source in zip(row.items(), sources, strict=True)
            ]
            for row in rows
        ]
        if call.route.backend != "nccl":
            call.collective("all_gather_coalesced", buffers, sources)
            return call.finish()
        # One NCCL backend lacks this call, and the other takes the lists by input, not by rank.
        for source, *outputs in zip(sources, *buffers, strict=True):
            call.collective("all_gather", outputs, source)
        handle = call.finish()
        return handle.get_future() if async_op and call.queue is None else handle


def gather(
    tensor: Tensor,
    gather_list: Sequence[Tensor] | None = None,
    dst: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
    **kwargs: Any,
) -> MaybeWork:
    """Write each rank's `tensor` to its entry of the destination rank's `gather_list`."""
    if dst is None and group_dst is None:
        dst = 0
    if is_compiling():
        writes, ranks = {"gather_list": gather_list}, {"dst": dst, "group_dst": group_dst}
        return traced(gather, writes, {"tensor": tensor}, ranks, None, group, async_op, kwargs)
    route = None if kwargs else fast_route(group, tensor)
    if route and (root := route.peer(dst, group_dst)) is not None:
        is_root = root == route.rank
        if (
            # NCCL's backend copies the root's own tensor where autograd would see it.
            is_safe_list(gather_list, route.size, tensor, root) and not tensor.requires_grad
            if is_root
            else gather_list is None and route.serves_off_root(async_op)
        ):
            if route.ledger:
                route.ledger.post_tensor("gather", tensor, None, root)
            if route.direct and not async_op and route.direct.gather(gather_list, tensor, root):
                return None
            gathering = options("Gather", async_op, None, root)
            work = route.group.gather([gather_list] if is_root else [], [tensor], gathering)
            return route.finish(work, async_op)

    if answer := answered_elsewhere("gather", locals()):
        return answer.value
    with Call("gather", group, async_op, kwargs) as call:
        call.tensor("tensor", tensor)
        root = call.peer("dst", dst, group_dst)
        call.identify(of_tensor, "gather", tensor, None, root)
        destinations = call.list_on_root("gather_list", gather_list, root, "destination", tensor)
        outputs, source = _stage_list(call, destinations, tensor)
        outputs = [shaped(output, source.shape) for output in outputs]
        if not call.sent_directly(Direct.gather, outputs, source, root):
            call.collective("gather", source, outputs or None, **call.address("dst", root))
        return call.finish()


def gather_single(
    tensor: Tensor,
    gather_tensor: Tensor | None = None,
    dst: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
    **kwargs: Any,
) -> MaybeWork:
    """Write every rank's `tensor`, in rank order, to the destination rank's `gather_tensor`."""
    if dst is None and group_dst is None:
        dst = 0
    if is_compiling():
        writes, ranks = {"gather_tensor": gather_tensor}, {"dst": dst, "group_dst": group_dst}
        reads = {"tensor": tensor}
        return traced(gather_single, writes, reads, ranks, None, group, async_op, kwargs)
    if answer := answered_elsewhere("gather_single", locals()):
        return answer.value
    with Call("gather_single", group, async_op, kwargs) as call:
        call.tensor("tensor", tensor)
        root = call.peer("dst", dst, group_dst)
        call.identify(of_tensor, "gather", tensor, None, root)
        if root != call.route.rank:
            whole, source = None, call.writes({}).read(tensor, "tensor").view(-1)
        elif gather_tensor is None:
            call.refuse("gather_tensor must be specified on the destination rank.")
        else:
            whole, source = _stage_whole(call, "gather_tensor", gather_tensor, "tensor", tensor)
        address = call.address("dst", root)
        if call.route.backend == "gloo" and not kwargs:  # Gloo has only the list form.
            parts = None if whole is None else list(whole.tensor_split(call.route.size))
            call.collective("gather", source, parts, **address)
        else:
            call.collective("gather_single", source, whole, **address)
        return call.finish()


def gather_into_tensor(
    tensor: Tensor,
    gather_tensor: Tensor | None = None,
    dst: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
    **kwargs: Any,
) -> MaybeWork:
    """Another name for `gather_single`."""
    return gather_single(tensor, gather_tensor, dst, group, async_op, group_dst, **kwargs)
