"""Everything that safecoll asks of a GPU or another accelerator."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from safecoll._torch import C, features, untyped_torch
from safecoll._torch.tensors import without_neg_bit

_AS_IT_IS = nullcontext()


class Accelerator:
    """One type of device. Only methods that take an index can create a context."""

    def __init__(self, device_type: str) -> None:
        self.type = device_type
        self._module = module = getattr(torch, device_type)
        self.is_in_use: Callable[[], bool] = module.is_initialized
        self.count: Callable[[], int] = module.device_count
        self.current: Callable[[], int] = module.current_device
        self.stream: Callable[[int | None], Any] = module.current_stream
        is_capturing = getattr(module, "is_current_stream_capturing", bool)
        # Whether the current stream is recording a graph, which forbids waiting on the host.
        self.is_capturing: Callable[[], bool] = lambda: module.is_initialized() and is_capturing()

    def has_context(self, index: int) -> bool:
        """Whether this process has used the device. Only CUDA can tell its devices apart."""
        return self.is_in_use()

    def using(self, index: int) -> AbstractContextManager[object]:
        if self.current() == index:
            return _AS_IT_IS
        chosen: AbstractContextManager[object] = self._module.device(index)
        return chosen

    def new_side_stream(self, index: int | None) -> Any:
        """Torch hands out streams from a ring. Programs rarely use that of the high priority."""
        return self._module.Stream(index, priority=-1)

    def on_stream(self, stream: Any) -> AbstractContextManager[object]:
        chosen: AbstractContextManager[object] = self._module.stream(stream)
        return chosen

    def is_on_default_stream(self, index: int | None) -> bool:
        """False in doubt."""
        return False

    def synchronize(self, index: int) -> None:
        self._module.synchronize(torch.device(self.type, index))

    def finish_stream(self, index: int) -> None:
        """Wait for the device's current stream, unless it only records."""
        if not self.is_capturing():
            self.stream(index).synchronize()

    def completed_future(self, index: Any) -> Any:
        """Its callbacks run at once, on a spare stream of the device."""
        future: Any = torch.futures.Future(devices=[torch.device(self.type, index)])
        future.set_result([])
        return future


class _Cuda(Accelerator):
    """The same without torch.cuda's Python, which costs a barrier several times its own work."""

    def __init__(self) -> None:
        super().__init__("cuda")
        self.current, _, self.is_capturing = raw_cuda_getters()
        self._latest_stream: tuple[object, Any] = None, None

    @override
    def has_context(self, index: int) -> bool:
        return self.is_in_use() and C._cuda_hasPrimaryContext(index)

    @override
    def is_on_default_stream(self, index: int | None) -> bool:
        return not C._cuda_getCurrentRawStream(self.current() if index is None else index)

    @override
    def synchronize(self, index: int) -> None:
        if self.current() == index:
            C._cuda_synchronize()
        else:
            super().synchronize(index)

    @override
    def finish_stream(self, index: int) -> None:
        if not self.is_capturing():
            latest = self._latest_stream
            key = C._cuda_getCurrentStream(index)
            if latest[0] != key:
                latest = self._latest_stream = key, self.stream(index)
            latest[1].synchronize()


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
    if device_type == "cpu":
        module = None
    else:
        module = getattr(torch, device_type, None)
    has_streams = hasattr(module, "current_stream") and hasattr(module, "is_initialized")
    if device_type == "cuda" and features.RAW_CUDA.works:
        return _Cuda()
    if not has_streams:
        return None
    return Accelerator(device_type)


@functools.cache
def default_accelerator() -> Accelerator | None:
    """The one that this build of torch has. Creates no context."""
    if not hasattr(torch, "accelerator"):
        if torch.backends.cuda.is_built():
            return accelerator("cuda")
        return None
    try:
        device = untyped_torch.accelerator.current_accelerator()
    except RuntimeError:  # 2.6 raises where later versions return None.
        return None
    if device is None:
        return None
    return accelerator(device.type)


def gpus_in_use() -> dict[str, int]:
    """By UUID, the index of each GPU on which this process has a context. It creates none."""
    cuda = accelerator("cuda")
    if not (isinstance(cuda, _Cuda) and cuda.is_in_use()):
        return {}
    found = {}
    for index in filter(cuda.has_context, range(cuda.count())):
        properties = torch.cuda.get_device_properties(index)
        # The slices of one card may share its UUID.
        if hasattr(properties, "uuid") and "MIG" not in properties.name:
            found[str(properties.uuid)] = index
    return found
