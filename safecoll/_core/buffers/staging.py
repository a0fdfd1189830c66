"""The one place that copies tensors for a backend and writes its results back."""

from __future__ import annotations

import collections
import ctypes
import logging
import operator
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from safecoll._core.buffers.layout import WIRE_DTYPES, is_row_major, is_tracked
from safecoll._core.buffers.overlap import Region, overlap, region_of
from safecoll._core.buffers.reductions import real_dtype
from safecoll._faults.logs import log, user_line
from safecoll._torch.tensors import owns_plain_memory, untracked_alias, without_neg_bit

_CALL = operator.methodcaller("__call__")


class StagePlan(NamedTuple):
    """What a stage must know of its call."""

    call: str
    destinations: Sequence[Region | None] = ()
    # What a reduction is computed in. A call that only moves data has none.
    dtype: torch.dtype | None = None
    divisor: int = 1


class CopyKernels(NamedTuple):
    """The kernels that copy a result back into one kind of destination."""

    device: torch.device
    dtype: torch.dtype
    is_contiguous: bool
    sent_dtype: torch.dtype | None
    divides: bool

    def launch(self) -> None:
        """Run them once, on a few elements of scratch memory."""
        rows = torch.empty(16, 2, dtype=self.dtype, device=self.device)
        stage = Stage(StagePlan("", (), self.sent_dtype, 2 if self.divides else 1))
        stage.written(rows if self.is_contiguous else rows[:, 0], "scratch memory")
        stage.copy_back()


