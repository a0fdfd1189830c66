"""Sends and receives between two ranks."""

from __future__ import annotations

import contextlib
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from safecoll._core.backends.backend import MAX_TAG
from safecoll._core.backends.transport import TorchFunctions
from safecoll._core.buffers.layout import tensors_in, with_aliases
from safecoll._core.buffers.specs import spec_of
from safecoll._core.buffers.staging import Unstaged
from safecoll._core.collectives.arguments import check_keywords
from safecoll._core.collectives.call import Call, Group, MaybeWork, traced
from safecoll._core.collectives.general import general_route, is_non_member
from safecoll._core.communicator import Staged, for_safe
from safecoll._core.observer import Description
from safecoll._faults.errors import ArgumentTypeError, ArgumentValueError
from safecoll._torch import Work, c10d, groups, operations
from safecoll._torch.compiler import is_compiling, run_eagerly
from safecoll._torch.dispatcher import is_profiling
from safecoll._torch.operations import BATCH, RECV, SEND, Step


def send(
    tensor: Tensor,
    dst: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_dst: int | None = None,
    **kwargs: Any,
) -> None:
    """Send `tensor` to another rank and wait for it to leave.

    Args:
        tensor: of the dtype and the number of elements that the peer receives.
        dst, group_dst: the destination, as a global rank or as a rank of the group.
        group: by default all ranks.
        tag: pairs it with the peer's half. NCCL ignores it, and pairs by order alone.

    Raises:
        TypeError, ValueError: for a bad argument, before anything is sent.
        MismatchError, LostRankError: if the ranks disagree, or one is gone.

    Examples:
        >>> _ = dist.recv(torch.empty(2), src=0) if rank else dist.send(torch.ones(2), dst=1)
    """
    if is_compiling():
        traced(send, "", (tensor, dst, group, tag, group_dst), kwargs)
        return
    spec = spec_of(tensor)
    fast = for_safe(group, spec)
    peer = fast.partner(dst, group_dst, tag) if fast else None
    if fast and peer is not None and not kwargs:
        fast.send(Step(SEND, ([tensor], peer, tag), None, peer), spec, False)
        fast.note_waited_p2p(tensor)
        return
    arguments = {"tensor": tensor, "dst": dst, "group_dst": group_dst, "tag": tag}
    general_route("send", _send, group, False, kwargs, **arguments)


def recv(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_src: int | None = None,
    **kwargs: Any,
) -> int:
    """Receive into `tensor`, from any rank if none is named. Returns the sender's global rank.

    Args:
        tensor: of the dtype and the number of elements that the peer sends.
        src, group_src: the source, as a global rank or as a rank of the group.
        group: by default all ranks.
        tag: pairs it with the peer's half. NCCL ignores it, and pairs by order alone.

    Raises:
        TypeError, ValueError: for a bad argument, before anything is sent.
        MismatchError, LostRankError: if the ranks disagree, or one is gone.

    Examples:
        >>> sender = dist.recv(torch.empty(2)) if rank else dist.send(torch.ones(2), dst=1)
    """
    if is_compiling():
        if src is None and group_src is None:
            return int(run_eagerly(recv, tensor, None, group, tag, **kwargs))
        traced(recv, "tensor", (tensor, src, group, tag, group_src), kwargs)
        if isinstance(group, int):
            return -1
        return _global_rank(group, src, group_src)
    spec = spec_of(tensor)
    fast = for_safe(group, spec)
    peer = fast.partner(src, group_src, tag) if fast else None
    if fast and peer is not None and not kwargs:
        fast.send(Step(RECV, ([tensor], peer, tag), None, peer), spec, False)
        fast.note_waited_p2p(tensor)
        if src is None:
            return _global_rank(group, src, group_src)
        return src
    arguments = {"tensor": tensor, "src": src, "group_src": group_src, "tag": tag}
    sender: int = general_route("recv", _receive, group, False, kwargs, **arguments)
    return sender


