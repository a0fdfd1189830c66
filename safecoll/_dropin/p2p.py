"""Sends and receives between two ranks."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from safecoll import _compat
from safecoll._backends.route import Route, fast_route
from safecoll._buffers.staging import Stage
from safecoll._buffers.transfer import Transfer
from safecoll._compat import Work, c10d, is_compiling
from safecoll._dropin.call import Call, Group, MaybeWork
from safecoll._dropin.compiled import run_eagerly, traced
from safecoll._dropin.elsewhere import answered_elsewhere, is_outsider

_MAX_TAG = 2**31 - 1


def send(
    tensor: Tensor,
    dst: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_dst: int | None = None,
    **kwargs: Any,
) -> None:
    """Send `tensor` to another rank and wait for it to leave."""
    if is_compiling():
        numbers = {"dst": dst, "tag": tag, "group_dst": group_dst}
        traced(send, {}, {"tensor": tensor}, numbers, None, group, False, kwargs)
        return
    route = None if kwargs else fast_route(group, tensor)
    if route and (peer := _fast_peer(route, dst, group_dst, tag, True)) is not None:
        route.finish(route.group.send([tensor], peer, tag), False)
    elif not answered_elsewhere("send", locals()):
        _staged(Call("send", group, False, kwargs), tensor, dst, group_dst, tag)


def recv(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_src: int | None = None,
    **kwargs: Any,
) -> int:
    """Receive into `tensor`, from any rank if none is named. Returns the sender's global rank."""
    if is_compiling():
        if src is None and group_src is None:
            return run_eagerly(recv, tensor, None, group, tag, **kwargs)  # type: ignore[no-any-return]
        numbers = {"src": src, "tag": tag, "group_src": group_src}
        traced(recv, {"tensor": tensor}, {}, numbers, None, group, False, kwargs)
        if isinstance(group, int):
            return -1
        named: Any = group_src if src is None else src
        return int(
            named
            if src is not None or group is None
            else c10d.get_process_group_ranks(group)[named]
        )
    route = None if kwargs or src is None else fast_route(group, tensor)
    if (
        route
        and src is not None
        and (peer := _fast_peer(route, src, group_src, tag, False)) is not None
    ):
        route.finish(route.group.recv([tensor], peer, tag), False)
        return src
    if answer := answered_elsewhere("recv", locals()):
        return answer.value  # type: ignore[no-any-return]
    sender: int = _staged(Call("recv", group, False, kwargs), tensor, src, group_src, tag)
    return sender


def isend(
    tensor: Tensor,
    dst: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_dst: int | None = None,
    **kwargs: Any,
) -> MaybeWork:
    """Start sending `tensor`. The message is delivered even if the handle is dropped."""
    if is_compiling():
        return run_eagerly(isend, tensor, dst, group, tag, group_dst, **kwargs)
    if "group_src" in kwargs and sys._getframe(1).f_code is c10d.batch_isend_irecv.__code__:
        group_dst = kwargs.pop("group_src")  # It takes any function but its own isend for irecv.
    route = None if kwargs else fast_route(group, tensor)
    if route and (peer := _fast_peer(route, dst, group_dst, tag, True)) is not None:
        return _fast_handle(route, route.group.send([tensor], peer, tag), None)
    if answer := answered_elsewhere("isend", locals()):
        return answer.value
    return _staged(Call("isend", group, True, kwargs), tensor, dst, group_dst, tag)


def irecv(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_src: int | None = None,
    **kwargs: Any,
) -> MaybeWork:
    """Start receiving into `tensor`, from any rank if none is named."""
    if is_compiling():
        return run_eagerly(irecv, tensor, src, group, tag, group_src, **kwargs)
    route = None if kwargs else fast_route(group, tensor)
    if route and (peer := _fast_peer(route, src, group_src, tag, False)) is not None:
        return _fast_handle(route, route.group.recv([tensor], peer, tag), tensor)
    if answer := answered_elsewhere("irecv", locals()):
        return answer.value
    return _staged(Call("irecv", group, True, kwargs), tensor, src, group_src, tag)


def _fast_peer(
    route: Route, rank: object, group_rank: object, tag: object, is_send: bool
) -> int | None:
    """The peer's group rank, if the transfer can start at once. The checks are told of it."""
    peer = route.peer(rank, group_rank)
    if peer in (None, route.rank) or type(tag) is not int or not 0 <= tag <= _MAX_TAG:
        return None
    if route.ledger:
        route.ledger.note_transfer(is_send, peer)
    return peer


def _fast_handle(route: Route, work: Any, destination: Tensor | None) -> MaybeWork:
    if route.backend != "gloo":
        return work
    stage = Stage("")
    if destination is not None:
        stage.results.append(destination)
    return Transfer(work, stage, destination is None, route.timeout, route.explain)


