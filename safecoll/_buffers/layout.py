"""Which tensors a backend may read and write through their raw pointer."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from safecoll._buffers.overlap import repeats_elements

# Every backend carries these as they are.
WIRE_DTYPES = frozenset(
    {
        *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
        *(torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64),
    }
)

PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})


def is_row_major(tensor: Tensor) -> bool:
    """Whether the tensor's memory, read in order, holds its values."""
    return tensor.is_contiguous() and not tensor.is_neg() and not tensor.is_conj()


def is_tracked(tensor: Tensor) -> bool:
    """Whether a backend would fail on writing the tensor with `copy_` or `div_`."""
    return tensor.requires_grad or tensor.is_inference()


def suits_nccl(tensors: list[Tensor], op: str | None) -> bool:
    """Whether torch's NCCL backends are sure to take these as they are."""
    return (
        op not in ("BAND", "BOR", "BXOR")
        and tensors[0].dtype in WIRE_DTYPES
        and all(map(Tensor.is_contiguous, tensors))
    )


def is_safe_list(tensors: Any, length: int, like: Tensor, own: int) -> bool:
    """Whether `tensors` is a list of safe, untracked, separate tensors that match `like`.

    `like` may be the same memory as the entry at index `own`.
    """
    if type(tensors) is not list or len(tensors) != length:
        return False
    dtype, shape, device = like.dtype, like.shape, like.device
    starts = []
    for tensor in tensors:
        if not (
            type(tensor) is Tensor
            and tensor.layout is torch.strided
            and tensor.dtype is dtype
            and tensor.shape == shape
            and tensor.device == device
            and tensor.is_contiguous()
            and not (tensor.is_neg() or tensor.requires_grad or tensor.is_inference())
        ):
            return False
        starts.append(tensor.data_ptr())
    if (start := like.data_ptr()) != starts[own]:
        starts.append(start)
    starts.sort()
    size, end = like.nbytes, 0
    for start in starts:
        if start < end:
            return False
        end = start + size
    return True


def _is_safe_beside(other: Any, tensor: Tensor) -> bool:
    """Whether `other` is safe, with the dtype and device of `tensor`, which is not complex."""
    return (
        type(other) in PLAIN_TYPES
        and other.layout is torch.strided
        and other.dtype is tensor.dtype
        and other.is_contiguous()
        and not other.is_neg()
        and other.device == tensor.device
    )


def is_safe_pair(other: Any, tensor: Tensor) -> bool:
    """Whether `other` is safe, has the rows of `tensor`, and lies outside it."""
    return (
        _is_safe_beside(other, tensor)
        and other.dim() == tensor.dim() > 0
        and other.shape[1:] == tensor.shape[1:]
        and not -other.nbytes < other.data_ptr() - tensor.data_ptr() < tensor.nbytes
    )


def is_safe_whole(whole: Any, part: Tensor, parts: int, own: int) -> bool:
    """Whether `whole` is safe and shaped like `parts` copies of `part` joined along dimension 0.

    `part` must lie outside it, or be exactly its chunk at index `own`.
    """
    if not (_is_safe_beside(whole, part) and _joins(whole.shape, part.shape, parts)):
        return False
    size, offset = part.nbytes, part.data_ptr() - whole.data_ptr()
    return offset == size * own or not -size < offset < size * parts


@functools.lru_cache(maxsize=1024)
def _joins(whole: torch.Size, part: torch.Size, parts: int) -> bool:
    return bool(part and part.numel()) and whole == (part[0] * parts, *part[1:])


def is_plain_view(tensor: Tensor) -> bool:
    """Whether `contiguous()` and `copy_()` are all that a tensor of a plain type needs."""
    return (
        tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_inference() or torch.is_inference_mode_enabled())
        and not repeats_elements(tensor.shape, tensor.stride())
    )
