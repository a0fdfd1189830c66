"""One call off the fast path: its arguments are checked, and its tensors staged."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from torch import Tensor
from typing_extensions import Self

from safecoll._backends.transport import TorchFunctions
from safecoll._buffers import reductions
from safecoll._buffers.forms import Form
from safecoll._buffers.layout import PLAIN_TYPES
from safecoll._buffers.overlap import Region
from safecoll._buffers.queued import finish_copies_to
from safecoll._buffers.staging import Stage
from safecoll._buffers.work import Handle
from safecoll._checks.monitor import session
from safecoll._checks.record.fingerprint import Fingerprint, as_sent
from safecoll._collectives.arguments import Arguments
from safecoll._communicator import Communicator, Staged, is_intercepted
from safecoll._errors import warn_user
from safecoll._torch import ProcessGroup, ReduceOp, Work, coalescing, pytree
from safecoll._torch.compiler import is_tracing, run_eagerly, run_uncompiled_after_graph_break
from safecoll._torch.dispatcher import has_torch_function
from safecoll._torch.operations import COALESCIBLE, Step
from safecoll._torch.tensors import owns_plain_memory

Group: TypeAlias = ProcessGroup | Any | None
# None unless async_op is true. `Any` spares callers a None check, as torch's own functions do.
MaybeWork: TypeAlias = Work | Any
# A safe call that two functions share. Each sends it, so that the ledger finds its line fast.
Ready: TypeAlias = tuple[Communicator, Step, Form]

_warned_of_truncation = False


@run_uncompiled_after_graph_break
def traced(
    function: Any, written: str, args: tuple[Any, ...], unknown: dict[str, Any], **keywords: Any
) -> Any:
    """Stands for `function(*args, **keywords, **unknown)`, which writes to `written`."""
    if not is_tracing():  # Dynamo has given up on this call.
        return run_eagerly(function, *args, **keywords, **unknown)
    from safecoll import _compile  # Importing it registers operators.

    return _compile.trace(function, written, args, keywords, unknown)


def as_future(returned: Any) -> Any:
    """Torch's `_coalesced` calls hand out the future of their work, not the work."""
    return returned.get_future() if isinstance(returned, Handle) else returned


class Call(Arguments):
    """Use as `with Call(...) as call`. Nothing is sent or changed before `send`."""

    stage: Stage

    def __init__(self, name: str, group: Any, async_op: bool, keywords: Mapping[str, Any]) -> None:
        super().__init__(name, group, keywords)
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
        if isinstance(failure, (TypeError, ValueError)):
            session.note_refusal(failure)

    def reducing(self, op: Any) -> None:
        """Plan the reduction of the tensors that have been checked."""
        self.op_name = name = reductions.op_name(self.name, op)
        # Complex tensors, which allow fewer ops, may be listed among real ones.
        lead = next((tensor for tensor in self._tensors if tensor.is_complex()), self._tensors[0])
        plan = self.backend.plan(self.name, name, lead.dtype)
        if lead.is_sparse and plan.op == "AVG":  # No backend averages sparse tensors.
            plan = plan._replace(op="SUM", divides=True)
        if name == "PREMUL_SUM" and not issubclass(type(op), ReduceOp):
            self.refuse("op PREMUL_SUM needs a factor. Pass the ReduceOp that carries one.")
        self._plan, self.op = plan, op if name == "PREMUL_SUM" else plan.op

    def writes(self, destinations: Mapping[str, Tensor]) -> Stage:
        """Check the tensors that the call writes to, and open its stage."""
        return self.open_stage(self.separate_regions(destinations))

    def open_stage(self, regions: Sequence[Region | None]) -> Stage:
        global _warned_of_truncation
        truncates = self.op_name == "AVG" and reductions.is_integer(self._tensors[0].dtype)
        if truncates and not _warned_of_truncation:
            _warned_of_truncation = True
            warn_user(
                f"{self.name}: AVG of an integer tensor is truncated toward zero. "
                'safecoll.functional.all_reduce(tensor, "mean") returns the exact mean as a float.'
            )
        if self.backend.pending_copies:
            finish_copies_to(self.backend.pending_copies, self._tensors)
        plan = self._plan
        divisor = self.size if plan and plan.divides else 1
        arguments = self.name, regions, plan.dtype if plan else None, divisor
        self.stage = Stage(*arguments)
        if self.communicator.is_debugged and not self.is_deferred:
            from safecoll._checks.record import in_flight

            if self.async_op:
                self.stage = in_flight.WatchedStage(*arguments)
                self.stage.watch(self._tensors)
            else:
                in_flight.land_queue(self.communicator.ledger)
                self.stage.after_waiting(in_flight.copy_back_finished)
        return self.stage

    def send(self, steps: Sequence[Step], describe: Callable[..., Fingerprint], *args: Any) -> Any:
        """`describe(*args)` gives the fingerprint, from the user's tensors, not their buffers."""
        communicator, found = self.communicator, None
        if self.is_deferred:
            self._check_coalescing(steps[0])
        elif communicator.ledger and owns_plain_memory(self._tensors[0]):
            found = self._as_sent(describe(*args))
        if not self._needs_torch(steps[0]):
            if (ledger := communicator.ledger) and ledger.tracer and found and self.op_name:
                inputs = pytree.tree_leaves([step[1][-1] for step in steps])
                self.stage.before_sending(partial(ledger.tracer, ledger, inputs, self.op_name))
            return communicator.send(steps[0], found, self.async_op, Staged(steps, self.stage))
        functions = TorchFunctions(self.group, self._keywords, found, self.is_deferred)
        handle = communicator.send(
            steps[0], None, self.async_op, Staged(steps, self.stage, functions)
        )
        return functions.returned if handle is None else handle

    def _as_sent(self, found: Fingerprint) -> Fingerprint:
        if (plan := self._plan) is None:
            return found
        is_widened = plan.dtype != reductions.real_dtype(self._tensors[0].dtype)
        return as_sent(found, plan.op, plan.dtype if is_widened else None)

    def _needs_torch(self, step: Step) -> bool:
        is_usual = self.backend.has_methods and step[0].method and self.op_name != "PREMUL_SUM"
        if not is_usual or self._keywords or self.is_deferred or is_intercepted():
            return True
        return not all(
            type(t) in PLAIN_TYPES and owns_plain_memory(t) and not has_torch_function(t)
            for t in self._tensors
        )

    def _check_coalescing(self, step: Step) -> None:
        operation = step[0]
        if self.stage.must_copy_back:
            self.refuse(
                "_coalescing_manager defers this call, so safecoll cannot copy back or divide "
                "after it. Move the call out of the block, or give it contiguous destinations "
                "and an op that the backend has."
            )
        if self._queue and operation in COALESCIBLE:
            function, op = (
                (first := self._queue[0]).op.__name__,
                reductions.known_op_name(first.redop),
            )
            is_alike = function == operation.function and op == reductions.known_op_name(self.op)
            if not is_alike or (op == "PREMUL_SUM" and _factors_differ(first.redop, self.op)):
                self.refuse(
                    "_coalescing_manager runs every call as it does the first, which is "
                    f"{function} {op}".rstrip()
                    + ". Use one block for each kind of call and each op."
                )


def _factors_differ(first: Any, second: Any) -> bool:
    factors = [op.__getstate__()[1] for op in (first, second)]
    return first is not second and factors[0] is not factors[1] and bool(factors[0] != factors[1])
