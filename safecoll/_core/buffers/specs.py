"""What the fast paths ask of a tensor. Tensors that are alike share one spec."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, is_inference_mode_enabled

from safecoll._core.buffers.layout import PLAIN_TYPES
from safecoll._core.buffers.overlap import repeats_elements
from safecoll._torch.compiler import run_uncompiled_after_graph_break
from safecoll._torch.dispatcher import has_torch_function, is_jit_tracing, is_transforming

_STRIDED = torch.strided


@dataclass(slots=True, eq=False)
class TensorSpec:
    """A tensor apart from its address and its values. It never changes."""

    dtype: torch.dtype
    shape: torch.Size
    device: torch.device
    device_type: str
    nbytes: int
    # Whether its memory, read in order, holds its values.
    is_safe: bool
    requires_grad: bool
    is_tracked: bool


@functools.lru_cache(maxsize=2048)
def _spec(
    dtype: torch.dtype,
    shape: torch.Size,
    device: torch.device,
    is_safe: bool,
    requires_grad: bool,
    is_inference: bool,
) -> TensorSpec:
    nbytes = math.prod(shape) * dtype.itemsize
    is_tracked = requires_grad or is_inference
    return TensorSpec(dtype, shape, device, device.type, nbytes, is_safe, requires_grad, is_tracked)


# Of anything that needs a closer look: a subclass, a sparse or traced tensor, or no tensor at all.
UNUSUAL = _spec(torch.uint8, torch.Size(), torch.device("meta"), False, True, True)
NO_BYTES = _spec(torch.uint8, torch.Size([0]), torch.device("cpu"), True, False, False)


@run_uncompiled_after_graph_break
def spec_of(tensor: Any) -> TensorSpec:
    if type(tensor) not in PLAIN_TYPES or has_torch_function(tensor):
        return UNUSUAL
    if tensor.layout is not _STRIDED or tensor.is_nested or is_transforming() or is_jit_tracing():
        return UNUSUAL
    return _spec(
        tensor.dtype,
        tensor.shape,
        tensor.device,
        tensor.is_contiguous() and not tensor.is_neg() and not tensor.is_conj(),
        tensor.requires_grad,
        tensor.is_inference(),
    )


def spec_of_copy(tensor: Any, spec: TensorSpec) -> TensorSpec:
    """That of its `contiguous()`, if it is not safe and needs no more than that and `copy_()`."""
    if spec is UNUSUAL or spec.is_safe or tensor.is_inference() or tensor.is_neg():
        return UNUSUAL
    if is_inference_mode_enabled() or repeats_elements(spec.shape, tensor.stride()):
        return UNUSUAL
    return _spec(spec.dtype, spec.shape, spec.device, True, False, False)


def is_safe_list(tensors: Any, length: int, like: Tensor, spec: TensorSpec, own: int) -> bool:
    """Whether `tensors` is a list of safe, untracked, separate tensors that match `like`.

    `like` has the safe `spec`, and may be the same memory as the entry at index `own`.
    """
    if type(tensors) is not list or len(tensors) != length:
        return False
    starts = []
    for tensor in tensors:
        other = spec_of(tensor)
        is_alike = other is spec or (other.shape == spec.shape and _is_safe_beside(other, spec))
        if other.is_tracked or not is_alike:
            return False
        starts.append(tensor.data_ptr())
    start = like.data_ptr()
    if start != starts[own]:
        starts.append(start)
    starts.sort()
    end = 0
    for start in starts:
        if start < end:
            return False
        end = start + spec.nbytes
    return True


def safe_whole(
    whole: Any, part: Tensor, spec: TensorSpec, parts: int, own: int
) -> TensorSpec | None:
    """The spec of `whole`, if it is safe and shaped like `parts` copies of `part` joined.

    `part` has the safe `spec`, and must lie outside `whole` or be exactly its chunk at index `own`.
    """
    found = spec_of(whole)
    if not _joins(found, spec, parts):
        return None
    size = spec.nbytes
    offset = part.data_ptr() - whole.data_ptr()
    if offset == size * own or not -size < offset < size * parts:
        return found
    return None


def is_safe_pair(other: Any, tensor: Tensor, spec: TensorSpec) -> bool:
    """Whether `other` is safe, has the rows of `tensor`, which has `spec`, and lies outside it."""
    found = spec_of(other)
    return (
        _is_safe_beside(found, spec)
        and len(found.shape) == len(spec.shape) > 0
        and found.shape[1:] == spec.shape[1:]
        and not -found.nbytes < other.data_ptr() - tensor.data_ptr() < spec.nbytes
    )


def _is_safe_beside(other: TensorSpec, spec: TensorSpec) -> bool:
    return other.is_safe and other.dtype is spec.dtype and other.device == spec.device


@functools.lru_cache(maxsize=1024)
def _joins(whole: TensorSpec, part: TensorSpec, parts: int) -> bool:
    """Along dimension 0."""
    is_joinable = bool(part.shape and part.nbytes) and _is_safe_beside(whole, part)
    return is_joinable and whole.shape == (part.shape[0] * parts, *part.shape[1:])
