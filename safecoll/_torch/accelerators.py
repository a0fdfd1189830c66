"""Everything that safecoll asks of a GPU or another accelerator."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from safecoll._torch import C, driver
from safecoll._torch.changes import Changes
from safecoll._torch.owners import waits_for_peers
from safecoll._torch.tensors import without_neg_bit

_AS_IT_IS = nullcontext()
_POOLED_STREAMS = 32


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

    def is_available(self) -> bool:
        return bool(self._module.is_available())

    def set_device(self, index: int) -> None:
        self._module.set_device(index)

    def has_context(self, index: int) -> bool:
        """Whether this process has used the device. Only CUDA can tell its devices apart."""
        return self.is_in_use()

    def using(self, index: int) -> AbstractContextManager[object]:
        if self.current() == index:
            return _AS_IT_IS
        chosen: AbstractContextManager[object] = self._module.device(index)
        return chosen

    def new_side_stream(self, index: int | None) -> Any:
        return self._module.Stream(index, priority=-1)

    def on_stream(self, stream: Any) -> AbstractContextManager[object]:
        chosen: AbstractContextManager[object] = self._module.stream(stream)
        return chosen

    def is_on_default_stream(self, index: int | None) -> bool:
        """Whether the device's current stream is known to be its default one."""
        return False

    def is_another_thread_capturing(self, index: int) -> bool:
        """Whether another thread captures a graph, which a wait for the device would spoil."""
        return False

    @waits_for_peers
    def synchronize(self, index: int) -> None:
        self._module.synchronize(torch.device(self.type, index))

    @waits_for_peers
    def finish_stream(self, index: int) -> None:
        """Wait for the device's current stream, unless it only records."""
        if not self.is_capturing():
            # `set_sync_debug_mode` objects to a wait for a stream, and not to one for an event.
            self.stream(index).record_event().synchronize()

    def completed_future(self, index: Any) -> Any:
        """Return a future whose callbacks run at once, on a spare stream of the device."""
        future: Any = torch.futures.Future(devices=[torch.device(self.type, index)])
        future.set_result([])
        return future


class Cuda(Accelerator):
    """CUDA without the Python of torch.cuda, which costs a barrier several times its own work."""

    def __init__(self) -> None:
        super().__init__("cuda")
        self.current, _, self.is_capturing = raw_cuda_getters()
        # By device: the streams that `torch.cuda.Stream()` hands out in turn.
        self._pools: dict[int, set[torch.cuda.Stream]] = {}

    @override
    def new_side_stream(self, index: int | None) -> Any:

        with contextlib.suppress(OSError), torch.cuda.device(index):
            return torch.cuda.ExternalStream(driver.new_stream(), index)
        return super().new_side_stream(index)

    @override
    def is_another_thread_capturing(self, index: int) -> bool:
        """CUDA tells only of a given stream, so this asks about each that torch hands out."""
        # Leaving a `torch.cuda.stream` block would make a context on the current device.
        with self.using(index):
            if index not in self._pools:
                self._pools[index] = {torch.cuda.Stream() for _ in range(_POOLED_STREAMS)}
            own = self.stream(index)
            try:
                return any(map(self._is_capturing_on, self._pools[index]))
            finally:
                torch.cuda.set_stream(own)

    def _is_capturing_on(self, stream: torch.cuda.Stream) -> bool:
        torch.cuda.set_stream(stream)
        return self.is_capturing()

    @override
    def has_context(self, index: int) -> bool:
        return self.is_in_use() and C._cuda_hasPrimaryContext(index)

    @override
    def is_on_default_stream(self, index: int | None) -> bool:
        return not C._cuda_getCurrentRawStream(self.current() if index is None else index)

    @override
    @waits_for_peers
    def synchronize(self, index: int) -> None:
        if self.current() == index:
            C._cuda_synchronize()
        else:
            super().synchronize(index)


def before_synchronizing(changes: Changes, callback: Callable[[], object]) -> None:
    """Call it whenever the program is about to wait for a whole GPU."""

    def wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        callback()
        return original(*args, **kwargs)

    for name in vars(C).keys() & {"_cuda_synchronize", "_accelerator_synchronizeDevice"}:
        changes.replace(vars(C), name, functools.partial(wrapper, getattr(C, name)))


def keep_alive(tensor: Tensor, stream: Any) -> None:
    """Stop the allocator from reusing the tensor's memory while `stream` still needs it."""
    # With a conj or neg bit, torch would record a copy instead, and corrupt its own heap.
    without_neg_bit(tensor.conj() if tensor.is_conj() else tensor).record_stream(stream)


def raw_cuda_getters() -> tuple[Callable[[], int], Callable[[int], int], Callable[[], bool]]:
    """The cheapest ways to read the current device, a device's stream, and whether it captures."""
    return C._cuda_getDevice, C._cuda_getCurrentRawStream, C._cuda_isCurrentStreamCapturing