class Stage:
    """Turns a call's tensors into buffers that a backend can use through raw pointers.

    Each tensor is declared as read, written or updated, and comes back as the buffer to send.
    Declaring changes no argument, so a call can still be refused. `prepare()` makes the writes
    that must precede the call, and `copy_back()` those that follow it.
    """

    _first_bytes = 0, b""

    def __init__(self, plan: StagePlan) -> None:
        self._call, self._destinations, self._dtype, self._divisor = plan
        self._preparations: list[Callable[[], object]] = []
        self._write_backs: list[Callable[[], object]] = []
        self._undone = iter(self._write_backs)
        self._lock = threading.RLock()
        self.results: list[Tensor] = []
        self.tensors: list[Tensor] = []

    @property
    def must_copy_back(self) -> bool:
        return operator.length_hint(self._undone) > 0

    def read(self, tensor: Tensor, name: str, in_place: tuple[Tensor, int] | None = None) -> Tensor:
        """The backend only reads it.

        It is copied if it overlaps a destination, except for the backend's own in-place form:
        `in_place` is a buffer and an index, and the smaller of the two is that chunk of the larger.
        """
        if self._is_usable(tensor) and (
            not self._meets_a_destination(tensor) or (in_place and _is_chunk(tensor, *in_place))
        ):
            return self._on_wire(self._alias(tensor))
        return self.scratch(tensor, name)

    def scratch(self, tensor: Tensor, name: str) -> Tensor:
        """The backend reads it and may overwrite it, so it gets a copy."""
        return self._on_wire(_copy(self._temporary(tensor, name), tensor))

    def packed(self, tensors: Sequence[Tensor], name: str) -> tuple[Tensor, list[int]]:
        """The backend reads them all from one flat buffer. Also returns their lengths in it."""
        flat, pieces = self._flat_temporary(tensors, name)
        for piece, tensor in zip(pieces, tensors, strict=True):
            _copy(piece, tensor)
        return flat, [piece.numel() for piece in pieces]

    def written(self, tensor: Tensor, name: str) -> Tensor:
        """The backend overwrites it without reading it."""
        return self._destination(tensor, name, None)

    def updated(
        self, tensor: Tensor, name: str, source: Tensor | None = None, *, copy: bool = False
    ) -> Tensor:
        """The backend reads it, or `source` in its place, and overwrites it."""
        if source is None:
            return self._destination(tensor, name, tensor, copy)
        return self._destination(tensor, name, source, self._meets_a_destination(source))

    def apart(
        self, source: Tensor, source_name: str, tensor: Tensor, name: str
    ) -> tuple[Tensor, Tensor]:
        """The backend reads the first buffer and overwrites the second, which may be the same."""
        if self._is_usable(source) and owns_plain_memory(source) and owns_plain_memory(tensor):
            return self.read(source, source_name), self.written(tensor, name)
        buffer = self.updated(tensor, name, source)
        return buffer, buffer

    def unpacked(self, tensors: Sequence[Tensor], name: str) -> tuple[Tensor, list[int]]:
        """The backend writes them all into one flat buffer. Also returns their lengths in it."""
        flat, pieces = self._flat_temporary(tensors, name)
        for piece, tensor in zip(pieces, tensors, strict=True):
            self._deliver(tensor, piece)
        return flat, [piece.numel() for piece in pieces]

    def chunk_of(self, whole: Tensor, name: str, index: int, destination: Tensor) -> Tensor:
        """The backend reduces all of `whole`, and one chunk of that goes to `destination`."""
        buffer = _copy(self._temporary(whole, name), whole)
        size = destination.numel()
        chunk = buffer.view(-1)[index * size : (index + 1) * size]
        self._deliver(destination, chunk.view(destination.shape))
        return self._on_wire(buffer)

    def before_sending(self, step: Callable[[], object]) -> None:
        self._preparations.append(step)

    def after_waiting(self, step: Callable[[], object]) -> None:
        self._write_backs.append(step)

    def note_first_bytes(self, buffer: Tensor, is_plain: bool = False) -> None:
        """Remember how a receive's buffer begins, for `has_changed` to tell when data comes."""
        if buffer.is_cpu and (is_plain or owns_plain_memory(buffer)):
            address = buffer.data_ptr()
            size = buffer.nbytes
            self._first_bytes = address, ctypes.string_at(address, 64 if size > 64 else size)

    def has_changed(self) -> bool:
        address, first = self._first_bytes
        return bool(first) and ctypes.string_at(address, len(first)) != first

    def absorb(self, other: Stage) -> None:
        """Take over another stage, for calls that finish as one."""
        self._write_backs += other._write_backs
        self.results += other.results
        self.tensors += other.tensors

    def kernels(self) -> set[CopyKernels]:
        """What decides which kernels the copy-back launches."""
        return {
            CopyKernels(t.device, t.dtype, t.is_contiguous(), self._dtype, self._divisor != 1)
            for t in self.results
            if t.layout is torch.strided
        }

    def prepare(self) -> None:
        while self._preparations:
            self._preparations.pop(0)()

    def copy_back(self) -> None:
        """Divide and copy back. Any thread may call this, any number of times."""
        if not self._write_backs:
            return
        with self._lock:
            # C code takes and makes each write, so a signal can neither lose nor repeat one.
            collections.deque(map(_CALL, self._undone), maxlen=0)

    def _destination(
        self, tensor: Tensor, name: str, source: Tensor | None, copy: bool = False
    ) -> Tensor:
        if copy or not self._is_usable(tensor):
            buffer = self._temporary(tensor, name)
            if source is not None:
                _copy(buffer, source)
            self._deliver(tensor, buffer)
            return self._on_wire(buffer)

        buffer = self._alias(tensor)
        self.results.append(tensor)
        if source is not None and source is not tensor:
            self._preparations.append(lambda: _copy(_writable(tensor), source))
        if self._divisor != 1:
            self._divide_afterwards(_writable(tensor))
        return self._on_wire(buffer)

    def _deliver(self, tensor: Tensor, buffer: Tensor) -> None:
        target = _writable(tensor)
        self.results.append(tensor)
        self.tensors.append(target)
        self._divide_afterwards(buffer)
        if target.dtype is not buffer.dtype and target.is_neg():  # See `_copy`.
            target = without_neg_bit(target)
            self._write_backs.append(buffer.neg_)
        self._write_backs.append(partial(target.copy_, buffer))

    def _divide_afterwards(self, buffer: Tensor) -> None:
        if self._divisor != 1:
            real = torch.view_as_real(buffer) if buffer.is_complex() else buffer
            rounding = None if real.is_floating_point() else "trunc"
            self._write_backs.append(partial(real.div_, self._divisor, rounding_mode=rounding))

    def _widens(self, tensor: Tensor) -> bool:
        return self._dtype not in (None, real_dtype(tensor.dtype))

    def _is_usable(self, tensor: Tensor) -> bool:
        if self._widens(tensor):
            return False
        return tensor.layout is not torch.strided or is_row_major(tensor)

    def _meets_a_destination(self, tensor: Tensor) -> bool:
        region = region_of(tensor) if self._destinations else None
        return any(overlap(region, destination) for destination in self._destinations)

    def _alias(self, tensor: Tensor) -> Tensor:
        self.tensors.append(tensor)
        if is_tracked(tensor):
            return _writable(tensor)
        return tensor

    def _temporary(self, like: Tensor, name: str) -> Tensor:
        self._log_copy(like, name)
        dtype = self._dtype if self._widens(like) else None
        if dtype and like.is_complex():
            dtype = dtype.to_complex()
        if like.layout is torch.strided:
            order = torch.contiguous_format
        else:
            order = torch.preserve_format
        # An inference tensor could not be written from the backend's own thread.
        with torch.inference_mode(False):
            buffer = torch.empty_like(like, dtype=dtype, memory_format=order)
        self.tensors.append(buffer)
        return buffer

    def _flat_temporary(self, tensors: Sequence[Tensor], name: str) -> tuple[Tensor, list[Tensor]]:
        self._log_copy(tensors[0], name)
        sizes = [tensor.numel() for tensor in tensors]
        with torch.inference_mode(False):
            flat = tensors[0].new_empty(sum(sizes))
            pieces = [p.view(t.shape) for p, t in zip(flat.split(sizes), tensors, strict=True)]
        self.tensors.append(flat)
        return self._on_wire(flat), pieces

    def _on_wire(self, buffer: Tensor) -> Tensor:
        """View the buffer in a dtype that backends carry. Its own dimensions stay as they are."""
        if buffer.dtype in WIRE_DTYPES or buffer.layout is not torch.strided or buffer.is_quantized:
            return buffer
        if buffer.is_complex():
            return torch.view_as_real(buffer)
        return buffer.unsqueeze(-1).view(torch.uint8)

    def _log_copy(self, tensor: Tensor, name: str) -> None:
        if not (self._call and log.isEnabledFor(logging.DEBUG)):
            return
        if self._widens(tensor):
            reason = f"the reduction runs in {self._dtype}"
        elif self._is_usable(tensor):
            reason = "the backend cannot use it in place"
        elif tensor.is_contiguous():
            reason = "it has the conj or neg bit"
        else:
            reason = f"its strides are {tensor.stride()}"
        described = f"{name} ({tensor.dtype}, {list(tensor.shape)})"
        log.debug("%s copied %s because %s, at %s", self._call, described, reason, user_line())


