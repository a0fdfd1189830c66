"""Collectives in which each rank sends something else to each peer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from safecoll._core.collectives.all_to_all import all_to_all_single
from safecoll._torch import untyped_torch
from safecoll.functional import _agreement as agreement
from safecoll.functional._group_info import GroupInfo, carrying_device


class _RowExchange(torch.autograd.Function):
    """Gradients go back the way that the rows came."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, sent: list[int], received: list[int], info: GroupInfo
    ) -> Tensor:
        ctx.way_back = received, sent, info
        if info.is_alone():
            return rows.clone(memory_format=torch.contiguous_format)
        carried = rows.detach().to(carrying_device(info.group, rows.device))
        result = carried.new_empty((sum(received), *rows.shape[1:]))
        all_to_all_single(result, carried, received, sent, info.group)
        return result.to(rows.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _route(gradient, *ctx.way_back), None, None, None


_route: Any = _RowExchange.apply


def shifted(tensor: Tensor, by: int, info: GroupInfo) -> Tensor:
    ranks = range(info.size)
    sent, received = (
        [int(r == (info.rank + step) % info.size) for r in ranks] for step in (by, -by)
    )
    result: Tensor = _route(tensor.unsqueeze(0), sent, received, info)
    if result.requires_grad:
        return result.squeeze(0).clone()
    return result.squeeze(0)


def exchanged(parts: Any, info: GroupInfo) -> list[Tensor]:
    problem = _problem_with(parts, info.size)
    # One rank's bad argument is then a disagreement, which every rank hears of.
    leaves = [] if problem else [agreement.Leaf("", _joined(parts))]
    rows, _ = agreement.agree(f"all_to_all({problem or ''})", leaves, info, 0)
    if problem:
        raise ValueError(f"all_to_all: {problem}.")
    sent = [len(part) for part in parts]
    ones = [1] * info.size
    received = _route(torch.tensor(sent, device="cpu"), ones, ones, info).tolist()
    arrived = _route(rows[0], sent, received, info)
    return list(untyped_torch.split_with_sizes_copy(arrived, received))


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part for part in parts if part.shape != (0,)] or [*parts])


def _problem_with(parts: Any, size: int) -> str | None:
    if not (isinstance(parts, (list, tuple)) and len(parts) == size):
        if isinstance(parts, (list, tuple)):
            given = f"has {len(parts)} entries"
        else:
            given = f"is of type {type(parts).__name__}"
        return f"parts {given}; pass a list of one tensor for each of the {size} ranks"
    for index, part in enumerate(parts):
        if not (isinstance(part, Tensor) and part.dim() and part.layout is torch.strided):
            return f"parts[{index}] is not a dense tensor with a dimension 0; pass one"
    forms = {(part.dtype, part.device, part.shape[1:]) for part in parts if part.shape != (0,)}
    if len(forms) > 1:
        return "parts differ in more than dimension 0; give them one dtype, device and row"
    return None
