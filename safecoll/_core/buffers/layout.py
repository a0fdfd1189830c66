"""Which tensors a backend may read and write through their raw pointer."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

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


def with_aliases(value: Any) -> Any:
    """A step's buffers, with a new tensor over the same memory in the place of each.

    A backend keeps the tensor object of an async call. If the program assigned to its `.data`
    before the wait, the memory that the call is using would be freed.
    """
    if type(value) in PLAIN_TYPES:
        return value.detach() if value.layout is torch.strided else value
    if type(value) in (list, tuple):
        return type(value)(map(with_aliases, value))
    return value


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Return the tensors in nested lists."""
    tensors: list[Tensor] = []
    for value in values:
        if type(value) is list:
            tensors += tensors_in(value)
        elif isinstance(value, Tensor):
            tensors.append(value)
    return tensors
