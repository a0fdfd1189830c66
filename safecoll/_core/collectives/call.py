"""One call off the fast path: its arguments are checked, and its tensors staged."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

from torch import Tensor
from typing_extensions import Self

from safecoll._core import observer
from safecoll._core.backends.transport import TorchFunctions
from safecoll._core.buffers import reductions
from safecoll._core.buffers.layout import PLAIN_TYPES
from safecoll._core.buffers.overlap import Region
from safecoll._core.buffers.staging import Stage, StagePlan
from safecoll._core.buffers.work import SafeWork
from safecoll._core.collectives import gradients
from safecoll._core.collectives.arguments import Arguments
from safecoll._core.communicator import Staged, is_intercepted
from safecoll._core.observer import Description
from safecoll._faults.logs import warn_user
from safecoll._torch import ProcessGroup, ReduceOp, Work, coalescing
from safecoll._torch.compiler import is_tracing, run_eagerly, run_uncompiled_after_graph_break
from safecoll._torch.dispatcher import has_torch_function
from safecoll._torch.operations import COALESCIBLE, Operation, Step
from safecoll._torch.tensors import owns_plain_memory

Group: TypeAlias = ProcessGroup | Any | None
# None unless async_op is true. `Any` spares callers a None check, as torch's own functions do.
MaybeWork: TypeAlias = Work | Any

_warned_of_truncation = False


@run_uncompiled_after_graph_break
def traced(
    function: Any, written: str, args: tuple[Any, ...], unknown: dict[str, Any], **keywords: Any
) -> Any:
    """Trace `function(*args, **keywords, **unknown)`, which writes to its argument `written`."""
    if not is_tracing():  # Dynamo has given up on this call.
        return run_eagerly(function, *args, **keywords, **unknown)
    from safecoll._torch import tracing

    if not tracing.WORKS:
        return run_eagerly(function, *args, **keywords, **unknown)
    from safecoll._core import compiling  # Importing it registers operators.

    return compiling.trace(function, written, args, keywords, unknown)


def as_future(returned: Any) -> Any:
    """Torch's `_coalesced` calls hand out the future of their work, not the work."""
    if isinstance(returned, SafeWork):
        return returned.get_future()
    return returned


