"""Collectives that return new tensors and never change or alias their input.

`data` is a tensor, a Python number, None, or nested dicts, lists, tuples and dataclasses of them.
The result has the same structure, with a tensor for each value. Keys may come in any order; keys
that differ between ranks raise `MismatchError`. Without a process group, the world has one rank.

Every call on tensors is differentiable, with the ops sum and mean: each rank gets the
gradient of the sum of all ranks' losses. The backward pass is a collective too.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeVar, overload

import torch
from torch import Tensor

from safecoll._core.buffers import reductions
from safecoll._core.buffers.reductions import Op
from safecoll._core.buffers.specs import spec_of
from safecoll._core.collectives.call import Group
from safecoll._core.collectives.general import is_non_member
from safecoll._core.communicator import for_safe
from safecoll._torch.compiler import is_compiling, run_eagerly, run_uncompiled_after_graph_break
from safecoll._torch.groups import NON_MEMBER
from safecoll._torch.operations import ALL_REDUCE_INTO, Step
from safecoll.functional import _arithmetic as arithmetic
from safecoll.functional import _joining as joining
from safecoll.functional import _mapping as mapping
from safecoll.functional import _packing as packing
from safecoll.functional import _samples as samples
from safecoll.functional._group_info import info_of
from safecoll.functional._objects import all_gather_object, broadcast_object, gather_object
from safecoll.functional._primitives import primitive
from safecoll.functional._types import Value, keeps_structure

_T = TypeVar("_T")

__all__ = [
    "all_gather",
    "all_gather_cat",
    "all_gather_object",
    "all_gather_samples",
    "all_reduce",
    "all_to_all",
    "broadcast",
    "broadcast_object",
    "gather",
    "gather_cat",
    "gather_object",
    "get_rank",
    "get_world_size",
    "reduce_scatter",
    "shift",
]


@keeps_structure
def all_reduce(
    data: Any,
    op: Op | None = None,
    *,
    weight: float | Tensor | None = None,
    dtype: torch.dtype | None = None,
    group: Group = None,
) -> Any:
    """Reduce `data` over the ranks, by default to its sum. The mean of integers is a float.

    Args:
        data: a tensor, a number, None, or any nesting of them.
        op: a `ReduceOp` or its name, such as "mean".
        weight: one number per rank, for the weighted mean. A rank whose weight is 0 contributes
            nothing, even if its value is NaN.
        dtype: the one to accumulate in and to return, as in `torch.sum`.
        group: by default all ranks.

    Raises:
        TypeError, ValueError: for a bad argument, before anything is sent.
        MismatchError: if keys, dtypes or shapes differ between ranks.

    Examples:
        >>> assert functional.all_reduce({"loss": 2.0 * rank}, "mean")["loss"] == 1
    """
    if weight is None and dtype is None and not is_compiling():
        name = "SUM" if op is None else reductions.known_op_name(op)
        spec = spec_of(data)
        fast = for_safe(group, spec, name)
        if fast and not spec.requires_grad:
            result = torch.empty_like(data)
            if name != "AVG" or not result.is_inference():
                fast.send(Step(ALL_REDUCE_INTO, (result, data), name), spec, False)
                return result

    name = arithmetic.op_name(
        "all_reduce", ("sum" if weight is None else "mean") if op is None else op
    )
    if weight is not None:
        if name != "AVG":
            raise ValueError(f'all_reduce: weight gives a mean, but op is {op!r}. Pass op="mean".')
        arithmetic.check_weight(weight)
    arithmetic.check_dtype("all_reduce", dtype, name)
    if is_non_member("all_reduce", group):
        return None
    info = info_of("all_reduce", group)

    def send(tensor: Tensor) -> Tensor:
        tensor = tensor if dtype is None else tensor.to(dtype)
        if weight is not None:
            return arithmetic.weighted_mean(tensor, weight, info)
        return primitive("all_reduce", arithmetic.for_op(tensor, name), info, name)

    call = f"all_reduce(op={name}, weighted={weight is not None}{_shown(dtype)})"
    return mapping.elementwise(call, data, info, send, name if dtype is None else None)


@keeps_structure
def reduce_scatter(
    data: Any, op: Op = "sum", *, dtype: torch.dtype | None = None, group: Group = None
) -> Any:
    """Reduce `data` over the ranks, and return this rank's equal part of its dimension 0.

    Args:
        data: tensors whose dimension 0 divides among the ranks, nested as you like.
        op: a `ReduceOp` or its name, such as "mean".
        dtype: the one to accumulate in and to return, as in `torch.sum`.
        group: by default all ranks.

    Raises:
        TypeError, ValueError: for a bad argument, before anything is sent.
        MismatchError: if keys, dtypes or shapes differ between ranks.

    Examples:
        >>> assert functional.reduce_scatter(torch.arange(2)).tolist() == [2 * rank]
    """
    name = arithmetic.op_name("reduce_scatter", op)
    arithmetic.check_dtype("reduce_scatter", dtype, name)
    if is_non_member("reduce_scatter", group):
        return None
    info = info_of("reduce_scatter", group)
    call = f"reduce_scatter(op={name}{_shown(dtype)})"
    own_op = name if dtype is None else None  # What it means for the dtype of `data`.

    def parts(tensor: Tensor, path: str = "") -> Tensor:
        if not tensor.dim() or tensor.shape[0] % info.size:
            raise ValueError(
                f"reduce_scatter: data{path} has shape {list(tensor.shape)}. Pass one whose "
                f"dimension 0 divides among {info.size} ranks."
            )
        tensor = tensor if dtype is None else tensor.to(dtype)
        return tensor.reshape((info.size, tensor.shape[0] // info.size, *tensor.shape[1:]))

    def send(tensors: list[Tensor], _: object) -> list[Tensor]:
        split = [parts(tensor) for tensor in tensors]
        rows = torch.cat([each.flatten(1) for each in split], dim=1)
        own = primitive("reduce_scatter", arithmetic.for_op(rows, name), info, name)
        return packing.pieces(own, [each.shape[1:] for each in split])

    if isinstance(data, Tensor):
        mapping.check_tensor("reduce_scatter", data, own_op)
        own = primitive("reduce_scatter", arithmetic.for_op(parts(data), name), info, name)
        return arithmetic.as_result(own, data, own_op, False)
    return mapping.nested(
        call, data, info, send, own_op, lambda leaf: parts(leaf.tensor, leaf.path)
    )


@keeps_structure
def all_gather(data: Any, *, group: Group = None) -> Any:
    """Every rank's `data`, stacked along a new dimension 0.

    Args:
        data: a tensor, a number, None, or any nesting of them.
        group: by default all ranks.

    Raises:
        TypeError, ValueError: for a bad argument, before anything is sent.
        MismatchError: if keys, dtypes or shapes differ between ranks.

    Examples:
        >>> assert functional.all_gather(rank).tolist() == [0, 1]
    """
    if is_non_member("all_gather", group):
        return None
    info = info_of("all_gather", group)
    return mapping.elementwise(
        "all_gather()", data, info, lambda tensor: primitive("all_gather", tensor, info)
    )


@keeps_structure
def gather(data: Any, dst: int | None = None, *, group: Group = None) -> Any:
    """As `all_gather` on one rank.

    The other ranks get tensors of length 0, through which they can join the backward pass.

    Args:
        data: a tensor, a number, None, or any nesting of them.
        dst: a global rank; by default the group's first.
        group: by default all ranks.

    Raises:
        TypeError, ValueError: for a bad argument, before anything is sent.
        MismatchError: if keys, dtypes or shapes differ between ranks.

    Examples:
        >>> assert functional.gather(rank, 0).tolist() == ([] if rank else [0, 1])
    """
    return _rooted("gather", data, "dst", dst, group)


@keeps_structure
def broadcast(data: Any, src: int | None = None, *, group: Group = None) -> Any:
    """The `data` of one rank. The others pass the same keys, dtypes and shapes.

    Args:
        data: a tensor, a number, None, or any nesting of them.
        src: a global rank; by default the group's first.
        group: by default all ranks.

    Raises:
        TypeError, ValueError: for a bad argument, before anything is sent.
        MismatchError: if keys, dtypes or shapes differ between ranks.

    Examples:
        >>> assert functional.broadcast(rank, 1) == 1
    """
    return _rooted("broadcast", data, "src", src, group)


@overload
def all_gather_cat(
    data: Value,
    dim: int = 0,
    *,
    pad: float | None = None,
    return_lengths: Literal[False] = False,
    group: Group = None,
) -> Tensor: ...
@overload
def all_gather_cat(
    data: Value,
    dim: int = 0,
    *,
    pad: float | None = None,
    return_lengths: Literal[True],
    group: Group = None,
) -> tuple[Tensor, list[int]]: ...
@overload
def all_gather_cat(
    data: _T,
    dim: int = 0,
    *,
    pad: float | None = None,
    return_lengths: Literal[False] = False,
    group: Group = None,
) -> _T: ...
@overload
def all_gather_cat(
    data: _T,
    dim: int = 0,
    *,
    pad: float | None = None,
    return_lengths: Literal[True],
    group: Group = None,
) -> tuple[_T, Any]: ...
@overload
def all_gather_cat(
    data: Any, dim: int = 0, *, pad: float | None = None, return_lengths: bool, group: Group = None
) -> Any: ...
def all_gather_cat(
    data: Any,
    dim: int = 0,
    *,
    pad: float | None = None,
    return_lengths: bool = False,
    group: Group = None,
) -> Any:
    """Every rank's `data`, joined along `dim`, in which lengths may differ or be 0.

    Args:
        data: a tensor, a number, None, or any nesting of them.
        dim: the one to join along.
        pad: the number with which to fill other dimensions up to the largest rank's.
        return_lengths: also return each rank's length, for each tensor in `data`.
        group: by default all ranks.

    Raises:
        TypeError, ValueError: for a bad argument, before anything is sent.
        MismatchError: if keys, dtypes or shapes differ between ranks.

    Examples:
        >>> tokens = functional.all_gather_cat(torch.ones(1, rank + 1), pad=0)
        >>> assert tokens.tolist() == [[1, 0], [1, 1]]
    """
    return joining.cat("all_gather", data, None, dim, pad, return_lengths, group)


@keeps_structure
def all_gather_samples(data: Any, indices: Tensor | Sequence[int], *, group: Group = None) -> Any:
    """The rows of every rank's `data`, in the order of their indices, and each index once.

    That undoes a `DistributedSampler`'s interleaving, shuffling and padding. Of rows with one
    index, the lowest rank's first is kept.

    Args:
        data: tensors with a row for each sample, lists with a string or another object for each,
            or any nesting of those. A rank without samples passes empty ones. Objects are
            pickled, so pass them only among ranks that you trust.
        indices: each row's index in the dataset.
        group: by default all ranks.

    Raises:
        ValueError: on every rank, if one rank's indices do not fit its rows.
        MismatchError: if keys, dtypes or shapes differ between ranks.

    Examples:
        >>> indices = torch.tensor([[0, 2], [1, 0]][rank])  # The last one is padding.
        >>> assert functional.all_gather_samples(10 * indices, indices).tolist() == [0, 10, 20]
    """
    return samples.gather(data, indices, group)


@overload
def gather_cat(
    data: Value,
    dst: int | None = None,
    dim: int = 0,
    *,
    pad: float | None = None,
    return_lengths: Literal[False] = False,
    group: Group = None,
) -> Tensor: ...
@overload
def gather_cat(
    data: Value,
    dst: int | None = None,
    dim: int = 0,
    *,
    pad: float | None = None,
    return_lengths: Literal[True],
    group: Group = None,
) -> tuple[Tensor, list[int]]: ...
@overload
def gather_cat(
    data: _T,
    dst: int | None = None,
    dim: int = 0,
    *,
    pad: float | None = None,
    return_lengths: Literal[False] = False,
    group: Group = None,
) -> _T: ...
@overload
def gather_cat(
    data: _T,
    dst: int | None = None,
    dim: int = 0,
    *,
    pad: float | None = None,
    return_lengths: Literal[True],
    group: Group = None,
) -> tuple[_T, Any]: ...
@overload
def gather_cat(
    data: Any,
    dst: int | None = None,
    dim: int = 0,
    *,
    pad: float | None = None,
    return_lengths: bool,
    group: Group = None,
) -> Any: ...
def gather_cat(
    data: Any,
    dst: int | None = None,
    dim: int = 0,
    *,
    pad: float | None = None,
    return_lengths: bool = False,
    group: Group = None,
) -> Any:
    """As `all_gather_cat` on one rank. The other ranks get tensors of length 0.

    Args:
        data: a tensor, a number, None, or any nesting of them.
        dst: a global rank; by default the group's first.
        dim: the one to join along.
        pad: the number with which to fill other dimensions up to the largest rank's.
        return_lengths: also return each rank's length, for each tensor in `data`.
        group: by default all ranks.

    Raises:
        TypeError, ValueError: for a bad argument, before anything is sent.
        MismatchError: if keys, dtypes or shapes differ between ranks.

    Examples:
        >>> assert len(functional.gather_cat(torch.ones(rank + 1), 0)) == (0 if rank else 3)
    """
    return joining.cat("gather", data, dst, dim, pad, return_lengths, group)


@run_uncompiled_after_graph_break
def all_to_all(parts: Sequence[Tensor], *, group: Group = None) -> list[Tensor]:
    """Send one tensor to each rank, and return the one that each rank sent here.

    Args:
        parts: one for each rank of the group. They may differ in dimension 0, which may be empty,
            and the receiver need not know it.
        group: by default all ranks.

    Raises:
        MismatchError: on every rank, if dtypes or other dimensions differ, or some `parts` are
            bad.
        ValueError: if every rank's are bad in the same way.

    Examples:
        >>> parts = [torch.ones(rank + 1), torch.ones(0)]
        >>> assert [len(part) for part in functional.all_to_all(parts)] == [[1, 2], [0, 0]][rank]
    """
    if is_non_member("all_to_all", group):
        return []
    if is_compiling():
        return run_eagerly(all_to_all, parts, group=group)  # type: ignore[no-any-return]
    from safecoll.functional import _routing as routing

    return routing.exchanged(parts, info_of("all_to_all", group))


@overload
def shift(x: Value, by: int = 1, *, group: Group = None) -> Tensor: ...
@overload
def shift(x: _T, by: int = 1, *, group: Group = None) -> _T: ...
@run_uncompiled_after_graph_break
def shift(x: Any, by: int = 1, *, group: Group = None) -> Any:
    """Pass `x` round the ring of ranks, and return what arrives. It cannot deadlock.

    Args:
        x: tensors of the same shapes on every rank, nested as you like.
        by: how many ranks onward it goes; backward if negative.
        group: by default all ranks.

    Raises:
        MismatchError: if ranks pass different keys, dtypes, sizes or distances.
        TypeError: if `by` is not an int.

    Examples:
        >>> assert functional.shift(torch.tensor(rank)) == (rank - 1) % 2
    """
    if type(by) is not int:
        raise TypeError(f"shift: by is {by!r}. Pass an int.")
    if is_non_member("shift", group):
        return None
    if is_compiling():
        return run_eagerly(shift, x, by, group=group)
    from safecoll.functional import _routing as routing

    info = info_of("shift", group)
    return mapping.elementwise(
        f"shift(by={by % info.size})", x, info, lambda t: routing.shifted(t, by, info)
    )


def get_rank(group: Group = None) -> int:
    """This rank's place in the group: 0 with no process group, and -1 outside the group.

    Args:
        group: by default all ranks.

    Raises:
        TypeError: if `group` is not a process group.

    Examples:
        >>> assert functional.get_rank() == rank
    """
    if group == NON_MEMBER:
        return -1
    return info_of("get_rank", group).rank


def get_world_size(group: Group = None) -> int:
    """The number of ranks in the group: 1 with no process group, and -1 outside the group.

    Args:
        group: by default all ranks.

    Raises:
        TypeError: if `group` is not a process group.

    Examples:
        >>> functional.get_world_size()
        2
    """
    if group == NON_MEMBER:
        return -1
    return info_of("get_world_size", group).size


def _rooted(kind: str, data: Any, name: str, rank: int | None, group: Group) -> Any:
    if is_non_member(kind, group):
        return None
    info = info_of(kind, group)
    root = info.root(kind, name, rank)
    return mapping.elementwise(
        f"{kind}(root={root})", data, info, lambda t: primitive(kind, t, info, "SUM", root)
    )


def _shown(dtype: torch.dtype | None) -> str:
    if dtype is None:
        return ""
    return f", dtype={dtype}"
