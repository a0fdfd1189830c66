"""The fingerprint of a call as the dispatcher has it, and whether the backend is likely to take it.

A call that the backend rejects is never sent, and so disagrees with nobody. A doubtful call is
therefore recorded only once the backend has taken it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safecoll._checks.record import fingerprint
from safecoll._checks.record.fingerprint import Fingerprint, of_list, of_tensor, of_tensors
from safecoll._core.buffers import layout


class Inspection(NamedTuple):
    """What can be told of a call before it is sent."""

    fingerprint: Fingerprint | None
    is_sound: bool


# From an operator's arguments, its reduce op and the group's size. Later torch versions only add
# arguments at the end.
COLLECTIVES: dict[str, Callable[[Any, Any, int], Fingerprint]] = {
    "allreduce_": lambda a, op, n: of_tensors("all_reduce", a[0], op),
    "allreduce_coalesced_": lambda a, op, n: of_tensors("all_reduce", a[0], op),
    "reduce_": lambda a, op, n: of_tensor("reduce", a[0][0], op, a[3]),
    "broadcast_": lambda a, op, n: of_tensor("broadcast", a[0][0], None, a[2]),
    "allgather_": lambda a, op, n: of_list("all_gather", a[0][0]),
    "_allgather_base_": lambda a, op, n: of_tensor("all_gather", a[1]),
    "allgather_coalesced_": lambda a, op, n: of_tensors("all_gather", a[1])._replace(is_list=True),
    "allgather_into_tensor_coalesced_": lambda a, op, n: of_tensors("all_gather", a[1]),
    "gather_": lambda a, op, n: of_tensor("gather", a[1][0], None, a[3]),
    "gather_into_tensor_": lambda a, op, n: of_tensor("gather", a[1], None, a[3]),
    "scatter_": lambda a, op, n: of_tensor("scatter", a[0][0], None, a[3]),
    "reduce_scatter_": lambda a, op, n: of_list("reduce_scatter", a[1][0], op),
    "_reduce_scatter_base_": lambda a, op, n: of_tensor("reduce_scatter", a[0], op),
    "reduce_scatter_tensor_coalesced_": lambda a, op, n: of_tensors("reduce_scatter", a[0], op),
    "alltoall_": lambda a, op, n: fingerprint.of_all_to_all_lists(a[0], a[1]),
    "alltoall_base_": lambda a, op, n: fingerprint.of_all_to_all_single(a[0], a[1], a[3], a[4], n),
    "barrier": lambda a, op, n: Fingerprint("barrier"),
}


def _one_each(lists: list[list[Tensor]], like: Tensor, size: int, may_be_uneven: bool) -> bool:
    return all(
        len(tensors) == size and (may_be_uneven or all(t.shape == like.shape for t in tensors))
        for tensors in lists
    )


def _splits_fit(tensor: Tensor, splits: list[int], size: int) -> bool:
    rows = tensor.shape[0]
    if splits:
        fit = (len(splits), sum(splits)) == (size, rows)
    else:
        fit = not rows % size
    return fit and tensor.is_contiguous()


# Whether the sizes are ones that the backend takes, given the group's size and whether it is NCCL.
_FITS: dict[str, Callable[[Any, int, bool], bool]] = {
    "allgather_": lambda a, n, is_nccl: _one_each(a[0], a[1][0], n, is_nccl),
    "gather_": lambda a, n, _: _one_each(a[0], a[1][0], n, False),
    "scatter_": lambda a, n, _: _one_each(a[1], a[0][0], n, False),
    "reduce_scatter_": lambda a, n, _: _one_each(a[1], a[0][0], n, True),
    "_allgather_base_": lambda a, n, _: a[0].numel() == n * a[1].numel(),
    "_reduce_scatter_base_": lambda a, n, _: a[1].numel() == n * a[0].numel(),
    "alltoall_": lambda a, n, is_nccl: _one_each(a[:2], a[1][0], n, is_nccl),
    "alltoall_base_": lambda a, n, _: _splits_fit(a[0], a[3], n) and _splits_fit(a[1], a[4], n),
}


P2P = ("send", "recv_", "recv_any_source_")


def inspect_p2p(name: str, tensor: Tensor, peer: int | None, tag: int, size: int) -> Inspection:
    if tensor.layout is not torch.strided or not 0 <= (peer or 0) < size:
        return Inspection(None, is_sound=False)
    found = of_tensor("send" if name == "send" else "recv", tensor, None, peer)
    return Inspection(found, is_sound=tensor.is_contiguous() and tag >= 0)


def inspect_collective(
    name: str, args: Any, op: str | None, tensors: list[Tensor], size: int, is_nccl: bool
) -> Inspection:
    found = None
    try:
        found = COLLECTIVES[name](args, op, size)
        dtype = tensors[0].dtype
        for tensor in tensors:
            if tensor.layout is not torch.strided or tensor.dtype is not dtype:
                return Inspection(found, is_sound=False)
        if is_nccl and not layout.suits_nccl(tensors, op):
            return Inspection(found, is_sound=False)
        has_a_root = found.root is None or 0 <= found.root < size
        fits = name not in _FITS or _FITS[name](args, size, is_nccl)
        return Inspection(found, is_sound=has_a_root and fits)
    except (IndexError, RuntimeError):  # Malformed, so the backend will say what is wrong.
        return Inspection(found, is_sound=False)
