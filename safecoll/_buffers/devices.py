"""Everything that safecoll asks of a GPU or another accelerator."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from safecoll import _compat


class Accelerator:
    """One type of device. Only methods that take a device or an index can create a context."""

    def __init__(self, device_type: str) -> None:
        self.type = device_type
        self._module: Any = getattr(torch, device_type)

    def is_in_use(self) -> bool:
        return bool(self._module.is_initialized())

    def count(self) -> int:
        return int(self._module.device_count())

    def current(self) -> int:
        return int(self._module.current_device())

    def has_context(self, index: int) -> bool:
        return _compat.has_context(torch.device(self.type, index))

    def using(self, index: int) -> AbstractContextManager[object]:
        guard: AbstractContextManager[object] = self._module.device(index)
        return guard

    def is_capturing(self) -> bool:
        """Whether the current stream is recording a graph, which forbids waiting on the host."""
        return bool(getattr(self._module, "is_current_stream_capturing", bool)())

    def synchronize(self, index: int) -> None:
        _compat.synchronize(torch.device(self.type, index))

    def stream(self, index: int | None) -> Any:
        return self._module.current_stream(index)

    def completed_future(self, index: Any) -> Any:
        """Its callbacks run at once, on a spare stream of the device."""
        future: Any = torch.futures.Future(devices=[torch.device(self.type, index)])
        future.set_result([])
        return future

    def raw_getters(self) -> tuple[Callable[[], int], Callable[[int], int]]:
        """The cheapest ways to read the current device, and the handle of a device's stream."""
        return _compat.raw_cuda_getters()

    def keep_alive(self, tensor: Tensor, stream: Any) -> None:
        """Stop the allocator from reusing the tensor's memory while `stream` still needs it."""
        # With a conj or neg bit, torch would record a copy instead, and corrupt its own heap.
        _compat.without_math_bits(tensor).record_stream(stream)


@functools.cache
def accelerator(device_type: str | None) -> Accelerator | None:
    """None for the CPU, and for device types without streams."""
    module = getattr(torch, device_type, None) if device_type not in (None, "cpu") else None
    if device_type and hasattr(module, "current_stream") and hasattr(module, "is_initialized"):
        return Accelerator(device_type)
    return None


@functools.cache
def default_accelerator() -> Accelerator | None:
    return accelerator(_compat.accelerator_type())
