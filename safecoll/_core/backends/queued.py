"""A backend that only queues its calls on a device's stream, while the host goes on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor
from typing_extensions import override

from safecoll._core.backends.backend import Backend
from safecoll._core.buffers import pending, queued
from safecoll._core.buffers.queued import QueuedCollective, QueuedCopyWork, QueuedP2P
from safecoll._core.buffers.staging import Stage
from safecoll._torch import groups
from safecoll._torch import operations as ops
from safecoll._torch.accelerators import Accelerator
from safecoll._torch.operations import Step


class QueuedBackend(Backend):
    """Keeps track of the calls and copies that may still be unfinished on the device."""

    accelerator: Accelerator

    def __init__(self, group: Any, device_type: str) -> None:
        super().__init__(group, device_type)
        carrier = groups.backend_of(group, device_type)
        self.source = pending.Source(group, None if carrier is group else carrier)

    @override
    def finish_copies(self) -> None:
        if self.pending_copies:
            queued.finish_copies(self.pending_copies, self.accelerator)

    @override
    def finish_copies_to(self, tensors: Iterable[Tensor]) -> None:
        if self.pending_copies:
            queued.finish_copies_to(self.pending_copies, self.accelerator, list(tensors))

    @override
    def close(self) -> None:
        queued.finish_deferred_copies(self.group_id)
        pending.forget_group(self.group_id)

    @override
    def note_waited_p2p(self, tensor: Tensor) -> None:
        if not self.accelerator.is_capturing():
            event = self.accelerator.stream(tensor.get_device()).record_event()
            pending.note_p2p(self.accelerator, self.source, event.query)

    @override
    def _staged_work(self, works: Sequence[Any], step: Step, stage: Stage) -> Any:
        index = stage.tensors[0].device.index
        kind = QueuedP2P if step.operation in ops.P2P else QueuedCollective
        work = kind(works, stage, self.accelerator, index, self.source)
        if stage.must_copy_back:
            self._schedule_copy_back(work, step, stage)
        work.track(self.pending_copies)
        return work

    def _schedule_copy_back(self, work: QueuedCopyWork, step: Step, stage: Stage) -> None:
        """Arrange for a result to arrive even if nobody waits for it."""
