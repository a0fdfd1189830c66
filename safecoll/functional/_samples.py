"""Puts the rows that ranks have evaluated back in the order of the dataset."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from safecoll._core.collectives.call import Group
from safecoll._core.collectives.general import is_non_member
from safecoll._faults.text import name_ranks
from safecoll._torch import features, pytree
from safecoll._torch.compiler import is_compiling, run_eagerly, run_uncompiled_after_graph_break
from safecoll.functional import _agreement as agreement
from safecoll.functional import _packing as packing
from safecoll.functional._agreement import Leaf
from safecoll.functional._group_info import GroupInfo, info_of
from safecoll.functional._joining import uneven_cat
from safecoll.functional._objects import all_gather_object

_NAME = "all_gather_samples"


@run_uncompiled_after_graph_break
def gather(data: Any, indices: Any, group: Group) -> Any:
    if is_compiling():
        return run_eagerly(gather, data, indices, group)
    if is_non_member(_NAME, group):
        return None
    info = info_of(_NAME, group)
    own = _as_a_tensor(indices)
    data, lists = _without_lists_of_objects(data)
    leaves, _ = packing.flatten(_NAME, data, info.size)
    has_lists = _raise_on_every_rank(_problem_of(own, leaves, lists), bool(lists), info)
    assert own is not None
    numbers = uneven_cat("all_gather", _NAME, own, info, 0, 0, False)
    joined = uneven_cat("all_gather", _NAME, data, info, 0, 0, False)
    objects = _joined_lists(lists, len(numbers), group) if has_lists else {}
    ordered, places = numbers.sort(stable=True)
    is_first = torch.ones_like(ordered, dtype=torch.bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    rows = places[is_first]
    leaves, rebuild = packing.flatten(_NAME, joined, 1)
    result = rebuild([leaf.tensor[rows.to(leaf.tensor.device)] for leaf in leaves])

    def put_back(path: Any, value: Any) -> Any:
        whole = objects.get(packing.text_of_path(path))
        if whole is None:
            return value
        return [whole[row] for row in rows.tolist()] if whole else []

    return pytree.tree_map_with_path(put_back, result) if objects else result


def _without_lists_of_objects(data: Any) -> tuple[Any, dict[str, list[Any]]]:
    """The data with None in the place of each list that has no tensor, and those by their paths."""
    lists: dict[str, list[Any]] = {}

    def is_of_objects(value: Any) -> bool:
        return type(value) is list and not packing.has_a_tensor(value)

    def take_out(path: Any, value: Any) -> Any:
        if not is_of_objects(value):
            return value
        lists[packing.text_of_path(path)] = value
        return None

    features.NESTED_DATA.require()
    return pytree.tree_map_with_path(take_out, data, is_leaf=is_of_objects), lists


def _joined_lists(lists: dict[str, list[Any]], rows: int, group: Group) -> dict[str, list[Any]]:
    joined: dict[str, list[Any]] = {}
    for theirs in all_gather_object(lists, group=group):
        for path, objects in theirs.items():
            joined.setdefault(path, []).extend(objects)
    for path, objects in joined.items():
        if len(objects) not in (0, rows):
            raise ValueError(f"{_NAME}: data{path} is a list of objects on only some ranks.")
    return joined


def _as_a_tensor(indices: Any) -> Tensor | None:
    """Return the indices as a tensor, unless they are not whole numbers in one dimension."""
    try:
        tensor: Tensor = torch.atleast_1d(torch.as_tensor(indices, device="cpu"))
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None
    is_whole = not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool)
    if tensor.dim() > 1 or (len(tensor) and not is_whole):
        return None
    return tensor.long()


def _problem_of(indices: Tensor | None, leaves: Sequence[Leaf], lists: dict[str, list[Any]]) -> str:
    if indices is None:
        return "indices is not a list or a one-dimensional tensor of whole numbers"
    lengths = {leaf.path: len(torch.atleast_1d(leaf.tensor)) for leaf in leaves}
    for path, rows in (lengths | {path: len(each) for path, each in lists.items() if each}).items():
        if rows != len(indices):
            return f"data{path} has {rows} rows, and indices has {len(indices)}"
    return ""


def _raise_on_every_rank(problem: str, has_lists: bool, info: GroupInfo) -> bool:
    """Raise any rank's error on all of them, and return whether any has lists of objects."""
    flags = agreement.exchange([bool(problem), has_lists], info)
    if not any(has_a_problem for has_a_problem, _ in flags):
        return any(has_lists for _, has_lists in flags)
    problems = agreement.exchange_json(problem, info)
    first = next(filter(None, problems))
    ranks = [rank for rank, each in zip(info.members(), problems, strict=True) if each == first]
    raise ValueError(f"{_NAME}: on {name_ranks(ranks)}, {first}. Pass one index for each row.")
