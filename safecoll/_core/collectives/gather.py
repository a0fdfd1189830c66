"""Calls that collect every rank's tensor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, is_grad_enabled

from safecoll._core.buffers.specs import is_safe_list, safe_whole, spec_of
from safecoll._core.buffers.staging import shaped
from safecoll._core.collectives.arguments import byte_size, entries
from safecoll._core.collectives.call import Call, Group, MaybeWork, as_future, traced
from safecoll._core.collectives.general import general_route
from safecoll._core.communicator import for_safe
from safecoll._core.observer import Description
from safecoll._torch.compiler import is_compiling, run_uncompiled_after_graph_break
from safecoll._torch.operations import ALL_GATHER, ALL_GATHER_FLAT, ALL_GATHER_MANY, GATHER, Step


def all_gather(
    tensor_list: Sequence[Tensor],
    tensor: Tensor,
    group: Group = None,
    async_op: bool = False,
    **kwargs: Any,
) -> MaybeWork:
    """Write each rank's `tensor` to its entry of `tensor_list`. Sizes may differ by rank.

    Args:
        tensor_list: a destination for each rank.
        tensor: the input.
        group: by default all ranks.
        async_op: return a `Work` at once, in place of waiting.

    Raises:
        TypeError, ValueError: for a bad argument, before anything is sent.
        MismatchError, LostRankError: if the ranks disagree, or one is gone.

    Examples:
        >>> dist.all_gather([torch.empty(1), torch.empty(2)], torch.ones(rank + 1))
    """
    if is_compiling():
        return traced(all_gather, "tensor_list", (tensor_list, tensor, group, async_op), kwargs)
    spec = spec_of(tensor)
    fast = for_safe(group, spec)
    if fast and not kwargs and is_safe_list(tensor_list, fast.size, tensor, spec, fast.rank):
        return fast.send(Step(ALL_GATHER, ([tensor_list], [tensor])), spec, async_op)

    arguments = {"tensor": tensor, "tensor_list": tensor_list}
    return general_route("all_gather", _all_gather, group, async_op, kwargs, **arguments)


def _all_gather(call: Call, tensor: Tensor, tensor_list: Sequence[Tensor]) -> MaybeWork:
    call.tensor("tensor", tensor)
    call.tensors("tensor_list", tensor_list)
    call.one_per_rank("tensor_list", tensor_list)
    call.same_size(f"tensor_list[{call.rank}]", tensor_list[call.rank], "tensor", tensor)
    outputs, source = _stage_list(call, entries("tensor_list", tensor_list), tensor)
    steps = call.backend.all_gather(call.stage, outputs, source, call.rank)
    return call.send(steps, Description(ALL_GATHER, tensor_list))


def _stage_list(
    call: Call, destinations: Mapping[str, Tensor], tensor: Tensor
) -> tuple[list[Tensor], Tensor]:
    stage = call.writes(destinations)
    outputs = [stage.written(output, name) for name, output in destinations.items()]
    source = stage.read(tensor, "tensor", (outputs[call.rank], 0) if outputs else None)
    if len(set(map(byte_size, outputs))) > 1:
        return outputs, shaped(source, outputs[call.rank].shape)
    return [shaped(output, source.shape) for output in outputs], source


def all_gather_single(
    output_tensor: Tensor,
    input_tensor: Tensor,
    group: Group = None,
    async_op: bool = False,
    **kwargs: Any,
) -> MaybeWork:
    """Write every rank's `input_tensor`, in rank order, to `output_tensor` of any shape.

    Args:
        output_tensor: with the elements of one input for each rank.
        input_tensor: the input.
        group: by default all ranks.
        async_op: return a `Work` at once, in place of waiting.

    Raises:
        TypeError, ValueError: for a bad argument, before anything is sent.
        MismatchError, LostRankError: if the ranks disagree, or one is gone.

    Examples:
        >>> dist.all_gather_single(torch.empty(2, 3), torch.ones(3))
    """
    name = "all_gather_single"
    return _all_gather_flat(name, output_tensor, input_tensor, group, async_op, kwargs)


def all_gather_into_tensor(
    output_tensor: Tensor,
    input_tensor: Tensor,
    group: Group = None,
    async_op: bool = False,
    **kwargs: Any,
) -> MaybeWork:
    """Write every rank's `input_tensor`, in rank order, to `output_tensor` of any shape.

    Args:
        output_tensor: with the elements of one input for each rank.
        input_tensor: the input.
        group: by default all ranks.
        async_op: return a `Work` at once, in place of waiting.

    Raises:
        TypeError, ValueError: for a bad argument, before anything is sent.
        MismatchError, LostRankError: if the ranks disagree, or one is gone.

    Examples:
        >>> dist.all_gather_into_tensor(torch.empty(2, 3), torch.ones(3))
    """
    name = "all_gather_into_tensor"
    return _all_gather_flat(name, output_tensor, input_tensor, group, async_op, kwargs)


def _all_gather_base(
    output_tensor: Tensor, input_tensor: Tensor, group: Group = None, async_op: bool = False
) -> MaybeWork:
    """Torch's former name for `all_gather_into_tensor`, which trainers still call."""
    return all_gather_into_tensor(output_tensor, input_tensor, group, async_op)


