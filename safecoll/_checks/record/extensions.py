"""The places at which an optional check can take part in a call. By default none is filled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from torch import Tensor

from safecoll._checks.record.call_log import CallLog
from safecoll._core.buffers.staging import Stage, StagePlan

# It is given each reduction's call log, inputs and op, before the reduction is sent.
InputListener: TypeAlias = Callable[[CallLog, Sequence[Tensor], str | None], None]


class WaitListener(Protocol):
    """Hears when the program makes a stream wait for a call."""

    def note_call_in_backward(self, is_fsdps: bool, is_on_a_gpu: bool) -> None:
        """An async call is being made that the end of a backward pass may wait for."""

    def before_wait(self) -> None: ...

    def after_wait(self) -> bool:
        """Returns whether it has queued a mark."""

    def note_unseen_wait(self) -> None:
        """The latest call's work goes to the program, whose `wait()` runs no Python."""


class Stager(Protocol):
    """Supplies the stage and the handle of every call. Calls with one `queue` end in order."""

    def new_stage(
        self, plan: StagePlan, tensors: Sequence[Tensor], async_op: bool, queue: object
    ) -> Stage: ...

    def wrap_handle(self, handle: Any, stage: Stage | None, name: str, queue: object) -> Any: ...

    def before_barrier(self) -> None: ...