def _global_rank(group: Group, rank: Any, group_rank: Any) -> int:
    if rank is not None or group is None:
        return int(group_rank if rank is None else rank)
    return int(c10d.get_process_group_ranks(group)[group_rank])


def isend(
    tensor: Tensor,
    dst: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_dst: int | None = None,
    **kwargs: Any,
) -> MaybeWork:
    """Start sending `tensor`. The message is delivered even if its `Work` is dropped.

    Args:
        tensor: it must not be written until `wait()` has returned.
        dst, group_dst: the destination, as a global rank or as a rank of the group.
        group: by default all ranks.
        tag: pairs it with the peer's half. NCCL ignores it, and pairs by order alone.

    Raises:
        TypeError, ValueError: for a bad argument, before anything is sent.
        MismatchError, LostRankError: if the ranks disagree, or one is gone.

    Examples:
        >>> work = dist.isend(torch.ones(2), 1 - rank)
        >>> assert dist.recv(torch.empty(2), 1 - rank) == 1 - rank and work.wait()
    """
    if is_compiling():
        return run_eagerly(isend, tensor, dst, group, tag, group_dst, **kwargs)
    spec = spec_of(tensor)
    fast = for_safe(group, spec)
    peer = fast.partner(dst, group_dst, tag) if fast else None
    if fast and peer is not None and not kwargs:
        return fast.send(Step(SEND, ([tensor], peer, tag), None, peer), spec, True)
    if "group_src" in kwargs and sys._getframe(1).f_code is c10d.batch_isend_irecv.__code__:
        group_dst = kwargs.pop("group_src")  # It takes any function but its own isend for irecv.
    arguments = {"tensor": tensor, "dst": dst, "group_dst": group_dst, "tag": tag}
    return general_route("isend", _send, group, True, kwargs, **arguments)


def irecv(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_src: int | None = None,
    **kwargs: Any,
) -> MaybeWork:
    """Start receiving into `tensor`, from any rank if none is named.

    Args:
        tensor: it must not be used until `wait()` has returned.
        src, group_src: the source, as a global rank or as a rank of the group.
        group: by default all ranks.
        tag: pairs it with the peer's half. NCCL ignores it, and pairs by order alone.

    Raises:
        TypeError, ValueError: for a bad argument, before anything is sent.
        MismatchError, LostRankError: if the ranks disagree, or one is gone.

    Examples:
        >>> work = dist.irecv(torch.empty(2), 1 - rank)
        >>> dist.send(torch.ones(2), 1 - rank)
        >>> assert work.wait()
    """
    if is_compiling():
        return run_eagerly(irecv, tensor, src, group, tag, group_src, **kwargs)
    spec = spec_of(tensor)
    fast = for_safe(group, spec)
    peer = fast.partner(src, group_src, tag) if fast else None
    if fast and peer is not None and not kwargs:
        kept = Unstaged(tensor, is_written=True)
        kept.note_first_bytes(tensor, is_plain=True)
        return fast.send(Step(RECV, ([tensor], peer, tag), None, peer), spec, True, kept=kept)
    arguments = {"tensor": tensor, "src": src, "group_src": group_src, "tag": tag}
    return general_route("irecv", _receive, group, True, kwargs, **arguments)


def _send(call: Call, tensor: Tensor, dst: Any, group_dst: Any, tag: Any) -> MaybeWork:
    peer = _check(call, True, tensor, dst, group_dst, tag, call.is_deferred)
    call.writes({})
    return _launch(call, tensor, _step(call, True, tensor, peer, operator.index(tag)))


def _receive(call: Call, tensor: Tensor, src: Any, group_src: Any, tag: Any) -> Any:
    """Return the work of an async call, and otherwise the sender's global rank."""
    peer = _check(call, False, tensor, src, group_src, tag, call.is_deferred)
    call.writes({"tensor": tensor})
    returned = _launch(call, tensor, _step(call, False, tensor, peer, operator.index(tag)))
    if call.async_op:
        return returned
    if returned is None:
        return _global_rank(call.group, src, peer)
    return int(returned)


