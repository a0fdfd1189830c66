"""All that the core knows of whoever watches its calls. The checks are one such observer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from safecoll._core.buffers.reductions import Reduction
from safecoll._core.buffers.specs import TensorSpec
from safecoll._core.buffers.staging import Stage, StagePlan
from safecoll._core.settings import settings
from safecoll._faults.alarm import Alarm
from safecoll._torch.operations import Operation, Step


@dataclass(slots=True, eq=False)
class Description:
    """A call as its user made it, whatever is sent in its place."""

    operation: Operation
    # Those whose dtype and sizes the ranks must agree on. Of an all_to_all, the inputs.
    tensors: Sequence[Tensor] = ()
    # The group rank of a root or a peer.
    root: int | None = None
    # Of a reduction: the name of the op, how it is sent, and the inputs if they are not `tensors`.
    op: str | None = None
    plan: Reduction | None = None
    inputs: Sequence[Tensor] = ()
    # Of an all_to_all. Empty splits are even ones.
    outputs: Sequence[Tensor] = ()
    output_splits: Sequence[int] = ()
    input_splits: Sequence[int] = ()
    # Of a barrier.
    name: str | None = None


class Observer(Protocol):
    """Watches the calls of one backend of one group, on the threads that make them."""

    # The error that stops the group, once there is one.
    alarm: Alarm

    @property
    def wants_stages(self) -> bool:
        """Whether every call must get a stage from `new_stage`, and so take no fast path."""

    @property
    def follows_every_wait(self) -> bool:
        """Whether `before_wait` and `after_wait` are for collectives too, on a device."""

    def before(
        self, step: Step, subject: TensorSpec | Description, async_op: bool, caller: FrameType
    ) -> None:
        """The call is about to be sent, unless this raises. A spec stands for a safe tensor.

        It stores `step.call_id`, because a signal could lose a value that it returned.
        """

    def failed(self, step: Step, error: BaseException, was_sent: bool) -> None:
        """The call has raised an error. This may raise a better one."""

    def through_dispatcher(
        self, group: Any, unseen: Description | None, works: list[Any], launch: Callable[[], object]
    ) -> None:
        """Run `launch`, which may enter the dispatcher. `before` has not had an `unseen` call."""

    def new_stage(self, plan: StagePlan, tensors: Sequence[Tensor], async_op: bool) -> Stage: ...

    def handed_out(self, work: Any, step: Step, stage: Stage | None) -> Any:
        """What an async call is to return."""

    def before_wait(self, call_id: Any) -> None:
        """A stream is about to be made to wait for an async send or receive."""

    def after_wait(self) -> None:
        """A wait for a send or a receive is over, in a call or on a work."""

    def wait_failed(self, call_id: Any, error: BaseException) -> None:
        """A wait for an async call has raised an error. This may raise a better one."""

    def is_ahead_of_a_peer(self, may_wait: bool) -> bool:
        """Whether the device has a call that a peer will make only after the current barrier."""


class Turn(NamedTuple):
    """A time in which some ranks work alone, as in `run_on_main`, and the others wait for them."""

    name: str
    helper: str
    ranks: Sequence[int]


class JobObserver(Protocol):
    """Watches this rank as a whole, and gives each group its `Observer`."""

    # The error that stops a wait outside any group.
    alarm: Alarm

    def observer_of(self, group: Any, device_type: str) -> Observer | None: ...

    def before_destroying(self, group: Any) -> None: ...

    def forget(self, group_id: int) -> None:
        """The group has been destroyed."""

    def latest_unraised(self) -> RuntimeError | None:
        """The error of the latest fault, if the program has not had it."""

    def refused(self, error: BaseException) -> None:
        """A call's arguments were bad."""

    def waiting_for(self, turn: Turn) -> AbstractContextManager[None]: ...


job: JobObserver | None = None


def install(new: JobObserver | None) -> None:
    """Calls that have begun keep the observer that they began with."""
    global job
    job = new
    settings.revision = object()


def observer_of(group: Any, device_type: str) -> Observer | None:
    current = job
    if current is None:
        return None
    return current.observer_of(group, device_type)
