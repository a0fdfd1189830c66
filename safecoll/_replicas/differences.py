"""Which parts of a value differ, on which ranks, and by how much."""

from __future__ import annotations

import collections
import json
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from safecoll._core.buffers import checksum
from safecoll._faults.text import MAX_NAMES, minority_of, name_ranks
from safecoll._replicas.parts import Part
from safecoll.functional._agreement import broadcast_bytes, exchange
from safecoll.functional._eager import run
from safecoll.functional._group_info import GroupInfo

# Ranks with one checksum hold one value, so only one of each kind describes it.
_MAX_KINDS = 16
_MAX_TEXT = 50


class Difference(NamedTuple):
    """One part that is not the same on all ranks."""

    path: str
    text: str
    # Infinite where there is no number for it, so that it is shown first.
    size: float
    suspects: list[int]


def find(
    held: Sequence[Part], totals: Sequence[int], info: GroupInfo, listeners: Collection[int]
) -> list[Difference]:
    """Every member of the group calls this, with the same `totals`.

    Only the first that is among `listeners` gets the result, so that they hear of it once.
    """
    kinds = [total for total, _ in collections.Counter(totals).most_common(_MAX_KINDS)]
    if len(kinds) == 1:
        return []
    members = info.members()
    own = json.dumps(_described(held)).encode()
    tables = {kind: json.loads(broadcast_bytes(own, totals.index(kind), info)) for kind in kinds}
    by_rank = {r: tables[kind] for r, kind in zip(members, totals, strict=True) if kind in tables}
    left_out = [rank for rank in members if rank not in by_rank]
    tensors = {part.path: part for part in held}
    found = []
    for path in sorted({path for table in tables.values() for path in table}):
        if len({str(table.get(path)) for table in tables.values()}) == 1:
            continue
        values = {r: tuple(table.get(path, ("nothing", None))) for r, table in by_rank.items()}
        odd = minority_of(values)
        forms = {rank: form for rank, (form, _) in values.items()}
        root = next((r for r in values if r not in odd), odd[0])
        own_part = tensors.get(path)
        is_alike = len(set(forms.values())) == 1
        if is_alike and left_out:  # Such a rank may have another shape, or no such part.
            has_it = own_part is not None and own_part.form == forms[root]
            is_alike = all(flag for [flag] in exchange([has_it], info))
        if is_alike and own_part and own_part.tensor is not None:
            size = _largest(own_part.tensor, members.index(root), info)
            text = name_ranks(odd) + (
                ", with NaN" if math.isnan(size) else f", by up to {size:.3g}"
            )
        else:
            text = _forms(forms)
            size = math.nan
        found.append(
            Difference(path, text, math.inf if math.isnan(size) else size, [*odd, *left_out])
        )
    if members[info.rank] == next(r for r in members if r in listeners):
        return found
    return []


def _described(held: Sequence[Part]) -> dict[str, tuple[str, int | None]]:
    tensors = {part.path: part.tensor for part in held if part.tensor is not None}
    digests = checksum.of_each([*tensors.values()], torch.device("cpu")).tolist()
    by_path = dict(zip(tensors, digests, strict=True))
    return {part.path: (part.form, by_path.get(part.path)) for part in held}


def _forms(forms: dict[int, str]) -> str:
    alike = collections.defaultdict(list)
    for rank, form in forms.items():
        alike[form].append(rank)
    ordered = sorted(alike.items(), key=lambda pair: len(pair[1]))
    shown = [
        f"{form[:_MAX_TEXT]}{'...' * (len(form) > _MAX_TEXT)} on {name_ranks(ranks)}"
        for form, ranks in (ordered[0], ordered[-1])
    ]
    text = ", but ".join(shown)
    if len(ordered) > 2:
        text += ", and others"
    return text


def _largest(tensor: Tensor, root: int, info: GroupInfo) -> float:
    """The largest difference from the tensor of the group rank `root`, a piece at a time."""
    largest = torch.zeros((), dtype=torch.float64, device="cpu")
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    for piece in checksum.pieces_of(tensor):
        ours = piece.cpu()
        ours, theirs = ours.to(wide), run("broadcast", ours, info, "SUM", root).to(wide)
        is_same = (ours == theirs) | (ours.isnan() & theirs.isnan())
        largest = largest.maximum((ours - theirs).abs().masked_fill(is_same, 0).max())
    return float(run("all_gather", largest, info, "SUM", 0).max())


class Summary(NamedTuple):
    """What one rank passes on, or all ranks' together."""

    # A path, what is wrong with it, and by how much. The largest come first.
    rows: list[tuple[str, str, float]]
    # How many paths differ, at least.
    paths: int
    suspects: list[int]


def summary(found: Sequence[Difference]) -> Summary:
    told = sorted(found, key=lambda each: -each.size)
    rows = [(each.path, each.text, each.size) for each in told[:MAX_NAMES]]
    suspects = sorted({rank for each in told for rank in each.suspects})
    return Summary(rows, len({each.path for each in told}), suspects)


def merged(summaries: Sequence[Summary]) -> Summary:
    found = [Difference(*row, suspects=[]) for each in summaries for row in each.rows]
    found.sort(key=lambda each: -each.size)
    paths = max(len({each.path for each in found}), *(each.paths for each in summaries))
    suspects = sorted({rank for each in summaries for rank in each.suspects})
    return Summary([(each.path, each.text, each.size) for each in found], paths, suspects)
