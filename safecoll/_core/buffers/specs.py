"""What the fast paths ask of a tensor. Tensors that are alike share one spec."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safecoll._core.buffers.layout import PLAIN_TYPES, is_row_major
from safecoll._torch.compiler import run_uncompiled_after_graph_break
from safecoll._torch.dispatcher import has_torch_function, is_jit_tracing, is_transforming
from safecoll._torch.tensors import likeness_to, owns_plain_memory

_MAX_SHAPES = 1024
_MAX_SPECS_OF_A_SHAPE = 8


@dataclass(slots=True, eq=False)
class TensorSpec:
    """A tensor apart from its address and its values. It never changes."""

    dtype: torch.dtype
    shape: torch.Size
    device: torch.device
    device_type: str
    device_index: int | None
    nbytes: int
    # Whether its memory, read in order, holds its values.
    is_safe: bool
    requires_grad: bool
    is_tracked: bool


@functools.lru_cache(maxsize=2 * _MAX_SHAPES)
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
    place = device, device.type, device.index
    return TensorSpec(dtype, shape, *place, nbytes, is_safe, requires_grad, is_tracked)


# Of anything that needs a closer look: a subclass, a sparse or traced tensor, or no tensor at all.
UNUSUAL = _spec(torch.uint8, torch.Size(), torch.device("meta"), False, True, True)
NO_BYTES = _spec(torch.uint8, torch.Size([0]), torch.device("cpu"), True, False, False)


class _Known(NamedTuple):
    """A spec, and the one call that recognises a tensor which has it."""

    is_like: Callable[[Tensor], bool]
    spec: TensorSpec


_known: dict[torch.Size, list[_Known]] = {}


@run_uncompiled_after_graph_break
def spec_of(tensor: Any) -> TensorSpec:
    """Asking the tensor takes a dozen calls, which would make a direct call a sixth slower."""
    if type(tensor) not in PLAIN_TYPES or has_torch_function(tensor):
        return UNUSUAL
    try:
        known = _known.get(tensor.shape)
    except (RuntimeError, TypeError):  # A nested tensor has no shape, and a symbolic one no hash.
        return UNUSUAL
    for is_like, spec in known or ():
        if is_like(tensor):
            return spec
    return _learn(tensor, known)


def _learn(tensor: Tensor, known: list[_Known] | None) -> TensorSpec:
    if is_transforming() or is_jit_tracing() or tensor.layout is not torch.strided:
        return UNUSUAL
    shape = tensor.shape
    traits = is_row_major(tensor), tensor.requires_grad, tensor.is_inference()
    spec = _spec(tensor.dtype, shape, tensor.device, *traits)
    if known is None:  # A shape that never comes again is not worth a guard.
        if len(_known) >= _MAX_SHAPES:
            _known.clear()
        _known[shape] = []
    elif owns_plain_memory(tensor):
        is_like = likeness_to(tensor)
        if is_like:
            _known[shape] = [_Known(is_like, spec), *known][:_MAX_SPECS_OF_A_SHAPE]
    return spec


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
    """Whether `whole` is `parts` copies of `part`, joined along dimension 0."""
    is_joinable = bool(part.shape and part.nbytes) and _is_safe_beside(whole, part)
    return is_joinable and whole.shape == (part.shape[0] * parts, *part.shape[1:])
