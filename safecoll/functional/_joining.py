"""Gathers tensors whose lengths may differ, and joins them along a dimension."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from safecoll._core.collectives.call import Group
from safecoll._core.collectives.general import is_non_member
from safecoll._torch.compiler import is_compiling, run_eagerly, traced_whole_or_eager
from safecoll.functional import _agreement as agreement
from safecoll.functional import _packing as packing
from safecoll.functional._group_info import GroupInfo, info_of
from safecoll.functional._primitives import primitive


@traced_whole_or_eager
def cat(
    kind: str, data: Any, dst: int | None, dim: int, pad: Any, with_lengths: bool, group: Group
) -> Any:
    name = kind + "_cat"
    if is_non_member(name, group):
        return None
    info = info_of(name, group)
    root = info.root(name, "dst", dst)
    if not isinstance(dim, int):
        raise TypeError(f"{name}: dim is {dim!r}. Pass an int.")
    call = f"{name}(root={root}) along dim={dim}"
    if pad is not None:
        if not isinstance(pad, (int, float)):
            raise TypeError(f"{name}: pad is {pad!r}. Pass a number.")
        arguments = kind, f"{call} with pad", data, info, root, dim, with_lengths, pad
        if is_compiling():
            return run_eagerly(uneven_cat, *arguments)
        return uneven_cat(*arguments)
    if not is_compiling():
        return uneven_cat(kind, call, data, info, root, dim, with_lengths)
    from safecoll._torch import tracing

    if with_lengths or not (isinstance(data, Tensor) and tracing.WORKS):
        return run_eagerly(uneven_cat, kind, call, data, info, root, dim, with_lengths)
    tensor = torch.atleast_1d(data)
    if tensor.shape != (0,) and not -tensor.dim() <= dim < tensor.dim():
        return run_eagerly(uneven_cat, kind, call, data, info, root, dim, with_lengths)
    if not info.is_alone():
        from safecoll._core import compiling

        given = {"call": call, "tensor": tensor, "dim": dim}
        name = compiling.name_of(info.group)
        _, token = compiling.opaque(agreement.require_even, compiling.next_token(), name, "", given)
        compiling.finish_opaque_call(token)
    rows = tensor.movedim(dim, 0)
    gathered = primitive(kind, rows.reshape(-1), info, "SUM", root)
    length = gathered.shape[0] * rows.shape[0]
    return gathered.reshape((length, *rows.shape[1:])).movedim(0, dim).contiguous()


def uneven_cat(
    kind: str,
    call: str,
    data: Any,
    info: GroupInfo,
    root: int,
    dim: int,
    with_lengths: bool,
    pad: float | None = None,
) -> Any:
    leaves, rebuild = packing.flatten(kind + "_cat", data, info.size)
    leaves = [leaf._replace(tensor=torch.atleast_1d(leaf.tensor)) for leaf in leaves]
    for path, tensor, _ in leaves:
        if tensor.shape != (0,) and not -tensor.dim() <= dim < tensor.dim():
            raise ValueError(
                f"{kind}_cat: dim is {dim}, but data{path} has shape {list(tensor.shape)}. "
                "Pass one of its dimensions."
            )
    if pad is not None:
        leaves = agreement.padded(call, leaves, info, dim, pad)
    tensors, lengths = agreement.agree(call, leaves, info, dim)

    def send(bucket: list[Tensor], indices: list[int]) -> list[Tensor]:
        axes = [dim if tensor.dim() > 1 else 0 for tensor in bucket]
        rows = [tensor.movedim(axis, 0) for tensor, axis in zip(bucket, axes, strict=True)]
        shapes = [
            [
                (lengths[index][rank], *own.shape[1:])
                for index, own in zip(indices, rows, strict=True)
            ]
            for rank in range(info.size)
        ]
        longest = max(sum(torch.Size(shape).numel() for shape in each) for each in shapes)
        padding = bucket[0].new_zeros(longest - sum(own.numel() for own in rows))
        gathered = primitive(kind, packing.joined([*rows, padding]), info, "SUM", root)
        by_rank = [packing.pieces(*each) for each in zip(gathered, shapes, strict=False)]
        by_rank = by_rank or [packing.pieces(gathered.flatten(), [(0, *r.shape[1:]) for r in rows])]
        parts = zip(zip(*by_rank, strict=True), axes, strict=True)
        return [torch.cat([p.movedim(0, axis) for p in each], axis) for each, axis in parts]

    results = rebuild(packing.by_bucket(tensors, send))
    if with_lengths:
        return (results, rebuild(lengths))
    return results
