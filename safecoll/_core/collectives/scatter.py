"""Calls that hand out one rank's tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, is_grad_enabled

from safecoll._core.buffers.specs import is_safe_list, spec_of
from safecoll._core.buffers.staging import shaped
from safecoll._core.collectives.call import Call, Group, MaybeWork, traced
from safecoll._core.collectives.general import general_route
from safecoll._core.communicator import for_safe
from safecoll._core.observer import Description
from safecoll._torch.compiler import is_compiling
from safecoll._torch.operations import BROADCAST, SCATTER, Step


def broadcast(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
    **kwargs: Any,
) -> MaybeWork:
    """Write the source rank's `tensor` to every other rank's.

    Args:
        tensor: the input on the source rank, and the destination on the others.
        src, group_src: the source, as a global rank or as a rank of the group.
        group: by default all ranks.
        async_op: return a `Work` at once, in place of waiting.

    Raises:
        TypeError, ValueError: for a bad argument, before anything is sent.
        MismatchError, LostRankError: if the ranks disagree, or one is gone.

    Examples:
        >>> dist.broadcast(torch.randn(2), src=0)
    """
    if is_compiling():
        return traced(broadcast, "tensor", (tensor, src, group, async_op, group_src), kwargs)
    spec = spec_of(tensor)
    fast = for_safe(group, spec)
    root = fast.peer(src, group_src) if fast else None
    if fast and root is not None and not (kwargs or (spec.requires_grad and is_grad_enabled())):
        return fast.send(Step(BROADCAST, ([tensor],), None, root), spec, async_op)

    arguments = {"tensor": tensor, "src": src, "group_src": group_src}
    return general_route("broadcast", _broadcast, group, async_op, kwargs, **arguments)


def _broadcast(call: Call, tensor: Tensor, src: int | None, group_src: int | None) -> MaybeWork:
    call.tensor("tensor", tensor)
    root = call.peer("src", src, group_src)
    if root == call.rank:
        buffer = call.writes({}).read(tensor, "tensor")
        call.stage.results.append(tensor)
    else:
        buffer = call.writes({"tensor": tensor}).written(tensor, "tensor")
    step = Step(BROADCAST, ([buffer],), None, root)
    return call.send([step], Description(BROADCAST, [tensor], root))


def scatter(
    tensor: Tensor,
    scatter_list: Sequence[Tensor] | None = None,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
    **kwargs: Any,
) -> MaybeWork:
    """Write entry r of the source rank's `scatter_list` to rank r's `tensor`.

    Args:
        tensor: the destination.
        scatter_list: on the source rank, an input for each rank.
        src, group_src: the source, as a global rank or as a rank of the group.
        group: by default all ranks.
        async_op: return a `Work` at once, in place of waiting.

    Raises:
        TypeError, ValueError: for a bad argument, before anything is sent.
        MismatchError, LostRankError: if the ranks disagree, or one is gone.

    Examples:
        >>> dist.scatter(torch.empty(3), None if rank else list(torch.ones(2, 3)), src=0)
    """
    if src is None and group_src is None:
        src = 0
    if is_compiling():
        args = tensor, scatter_list, src, group, async_op, group_src
        return traced(scatter, "tensor", args, kwargs)
    spec = spec_of(tensor)
    fast = for_safe(group, spec)
    root = fast.peer(src, group_src) if fast else None
    if fast and root is not None and not spec.is_tracked and not kwargs:
        if root != fast.rank:
            if scatter_list is None:
                return fast.send(Step(SCATTER, ([tensor], []), None, root), spec, async_op)
        elif is_safe_list(scatter_list, fast.size, tensor, spec, root):
            return fast.send(Step(SCATTER, ([tensor], [scatter_list]), None, root), spec, async_op)

    arguments = {"tensor": tensor, "scatter_list": scatter_list, "src": src, "group_src": group_src}
    return general_route("scatter", _scatter, group, async_op, kwargs, **arguments)


def _scatter(
    call: Call, tensor: Tensor, scatter_list: Any, src: int | None, group_src: int | None
) -> MaybeWork:
    call.tensor("tensor", tensor)
    root = call.peer("src", src, group_src)
    inputs = call.list_on_root("scatter_list", scatter_list, root, "source", tensor)
    output = call.writes({"tensor": tensor}).written(tensor, "tensor")
    sources = []
    for rank, (name, entry) in enumerate(inputs.items()):
        in_place = (output, 0) if rank == root else None
        sources.append(shaped(call.stage.read(entry, name, in_place), output.shape))
    step = Step(SCATTER, ([output], [sources] if sources else []), None, root)
    return call.send([step], Description(SCATTER, [tensor], root))
