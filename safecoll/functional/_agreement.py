"""Makes sure that all ranks hold the same keys, dtypes and shapes before any data is packed.

Ranks exchange a header of a fixed size, which cannot itself mismatch. Only if the digests in it
differ do they exchange their whole descriptions, to reconcile them or to say what is wrong.
"""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safecoll._faults import delivery, site
from safecoll._faults.errors import MismatchError
from safecoll._faults.report import Report, new_id
from safecoll._faults.text import minority_of, name_ranks, table
from safecoll.functional._eager import run
from safecoll.functional._group_info import GroupInfo, info_of

_INLINE_LENGTHS = 31
_MAX_KEYS = 8
_NUMBER_DTYPES = ["bool", "int64", "float64", "complex128"]


class Leaf(NamedTuple):
    """One value of nested data."""

    path: str
    tensor: Tensor
    is_number: bool = False


class _Entry(NamedTuple):
    """What ranks must agree on in one leaf."""

    dtype: str
    shape: list[int]
    is_number: bool
    needs_gradient: bool


class _WholeCall(NamedTuple):
    """A rank's whole description of its call."""

    call: str
    # By path, the fields of an `_Entry`.
    entries: dict[str, Any]
    site: str
    report_id: str


def agree(
    call: str, leaves: Sequence[Leaf], info: GroupInfo, dim: int | None = None
) -> tuple[list[Tensor], list[list[int]]]:
    """The leaves' tensors in a form that all ranks share, and each one's lengths along `dim`."""
    tensors = [leaf.tensor for leaf in leaves]
    if dim is None:
        lengths = []
    else:
        lengths = [_length(tensor, dim) for tensor in tensors]
    if info.size == 1:
        return tensors, [[length] for length in lengths]
    entries = {leaf.path: _describe(leaf, dim) for leaf in leaves}
    digest = hashlib.sha256(json.dumps([call, entries]).encode()).digest()
    inline = [*lengths, *[0] * _INLINE_LENGTHS][:_INLINE_LENGTHS]
    rows = exchange([int.from_bytes(digest[:7], "little"), *inline], info)
    if len({row[0] for row in rows}) > 1:
        own = _WholeCall(call, entries, str(site.of_caller()), new_id())
        said = [_WholeCall(*each) for each in exchange_json(own, info)]
        shared = _reconcile(said, info, dim)
        tensors = [_conform(leaf.tensor, shared[leaf.path]) for leaf in leaves]
    if len(lengths) > _INLINE_LENGTHS:
        by_rank = exchange(lengths, info)
    else:
        by_rank = [r[1:] for r in rows]
    return tensors, [[row[index] for row in by_rank] for index in range(len(lengths))]


def padded(call: str, leaves: list[Leaf], info: GroupInfo, dim: int, value: float) -> list[Leaf]:
    """Pad each tensor to the largest size on any rank, in every dimension but `dim`."""
    for path, tensor, _ in leaves:
        try:
            torch.full((), value, dtype=tensor.dtype, device="cpu")
        except RuntimeError:
            raise ValueError(
                f"{call.partition('(')[0]}: pad is {value}, which data{path} of {tensor.dtype} "
                "cannot hold. Pass another."
            ) from None
    shapes = [list(leaf.tensor.shape) for leaf in leaves]
    stand_ins = [Leaf(leaf.path, torch.empty(leaf.tensor.dim(), device="cpu")) for leaf in leaves]
    dims = [max(each) for each in agree(call, stand_ins, info, 0)[1]]
    own = [size for shape, n in zip(shapes, dims, strict=True) for size in [*shape, *[0] * n][:n]]
    largest = map(max, zip(*exchange(own, info), strict=True))
    results = []
    for leaf, shape, n in zip(leaves, shapes, dims, strict=True):
        wanted = list(itertools.islice(largest, n))
        tensor = leaf.tensor
        if len(shape) == n > 1:  # Otherwise it is empty, or `agree` will say what is wrong.
            wanted[dim] = shape[dim]
            if wanted != shape:
                tensor = tensor.new_full(wanted, value)
                tensor[tuple(map(slice, shape))] = leaf.tensor
        results.append(leaf._replace(tensor=tensor))
    return results


def require_even(call: str, tensor: Tensor, dim: int, group: Any) -> None:
    """Refuse uneven lengths in compiled code, whose shapes are fixed before it runs."""
    _, [lengths] = agree(call, [Leaf("", tensor)], info_of(call, group), dim)
    if len(set(lengths)) > 1:
        raise RuntimeError(
            f"{call}: the lengths are {lengths}, but compiled code needs equal ones. Pass "
            "return_lengths=True, which breaks the graph, or call it outside the compiled function."
        )


def exchange(numbers: Sequence[int], info: GroupInfo) -> list[list[int]]:
    own = torch.tensor(numbers, dtype=torch.int64, device="cpu")
    rows: list[list[int]] = run("all_gather", own, info, "SUM", 0).tolist()
    return rows


