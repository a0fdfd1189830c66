"""What Gloo lacks or gets wrong, and what is sent in its place."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from safecoll._core.backends.backend import NO_DTYPES, Backend
from safecoll._core.buffers.gloo_p2p import GlooP2PWork
from safecoll._core.buffers.reductions import Reduction
from safecoll._core.buffers.staging import NOTHING_STAGED, Stage
from safecoll._core.buffers.work import CheckedWork, SafeWork, outlast_callbacks_of
from safecoll._faults.errors import ArgumentValueError
from safecoll._torch import groups
from safecoll._torch import operations as ops
from safecoll._torch.operations import Operation, Step


class Gloo(Backend):
    """The Gloo backend, which runs calls on threads of the host.

    Gloo builds the reduce_scatter calls from all_reduce, behind a work that never completes,
    has no future and writes again on each `wait()`; before torch 2.10 it also ignores the op.
    Issuing the same all_reduce calls from here sends the same bytes and has none of those faults.
    """

    is_well_known = mixes_devices = averages_in_place = receives_from_any = True
    lowest_tag = 0

    def __init__(self, group: Any, device_type: str) -> None:
        super().__init__(group, device_type)
        backend = groups.backend_of(group, device_type)
        if backend is not group:
            weakref.finalize(group, outlast_callbacks_of, self.abort, backend).atexit = False
        # It writes to a device with `copy_`, so it needs a stage's untracked aliases.
        if self.accelerator:
            self.native_dtypes = NO_DTYPES

    @override
    @classmethod
    def plan(cls, call: str, op: str, dtype: torch.dtype) -> Reduction:
        plan = super().plan(call, op, dtype)
        if op == "PREMUL_SUM":
            raise ArgumentValueError(
                f"{call}: Gloo has no op PREMUL_SUM. Multiply first, then use SUM."
            )
        is_native = op == "AVG" and groups.GLOO_AVERAGES and plan.dtype.is_floating_point
        if is_native:
            return Reduction("AVG", plan.dtype)
        if plan.dtype is torch.float16 and not groups.GLOO_REDUCES_FLOAT16:
            return plan._replace(dtype=torch.float32)
        return plan

    @override
    def scatters_natively(self, async_op: bool) -> bool:
        return not async_op and groups.GLOO_REDUCE_SCATTER_HONOURS_OP

    @override
    def traces(self, operation: Operation, op: str | None) -> bool:
        return operation is not ops.REDUCE_SCATTER_FLAT or _honours(op)

    @override
    def all_gather(
        self, stage: Stage, outputs: list[Tensor], source: Tensor, own: int
    ) -> list[Step]:
        if len({output.numel() for output in outputs}) == 1:
            return super().all_gather(stage, outputs, source, own)
        # It refuses uneven sizes. NCCL serves them with broadcasts too.
        stage.before_sending(lambda: outputs[own].copy_(source))
        return [Step(ops.BROADCAST, ([output],), root=root) for root, output in enumerate(outputs)]

    @override
    def gather_flat(self, whole: Tensor | None, source: Tensor, root: int, size: int) -> list[Step]:
        parts = [] if whole is None else [list(whole.tensor_split(size))]
        return [Step(ops.GATHER, (parts, [source]), root=root)]

    @override
    def reduce_scatter(
        self, stage: Stage, output: Tensor, inputs: Mapping[str, Tensor], op: Any, own: int
    ) -> list[Step]:
        buffers = [
            stage.updated(output, "output", source=entry.reshape(output.shape))
            if rank == own
            else stage.scratch(entry, name)
            for rank, (name, entry) in enumerate(inputs.items())
        ]
        return [Step(ops.ALL_REDUCE, ([buffer],), op) for buffer in buffers]

    @override
    def reduce_scatter_flat(
        self, stage: Stage, output: Tensor, input: Tensor, op: Any, own: int, is_deferred: bool
    ) -> list[Step]:
        if is_deferred and _honours(op):  # A coalescing block has to queue the call as what it is.
            return super().reduce_scatter_flat(stage, output, input, op, own, is_deferred)
        return [Step(ops.ALL_REDUCE, ([stage.chunk_of(input, "input", own, output)],), op)]

    @override
    def all_to_all(
        self, stage: Stage, outputs: Mapping[str, Tensor], inputs: Mapping[str, Tensor]
    ) -> list[Step]:
        # Its list form takes even sizes only, and no rank can tell whether all are even.
        received, received_sizes = stage.unpacked([*outputs.values()], "output_tensor_list")
        sent, sent_sizes = stage.packed([*inputs.values()], "input_tensor_list")
        return [Step(ops.ALL_TO_ALL_FLAT, (received, sent, received_sizes, sent_sizes))]

    @override
    def sends_to_itself(self, is_batched: bool) -> bool:
        return False

    @override
    def receive_from_any(self, buffer: Tensor, tag: int) -> Step:
        # It needs room for a byte.
        return super().receive_from_any(buffer if buffer.numel() else buffer.new_empty(1), tag)

    @override
    def work_for(
        self, works: Sequence[Any], step: Step, stage: Stage | None, is_observed: bool
    ) -> Any:
        if step.operation in ops.P2P:
            route = id(self), step.root, step.tag
            return GlooP2PWork(
                works, stage or NOTHING_STAGED, step.operation is ops.SEND, route, self.timeout
            )
        if stage is None or step.operation is ops.BARRIER:
            # A mismatch ends its `wait()`, with an error that needs explaining.
            if is_observed:
                return CheckedWork(works)
            return works[0]
        work: SafeWork
        if self.accelerator:
            from safecoll._core.buffers.queued import DeviceWork

            work = DeviceWork(works, stage, self.accelerator, stage.tensors[0].device.index)
        else:
            work = SafeWork(works, stage)
        work.copy_back_unattended(self.abort)
        return work


def _honours(op: object) -> bool:
    return op == "SUM" or groups.GLOO_REDUCE_SCATTER_HONOURS_OP