def _launch(call: Call, tensor: Tensor, step: Step) -> Any:
    returned = call.send([step], Description(step.operation, [tensor], step.root))
    if not (call.async_op or call.is_deferred):
        call.communicator.note_waited_p2p(tensor)
    return returned


def _check(
    call: Call, is_send: bool, tensor: Tensor, rank: Any, group_rank: Any, tag: Any, batched: bool
) -> int | None:
    """Check one p2p call, and return its peer's group rank; None for any."""
    call.tensor("tensor", tensor)
    if not call.backend.lowest_tag <= call.integer("tag", tag) <= MAX_TAG:
        call.refuse(f"tag is {tag}. Pass a number from 0 to {MAX_TAG}.")
    if not is_send and rank is None and group_rank is None:
        if call.size == 1:
            call.refuse("the group has no other rank to receive from.")
        # A receive that names its peer can be compared beforehand, and ends if the peer does.
        # A profile shows the call as it was written.
        if call.size == 2 and call.backend.receives_from_any and not is_profiling():
            return 1 - call.rank
        return None
    name = "dst" if is_send else "src"
    peer = call.peer(name, rank, group_rank)
    if peer == call.rank and not call.backend.sends_to_itself(batched):
        call.refuse(f"{name} is this rank itself. Name another rank, or use Tensor.copy_().")
    return peer


def _step(call: Call, is_send: bool, tensor: Tensor, peer: int | None, tag: int) -> Step:
    if is_send:
        return Step(SEND, ([call.stage.read(tensor, "tensor")], peer, tag), None, peer)
    buffer = call.stage.written(tensor, "tensor")
    call.stage.note_first_bytes(buffer)
    if peer is None:
        return call.backend.receive_from_any(buffer, tag)
    return Step(RECV, ([buffer], peer, tag), None, peer)


def check_op(op: object, *_: object, **__: object) -> None:
    if op not in (isend, irecv, c10d.isend, c10d.irecv):
        raise ArgumentValueError(f"Invalid ``op``: {op!r}. Pass isend or irecv.")


class P2POp(c10d.P2POp):  # type: ignore[misc]
    """One entry of `batch_isend_irecv`.

    Args:
        op: `isend` or `irecv`, safecoll's or torch's.
        tensor: what to send, or where to receive.
        peer, group_peer: as a global rank or as a rank of the group.
        group: by default all ranks.
        tag: pairs it with the peer's half. NCCL ignores it, and pairs by order alone.

    Raises:
        TypeError, ValueError: for a bad argument, before anything is sent.

    Examples:
        >>> sending = dist.P2POp(dist.isend, torch.ones(2), 1 - rank)
    """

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
        **kwargs: Any,
    ) -> None:
        check_op(op)
        if not isinstance(tensor, Tensor):
            raise ArgumentTypeError(
                f"P2POp: tensor is of type {type(tensor).__name__}. Pass a torch.Tensor."
            )
        if (peer is None) == (group_peer is None):
            raise ArgumentValueError("P2POp: pass exactly one of peer and group_peer.")
        if operations.NAMES_GROUP_RANKS:
            super().__init__(op, tensor, peer, group, tag, group_peer, **kwargs)
        else:
            if peer is None:
                peer = c10d.get_global_rank(group or groups.default_group(), group_peer)
            super().__init__(op, tensor, peer, group, tag, **kwargs)