def exchange_json(data: Any, info: GroupInfo) -> list[Any]:
    text = json.dumps(data).encode()
    longest = max(size for [size] in exchange([len(text)], info))
    own = torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8)
    return [json.loads(bytes(row)) for row in run("all_gather", own, info, "SUM", 0).tolist()]


def broadcast_bytes(data: bytes, root: int, info: GroupInfo) -> bytes:
    """Return the bytes of the group rank `root`."""
    size = run("broadcast", torch.tensor(len(data), device="cpu"), info, "SUM", root)
    room = bytearray(data if info.rank == root else int(size))
    if room:
        tensor = torch.frombuffer(room, dtype=torch.uint8)
        tensor.copy_(run("broadcast", tensor, info, "SUM", root))
    return bytes(room)


def _length(tensor: Tensor, dim: int) -> int:
    if tensor.shape == (0,):
        return 0
    return tensor.shape[dim]


def _describe(leaf: Leaf, dim: int | None) -> _Entry:
    tensor = leaf.tensor
    shape = list(leaf.tensor.shape)
    if dim is not None:  # torch.tensor([]) has no shape of its own, as in torch.cat.
        if shape == [0]:
            shape = []
        else:
            shape[dim] = 0
    dtype = str(tensor.dtype).removeprefix("torch.")
    return _Entry(dtype, shape, leaf.is_number, tensor.requires_grad and torch.is_grad_enabled())


def _reconcile(said: list[_WholeCall], info: GroupInfo, dim: int | None) -> dict[str, _Entry]:
    """Allow for 0 against 0.5, an empty rank, and gradients on some ranks. Raise for the rest."""
    described = [{path: _Entry(*entry) for path, entry in each.entries.items()} for each in said]
    if len({each.call for each in said}) > 1:
        _raise(said, info, "the call", [each.call for each in said])
    common = set(described[0]).intersection(*described)
    if any(len(entries) > len(common) for entries in described):
        extras = [
            [path or "a bare value" for path in each if path not in common] for each in described
        ]
        _raise(
            said,
            info,
            "the keys",
            [f"also has {_listed(e)}" if e else "has no more" for e in extras],
        )

    shared = {}
    for path in described[0]:
        entries = [each[path] for each in described]
        shaped = [entry for entry in entries if dim is None or entry.shape] or entries
        if all(entry.is_number for entry in shaped):
            shaped = [max(shaped, key=lambda entry: _NUMBER_DTYPES.index(entry.dtype))]
        if any(entry[:2] != shaped[0][:2] for entry in shaped):
            forms = [_form(entry, dim) for entry in entries]
            _raise(said, info, f"data{path}", forms)
        shared[path] = shaped[0]._replace(needs_gradient=any(e.needs_gradient for e in entries))
    return shared


def _form(entry: _Entry, dim: int | None) -> str:
    sizes = list(map(str, entry.shape))
    if dim is not None and sizes:
        sizes[dim] = "*"
    return f"{entry.dtype}[{','.join(sizes)}]" + " (a Python number)" * entry.is_number


def _conform(tensor: Tensor, entry: _Entry) -> Tensor:
    if tensor.shape == (0,) and entry.shape:
        tensor = tensor.reshape(entry.shape)
    tensor = tensor.to(getattr(torch, entry.dtype))
    # The backward pass is a collective too, so every rank must be able to take part.
    if entry.needs_gradient > tensor.requires_grad:
        return tensor.detach().requires_grad_()
    return tensor


def _listed(paths: Sequence[str]) -> str:
    return ", ".join(paths[:_MAX_KEYS]) + (", ..." if len(paths) > _MAX_KEYS else "")


def _raise(said: list[_WholeCall], info: GroupInfo, subject: str, forms: Sequence[str]) -> None:
    members = info.members()
    rows = {rank: (form, each.site) for rank, form, each in zip(members, forms, said, strict=True)}
    name = said[0].call.partition("(")[0]
    lines = [
        f"ranks disagree on {subject} of {name} on {name_ranks(members)}",
        *table(rows),
        "Try: pass the same keys, dtypes and shapes on every rank, with a placeholder for a "
        "missing value.",
    ]
    calls = {
        rank: dict.fromkeys(("dtype", "shape", "op", "root", "name"))
        | {"call": each.call, "keys": list(each.entries), "site": each.site}
        for rank, each in zip(members, said, strict=True)
    }
    suspects = minority_of(dict(zip(members, forms, strict=True)))
    report = Report("mismatch", "\n".join(lines), [], suspects, is_fatal=True, id=said[0].report_id)
    delivery.hand_over(report)
    error = MismatchError(report.text, calls, None, tuple(members))
    error.report = report.as_dict()
    raise error