@run_uncompiled_after_graph_break
def _all_gather_flat(
    name: str,
    output_tensor: Tensor,
    input_tensor: Tensor,
    group: Group,
    async_op: bool,
    kwargs: dict[str, Any],
) -> MaybeWork:
    if is_compiling():
        args = output_tensor, input_tensor, group, async_op
        return traced(all_gather_into_tensor, "output_tensor", args, kwargs)
    spec = spec_of(input_tensor)
    fast = for_safe(group, spec)
    if fast and not (kwargs or (spec.requires_grad and is_grad_enabled())):
        whole = safe_whole(output_tensor, input_tensor, spec, fast.size, fast.rank)
        if whole and not whole.is_tracked:
            return fast.send(Step(ALL_GATHER_FLAT, (output_tensor, input_tensor)), spec, async_op)
    arguments = {"input_tensor": input_tensor, "output_tensor": output_tensor}
    return general_route(name, _all_gather_into, group, async_op, kwargs, **arguments)


def _all_gather_into(call: Call, input_tensor: Tensor, output_tensor: Tensor) -> MaybeWork:
    call.tensor("input_tensor", input_tensor)
    buffers = _stage_whole(call, "output_tensor", output_tensor, "input_tensor", input_tensor)
    step = Step(ALL_GATHER_FLAT, buffers)
    return call.send([step], Description(ALL_GATHER_FLAT, [input_tensor]))


def _stage_whole(
    call: Call, output_name: str, output: Tensor, name: str, tensor: Tensor
) -> tuple[Tensor, Tensor]:
    call.tensor(output_name, output)
    call.same_size(output_name, output, name, tensor, call.size)
    stage = call.writes({output_name: output})
    whole = stage.written(output, output_name).view(-1)
    return whole, stage.read(tensor, name, (whole, call.rank)).view(-1)


def all_gather_coalesced(
    output_tensor_lists: Sequence[Sequence[Tensor]],
    input_tensor_list: Sequence[Tensor],
    group: Group = None,
    async_op: bool = False,
    **kwargs: Any,
) -> Any:
    """Write rank r's inputs to `output_tensor_lists[r]`. Returns a future if `async_op`.

    Args:
        output_tensor_lists: for each rank, a destination for each input.
        input_tensor_list: the inputs.
        group: by default all ranks.
        async_op: return a `Work` at once, in place of waiting.

    Raises:
        TypeError, ValueError: for a bad argument, before anything is sent.
        MismatchError, LostRankError: if the ranks disagree, or one is gone.

    Examples:
        >>> dist.all_gather_coalesced([[torch.empty(2)], [torch.empty(2)]], [torch.ones(2)])
    """
    if is_compiling():
        args = output_tensor_lists, input_tensor_list, group, async_op
        return traced(all_gather_coalesced, "output_tensor_lists", args, kwargs)
    arguments = {"input_tensor_list": input_tensor_list, "output_tensor_lists": output_tensor_lists}
    return general_route(
        "all_gather_coalesced", _all_gather_coalesced, group, async_op, kwargs, **arguments
    )


def _all_gather_coalesced(
    call: Call, input_tensor_list: Sequence[Tensor], output_tensor_lists: Any
) -> Any:
    call.tensors("input_tensor_list", input_tensor_list)
    inputs = entries("input_tensor_list", input_tensor_list)
    rows = _rows(call, output_tensor_lists, inputs)
    stage = call.writes({name: output for row in rows for name, output in row.items()})
    sources = [stage.read(tensor, name) for name, tensor in inputs.items()]
    written = [[stage.written(output, name) for name, output in row.items()] for row in rows]
    buffers = [list(map(shaped, row, (source.shape for source in sources))) for row in written]
    steps = call.backend.all_gather_many(buffers, sources)
    return as_future(call.send(steps, Description(ALL_GATHER_MANY, input_tensor_list)))