def batch_isend_irecv(p2p_op_list: Sequence[Any], **kwargs: Any) -> list[Work]:
    """Start several sends and receives together, and return their `Work`s.

    Args:
        p2p_op_list: a `P2POp` for each, all on one group.

    Raises:
        TypeError, ValueError: for a bad argument, before anything is sent.
        MismatchError, LostRankError: if the ranks disagree, or one is gone.

    Examples:
        >>> batch = [dist.P2POp(op, torch.ones(2), 1 - rank) for op in (dist.isend, dist.irecv)]
        >>> assert all(work.wait() for work in dist.batch_isend_irecv(batch))
    """
    if is_compiling():
        return run_eagerly(batch_isend_irecv, p2p_op_list, **kwargs)  # type: ignore[no-any-return]
    is_list = isinstance(p2p_op_list, (list, tuple)) and p2p_op_list
    if not (is_list and all(isinstance(entry, c10d.P2POp) for entry in p2p_op_list)):
        raise ArgumentValueError("Invalid ``p2p_op_list``. Pass a list of one or more P2POp.")
    group, *others = {entry.group or groups.default_group() for entry in p2p_op_list}
    if others:
        raise ArgumentValueError(
            "All ops need to use the same group. Make one batch for each group."
        )
    if is_non_member("batch_isend_irecv", group):
        return []

    check_keywords("batch_isend_irecv", kwargs)
    calls, steps = _stage_batch(group, p2p_op_list)
    if Call.inspector:
        for call, step in zip(calls, steps, strict=True):
            described = Description(step.operation, [call.named["tensor"]], step.root)
            afterwards = Call.inspector(call, described)
            if afterwards:
                afterwards()
    batch = list(map(_for_torch, p2p_op_list, steps))
    communicator = calls[0].communicator
    functions = TorchFunctions(group, kwargs, communicator.observer, Description(BATCH))
    whole = Step(BATCH, (batch,))
    with contextlib.ExitStack() as launching:
        for call, step in zip(calls, steps, strict=True):
            if call.stage.must_copy_back:
                launching.enter_context(call.backend.launching(step, call.stage))
        communicator.send(whole, None, False, Staged([whole], transport=functions))
    return _works_of_batch(functions.returned, calls, steps)


def _for_torch(entry: Any, step: Step) -> Any:
    """A copy of the entry, with torch's function and the staged tensor."""
    staged = object.__new__(c10d.P2POp)
    vars(staged).update(vars(entry))
    staged.group = entry.group or groups.default_group()
    staged.op = c10d.isend if step.operation is SEND else c10d.irecv
    [staged.tensor] = with_aliases(tensors_in(step.buffers))
    return staged


def _works_of_batch(works: list[Any], calls: list[Call], steps: list[Step]) -> list[Work]:
    communicator = calls[0].communicator
    if len(works) == len(calls):
        return [
            communicator.work_for([work], step, call.stage)
            for work, step, call in zip(works, steps, calls, strict=True)
        ]
    if not works:
        return []
    stage = calls[0].stage
    for call in calls[1:]:  # NCCL returns one work for the whole batch.
        stage.absorb(call.stage)
    awaited = next((step for step in steps if step.operation is not SEND), steps[0])
    return [communicator.work_for(works, awaited, stage)]


def _stage_batch(group: Any, batch: Sequence[Any]) -> tuple[list[Call], list[Step]]:
    name = "batch_isend_irecv"
    checked = []
    destinations = {}
    for index, entry in enumerate(batch):
        call = Call(f"{name}: p2p_op_list[{index}]", group, True, {}, entry.tensor)
        is_send = entry.op in (isend, c10d.isend)
        peer = _check(call, is_send, entry.tensor, entry.peer, None, entry.tag, batched=True)
        checked.append((call, is_send, entry.tensor, peer, entry.tag))
        if not is_send:
            destinations[f"p2p_op_list[{index}].tensor"] = entry.tensor
    regions = Call(name, group, True, {}, batch[0].tensor).separate_regions(destinations)
    for call, *_ in checked:
        call.open_stage(regions)
    return [call for call, *_ in checked], [_step(*each) for each in checked]
