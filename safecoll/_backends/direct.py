"""The direct path: synchronous calls into libnccl, on torch's communicator and current stream.

Each method makes the very NCCL calls that torch's backend would. Ranks can therefore meet even if
one goes through torch for a reason of its own, such as `async_op` or a tensor subclass.
"""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from safecoll import _compat
from safecoll._backends import libnccl
from safecoll._backends.libnccl import DTYPES, IN_PROGRESS, OPS, SUCCESS
from safecoll._buffers.devices import Accelerator
from safecoll._checks.ledger import Ledger
from safecoll._compat import dispatch_modes

_P = ParamSpec("_P")
_R = TypeVar("_R")

# NCCL's numbers for a dtype and an op. A bool sum is a logical or.
_REDUCTIONS = {(d, op): (number, OPS[op]) for d, number in DTYPES.items() for op in OPS}
_REDUCTIONS[torch.bool, "SUM"] = _REDUCTIONS[torch.bool, "MAX"]
_SPIN_SECONDS = 0.001


class _Thread(threading.local):
    is_in_a_graph = False


_thread = _Thread()


def through_torch(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """For the operators of a compiled graph, whose calls keep off the direct path."""

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        before, _thread.is_in_a_graph = _thread.is_in_a_graph, True
        try:
            return function(*args, **kwargs)
        finally:
            _thread.is_in_a_graph = before

    return wrapper


class Direct:
    """One group's direct calls, on safe buffers. A method that returns False has sent nothing."""

    def __init__(self, group: Any, accelerator: Accelerator, ledger: Ledger | None) -> None:
        """Raises OSError, saying why, if the group cannot use the direct path."""
        self._backend = _compat.nccl_backend(group, accelerator.type)
        self._nccl = libnccl.load()
        self._accelerator, self._ledger = accelerator, ledger
        self._current_device, self._current_stream = accelerator.raw_getters()
        self._rank: int = group.rank()
        self._timeout = _compat.group_timeout(group, accelerator.type).total_seconds()
        self._device_of: dict[int, int] = {}
        # Why the latest call that went through torch did so.
        self.declined: str | None = None

    def all_reduce(self, source: Tensor, target: Tensor, op: str) -> bool:
        dtype, reduction = _REDUCTIONS[source.dtype, op]
        arguments = source.data_ptr(), target.data_ptr(), source.numel(), dtype, reduction
        return self._launch(source, self._nccl.ncclAllReduce, arguments)

    def reduce(self, tensor: Tensor, op: str, root: int) -> bool:
        address = tensor.data_ptr()
        target = address if root == self._rank else None
        arguments = address, target, tensor.numel(), *_REDUCTIONS[tensor.dtype, op], root
        return self._launch(tensor, self._nccl.ncclReduce, arguments)

    def broadcast(self, tensor: Tensor, root: int) -> bool:
        arguments = tensor.data_ptr(), *_data(tensor), root
        return self._launch(tensor, self._nccl.ncclBroadcast, arguments)

    def reduce_scatter(self, part: Tensor, whole: Tensor, op: str) -> bool:
        arguments = whole.data_ptr(), part.data_ptr(), part.numel(), *_REDUCTIONS[part.dtype, op]
        return self._launch(part, self._nccl.ncclReduceScatter, arguments)

    def all_gather(self, whole: Tensor, part: Tensor) -> bool:
        arguments = part.data_ptr(), whole.data_ptr(), part.numel(), DTYPES[part.dtype]
        return self._launch(part, self._nccl.ncclAllGather, arguments)

    def all_gather_list(self, outputs: Sequence[Tensor], tensor: Tensor) -> bool:
        form, size = self._backend.list_form, tensor.nbytes
        if form is None:
            return self._decline("it is not known how this torch sends a list all_gather")
        if form == "broadcasts" or any(output.nbytes != size for output in outputs):
            calls = [
                ((tensor if root == self._rank else output).data_ptr(), *_data(output), root)
                for root, output in enumerate(outputs)
            ]
            return self._launch(tensor, self._grouped, (self._nccl.ncclBroadcast, calls))
        start = outputs[0].data_ptr()
        if all(output.data_ptr() == start + rank * size for rank, output in enumerate(outputs)):
            return self.all_gather(outputs[0], tensor)
        return self._launch(tensor, self._gather_then_copy, (outputs, tensor))

    def gather(self, outputs: Sequence[Tensor] | None, tensor: Tensor, root: int) -> bool:
        if not outputs:
            sending = self._nccl.ncclSend, [(*_data(tensor), root)]
            return self._launch(tensor, self._grouped, sending)
        calls = [(*_data(output), peer) for peer, output in enumerate(outputs) if peer != root]
        if not self._launch(tensor, self._grouped, (self._nccl.ncclRecv, calls)):
            return False
        if outputs[root].data_ptr() != tensor.data_ptr():
            outputs[root].data.copy_(tensor.data)
        return True

    def _launch(self, tensor: Tensor, function: Any, arguments: tuple[Any, ...]) -> bool:
        if _thread.is_in_a_graph or dispatch_modes():
            return self._decline("it is compiled, or a dispatch mode is active")
        index = tensor.get_device()
        if index != self._current_device():
            with self._accelerator.using(index):
                return self._launch(tensor, function, arguments)
        try:
            # Read for every call, because an abort frees it.
            communicator = self._backend.communicator()
            if self._device_of.get(communicator) != index and not self._adopt(communicator, index):
                return False
            if result := function(*arguments, communicator, self._current_stream(index)):
                self._settle(function, result)
        except RuntimeError:
            if self._ledger:
                self._ledger.explain()
                self._ledger.void()
            raise
        return True

    def _adopt(self, communicator: int, index: int) -> bool:
        # Torch's first call also tells the backend which device later barriers belong on.
        if not (communicator and self._backend.calls_so_far()):
            return self._decline("the group has no communicator in use yet")
        device = self._nccl.ask(self._nccl.ncclCommCuDevice, communicator)
        if device != index:
            return self._decline(f"the group's communicator is on device {device}")
        self._device_of[communicator] = index
        return True

    def _decline(self, reason: str) -> bool:
        self.declined = reason
        return False

    def _grouped(self, function: Any, calls: list[Any], communicator: int, stream: int) -> int:
        nccl = self._nccl
        nccl.check(nccl.ncclGroupStart, nccl.ncclGroupStart())
        try:
            for arguments in calls:
                if (result := function(*arguments, communicator, stream)) != IN_PROGRESS:
                    nccl.check(function, result)
        finally:  # An open group would swallow this thread's later calls, torch's too.
            ended = nccl.ncclGroupEnd()
        self._settle(nccl.ncclGroupEnd, ended)
        return SUCCESS

    def _gather_then_copy(
        self, outputs: Sequence[Tensor], tensor: Tensor, communicator: int, stream: int
    ) -> int:
        whole, function = tensor.new_empty((len(outputs), *tensor.shape)), self._nccl.ncclAllGather
        arguments = tensor.data_ptr(), whole.data_ptr(), tensor.numel(), DTYPES[tensor.dtype]
        self._settle(function, function(*arguments, communicator, stream))
        for output, part in zip(outputs, whole.unbind(), strict=True):
            output.data.copy_(part)
        return SUCCESS

    def _settle(self, function: Any, result: int) -> None:
        """Raise an error. A non-blocking communicator may first need time to queue the call."""
        start = time.monotonic()
        while result == IN_PROGRESS:
            waited = time.monotonic() - start
            if waited > self._timeout:
                raise torch.distributed.DistBackendError(
                    f"NCCL's {function.__name__} is still in progress after the group's timeout "
                    f"of {self._timeout:g} s."
                )
            if waited > _SPIN_SECONDS:
                time.sleep(_SPIN_SECONDS)
            if not (communicator := self._backend.communicator()):
                raise torch.distributed.DistBackendError(
                    f"The NCCL communicator was aborted during {function.__name__}."
                )
            result = self._nccl.ask(self._nccl.ncclCommGetAsyncError, communicator)
        self._nccl.check(function, result)


def _data(tensor: Tensor) -> tuple[int, int, int]:
    return tensor.data_ptr(), tensor.numel(), DTYPES[tensor.dtype]
