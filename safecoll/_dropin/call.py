"""One call off the fast path: its tensors are staged, then torch's function or NCCL sends them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from safecoll import _compat
from safecoll._backends.direct import Direct
from safecoll._backends.senders import already_posted
from safecoll._buffers import reductions
from safecoll._buffers.layout import PLAIN_TYPES
from safecoll._buffers.overlap import Region
from safecoll._buffers.staging import Stage
from safecoll._buffers.work import Backlog, DeviceHandle, Handle, finish_backlog
from safecoll._checks import session
from safecoll._checks.fingerprint import Fingerprint
from safecoll._compat import ProcessGroup, ReduceOp, Work, c10d
from safecoll._dropin.arguments import Arguments
from safecoll._errors import warn_user

Group: TypeAlias = "ProcessGroup | Any | None"
# None unless async_op is true. `Any` spares callers a None check, as torch's own functions do.
MaybeWork: TypeAlias = "Work | Any"

_warned_of_truncation = False


def shaped(buffer: Tensor, shape: Sequence[int]) -> Tensor:
    """Backends compare shapes where only sizes matter."""
    return buffer if buffer.shape == shape else buffer.view(shape)


class Call(Arguments):
    """Use as `with Call(...) as call`. Nothing is sent or changed before the first `send`."""

    stage: Stage

    def __init__(self, name: str, group: Any, async_op: bool, keywords: Mapping[str, Any]) -> None:
        super().__init__(name, group, keywords)
        self.async_op = bool(async_op)
        self.queue = _compat.coalescing_queue(self.group)
        self.op: Any = None
        self._reduction: reductions.Reduction | None = None
        self._returned: list[Any] = []
        self._describe: Callable[[], Fingerprint] | None = None
        self._has_committed = self._has_posted = False
        self.op_name: str | None = None

    def __enter__(self) -> Call:
        return self

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        if failure and self.queue is not None:
            _compat.end_coalescing_with_its_block(self.group)
        if isinstance(failure, (TypeError, ValueError)):
            session.note_refusal(failure)

    def address(self, name: str, group_rank: int) -> dict[str, int]:
        """The keyword that names a group rank to torch's function."""
        if "group_src" in _compat.parameters_of("broadcast"):
            return {f"group_{name}": group_rank}
        return {name: c10d.get_global_rank(self.group, group_rank)}

    def reducing(self, op: Any, others: Sequence[Tensor] = ()) -> None:
        """Plan the reduction of the call's tensors. `self.op` is then the op to send."""
        assert self._lead is not None
        name = reductions.op_name(self.name, op)
        # Complex tensors, which allow fewer ops, may be listed among real ones.
        lead = next((tensor for tensor in others if tensor.is_complex()), self._lead[1])
        plan = reductions.plan(self.name, self.route.backend, name, lead.dtype)
        if lead.is_sparse and plan.op == "AVG":  # No backend averages sparse tensors.
            plan = plan._replace(op="SUM", divides=True)
        if name == "PREMUL_SUM" and not issubclass(type(op), ReduceOp):
            self.refuse("op PREMUL_SUM needs a factor. Pass the ReduceOp that carries one.")
        self.op_name = name
        self._reduction, self.op = plan, reductions.OPS.get(plan.op, op)

    @property
    def sent_op_name(self) -> str:
        assert self._reduction is not None
        return self._reduction.op

    def writes(self, destinations: Mapping[str, Tensor]) -> Stage:
        """Check the tensors that the call writes to, and open its stage."""
        return self.open_stage(self.separate_regions(destinations))

    def open_stage(self, regions: Sequence[Region | None]) -> Stage:
        plan = self._reduction
        divisor = self.route.size if plan and plan.divides else 1
        self.stage = Stage(self.name, regions, plan.dtype if plan else None, divisor)
        return self.stage

    def identify(self, describe: Callable[..., Fingerprint], *args: Any) -> None:
        """Say how to build the fingerprint, from the user's tensors and not from their buffers."""
        self._describe = lambda: describe(*args)

    @property
    def direct(self) -> Direct | None:
        """The direct path, if it is on and nothing about this call needs torch's function."""
        direct = self.route.direct
        if not direct or self.async_op or self._keywords or self.op_name == "PREMUL_SUM":
            return None
        are_plain = all(
            type(tensor) in PLAIN_TYPES
            and _compat.owns_plain_memory(tensor)
            and not _compat.has_torch_function(tensor)
            for tensor in self._tensors
        )
        return direct if are_plain and self.queue is None else None

    def sent_directly(self, method: Callable[..., bool], *args: Any) -> bool:
        """Try a method of `Direct`. If this is false, the call must be sent through torch."""
        if not (direct := self.direct):
            return False
        self._commit()
        if is_sent := method(direct, *args):
            self._returned.append(None)
        return is_sent

    def send(self, function: str, *args: Any, **kwargs: Any) -> Any:
        """Call torch's function. It serves subclasses, modes, coalescing and newer keywords."""
        if self.queue is not None and not self._returned:
            self._check_coalescing(function)
        self._commit()
        original = getattr(c10d, function)
        kwargs |= {"group": self.group, **self._keywords}
        try:
            if self._has_posted:
                returned = already_posted(original, *args, **kwargs)
            else:
                returned = original(*args, **kwargs)
        except Exception as error:
            if isinstance(error, RuntimeError):
                self.route.explain()
            if self._has_posted and self.route.ledger:
                self.route.ledger.void()
            raise
        self._returned.append(returned)
        return returned

    def collective(self, function: str, *args: Any, **kwargs: Any) -> None:
        self.send(function, *args, async_op=self.async_op, **kwargs)

    def finish(self) -> Any:
        """Land a synchronous call, or return the handle that will land an async one."""
        last = self._returned[-1]
        if self.queue is not None:
            return last
        if not self.async_op:
            finish_backlog(self.route.backlog)
            self.stage.land()
            return last
        if isinstance(last, torch.Future):
            return self.handle([_FutureAsWork(last)], self.route.backlog).get_future()
        if not hasattr(last, "wait"):  # A __torch_function__ handler answered in torch's place.
            self.stage.land()
            return last
        return self.handle(self._returned, self.route.backlog)

    def handle(self, works: Sequence[Any], backlog: Backlog | None) -> Handle:
        assert self._lead is not None
        handle: Handle
        if accelerator := self.route.accelerator:
            on_stream = self.route.backend != "gloo"
            handle = DeviceHandle(
                works,
                self.stage,
                accelerator,
                self._lead[1].device.index,
                on_stream=on_stream,
                backlog=backlog if on_stream else None,
            )
        else:
            handle = Handle(works, self.stage)
        handle.explain = self.route.explain
        handle.land_unattended()
        return handle

    def _commit(self) -> None:
        """Once: make the last checks, then the first writes."""
        global _warned_of_truncation
        if self._has_committed:
            return
        self._has_committed = True
        assert self._lead is not None
        truncates = self.op_name == "AVG" and reductions.is_integer(self._lead[1].dtype)
        if truncates and not _warned_of_truncation:
            _warned_of_truncation = True
            warn_user(
                f"{self.name}: AVG of an integer tensor is truncated toward zero. "
                'safecoll.functional.all_reduce(tensor, "mean") returns the exact mean as a float.'
            )
        self._post()
        self.stage.prepare()

    def _post(self) -> None:
        """Post the call as the user made it. What may never be sent is left to the kernel."""
        assert self._lead is not None
        ledger, lead = self.route.ledger, self._lead[1]
        if ledger and self._describe and self.queue is None and _compat.owns_plain_memory(lead):
            found = self._describe()
            if self._reduction and self._reduction.dtype != reductions.real_dtype(lead.dtype):
                # A rank that sends the narrow dtype would abort Gloo, so that is a mismatch.
                wide = str(self._reduction.dtype).removeprefix("torch.")
                found = found._replace(dtype=f"{found.dtype}->{wide}")
            ledger.post(found)
            self._has_posted = True

    def _check_coalescing(self, function: str) -> None:
        if self.stage.must_land:
            self.refuse(
                "_coalescing_manager defers this call, so safecoll cannot copy back or divide "
                "after it. Move the call out of the block, or give it contiguous destinations "
                "and an op that the backend has."
            )
        queued = ("all_reduce", _compat.ALL_GATHER_SINGLE, _compat.REDUCE_SCATTER_SINGLE)
        if self.queue and function in queued:
            first = self.queue[0]
            ops = {reductions.known_op_name(op) for op in (first.redop, self.op)}
            if first.op.__name__ != function or len(ops) > 1 or _premuls_differ(first, self.op):
                self.refuse(
                    "_coalescing_manager runs every call as it does the first, which is "
                    f"{first.op.__name__} {reductions.known_op_name(first.redop) or ''}".rstrip()
                    + ". Use one block for each kind of call and each op."
                )


def _premuls_differ(queued: Any, op: Any) -> bool:
    if reductions.known_op_name(op) != "PREMUL_SUM" or queued.redop is op:
        return False
    factors = [candidate.__getstate__()[1] for candidate in (queued.redop, op)]
    return factors[0] is not factors[1] and bool(factors[0] != factors[1])


class _FutureAsWork:
    """Torch's `_coalesced` calls hand out the future of their work, not the work."""

    def __init__(self, future: Any) -> None:
        self._future = future

    def get_future(self) -> Any:
        return self._future

    def wait(self) -> None:
        self._future.wait()
