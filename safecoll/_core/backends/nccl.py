"""What NCCL lacks or gets wrong, and what is sent in its place."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from safecoll._core.backends import transport
from safecoll._core.backends.queued import QueuedBackend
from safecoll._core.backends.transport import Transport
from safecoll._core.buffers import pending, reductions
from safecoll._core.buffers.layout import tensors_in
from safecoll._core.buffers.queued import QueuedCopyWork, QueuedWork
from safecoll._core.buffers.reductions import Reduction
from safecoll._core.buffers.staging import CopyKernels, Stage, Unstaged
from safecoll._core.observer import Observer
from safecoll._faults.errors import ArgumentValueError
from safecoll._torch import nccl
from safecoll._torch import operations as ops
from safecoll._torch.operations import Operation, Step

# The kernels of a copy-back that this process has launched, and CUDA has therefore loaded.
_loaded: set[CopyKernels] = set()
# The side streams of groups that have ended.
_spare_streams: list[Any] = []


class Nccl(QueuedBackend):
    """The NCCL backend, whose calls are queued on a stream while the host goes on."""

    is_well_known = keeps_reduce_inputs = True

    def __init__(self, group: Any, device_type: str) -> None:
        super().__init__(group, device_type)
        self.has_one_device = self.name in nccl.ONE_DEVICE_BACKENDS
        self._waits_block_the_host = any(map(nccl.is_set, nccl.OF_BLOCKING_WAITS))
        self._shares_one_queue = nccl.streams_share_one_queue()
        self._side_streams: dict[tuple[int | None, int | None], Any] = {}
        weakref.finalize(self, _spare_streams.extend, self._side_streams.values()).atexit = False

    @override
    def transport(self, group: Any, observer: Observer | None) -> Transport:
        through_torch = super().transport(group, observer)
        return transport.choose_nccl_path(group, self, through_torch)

    @override
    @classmethod
    def plan(cls, call: str, op: str, dtype: torch.dtype) -> Reduction:
        plan = super().plan(call, op, dtype)
        if dtype is torch.bool and op in ("SUM", "BOR", "BAND"):
            return Reduction({"SUM": "SUM", "BOR": "MAX", "BAND": "MIN"}[op], dtype)
        if op in reductions.BITWISE:
            raise ArgumentValueError(
                f"{call}: NCCL has no op {op}. Use CPU tensors and a Gloo group."
            )
        if op == "PREMUL_SUM" and dtype is torch.bfloat16 and not nccl.PREMULTIPLIES_BFLOAT16:
            return Reduction(op, torch.float32)
        if op == "AVG" and (nccl.version() or (2, 10)) >= (2, 10):
            is_integer = reductions.is_integer(dtype)
            return Reduction(op, torch.int64 if is_integer else reductions.wire_dtype(dtype))
        return plan

    @override
    def traces(self, operation: Operation, op: str | None) -> bool:
        return operation is not ops.ALL_GATHER or nccl.list_form(self.name) == "flat"

    @override
    def all_gather_many(self, rows: list[list[Tensor]], sources: list[Tensor]) -> list[Step]:
        # One of torch's backends lacks this call, and the other takes the lists by input.
        columns = zip(sources, *rows, strict=True)
        return [Step(ops.ALL_GATHER, ([outputs], [source])) for source, *outputs in columns]

    @override
    def sends_to_itself(self, is_batched: bool) -> bool:
        return is_batched  # There it can pair the send with its receive.

    @override
    def work_for(
        self, works: Sequence[Any], step: Step, stage: Stage | None, is_observed: bool
    ) -> Any:
        operation = step.operation
        buffers = step.buffers
        if stage is None and operation in (ops.GATHER, ops.SCATTER) and not all(buffers):
            # Off the root, its own future can hold a false error.
            stage = Unstaged(max(buffers, key=len)[0], is_written=operation is ops.SCATTER)
        is_collective = operation not in ops.P2P and operation is not ops.BARRIER
        if stage is None and is_collective:
            index = tensors_in(buffers)[0].device.index
            return QueuedWork(works, self.accelerator, index, self.source)
        return super().work_for(works, step, stage, is_observed)

    @override
    def _schedule_copy_back(self, work: QueuedCopyWork, step: Step, stage: Stage) -> None:
        side = self._side_stream(step, stage)
        if side is None:
            work.defer()
        else:
            work.copy_back_on(side, self._waits_block_the_host)

    @override
    @contextlib.contextmanager
    def launching(self, step: Step, stage: Stage) -> Iterator[None]:
        """A kernel's first launch may wait for the whole GPU, so that comes before NCCL's."""
        device = self.accelerator
        new = stage.kernels() - _loaded
        if new and not (device.is_capturing() or pending.may_wait_for_a_peer(None)):
            for kernels in new:
                kernels.launch()
            _loaded.update(new)
        side = self._side_stream(step, stage)
        if side is None or step.operation not in ops.WITH_LISTS:
            yield
            return
        # Torch frees a list call's own temporaries when any stream waits for it. That is safe only
        # if they belong to that stream.
        side.wait_stream(device.stream(side.device_index))
        with device.on_stream(side):
            yield

    def _side_stream(self, step: Step, stage: Stage) -> Any:
        """Return a stream for an immediate copy-back, unless that could hold up other work."""
        device = self.accelerator
        if not device.is_capturing() and (self._shares_one_queue or stage.kernels() - _loaded):
            return None
        # A group's collectives end in order, and so do its p2p calls with one peer.
        index = stage.tensors[0].device.index
        key = index, step.root if step.operation in ops.P2P else None
        if key not in self._side_streams:
            spare = next((each for each in _spare_streams if each.device_index == index), None)
            if spare is not None:
                _spare_streams.remove(spare)
            self._side_streams[key] = device.new_side_stream(index) if spare is None else spare
        return self._side_streams[key]
