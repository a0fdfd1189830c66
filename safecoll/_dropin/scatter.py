"""Calls that hand out one rank's tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from safecoll._backends.direct import Direct
from safecoll._backends.route import fast_route, options
from safecoll._buffers.layout import is_safe_list, is_tracked
from safecoll._checks.fingerprint import of_tensor
from safecoll._compat import is_compiling
from safecoll._dropin.call import Call, Group, MaybeWork, shaped
from safecoll._dropin.compiled import traced
from safecoll._dropin.elsewhere import answered_elsewhere


def broadcast(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
    **kwargs: Any,
) -> MaybeWork:
    """Write the source rank's `tensor` to every other rank's."""
    if is_compiling():
        ranks = {"src": src, "group_src": group_src}
        return traced(broadcast, {"tensor": tensor}, {}, ranks, None, group, async_op, kwargs)
    route = None if kwargs else fast_route(group, tensor)
    if route and (root := route.peer(src, group_src)) is not None:
        if route.ledger:
            route.ledger.post_tensor("broadcast", tensor, None, root)
        if route.direct and not async_op and route.direct.broadcast(tensor, root):
            return None
        work = route.group.broadcast([tensor], options("Broadcast", async_op, None, root))
        return route.finish(work, async_op)

    if answer := answered_elsewhere("broadcast", locals()):
        return answer.value
    with Call("broadcast", group, async_op, kwargs) as call:
        call.tensor("tensor", tensor)
        root = call.peer("src", src, group_src)
        call.identify(of_tensor, "broadcast", tensor, None, root)
        if root == call.route.rank:
            buffer = call.writes({}).read(tensor, "tensor")
            call.stage.results.append(tensor)
        else:
            buffer = call.writes({"tensor": tensor}).written(tensor, "tensor")
        if not call.sent_directly(Direct.broadcast, buffer, root):
            call.collective("broadcast", buffer, **call.address("src", root))
        return call.finish()


def scatter(
    tensor: Tensor,
    scatter_list: Sequence[Tensor] | None = None,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
    **kwargs: Any,
) -> MaybeWork:
    """Write entry r of the source rank's `scatter_list` to rank r's `tensor`."""
    if src is None and group_src is None:
        src = 0
    if is_compiling():
        reads, ranks = {"scatter_list": scatter_list}, {"src": src, "group_src": group_src}
        return traced(scatter, {"tensor": tensor}, reads, ranks, None, group, async_op, kwargs)
    route = None if kwargs else fast_route(group, tensor)
    if route and not is_tracked(tensor) and (root := route.peer(src, group_src)) is not None:
        is_root = root == route.rank
        if (
            is_safe_list(scatter_list, route.size, tensor, root)
            if is_root
            else scatter_list is None and route.serves_off_root(async_op)
        ):
            if route.ledger:
                route.ledger.post_tensor("scatter", tensor, None, root)
            scattering = options("Scatter", async_op, None, root)
            work = route.group.scatter([tensor], [scatter_list] if is_root else [], scattering)
            return route.finish(work, async_op)

    if answer := answered_elsewhere("scatter", locals()):
        return answer.value
    with Call("scatter", group, async_op, kwargs) as call:
        call.tensor("tensor", tensor)
        root = call.peer("src", src, group_src)
        call.identify(of_tensor, "scatter", tensor, None, root)
        inputs = call.list_on_root("scatter_list", scatter_list, root, "source", tensor)
        stage = call.writes({"tensor": tensor})
        output = stage.written(tensor, "tensor")
        sources = [
            shaped(stage.read(entry, name, (output, 0) if rank == root else None), output.shape)
            for rank, (name, entry) in enumerate(inputs.items())
        ]
        call.collective("scatter", output, sources or None, **call.address("src", root))
        return call.finish()
