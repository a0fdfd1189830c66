"""The direct path: synchronous calls into libnccl, on torch's communicator and current stream.

Each method makes the very NCCL calls that torch's backend would. Ranks can therefore meet even if
one goes through torch for a reason of its own, such as `async_op` or a tensor subclass.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from itertools import starmap
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from safecoll._backends import libnccl
from safecoll._backends.libnccl import DTYPES, IN_PROGRESS, OPS
from safecoll._backends.transport import Transport
from safecoll._torch import devices, nccl
from safecoll._torch import operations as ops
from safecoll._torch.operations import Operation, Step

# NCCL's numbers for a dtype and an op. A bool sum is a logical or.
_REDUCTIONS = {(d, op): (number, OPS[op]) for d, number in DTYPES.items() for op in OPS}
_REDUCTIONS[torch.bool, "SUM"] = _REDUCTIONS[torch.bool, "MAX"]
_SPIN_SECONDS = 0.001

# A function of libnccl; its arguments up to the communicator, or a list of them for a group; and
# the copies that follow it, as pairs of a target and a source.
_Launch = tuple[Any, tuple[Any, ...] | list[tuple[Any, ...]], list[tuple[Tensor, Tensor]] | None]


class Direct(Transport):
    """A transport for one group. What it cannot send, it leaves to `through_torch`."""

    def __init__(self, group: Any, name: str, timeout: float, through_torch: Transport) -> None:
        """Raises OSError, saying why, if the group cannot use the direct path."""
        self._backend, self._nccl = nccl.internals(group), libnccl.load()
        self._timeout, self._through_torch = timeout, through_torch
        self._current_device, self._current_stream = devices.raw_cuda_getters()
        self._rank: int = group.rank()
        self._list_form = nccl.list_form(name)
        self._device_of: dict[int, int] = {}
        self._launches = {
            op: f for op, f in _LAUNCHES.items() if self._list_form or op is not ops.ALL_GATHER
        }
        self.detour = None

    @override
    def launch(self, works: list[Any], step: Step, async_op: bool) -> None:
        operation, buffers, op, root = step
        if async_op or not (prepare := self._launches.get(operation)):
            return self._through_torch.launch(works, step, async_op)
        tensor = buffers[-1]
        index = (tensor[0] if type(tensor) is list else tensor).get_device()
        if index != self._current_device():
            with torch.cuda.device(index):
                return self.launch(works, step, async_op)
        communicator = self._backend.communicator()  # Read for every call: an abort frees it.
        if self._device_of.get(communicator) != index and not self._adopt(communicator, index):
            return self._through_torch.launch(works, step, async_op)

        function, arguments, copies = prepare(self, op, root, *buffers)
        where = communicator, self._current_stream(index)
        try:
            if isinstance(arguments, tuple):
                works.extend(starmap(function, (arguments + where,)))  # Success is 0.
            else:
                function = self._launch_group(works, function, arguments, where)
        finally:
            if works and type(works[-1]) is int and works[-1]:
                self._settle(works, function)
            for target, source in copies if copies and works else ():
                target.data.copy_(source.data)

    def _all_reduce(self, op: str, _: None, tensors: list[Tensor]) -> _Launch:
        address, count, dtype = (tensor := tensors[0]).data_ptr(), tensor.numel(), tensor.dtype
        return self._nccl.ncclAllReduce, (address, address, count, *_REDUCTIONS[dtype, op]), None

    def _all_reduce_into(self, op: str, _: None, target: Tensor, source: Tensor) -> _Launch:
        data = source.data_ptr(), target.data_ptr(), source.numel()
        return self._nccl.ncclAllReduce, (*data, *_REDUCTIONS[source.dtype, op]), None

    def _reduce(self, op: str, root: int, tensors: list[Tensor]) -> _Launch:
        address, count, _ = _data(tensors[0])
        data = address, address if root == self._rank else None, count
        return self._nccl.ncclReduce, (*data, *_REDUCTIONS[tensors[0].dtype, op], root), None

    def _broadcast(self, _: None, root: int, tensors: list[Tensor]) -> _Launch:
        return self._nccl.ncclBroadcast, (tensors[0].data_ptr(), *_data(tensors[0]), root), None

    def _reduce_scatter(self, op: str, _: None, part: Tensor, whole: Tensor) -> _Launch:
        data = whole.data_ptr(), part.data_ptr(), part.numel()
        return self._nccl.ncclReduceScatter, (*data, *_REDUCTIONS[part.dtype, op]), None

    def _all_gather_flat(self, _: None, __: None, whole: Tensor, part: Tensor) -> _Launch:
        data = part.data_ptr(), whole.data_ptr(), part.numel(), DTYPES[part.dtype]
        return self._nccl.ncclAllGather, data, None

    def _all_gather(self, _: None, __: None, lists: list[Any], tensors: list[Tensor]) -> _Launch:
        [outputs], [tensor], size = lists, tensors, tensors[0].nbytes
        if self._list_form == "broadcasts" or any(output.nbytes != size for output in outputs):
            calls: list[tuple[Any, ...]] = [
                ((tensor if root == self._rank else output).data_ptr(), *_data(output), root)
                for root, output in enumerate(outputs)
            ]
            return self._nccl.ncclBroadcast, calls, None
        start = outputs[0].data_ptr()
        if all(output.data_ptr() == start + rank * size for rank, output in enumerate(outputs)):
            return self._all_gather_flat(None, None, outputs[0], tensor)
        whole = tensor.new_empty((len(outputs), *tensor.shape))
        flat = self._all_gather_flat(None, None, whole, tensor)
        return flat[0], flat[1], list(zip(outputs, whole.unbind(), strict=True))

    def _gather(self, _: None, root: int, lists: list[Any], tensors: list[Tensor]) -> _Launch:
        if not lists:
            return self._nccl.ncclSend, [(*_data(tensors[0]), root)], None
        [outputs], [tensor] = lists, tensors
        calls: list[Any] = [(*_data(t), peer) for peer, t in enumerate(outputs) if peer != root]
        is_in_place = outputs[root].data_ptr() == tensor.data_ptr()
        return self._nccl.ncclRecv, calls, None if is_in_place else [(outputs[root], tensor)]

    def _adopt(self, communicator: int, index: int) -> bool:
        # Torch's first call also tells the backend which device later barriers belong on.
        if not (communicator and self._backend.calls_so_far()):
            self.detour = "the group has no communicator in use yet"
        elif (device := self._nccl.ask(self._nccl.ncclCommCuDevice, communicator)) != index:
            self.detour = f"the group's communicator is on device {device}"
        else:
            self._device_of[communicator], self.detour = index, None
        return self._device_of.get(communicator) == index

    def _launch_group(
        self, works: list[Any], function: Any, calls: list[Any], where: tuple[int, int]
    ) -> Any:
        library = self._nccl
        library.check(library.ncclGroupStart, library.ncclGroupStart())
        try:
            for arguments in calls:
                if (result := function(*arguments, *where)) != IN_PROGRESS:
                    library.check(function, result)
        except BaseException:
            library.ncclGroupEnd()  # An open group would swallow this thread's later calls.
            raise
        works.extend(starmap(library.ncclGroupEnd, [()]))
        return library.ncclGroupEnd

    def _settle(self, works: list[Any], function: Any) -> None:
        """Raise the error in `works`. A non-blocking communicator may need time to queue a call."""
        start, result = time.monotonic(), works.pop()
        if result == IN_PROGRESS:
            works.append(None)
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


_LAUNCHES: dict[Operation, Callable[..., _Launch]] = {
    ops.ALL_REDUCE: Direct._all_reduce,
    ops.ALL_REDUCE_INTO: Direct._all_reduce_into,
    ops.REDUCE: Direct._reduce,
    ops.BROADCAST: Direct._broadcast,
    ops.REDUCE_SCATTER_FLAT: Direct._reduce_scatter,
    ops.ALL_GATHER_FLAT: Direct._all_gather_flat,
    ops.ALL_GATHER: Direct._all_gather,
    ops.GATHER: Direct._gather,
}


def _data(tensor: Tensor) -> tuple[int, int, int]:
    return tensor.data_ptr(), tensor.numel(), DTYPES[tensor.dtype]
