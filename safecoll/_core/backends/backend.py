"""What a backend does natively. This is one of which nothing more is known."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from safecoll._core.backends.transport import BelowObserver, Methods, ThroughDispatcher, Transport
from safecoll._core.buffers import reductions
from safecoll._core.buffers.layout import WIRE_DTYPES, tensors_in
from safecoll._core.buffers.reductions import Reduction
from safecoll._core.buffers.staging import Stage, Unstaged, shaped
from safecoll._core.buffers.work import SafeWork
from safecoll._core.observer import Observer
from safecoll._torch import devices, groups
from safecoll._torch import operations as ops
from safecoll._torch.operations import Operation, Step

if TYPE_CHECKING:
    from safecoll._core.buffers.queued import PendingCopies

MAX_TAG = 2**31 - 1
NO_DTYPES: dict[str | None, frozenset[torch.dtype]] = dict.fromkeys(
    [None, "", "PREMUL_SUM", *reductions.OP_NAMES], frozenset()
)


class Backend:
    """How one group carries the tensors of one device type.

    A method that returns steps declares the user's tensors to the stage, and says what to send.
    It holds the group weakly: torch closes a group's connections when its last reference goes.
    """

    # Whether it is known that its calls need nothing of the dispatcher.
    is_well_known = False
    # Whether `reduce` leaves its input alone off the root.
    keeps_reduce_inputs = False
    # Whether one call may have tensors on several devices of its type.
    mixes_devices = False
    # Whether a barrier runs on the group's own device, whatever its `device_ids` say.
    has_one_device = False
    # Whether AVG ends in a division that autograd refuses on a tracked tensor.
    averages_in_place = False
    # Whether it is known to have receives from any rank.
    receives_from_any = False
    lowest_tag = -MAX_TAG

    def __init__(self, group: Any, device_type: str) -> None:
        self.abort = groups.aborter(group, device_type)
        self.device_type = device_type
        self.group_id = id(group)
        self.name = groups.backend_name(group, device_type)
        self.accelerator = devices.accelerator(device_type)
        self.timeout = groups.group_timeout(group, device_type)
        served = groups.device_types(group)
        self.is_served = not served or device_type in served
        self.is_alone = served == [device_type]
        self.is_only_backend = {groups.backend_name(group, each) for each in served} == {self.name}
        self.is_resizable = groups.is_resizable(group)
        # Whether its methods may be called without torch's functions.
        self.has_methods = self.is_served and not groups.needs_torch_functions(group)
        # By op, or None for a call without one: the dtypes that it takes as they are.
        if self.has_methods:
            self.native_dtypes = _native_dtypes(self.plan)
        else:
            self.native_dtypes = NO_DTYPES
        self.pending_copies: PendingCopies = {}

    def transport(self, group: Any, observer: Observer | None) -> Transport:
        found: Transport
        if not (self.is_well_known and self.has_methods) or self.is_resizable:
            found = ThroughDispatcher(group, observer)
        elif not groups.GROUPS_HAVE_HOOKS:  # Nothing needs the dispatcher.
            found = Methods(group, observer, groups.backend_of(group, self.device_type))
        elif observer:
            found = BelowObserver(group, observer, self.device_type)
        else:
            found = Methods(group, None)
        found.why_not_direct = f"NCCL does not carry this group's {self.device_type} tensors"
        return found

    def finish_copies(self) -> None:
        """Make the current stream follow the copy-backs of all earlier async collectives."""

    def finish_copies_to(self, tensors: Iterable[Tensor]) -> None:
        """Make the current stream follow those copy-backs that write to these tensors."""

    def close(self) -> None:
        """Finish what must not outlive the group, which is being destroyed."""

    # Reductions

    @classmethod
    def plan(cls, call: str, op: str, dtype: torch.dtype) -> Reduction:
        """Decide what goes on the wire, from facts that all ranks share."""
        reductions.require_defined(call, op, dtype)
        if op == "SUM" and dtype is torch.bool:
            return Reduction("MAX", dtype)  # A true sum would store a byte that is not 0 or 1.
        wire = reductions.wire_dtype(dtype)
        if op != "AVG":
            return Reduction(op, wire)
        # A narrow sum overflows long before the mean does.
        wire = torch.float32 if wire is torch.float16 else wire
        return Reduction("SUM", torch.int64 if reductions.is_integer(dtype) else wire, divides=True)

    def scatters_natively(self, async_op: bool) -> bool:
        return True

    def traces(self, operation: Operation, op: str | None) -> bool:
        """Whether torch's functional collective is right, and sends what the eager call does."""
        return True

    # Steps

    def reduce_input(self, stage: Stage, tensor: Tensor) -> Tensor:
        """Stage the input of `reduce` off the root, where it may be left with partial sums."""
        return (stage.read if self.keeps_reduce_inputs else stage.scratch)(tensor, "tensor")

    def all_gather(
        self, stage: Stage, outputs: list[Tensor], source: Tensor, own: int
    ) -> list[Step]:
        return [Step(ops.ALL_GATHER, ([outputs], [source]))]

    def all_gather_many(self, rows: list[list[Tensor]], sources: list[Tensor]) -> list[Step]:
        return [Step(ops.ALL_GATHER_MANY, (rows, sources))]

    def gather_flat(self, whole: Tensor | None, source: Tensor, root: int, size: int) -> list[Step]:
        return [Step(ops.GATHER_FLAT, (source, whole), root=root)]

    def reduce_scatter(
        self, stage: Stage, output: Tensor, inputs: Mapping[str, Tensor], op: Any, own: int
    ) -> list[Step]:
        result = stage.written(output, "output")
        sources = [stage.read(entry, name) for name, entry in inputs.items()]
        if len({source.numel() for source in sources}) == 1:
            sources = [shaped(source, result.shape) for source in sources]
        return [Step(ops.REDUCE_SCATTER, ([shaped(result, sources[own].shape)], [sources]), op)]

    def reduce_scatter_flat(
        self, stage: Stage, output: Tensor, input: Tensor, op: Any, own: int, is_deferred: bool
    ) -> list[Step]:
        result = stage.written(output, "output").view(-1)
        whole = stage.read(input, "input", (result, own)).view(-1)
        return [Step(ops.REDUCE_SCATTER_FLAT, (result, whole), op)]

    def all_to_all(
        self, stage: Stage, outputs: Mapping[str, Tensor], inputs: Mapping[str, Tensor]
    ) -> list[Step]:
        results = [stage.written(tensor, name) for name, tensor in outputs.items()]
        sources = [stage.read(tensor, name) for name, tensor in inputs.items()]
        return [Step(ops.ALL_TO_ALL, (results, sources))]

    # Sends and receives

    def sends_to_itself(self, is_batched: bool) -> bool:
        return True

    def receive_from_any(self, buffer: Tensor, tag: int) -> Step:
        return Step(ops.RECV_ANY, ([buffer], tag))

    def note_waited_p2p(self, tensor: Tensor) -> None:
        """Tell barriers of a synchronous send or receive that may be unfinished on the device."""

    def work_for(
        self, works: Sequence[Any], step: Step, stage: Stage | None, is_observed: bool
    ) -> Any:
        """What an async call returns."""
        if stage is None and step.operation is ops.SEND:
            stage = Unstaged(tensors_in(step.buffers)[0], is_written=False)
        if stage is None or step.operation is ops.BARRIER:
            return works[0]
        return self._staged_work(works, step, stage)

    def _staged_work(self, works: Sequence[Any], step: Step, stage: Stage) -> Any:
        work = SafeWork(works, stage)
        work.copy_back_unattended(self.abort)
        return work

    def launching(self, step: Step, stage: Stage) -> AbstractContextManager[object]:
        """A context for the launch of an async call that has to copy back."""
        return contextlib.nullcontext()


@functools.cache
def _native_dtypes(plan: Callable[..., Reduction]) -> dict[str | None, frozenset[torch.dtype]]:
    def is_native(op: str, dtype: torch.dtype) -> bool:
        try:  # The slow path warns about the mean of int64.
            return plan("", op, dtype) == Reduction(op, dtype) != Reduction("AVG", torch.int64)
        except ValueError:
            return False

    names = reductions.OP_NAMES
    found = {op: frozenset(dtype for dtype in WIRE_DTYPES if is_native(op, dtype)) for op in names}
    return NO_DTYPES | found | {None: WIRE_DTYPES}
