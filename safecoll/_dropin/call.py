"""One call off the fast path: check its arguments, stage them, and send with torch's function."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor

from safecoll import _compat
from safecoll._backends.route import Route, route_of
from safecoll._backends.senders import already_posted
from safecoll._buffers import reductions
from safecoll._buffers.overlap import Region, overlapping_pair, overlaps_itself, region_of
from safecoll._buffers.staging import Stage
from safecoll._buffers.work import Backlog, DeviceHandle, Handle, finish_backlog
from safecoll._checks import session
from safecoll._checks.fingerprint import Fingerprint
from safecoll._compat import ProcessGroup, ReduceOp, Work, c10d
from safecoll._errors import DtypeError, warn_user

Group: TypeAlias = "ProcessGroup | Any | None"
# None unless async_op is true. `Any` spares callers a None check, as torch's own functions do.
MaybeWork: TypeAlias = "Work | Any"

_warned_of_truncation = False


def resolve_group(call: str, group: Any) -> Any:
    if group is None:
        return _compat.default_group()
    if not _compat.is_group(group):
        raise TypeError(f"{call}: group is {_kind(group)}. Pass a ProcessGroup or None.")
    return group


def check_keywords(call: str, keywords: Mapping[str, Any]) -> None:
    for keyword in keywords:
        if keyword not in _compat.parameters_of(call):
            raise TypeError(f"{call}() got an unexpected keyword argument {keyword!r}")


def entries(name: str, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return {f"{name}[{index}]": tensor for index, tensor in enumerate(tensors)}


def shaped(buffer: Tensor, shape: Sequence[int]) -> Tensor:
    """Backends compare shapes where only sizes matter."""
    return buffer if buffer.shape == shape else buffer.view(shape)


def _kind(value: object) -> str:
    return "None" if value is None else f"of type {type(value).__name__}"


class Call:
    """Use as `with Call(...) as call`. Nothing is sent or changed before the first `send`."""

    route: Route
    stage: Stage

    def __init__(self, name: str, group: Any, async_op: bool, keywords: Mapping[str, Any]) -> None:
        self.name, self.async_op, self._keywords = name, bool(async_op), keywords
        self.group = resolve_group(name, group)
        self.queue = _compat.coalescing_queue(self.group)
        self.op: Any = None
        self._reduction: reductions.Reduction | None = None
        self._is_mean_of_integers = False
        self._lead: tuple[str, Tensor] | None = None
        self._returned: list[Any] = []
        self._describe: Callable[[], Fingerprint] | None = None
        self._has_posted = False
        self.op_name: str | None = None

    def __enter__(self) -> Call:
        return self

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        if failure and self.queue is not None:
            _compat.end_coalescing_with_its_block(self.group)
        if isinstance(failure, (TypeError, ValueError)):
            session.note_refusal(failure)

    def refuse(self, problem: str, error: type[Exception] = ValueError) -> NoReturn:
        raise error(f"{self.name}: {problem}")

    # Checking

    def tensor(self, name: str, value: Any, *, exact: bool = False) -> None:
        """Require a tensor with the dtype and device of the call's first one.

        Like torch, this lets a complex tensor meet its real view, unless `exact`.
        """
        if not isinstance(value, Tensor):
            self.refuse(f"{name} is {_kind(value)}. Pass a torch.Tensor.", TypeError)
        if self._lead is None:
            self._lead = name, value
            self._open_route(name, value)
            return
        lead_name, lead = self._lead
        dtypes = {value.dtype, lead.dtype}
        if len(dtypes if exact else set(map(reductions.real_dtype, dtypes))) > 1:
            problem = f"{name} is {value.dtype}, but {lead_name} is {lead.dtype}. Use one dtype."
            self.refuse(problem, DtypeError)
        via_host = self.route.backend == "gloo" and value.device.type == lead.device.type
        if value.device != lead.device and not via_host:
            self.refuse(
                f"{name} is on {value.device}, but {lead_name} is on {lead.device}. Use one device."
            )

    def tensors(self, name: str, values: Any, *, exact: bool = False) -> None:
        self.sequence(name, values)
        for entry, value in entries(name, values).items():
            self.tensor(entry, value, exact=exact)

    def sequence(self, name: str, values: Any) -> None:
        if not isinstance(values, (list, tuple)):
            self.refuse(f"{name} is {_kind(values)}. Pass a list.", TypeError)
        if not values:
            self.refuse(f"{name} is empty. Pass at least one entry.")

    def one_per_rank(self, name: str, values: Sequence[object]) -> None:
        if len(values) != self.route.size:
            self.refuse(
                f"{name} has {len(values)} entries, but the group has {self.route.size} ranks. "
                "Pass one entry per rank."
            )

    def same_size(self, name: str, value: Tensor, like_name: str, like: Tensor, n: int = 1) -> None:
        """Require `value` to hold `n` times as much as `like`, in any shape."""
        if byte_size(value) != byte_size(like) * n:
            needed = byte_size(like) * n // value.element_size()
            times = f" for each of {n} ranks" if n > 1 else ""
            self.refuse(
                f"{name} has shape {list(value.shape)}, but {like_name} has shape "
                f"{list(like.shape)}{times}. Give {name} {needed} elements."
            )

    def list_on_root(
        self, name: str, values: Any, root: int, role: str, like: Tensor
    ) -> dict[str, Tensor]:
        """Require one tensor per rank, each the size of `like`, on the root and none elsewhere."""
        is_given = values is not None and not (isinstance(values, (list, tuple)) and not values)
        if root != self.route.rank:
            if is_given:
                self.refuse(f"Argument ``{name}`` must NOT be specified on non-{role} ranks.")
            return {}
        if not is_given:
            self.refuse(f"Argument ``{name}`` must be specified on {role} rank.")
        self.tensors(name, values)
        self.one_per_rank(name, values)
        named = entries(name, values)
        for entry, value in named.items():
            self.same_size(entry, value, "tensor", like)
        return named

    def integer(self, name: str, value: Any) -> int:
        try:
            return operator.index(value)
        except TypeError:
            pass
        self.refuse(f"{name} is {_kind(value)}. Pass an int.", TypeError)

    def peer(self, name: str, global_rank: Any, group_rank: Any) -> int:
        """The group rank given as `name` (a global rank) or as `group_<name>`."""
        if (global_rank is None) == (group_rank is None):
            self.refuse(f"pass exactly one of {name} and group_{name}.")
        size, ranks = self.route.size, self.route.group_ranks
        if group_rank is not None:
            rank = self.integer(f"group_{name}", group_rank)
            if not 0 <= rank < size:
                self.refuse(f"group_{name} is {rank}. Pass a group rank from 0 to {size - 1}.")
            return rank
        rank = self.integer(name, global_rank)
        if ranks is None:
            self.refuse(f"this group has no global ranks. Pass group_{name} instead of {name}.")
        if rank not in ranks:
            members = ", ".join(map(str, list(ranks)[:8])) + (", ..." if size > 8 else "")
            self.refuse(
                f"{name} is {rank}, which is not part of group [{members}]. "
                f"Pass one of those global ranks, or use group_{name}."
            )
        return ranks[rank]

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
        self._is_mean_of_integers = name == "AVG" and reductions.is_integer(lead.dtype)

    def regions(self, destinations: Mapping[str, Tensor]) -> list[Region | None]:
        regions = [region_of(tensor) for tensor in destinations.values()]
        for (name, tensor), region in zip(destinations.items(), regions, strict=True):
            if not tensor.is_nested and overlaps_itself(region):
                self.refuse(
                    f"{name} is written to, but it overlaps itself (shape {list(tensor.shape)}, "
                    f"strides {tensor.stride()}). Pass {name}.contiguous() and keep that tensor."
                )
        return regions

    def separate_regions(self, destinations: Mapping[str, Tensor]) -> list[Region | None]:
        regions = self.regions(destinations)
        if pair := overlapping_pair(regions):
            first, second = (list(destinations)[index] for index in pair)
            self.refuse(
                f"{first} and {second} share memory, so one result would overwrite the other. "
                "Allocate each separately: [t] * n repeats one tensor."
            )
        return regions

    # Staging and sending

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

    def send(self, function: str, *args: Any, **kwargs: Any) -> Any:
        """Call torch's function. It serves subclasses, modes, coalescing and newer keywords."""
        if not self._returned:
            self._commit(function)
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

    def _open_route(self, name: str, tensor: Tensor) -> None:
        check_keywords(self.name, self._keywords)
        self.route = route_of(self.group, tensor.device.type)
        if not self.route.is_served and _compat.owns_plain_memory(tensor):
            served = " or ".join(_compat.device_types(self.group))
            self.refuse(
                f"{name} is on {tensor.device}, but the group has a backend only for {served}. "
                "Move the tensor, or use another group."
            )

    def _commit(self, function: str) -> None:
        """Make the last checks, then the first writes."""
        global _warned_of_truncation
        if self.queue is not None:
            self._check_coalescing(function)
        if self._is_mean_of_integers and not _warned_of_truncation:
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


def byte_size(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


class _FutureAsWork:
    """Torch's `_coalesced` calls hand out the future of their work, not the work."""

    def __init__(self, future: Any) -> None:
        self._future = future

    def get_future(self) -> Any:
        return self._future

    def wait(self) -> None:
        self._future.wait()
