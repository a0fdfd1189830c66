"""The ways to launch a call through torch."""

from __future__ import annotations

import functools
import operator
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping
from itertools import starmap
from typing import Any

import torch
from typing_extensions import override

from safecoll._buffers.reductions import OPS
from safecoll._buffers.work import Handle
from safecoll._checks.record.fingerprint import Fingerprint
from safecoll._checks.record.kernel import Announcement
from safecoll._torch import c10d, dispatcher, frames, groups
from safecoll._torch import operations as ops
from safecoll._torch.dispatcher import profiler, unbox_work
from safecoll._torch.operations import ALL_REDUCE_INTO, Operation, Step

_SECOND = operator.itemgetter(1)


class Transport(ABC):
    # Why calls do not go straight to libnccl, or the latest one did not. For people to read.
    detour: str | None = None

    @abstractmethod
    def launch(self, works: list[Any], step: Step, async_op: bool) -> None:
        """Add the step's work to `works`, or something false if there is nothing to wait for.

        Python can run a signal handler after any call. It runs none when a
        loop takes a value from `starmap`, so `works` shows what was sent whatever is raised.
        """


@functools.cache  # Groups only read their options, so one object serves every call.
def _options(operation: Operation, op: Any, root: int | None, async_op: bool) -> tuple[Any, ...]:
    return (ops.new_options(operation.options, async_op, op, root),) if operation.options else ()


def _in_place(step: Step) -> Step:
    _, (target, source), op, _ = step
    if target is not source:
        target.data.copy_(source.data)  # Through `data`, which autograd does not watch.
    return ops.ALL_REDUCE, ([target],), op, None


class ThroughKernel(Transport):
    """The group's own methods. With a `fingerprint`, the kernel records the call if it arrives."""

    def __init__(self, group: Any, fingerprint: Fingerprint | None = None) -> None:
        self._group, self._fingerprint = weakref.ref(group), fingerprint

    @override
    def launch(self, works: list[Any], step: Step, async_op: bool) -> None:
        operation, buffers, op, root = _in_place(step) if step[0] is ALL_REDUCE_INTO else step
        arguments = buffers + _options(operation, op, root, async_op)
        launched = starmap(getattr(group := self._group(), operation.method), (arguments,))
        Announcement(group, works, self._fingerprint).around(works.extend, launched)


class Methods(Transport):
    """The methods of a backend, or of a group where no kernel is in the way."""

    def __init__(self, group: Any, backend: Any = None) -> None:
        self._long_way, self._backend = ThroughKernel(group), backend
        self._target = weakref.ref(group if backend is None else backend)
        # By operation, op, root and async_op: what to call, and its last arguments.
        self._known: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    @override
    def launch(self, works: list[Any], step: Step, async_op: bool) -> None:
        operation, buffers, op, root = step
        known = self._known.get((operation, op, root, async_op))
        if known is None or profiler._is_profiler_enabled:
            return self._launch_slowly(works, step, async_op)
        for work in starmap(known[0], ((self._target(),) + buffers + known[1],)):
            works.append(work)

    def _launch_slowly(self, works: list[Any], step: Step, async_op: bool) -> None:
        if step[0] is ALL_REDUCE_INTO:
            return self.launch(works, _in_place(step), async_op)
        key = step[0], step[2], step[3], async_op
        if profiler._is_profiler_enabled or not (found := self._find(*key)):
            return self._long_way.launch(works, step, async_op)
        self._known[key] = found
        return self.launch(works, step, async_op)

    def _find(self, *key: Any) -> tuple[Any, ...] | None:
        return getattr(type(self._target()), key[0].method), _options(*key)


class BelowKernel(Methods):
    """From torch 2.14 groups have hooks, the flight recorder's among them, which must still run."""

    def __init__(self, group: Any, device_type: str) -> None:
        self._boxed, self._keys = group.boxed(), dispatcher.device_keys(device_type)
        # Its backend is released last: unlike a boxed group, it lets go of the GIL while it ends.
        super().__init__(group, groups.backend_of(group, device_type))

    @override
    def launch(self, works: list[Any], step: Step, async_op: bool) -> None:
        operation, buffers, op, root = step
        known = self._known.get((operation, op, root, async_op))
        if known is None or profiler._is_profiler_enabled:
            return self._launch_slowly(works, step, async_op)
        below, rest = known
        if rest is None:  # The step has them.
            own = dispatcher.barrier_arguments(*buffers) if operation is ops.BARRIER else buffers
            buffers, rest = own[:1], own[1:]
        results = starmap(below.redispatch, ((self._keys, *buffers, self._boxed, *rest),))
        for work in map(unbox_work, map(_SECOND, results) if below.returns_tensors else results):
            works.append(work)

    @override
    def _find(self, *key: Any) -> tuple[Any, ...] | None:
        if not (below := key[0].operator and dispatcher.c10d_operator(key[0].operator)):
            return None
        if key[0] is ops.BARRIER or key[0] in ops.TRANSFERS:
            return below, None
        rest = dispatcher.trailing_arguments(below, *key[1:])
        return (below, tuple(rest)) if rest else None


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
        self._fingerprint = fingerprint
        self.returned: Any = None

    @override
    def launch(self, works: list[Any], step: Step, async_op: bool) -> None:
        before = len(works)
        try:
            if self._fingerprint:  # The steps after the first are parts of a recorded call.
                unrecorded = None if works else self._fingerprint
                Announcement(self._group, works, unrecorded).around(
                    self._send, works, step, async_op
                )
            else:
                self._send(works, step, async_op)
        except BaseException as error:
            works += frames.works_left_by(error) if len(works) == before else []
            raise

    def _send(self, works: list[Any], step: Step, async_op: bool) -> None:
        try:
            returned = self._call(step, async_op)
        except Exception as error:
            if not dispatcher.is_only_unable_to_fake(error):
                raise
            returned = Handle([]) if async_op else None
        self.returned = returned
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