def _rows(call: Call, lists: Any, inputs: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    """Check that each rank has an output for each input, and name them."""
    call.sequence("output_tensor_lists", lists)
    call.one_per_rank("output_tensor_lists", lists)
    rows = []
    for rank, outputs in enumerate(lists):
        row = f"output_tensor_lists[{rank}]"
        call.tensors(row, outputs)
        if len(outputs) != len(inputs):
            call.refuse(f"{row} has {len(outputs)} entries. Pass one per input: {len(inputs)}.")
        rows.append(entries(row, outputs))
        for destination, source in zip(rows[-1].items(), inputs.items(), strict=True):
            call.same_size(*destination, *source)
    return rows


def gather(
    tensor: Tensor,
    gather_list: Sequence[Tensor] | None = None,
    dst: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
    **kwargs: Any,
) -> MaybeWork:
    """Write each rank's `tensor` to its entry of the destination rank's `gather_list`.

    Args:
        tensor: the input.
        gather_list: on the destination rank, a tensor for each rank.
        dst, group_dst: the destination, as a global rank or as a rank of the group.
        group: by default all ranks.
        async_op: return a `Work` at once, in place of waiting.

    Raises:
        TypeError, ValueError: for a bad argument, before anything is sent.
        MismatchError, LostRankError: if the ranks disagree, or one is gone.

    Examples:
        >>> dist.gather(torch.ones(3), None if rank else list(torch.empty(2, 3)), dst=0)
    """
    if dst is None and group_dst is None:
        dst = 0
    if is_compiling():
        args = tensor, gather_list, dst, group, async_op, group_dst
        return traced(gather, "gather_list", args, kwargs)
    spec = spec_of(tensor)
    fast = for_safe(group, spec)
    root = fast.peer(dst, group_dst) if fast else None
    if fast and root is not None and not kwargs:
        if root != fast.rank:
            if gather_list is None:
                return fast.send(Step(GATHER, ([], [tensor]), None, root), spec, async_op)
        # A backend may copy the root's own tensor where autograd would see it.
        elif is_safe_list(gather_list, fast.size, tensor, spec, root) and not spec.requires_grad:
            return fast.send(Step(GATHER, ([gather_list], [tensor]), None, root), spec, async_op)

    arguments = {"tensor": tensor, "gather_list": gather_list, "dst": dst, "group_dst": group_dst}
    return general_route("gather", _gather, group, async_op, kwargs, **arguments)


def _gather(
    call: Call, tensor: Tensor, gather_list: Any, dst: int | None, group_dst: int | None
) -> MaybeWork:
    call.tensor("tensor", tensor)
    root = call.peer("dst", dst, group_dst)
    destinations = call.list_on_root("gather_list", gather_list, root, "destination", tensor)
    outputs, source = _stage_list(call, destinations, tensor)
    step = Step(GATHER, ([outputs] if outputs else [], [source]), None, root)
    return call.send([step], Description(GATHER, [tensor], root))


def gather_single(
    tensor: Tensor,
    gather_tensor: Tensor | None = None,
    dst: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
    **kwargs: Any,
) -> MaybeWork:
    """Write every rank's `tensor`, in rank order, to the destination rank's `gather_tensor`.

    Args:
        tensor: the input.
        gather_tensor: on the destination rank, room for every rank's elements.
        dst, group_dst: the destination, as a global rank or as a rank of the group.
        group: by default all ranks.
        async_op: return a `Work` at once, in place of waiting.

    Raises:
        TypeError, ValueError: for a bad argument, before anything is sent.
        MismatchError, LostRankError: if the ranks disagree, or one is gone.

    Examples:
        >>> dist.gather_single(torch.ones(3), None if rank else torch.empty(2, 3), dst=0)
    """
    if dst is None and group_dst is None:
        dst = 0
    if is_compiling():
        args = tensor, gather_tensor, dst, group, async_op, group_dst
        return traced(gather_single, "gather_tensor", args, kwargs)
    arguments = {
        "tensor": tensor,
        "gather_tensor": gather_tensor,
        "dst": dst,
        "group_dst": group_dst,
    }
    return general_route("gather_single", _gather_single, group, async_op, kwargs, **arguments)


def _gather_single(
    call: Call, tensor: Tensor, gather_tensor: Tensor | None, dst: int | None, group_dst: int | None
) -> MaybeWork:
    call.tensor("tensor", tensor)
    root = call.peer("dst", dst, group_dst)
    if root != call.rank:
        whole = None
        source = call.writes({}).read(tensor, "tensor").view(-1)
    elif gather_tensor is None:
        call.refuse("gather_tensor must be specified on the destination rank.")
    else:
        whole, source = _stage_whole(call, "gather_tensor", gather_tensor, "tensor", tensor)
    steps = call.backend.gather_flat(whole, source, root, call.size)
    return call.send(steps, Description(GATHER, [tensor], root))


def gather_into_tensor(
    tensor: Tensor,
    gather_tensor: Tensor | None = None,
    dst: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
    **kwargs: Any,
) -> MaybeWork:
    """Another name for `gather_single`.

    Args:
        tensor: the input.
        gather_tensor: on the destination rank, room for every rank's elements.
        dst, group_dst: the destination, as a global rank or as a rank of the group.
        group: by default all ranks.
        async_op: return a `Work` at once, in place of waiting.

    Raises:
        TypeError, ValueError: for a bad argument, before anything is sent.
        MismatchError, LostRankError: if the ranks disagree, or one is gone.

    Examples:
        >>> dist.gather_into_tensor(torch.ones(3), None if rank else torch.empty(2, 3), dst=0)
    """
    return gather_single(tensor, gather_tensor, dst, group, async_op, group_dst, **kwargs)
