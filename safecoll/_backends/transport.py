"""The ways to launch a call through torch."""

from __future__ import annotations

import contextlib
import functools
import operator
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import starmap
from typing import Any

import torch
from typing_extensions import override

from safecoll._buffers.reductions import OPS
from safecoll._checks.record.fingerprint import Fingerprint
from safecoll._checks.record.kernel import Announcement
from safecoll._torch import c10d, dispatcher, frames, groups
from safecoll._torch import operations as ops
from safecoll._torch.dispatcher import profiler
from safecoll._torch.operations import ALL_REDUCE_INTO, Operation, Step


class Transport(ABC):
    # Why calls do not go straight to libnccl, or the latest one did not. For people to read.
    detour: str | None = "the group is not one of torch's own"

    @abstractmethod
    def launch(self, works: list[Any], step: Step, async_op: bool) -> None:
        """Add the step's work to `works`, or something false if there is nothing to wait for.

        Python can run a signal handler between any two of its own calls. So the C code that
        launches also appends, and `works` shows what was sent whatever is raised.
        """


@functools.cache  # Groups only read their options, so one object serves every call.
def _options(
    operation: Operation, op: str | None, root: int | None, async_op: bool
) -> tuple[Any, ...]:
    return (ops.new_options(operation.options, async_op, op, root),) if operation.options else ()


def _in_place(step: Step) -> Step:
    _, (target, source), op, _ = step
    if target is not source:
        target.data.copy_(source.data)  # Through `data`, which autograd does not watch.
    return ops.ALL_REDUCE, ([target],), op, None


class ThroughDispatcher(Transport):
    """The group's own methods. With a `fingerprint`, the kernel records the call if it arrives."""

    def __init__(self, group: Any, fingerprint: Fingerprint | None = None) -> None:
        self._group, self._fingerprint = weakref.proxy(group), fingerprint

    @override
    def launch(self, works: list[Any], step: Step, async_op: bool) -> None:
        operation, buffers, op, root = _in_place(step) if step[0] is ALL_REDUCE_INTO else step
        method = getattr(self._group, operation.method or "")
        arguments = buffers + _options(operation, op, root, async_op)
        with Announcement(works, self._fingerprint):
            works.extend(starmap(method, (arguments,)))


# A C function, or the name of the group's, which would keep the group alive; the arguments that
# follow the buffers; and C functions from its result to a work.
_Shortcut = tuple[Any, tuple[Any, ...], Sequence[Callable[[Any], Any]]]


class Shortcuts(Transport):
    """Goes round the checks' kernel, and before torch 2.14 round the whole dispatcher.

    From 2.14 groups have hooks, among them the flight recorder's, which must not be skipped.
    """

    def __init__(self, group: Any, device_type: str, is_checked: bool) -> None:
        self._long_way, self._is_checked = ThroughDispatcher(group), is_checked
        self.detour = f"NCCL does not carry this group's {device_type} tensors"
        self._known: dict[tuple[Any, ...], _Shortcut] = {}
        if groups.GROUPS_HAVE_HOOKS:
            self._group, self._keys = weakref.proxy(group), dispatcher.device_keys(device_type)
            self._boxed = group.boxed()
        # Released last: unlike a boxed group, it lets go of the GIL while the backend ends.
        self._backend = groups.backend_of(group, device_type)

    @override
    def launch(self, works: list[Any], step: Step, async_op: bool) -> None:
        if step[0] is ALL_REDUCE_INTO:
            step = _in_place(step)
        operation, buffers, op, root = step
        key = operation, op, root, async_op
        shortcut = self._known.get(key) or self._find(*key)
        if not shortcut or profiler._is_profiler_enabled:
            return self._long_way.launch(works, step, async_op)
        function, rest, conversions = shortcut
        if type(function) is str:
            function = getattr(self._group, function)
        launched: Iterator[Any] = starmap(function, (buffers + rest,))
        for convert in conversions:
            launched = map(convert, launched)
        works.extend(launched)

    def _find(
        self, operation: Operation, op: str | None, root: int | None, async_op: bool
    ) -> _Shortcut | None:
        found: _Shortcut
        method, options = operation.method or "", _options(operation, op, root, async_op)
        if not groups.GROUPS_HAVE_HOOKS:
            found = getattr(self._backend, method), options, ()
        elif not self._is_checked:
            found = method, options, ()
        else:
            below = dispatcher.c10d_operator(operation.operator) if operation.operator else None
            if not (below and (rest := dispatcher.trailing_arguments(below, op, root, async_op))):
                return None
            unboxing = [operator.itemgetter(1)] * below.returns_tensors + [dispatcher.unbox_work]
            found = functools.partial(below.redispatch, self._keys), (self._boxed, *rest), unboxing
        self._known[operation, op, root, async_op] = found
        return found


class TorchFunctions(Transport):
    """Torch's own functions, for one call. They serve subclasses, modes, coalescing and keywords.

    Any of those may keep the call from being sent, so the kernel records it, if it arrives.
    """

    def __init__(
        self,
        group: Any,
        keywords: Mapping[str, Any],
        fingerprint: Fingerprint | None,
        is_deferred: bool = False,
    ) -> None:
        self._group, self._keywords, self._is_deferred = group, keywords, is_deferred
        self._announcement = Announcement([], fingerprint) if fingerprint else None
        self.returned: Any = None

    @override
    def launch(self, works: list[Any], step: Step, async_op: bool) -> None:
        if self._announcement:
            self._announcement.works = works
        before = len(works)
        try:
            with self._announcement or contextlib.nullcontext():
                self.returned = returned = self._call(step, async_op)
        except BaseException as error:
            if len(works) == before and (work := frames.work_left_by(error)):
                works.append(work)
            raise
        if not async_op or (self._is_deferred and step[0] in ops.COALESCIBLE):
            works.append(None)
        elif isinstance(returned, torch.Future):
            works.append(_FutureAsWork(returned))
        else:  # A __torch_function__ handler may have answered in torch's place.
            works.append(returned if hasattr(returned, "wait") else None)

    def _call(self, step: Step, async_op: bool) -> Any:
        operation, buffers, op, root = _in_place(step) if step[0] is ALL_REDUCE_INTO else step
        if operation is ops.BATCH:
            return c10d.batch_isend_irecv(*buffers)
        name, keywords = operation.function, {"group": self._group, **self._keywords}
        if operation in ops.TRANSFERS:
            name, keywords["tag"] = "i" * async_op + name, buffers[-1]
        else:
            keywords["async_op"] = async_op
        if op is not None:
            keywords["op"] = OPS[op] if isinstance(op, str) else op
        if operation.root and root is not None:
            keywords |= ops.root_keyword(self._group, operation.root, root)
        return getattr(c10d, name)(*operation.arguments(*buffers), **keywords)


class _FutureAsWork:
    """Torch's `_coalesced` calls hand out the future of their work, not the work."""

    def __init__(self, future: Any) -> None:
        self.get_future, self.wait, self.is_completed = lambda: future, future.wait, future.done