class Call(Arguments):
    """Checks, stages and sends a call that cannot take the fast route.

    Use as `with Call(...) as call`. Nothing is sent or changed before `send`.
    """

    stage: Stage
    # If it is set, it sees each call that is about to be sent. What it returns is called after.
    inspector: ClassVar[Callable[[Call, Description], Callable[[], None] | None] | None] = None

    def __init__(
        self, name: str, group: Any, async_op: bool, keywords: Mapping[str, Any], first: Any
    ) -> None:
        super().__init__(name, group, keywords, first)
        self.async_op = bool(async_op)
        self._queue = coalescing.queue_of(self.group)
        self.is_deferred = self._queue is not None
        # The op that was asked for, and what to put in a step for it.
        self.op_name: str | None = None
        self.op: Any = None
        self._plan: reductions.Reduction | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        if failure and self.is_deferred:
            coalescing.end_with_its_block(self.group)
        job = observer.job
        if job and isinstance(failure, (TypeError, ValueError)):
            job.refused(failure)

    def reducing(self, op: Any) -> None:
        """Plan the reduction of the tensors that have been checked."""
        self.op_name = name = reductions.op_name(self.name, op)
        # Complex tensors, which allow fewer ops, may be listed among real ones.
        _, first = self._first()
        lead = next((tensor for tensor in self.named.values() if tensor.is_complex()), first)
        plan = self.backend.plan(self.name, name, lead.dtype)
        if lead.is_sparse and plan.op == "AVG":  # No backend averages sparse tensors.
            plan = plan._replace(op="SUM", divides=True)
        if name == "PREMUL_SUM" and not issubclass(type(op), ReduceOp):
            self.refuse("op PREMUL_SUM needs a factor. Pass the ReduceOp that carries one.")
        self._plan = plan
        self.op = op if name == "PREMUL_SUM" else plan.op

    def describe_reduction(
        self,
        operation: Operation,
        tensors: Sequence[Tensor],
        root: int | None = None,
        inputs: Sequence[Tensor] = (),
    ) -> Description:
        return Description(operation, tensors, root, self.op_name, self._plan, inputs)

    def writes(self, destinations: Mapping[str, Tensor]) -> Stage:
        """Check the tensors that the call writes to, and open its stage."""
        return self.open_stage(self.separate_regions(destinations))

    def open_stage(self, regions: Sequence[Region | None]) -> Stage:
        _, first = self._first()
        if self.op_name == "AVG" and reductions.is_integer(first.dtype):
            _warn_of_truncation(self.name)
        self.backend.finish_copies_to(self.named.values())
        plan = StagePlan(self.name, regions)
        if self._plan:
            divisor = self.size if self._plan.divides else 1
            plan = StagePlan(self.name, regions, self._plan.dtype, divisor)
        watching = self.communicator.observer
        if watching and watching.wants_stages and not self.is_deferred:
            self.stage = watching.new_stage(plan, list(self.named.values()), self.async_op)
        else:
            self.stage = Stage(plan)
        return self.stage

    def send(self, steps: Sequence[Step], description: Description) -> Any:
        """The description is of the user's tensors, and the steps are of their buffers."""
        gradients.warn_at_backward(self.name, description, self.stage.results)
        afterwards = Call.inspector(self, description) if Call.inspector else None
        returned = self._send(steps, description)
        if afterwards:
            afterwards()
        return returned

    def _send(self, steps: Sequence[Step], description: Description) -> Any:
        communicator = self.communicator
        _, first = self._first()
        subject = None
        if self.is_deferred:
            self._check_coalescing(steps[0])
        elif communicator.observer and owns_plain_memory(first):
            subject = description
        if not self._needs_torch(steps[0]):
            return communicator.send(steps[0], subject, self.async_op, Staged(steps, self.stage))
        functions = TorchFunctions(
            self.group, self._keywords, communicator.observer, subject, self.is_deferred
        )
        staged = Staged(steps, self.stage, functions)
        work = communicator.send(steps[0], None, self.async_op, staged)
        if work is None:
            return functions.returned
        return work

    def _needs_torch(self, step: Step) -> bool:
        is_usual = (
            self.backend.has_methods and step.operation.method and self.op_name != "PREMUL_SUM"
        )
        if not is_usual or self._keywords or self.is_deferred or is_intercepted():
            return True
        return not all(
            type(t) in PLAIN_TYPES and owns_plain_memory(t) and not has_torch_function(t)
            for t in self.named.values()
        )

    def _check_coalescing(self, step: Step) -> None:
        if self.stage.must_copy_back:
            self.refuse(
                "_coalescing_manager defers this call, so safecoll cannot copy back or divide "
                "after it. Move the call out of the block, or give it contiguous destinations "
                "and an op that the backend has."
            )
        if not (self._queue and step.operation in COALESCIBLE):
            return
        first = self._queue[0]
        function = first.op.__name__
        op = reductions.known_op_name(first.redop)
        is_alike = function == step.operation.function and op == reductions.known_op_name(self.op)
        if not is_alike or (op == "PREMUL_SUM" and _factors_differ(first.redop, self.op)):
            kind = f"{function} {op}".rstrip()
            self.refuse(
                f"_coalescing_manager runs every call as it does the first, which is {kind}. "
                "Use one block for each kind of call and each op."
            )


def _factors_differ(first: Any, second: Any) -> bool:
    factors = [op.__getstate__()[1] for op in (first, second)]
    return first is not second and factors[0] is not factors[1] and bool(factors[0] != factors[1])


def _warn_of_truncation(call: str) -> None:
    global _warned_of_truncation
    if not _warned_of_truncation:
        _warned_of_truncation = True
        warn_user(
            f"{call}: AVG of an integer tensor is truncated toward zero. "
            'safecoll.functional.all_reduce(tensor, "mean") returns the exact mean as a float.'
        )
