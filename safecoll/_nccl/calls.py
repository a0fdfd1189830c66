"""The calls into libnccl that make up each operation.

They are the very calls that torch's backend would make. Ranks can therefore meet even if one goes
through torch for a reason of its own, such as `async_op` or a tensor subclass.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safecoll._nccl.libnccl import Call
from safecoll._torch import operations as ops
from safecoll._torch.operations import Operation


class Batch(NamedTuple):
    """The calls of one NCCL group, and the copies that follow it as a target and a source each."""

    calls: list[Call]
    copies: Sequence[tuple[Tensor, Tensor]] = ()


class NcclCalls:
    """Turns a step's op, root and buffers into this rank's calls of libnccl."""

    def __init__(self, rank: int, list_form: str | None) -> None:
        """Without a `list_form`, it is not known how this torch builds its composite calls."""
        self._rank = rank
        self._list_form = list_form
        composite: Any = {ops.ALL_GATHER: self._all_gather, ops.BARRIER: _barrier}
        self.by_operation: dict[Operation, Callable[[Any, Any, Any], Call | Batch]] = {
            ops.ALL_REDUCE: _all_reduce,
            ops.ALL_REDUCE_INTO: _all_reduce_into,
            ops.REDUCE: self._reduce,
            ops.BROADCAST: _broadcast,
            ops.REDUCE_SCATTER_FLAT: _reduce_scatter,
            ops.ALL_GATHER_FLAT: _all_gather_flat,
            ops.GATHER: self._gather,
            **(composite if list_form else {}),
        }

    def _reduce(self, op: str, root: int, buffers: tuple[list[Tensor]]) -> Call:
        address, count, dtype = _data(buffers[0][0])
        target = address if root == self._rank else None
        return "ncclReduce", address, target, count, dtype, op, root

    def _all_gather(self, _: None, __: None, buffers: tuple[Any, list[Tensor]]) -> Call | Batch:
        [outputs], [tensor] = buffers
        size = tensor.nbytes
        if self._list_form == "broadcasts" or any(output.nbytes != size for output in outputs):
            calls: list[Call] = [
                ("ncclBroadcast", (tensor if root == self._rank else t).data_ptr(), *_data(t), root)
                for root, t in enumerate(outputs)
            ]
            return Batch(calls)
        start = outputs[0].data_ptr()
        if all(output.data_ptr() == start + rank * size for rank, output in enumerate(outputs)):
            return _all_gather_flat(None, None, (outputs[0], tensor))
        whole = tensor.new_empty((len(outputs), *tensor.shape))
        copies = list(zip(outputs, whole.unbind(), strict=True))
        return Batch([_all_gather_flat(None, None, (whole, tensor))], copies)

    def _gather(self, _: None, root: int, buffers: tuple[Any, list[Tensor]]) -> Batch:
        lists, [tensor] = buffers
        if not lists:
            return Batch([("ncclSend", *_data(tensor), root)])
        [outputs] = lists
        calls: list[Call] = [
            ("ncclRecv", *_data(output), peer)
            for peer, output in enumerate(outputs)
            if peer != root
        ]
        is_in_place = outputs[root].data_ptr() == tensor.data_ptr()
        return Batch(calls, () if is_in_place else [(outputs[root], tensor)])


def _barrier(_: None, __: None, buffers: tuple[list[Tensor]]) -> Call:
    """Nobody reads its buffer."""
    return _all_reduce("SUM", None, buffers)


def _all_reduce(op: str, _: None, buffers: tuple[list[Tensor]]) -> Call:
    tensor = buffers[0][0]
    address = tensor.data_ptr()
    return "ncclAllReduce", address, address, tensor.numel(), tensor.dtype, op


def _all_reduce_into(op: str, _: None, buffers: tuple[Tensor, Tensor]) -> Call:
    target, source = buffers
    return "ncclAllReduce", source.data_ptr(), target.data_ptr(), source.numel(), source.dtype, op


def _broadcast(_: None, root: int, buffers: tuple[list[Tensor]]) -> Call:
    address, count, dtype = _data(buffers[0][0])
    return "ncclBroadcast", address, address, count, dtype, root


def _reduce_scatter(op: str, _: None, buffers: tuple[Tensor, Tensor]) -> Call:
    part, whole = buffers
    return "ncclReduceScatter", whole.data_ptr(), part.data_ptr(), part.numel(), part.dtype, op


def _all_gather_flat(_: None, __: None, buffers: tuple[Tensor, Tensor]) -> Call:
    whole, part = buffers
    return "ncclAllGather", part.data_ptr(), whole.data_ptr(), part.numel(), part.dtype


def _data(tensor: Tensor) -> tuple[int, int, torch.dtype]:
    return tensor.data_ptr(), tensor.numel(), tensor.dtype
