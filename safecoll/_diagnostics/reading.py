"""Brings a small result to the host without waiting for the device."""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch import Tensor

from safecoll._torch.tensors import owns_plain_memory

# Releasing pinned memory calls CUDA, which would spoil a capture if the watchdog did it.
_pinned: collections.deque[Reading] = collections.deque()


class Reading:
    """A tensor's values, which any thread may ask for."""

    def __init__(self, tensor: Tensor) -> None:
        self._values: list[Any] | None = None
        self._copies: list[Tensor] = []
        if not tensor.is_cuda:
            self._values = tensor.tolist()
            return
        while _pinned and _pinned[0].values() is not None:
            _pinned.popleft()._copies = []
        # The second lands after the first, and so shows that it is whole.
        for source in (tensor, tensor.new_ones(1)):
            copy = torch.zeros(source.shape, dtype=source.dtype, device="cpu", pin_memory=True)
            self._copies.append(copy.copy_(source, non_blocking=True))
        _pinned.append(self)

    def values(self) -> list[Any] | None:
        """Return the values once the device has got that far, with no call into CUDA."""
        if self._values is None and self._copies and self._copies[1].tolist() == [1]:
            self._values = self._copies[0].tolist()
        return self._values


def can_be_read(tensor: Tensor) -> bool:
    """Whether a checksum of it can be had without a wait for its device."""
    return owns_plain_memory(tensor) and (tensor.is_cpu or tensor.is_cuda)
