"""Everything that safecoll asks of a GPU or another accelerator."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from safecoll._torch import C, untyped_torch
from safecoll._torch.tensors import without_neg_bit


class Accelerator:
    """One type of device. Only methods that take an index can create a context."""

    def __init__(self, device_type: str) -> None:
        self.type = device_type
        self._module = module = getattr(torch, device_type)
        self.is_in_use: Callable[[], bool] = module.is_initialized
        self.count: Callable[[], int] = module.device_count
        self.current: Callable[[], int] = module.current_device
        self.using: Callable[[int], AbstractContextManager[object]] = module.device
        self.stream: Callable[[int | None], Any] = module.current_stream
        # Whether the current stream is recording a graph, which forbids waiting on the host.
        self.is_capturing: Callable[[], bool] = getattr(module, "is_current_stream_capturing", bool)

    def has_context(self, index: int) -> bool:
        """Whether this process has used the device. Only CUDA can tell its devices apart."""
        return self.is_in_use() and (self.type != "cuda" or C._cuda_hasPrimaryContext(index))

    def synchronize(self, index: int) -> None:
        getattr(torch, "accelerator", torch.cuda).synchronize(torch.device(self.type, index))

    def completed_future(self, index: Any) -> Any:
        """Its callbacks run at once, on a spare stream of the device."""
        future: Any = torch.futures.Future(devices=[torch.device(self.type, index)])
        future.set_result([])
        return future


def keep_alive(tensor: Tensor, stream: Any) -> None:
    """Stop the allocator from reusing the tensor's memory while `stream` still needs it."""
    # With a conj or neg bit, torch would record a copy instead, and corrupt its own heap.
    without_neg_bit(tensor.conj() if tensor.is_conj() else tensor).record_stream(stream)


def raw_cuda_getters() -> tuple[Callable[[], int], Callable[[int], int], Callable[[], bool]]:
    """The cheapest ways to read the current device, a device's stream, and whether it captures."""
    return C._cuda_getDevice, C._cuda_getCurrentRawStream, C._cuda_isCurrentStreamCapturing


@functools.cache
def accelerator(device_type: str) -> Accelerator | None:
    """None for the CPU, and for device types without streams."""
    module = None if device_type == "cpu" else getattr(torch, device_type, None)
    has_streams = hasattr(module, "current_stream") and hasattr(module, "is_initialized")
    return Accelerator(device_type) if has_streams else None


@functools.cache
def default_accelerator() -> Accelerator | None:
    """The one that this build of torch has. Creates no context."""
    if not hasattr(torch, "accelerator"):
        return accelerator("cuda") if torch.backends.cuda.is_built() else None
    try:
        device = untyped_torch.accelerator.current_accelerator()
    except RuntimeError:  # 2.6 raises where later versions return None.
        return None
    return None if device is None else accelerator(device.type)
