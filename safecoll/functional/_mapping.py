"""Applies one collective to a tensor, or to every tensor of nested data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from safecoll._core.buffers import reductions
from safecoll._torch.compiler import (
    is_compiling,
    run_eagerly,
    run_uncompiled_after_graph_break,
    traced_whole_or_eager,
)
from safecoll.functional import _agreement as agreement
from safecoll.functional import _arithmetic as arithmetic
from safecoll.functional import _packing as packing
from safecoll.functional._group_info import GroupInfo


@traced_whole_or_eager
def elementwise(
    call: str, data: Any, info: GroupInfo, send: Callable[[Tensor], Tensor], op: str | None = None
) -> Any:
    """Apply a collective that treats every element alike."""
    if isinstance(data, Tensor):
        check_tensor(call.partition("(")[0], data, op)
        return arithmetic.as_result(send(data), data, op, False)

    def send_bucket(tensors: list[Tensor], _: object) -> list[Tensor]:
        return packing.pieces(send(packing.joined(tensors)), [tensor.shape for tensor in tensors])

    return nested(call, data, info, send_bucket, op)


@run_uncompiled_after_graph_break
def nested(
    call: str,
    data: Any,
    info: GroupInfo,
    send: Callable[[list[Tensor], list[int]], Sequence[Tensor]],
    op: str | None,
    check: Callable[[agreement.Leaf], object] = id,
) -> Any:
    if is_compiling():
        return run_eagerly(nested, call, data, info, send, op, check)
    name = call.partition("(")[0]
    leaves, rebuild = packing.flatten(name, data, info.size)
    for leaf in leaves:
        check_tensor(name, leaf.tensor, op)
        check(leaf)
    tensors, _ = agreement.agree(call, leaves, info)
    results = zip(packing.by_bucket(tensors, send), tensors, leaves, strict=True)
    return rebuild(
        [arithmetic.as_result(result, given, op, leaf.is_number) for result, given, leaf in results]
    )


def check_tensor(call: str, tensor: Tensor, op: str | None) -> None:
    """Refuse what a later collective would, while nothing has been sent."""
    packing.check_dense(call, "", tensor)
    if op is not None and op != "AVG":
        reductions.require_defined(call, op, tensor.dtype)