NOTHING_STAGED = Stage(StagePlan(""))


class Unstaged(Stage):
    """What a work needs to know of a safe tensor, which is never copied."""

    _write_backs = NOTHING_STAGED._write_backs
    _undone = NOTHING_STAGED._undone

    def __init__(self, tensor: Tensor, is_written: bool) -> None:
        self.tensors = [tensor]
        self.results = [tensor] if is_written else []


def shaped(buffer: Tensor, shape: Sequence[int]) -> Tensor:
    """Backends compare shapes where only sizes matter."""
    if buffer.shape == shape:
        return buffer
    return buffer.view(shape)


def _copy(target: Tensor, source: Tensor) -> Tensor:
    source = source.detach()
    # Between float16 and float32, copy_ ignores the neg bit of either side.
    if target.dtype is not source.dtype and (target.is_neg() or source.is_neg()):
        source = source.resolve_neg().to(target.dtype)
    return target.copy_(source)


def _writable(tensor: Tensor) -> Tensor:
    if tensor.layout is not torch.strided:  # A sparse alias would not see new indices.
        return tensor
    if owns_plain_memory(tensor):
        return untracked_alias(tensor)
    return tensor.detach()


def _is_chunk(tensor: Tensor, buffer: Tensor, index: int) -> bool:
    part, whole = sorted((tensor, buffer), key=lambda candidate: candidate.nbytes)
    return part.data_ptr() == whole.data_ptr() + index * part.nbytes
