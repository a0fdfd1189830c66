"""Puts the rows that ranks have evaluated back in the order of the dataset."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from safecoll._core.collectives.call import Group
from safecoll._core.collectives.overrides import is_non_member
from safecoll._faults.text import name_ranks
from safecoll._torch.compiler import is_compiling, run_eagerly, run_uncompiled_after_graph_break
from safecoll.functional import _agreement as agreement
from safecoll.functional import _packing as packing
from safecoll.functional._agreement import Leaf
from safecoll.functional._group_info import GroupInfo, info_of
from safecoll.functional._joining import uneven_cat

_NAME = "all_gather_samples"


@run_uncompiled_after_graph_break
def gather(data: Any, indices: Any, group: Group) -> Any:
    if is_compiling():
        return run_eagerly(gather, data, indices, group)
    if is_non_member(_NAME, group):
        return None
    info = info_of(_NAME, group)
    leaves, _ = packing.flatten(_NAME, data, info.size)
    own = _as_a_tensor(indices)
    _raise_on_every_rank(_problem_of(own, leaves), info)
    assert own is not None
    numbers = uneven_cat("all_gather", _NAME, own, info, 0, 0, False)
    joined = uneven_cat("all_gather", _NAME, data, info, 0, 0, False)
    ordered, places = numbers.sort(stable=True)
    is_first = torch.ones_like(ordered, dtype=torch.bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    rows = places[is_first]
    leaves, rebuild = packing.flatten(_NAME, joined, 1)
    return rebuild([leaf.tensor[rows.to(leaf.tensor.device)] for leaf in leaves])


def _as_a_tensor(indices: Any) -> Tensor | None:
    """None unless they are whole numbers in one dimension."""
    try:
        tensor: Tensor = torch.atleast_1d(torch.as_tensor(indices, device="cpu"))
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None
    is_whole = not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool)
    if tensor.dim() > 1 or (len(tensor) and not is_whole):
        return None
    return tensor.long()


def _problem_of(indices: Tensor | None, leaves: Sequence[Leaf]) -> str:
    if indices is None:
        return "indices is not a list or a one-dimensional tensor of whole numbers"
    for leaf in leaves:
        rows = len(torch.atleast_1d(leaf.tensor))
        if rows != len(indices):
            return f"data{leaf.path} has {rows} rows, and indices has {len(indices)}"
    return ""


def _raise_on_every_rank(problem: str, info: GroupInfo) -> None:
    if not any(flag for [flag] in agreement.exchange([bool(problem)], info)):
        return
    problems = agreement.exchange_json(problem, info)
    first = next(filter(None, problems))
    ranks = [rank for rank, each in zip(info.members(), problems, strict=True) if each == first]
    raise ValueError(f"{_NAME}: on {name_ranks(ranks)}, {first}. Pass one index for each row.")
