"""The calls into libnccl that make up each operation.

They are the very calls that torch's backend would make. Ranks can therefore meet even if one goes
through torch for a reason of its own, such as `async_op` or a tensor subclass.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from safecoll._backends.libnccl import DTYPES, OPS, Library
from safecoll._torch import operations as ops
from safecoll._torch.operations import Operation

# NCCL's numbers for a dtype and an op. A bool sum is a logical or.
_REDUCTIONS = {(d, op): (number, OPS[op]) for d, number in DTYPES.items() for op in OPS}
_REDUCTIONS[torch.bool, "SUM"] = _REDUCTIONS[torch.bool, "MAX"]

# A function of libnccl; its arguments up to the communicator, or a list of them for a group; and
# the copies that follow it, as pairs of a target and a source.
_Launch = tuple[Any, tuple[Any, ...] | list[tuple[Any, ...]], list[tuple[Tensor, Tensor]] | None]


class NcclCalls:
    """One rank's. Each takes a step's op, its root and its buffers."""

    def __init__(self, library: Library, rank: int, list_form: str | None) -> None:
        self._nccl, self._rank, self._list_form = library, rank, list_form
        self.by_operation: dict[Operation, Callable[..., _Launch]] = {
            ops.ALL_REDUCE: self._all_reduce,
            ops.ALL_REDUCE_INTO: self._all_reduce_into,
            ops.REDUCE: self._reduce,
            ops.BROADCAST: self._broadcast,
            ops.REDUCE_SCATTER_FLAT: self._reduce_scatter,
            ops.ALL_GATHER_FLAT: self._all_gather_flat,
            ops.GATHER: self._gather,
            **({ops.ALL_GATHER: self._all_gather} if list_form else {}),
        }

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


def _data(tensor: Tensor) -> tuple[int, int, int]:
    return tensor.data_ptr(), tensor.numel(), DTYPES[tensor.dtype]