def _staged(call: Call, tensor: Tensor, rank: Any, group_rank: Any, tag: Any) -> Any:
    with call:
        is_send = "send" in call.name
        address = _check(call, is_send, tensor, rank, group_rank, tag, call.queue is not None)
        stage = call.writes({} if is_send else {"tensor": tensor})
        buffer = (stage.read if is_send else stage.written)(tensor, "tensor")
        if not address and not buffer.numel() and call.route.backend == "gloo":
            buffer = buffer.new_empty(1)  # Gloo needs room for a byte to receive from any rank.
        returned = call.send(call.name, buffer, tag=tag, **address)
        if not call.async_op:
            stage.land()
            return returned
        return _handle(call, returned, is_send)


def _check(
    call: Call, is_send: bool, tensor: Tensor, rank: Any, group_rank: Any, tag: Any, batched: bool
) -> dict[str, int]:
    """Check one transfer, and return the keyword that names its peer to torch."""
    call.tensor("tensor", tensor)
    is_gloo, name = call.route.backend == "gloo", "dst" if is_send else "src"
    if not (0 if is_gloo else -_MAX_TAG) <= call.integer("tag", tag) <= _MAX_TAG:
        call.refuse(f"tag is {tag}. Pass a number from 0 to {_MAX_TAG}.")
    if not is_send and rank is None and group_rank is None:
        if call.route.size == 1:
            call.refuse("the group has no other rank to receive from.")
        return {}
    peer = call.peer(name, rank, group_rank)
    # NCCL can pair a send to this rank with its receive when both are in one batch.
    if peer == call.route.rank and (is_gloo or not batched) and call.route.backend != "other":
        call.refuse(f"{name} is this rank itself. Name another rank, or use Tensor.copy_().")
    return call.address(name, peer)


def _handle(call: Call, work: Any, is_send: bool) -> MaybeWork:
    if not hasattr(work, "wait"):
        call.stage.land()
        return work
    if call.route.backend == "gloo":
        return Transfer(work, call.stage, is_send, call.route.timeout, call.route.explain)
    return work if call.queue is not None else call.handle([work], None)


def check_op(op: object) -> None:
    if op not in (isend, irecv, c10d.isend, c10d.irecv):
        raise ValueError(f"Invalid ``op``: {op!r}. Pass isend or irecv.")


class P2POp(c10d.P2POp):  # type: ignore[misc]
    """One entry of `batch_isend_irecv`. `op` is `isend` or `irecv`, safecoll's or torch's."""

    def __new__(cls, *args: Any, **kwargs: Any) -> P2POp:
        return object.__new__(cls)

    def __init__(
        self,
        op: Callable[..., Any],
        tensor: Tensor,
        peer: int | None = None,
        group: Group = None,
        tag: int = 0,
        group_peer: int | None = None,
    ) -> None:
        check_op(op)
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"P2POp: tensor is of type {type(tensor).__name__}. Pass a torch.Tensor."
            )
        if (peer is None) == (group_peer is None):
            raise ValueError("P2POp: pass exactly one of peer and group_peer.")
        if "group_peer" in _compat.parameters_of("P2POp"):
            super().__init__(op, tensor, peer, group, tag, group_peer)
        else:
            if peer is None:
                peer = c10d.get_global_rank(group or _compat.default_group(), group_peer)
            super().__init__(op, tensor, peer, group, tag)


def batch_isend_irecv(p2p_op_list: Sequence[Any]) -> list[Work]:
    """Start several sends and receives together, and return their handles."""
    if is_compiling():
        return run_eagerly(batch_isend_irecv, p2p_op_list)  # type: ignore[no-any-return]
    name, operations = "batch_isend_irecv", p2p_op_list
    is_list = isinstance(operations, (list, tuple)) and operations
    if not (is_list and all(isinstance(operation, c10d.P2POp) for operation in operations)):
        raise ValueError("Invalid ``p2p_op_list``. Pass a list of one or more P2POp.")
    groups = {operation.group or _compat.default_group() for operation in operations}
    if len(groups) > 1:
        raise ValueError("All ops need to use the same group. Make one batch for each group.")
    if is_outsider(name, group := groups.pop()):
        return []

    sends = [operation.op in (isend, c10d.isend) for operation in operations]
    calls = [Call(f"{name}: p2p_op_list[{index}]", group, True, {}) for index in range(len(sends))]
    destinations = {}
    for index, (call, is_send, entry) in enumerate(zip(calls, sends, operations, strict=True)):
        _check(call, is_send, entry.tensor, entry.peer, None, entry.tag, batched=True)
        if not is_send:
            destinations[f"p2p_op_list[{index}].tensor"] = entry.tensor
    regions = Call(name, group, True, {}).separate_regions(destinations)

    staged = []
    for call, is_send, entry in zip(calls, sends, operations, strict=True):
        stage = call.open_stage(regions)
        buffer = (stage.read if is_send else stage.written)(entry.tensor, "tensor")
        function = c10d.isend if is_send else c10d.irecv
        staged.append(c10d.P2POp(function, buffer, entry.peer, group, entry.tag))
    works = c10d.batch_isend_irecv(staged)
    if len(works) == len(calls):
        return [_handle(*each) for each in zip(calls, works, sends, strict=True)]
    # NCCL returns one work for the whole batch.
    for call in calls[1:]:
        calls[0].stage.absorb(call.stage)
    return [calls[0].handle(works, None)] if works else []
