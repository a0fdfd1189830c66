"""What the fast paths ask of a tensor, worked out once for all that are alike.

They run with cold caches, where each look at a tensor costs 0.3 µs. A form takes the place of ten.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from safecoll._buffers.layout import PLAIN_TYPES, is_row_major, is_tracked
from safecoll._buffers.overlap import repeats_elements
from safecoll._torch.compiler import run_uncompiled_after_graph_break
from safecoll._torch.dispatcher import has_torch_function, is_jit_tracing, is_transforming
from safecoll._torch.tensors import likeness_to, owns_plain_memory

_MAX_SHAPES, _MAX_FORMS_OF_A_SHAPE = 1024, 8


@dataclass(slots=True, eq=False)
class Form:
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
    # That of its `contiguous()`, if it is not safe and needs no more than that and `copy_()`.
    copied: Form | None


@functools.lru_cache(maxsize=2 * _MAX_SHAPES)
def _form(dtype: torch.dtype, shape: torch.Size, device: torch.device, *traits: Any) -> Form:
    return Form(dtype, shape, device, device.type, math.prod(shape) * dtype.itemsize, *traits)


# Of anything that needs a closer look: a subclass, a sparse or traced tensor, or no tensor at all.
UNUSUAL = _form(torch.uint8, torch.Size(), torch.device("meta"), False, True, True, None)
NO_BYTES = _form(torch.uint8, torch.Size([0]), torch.device("cpu"), True, False, False, None)
_Known = list[tuple[Callable[[Tensor], bool], Form]]
_known: dict[torch.Size, _Known] = {}


@run_uncompiled_after_graph_break
def form_of(tensor: Any) -> Form:
    if type(tensor) not in PLAIN_TYPES or has_torch_function(tensor):
        return UNUSUAL
    try:
        known = _known.get(shape := tensor.shape)
    except (RuntimeError, TypeError):  # A nested tensor has no shape, and a symbolic one no hash.
        return UNUSUAL
    for is_like, form in known or ():
        if is_like(tensor):
            return form
    return _learn(tensor, shape, known)


def _learn(tensor: Tensor, shape: torch.Size, known: _Known | None) -> Form:
    if is_transforming() or is_jit_tracing() or tensor.layout is not torch.strided:
        return UNUSUAL
    kind, copied = (tensor.dtype, shape, tensor.device), None
    is_safe = is_row_major(tensor)
    may_be_copied = not (is_safe or tensor.is_inference() or tensor.is_neg())
    if may_be_copied and not repeats_elements(shape, tensor.stride()):
        copied = _form(*kind, True, False, False, None)
    form = _form(*kind, is_safe, tensor.requires_grad, is_tracked(tensor), copied)
    if known is None:  # A shape that never comes again is not worth a guard.
        if len(_known) >= _MAX_SHAPES:
            _known.clear()
        _known[shape] = []
    elif owns_plain_memory(tensor) and (is_like := likeness_to(tensor)):
        _known[shape] = [(is_like, form), *known][:_MAX_FORMS_OF_A_SHAPE]
    return form


def is_safe_list(tensors: Any, length: int, like: Tensor, form: Form, own: int) -> bool:
    """Whether `tensors` is a list of safe, untracked, separate tensors that match `like`.

    `like` has the safe `form`, and may be the same memory as the entry at index `own`.
    """
    if type(tensors) is not list or len(tensors) != length:
        return False
    starts = []
    for tensor in tensors:
        other = form_of(tensor)
        is_alike = other is form or (other.shape == form.shape and _is_safe_beside(other, form))
        if other.is_tracked or not is_alike:
            return False
        starts.append(tensor.data_ptr())
    if (start := like.data_ptr()) != starts[own]:
        starts.append(start)
    starts.sort()
    end = 0
    for start in starts:
        if start < end:
            return False
        end = start + form.nbytes
    return True


def safe_whole(whole: Any, part: Tensor, form: Form, parts: int, own: int) -> Form | None:
    """The form of `whole`, if it is safe and shaped like `parts` copies of `part` joined.

    `part` has the safe `form`, and must lie outside `whole` or be exactly its chunk at index `own`.
    """
    if not _joins(found := form_of(whole), form, parts):
        return None
    size, offset = form.nbytes, part.data_ptr() - whole.data_ptr()
    return found if offset == size * own or not -size < offset < size * parts else None


def is_safe_pair(other: Any, tensor: Tensor, form: Form) -> bool:
    """Whether `other` is safe, has the rows of `tensor`, which has `form`, and lies outside it."""
    found = form_of(other)
    return (
        _is_safe_beside(found, form)
        and len(found.shape) == len(form.shape) > 0
        and found.shape[1:] == form.shape[1:]
        and not -found.nbytes < other.data_ptr() - tensor.data_ptr() < form.nbytes
    )


def _is_safe_beside(other: Form, form: Form) -> bool:
    return other.is_safe and other.dtype is form.dtype and other.device == form.device


@functools.lru_cache(maxsize=1024)
def _joins(whole: Form, part: Form, parts: int) -> bool:
    """Along dimension 0."""
    is_joinable = bool(part.shape and part.nbytes) and _is_safe_beside(whole, part)
    return is_joinable and whole.shape == (part.shape[0] * parts, *part.shape[1:])
