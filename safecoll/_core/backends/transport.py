"""The ways to launch a call through torch."""

from __future__ import annotations

import functools
import operator
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from itertools import starmap
from typing import Any, NamedTuple

import torch
from typing_extensions import override

from safecoll._core.buffers.reductions import OPS
from safecoll._core.buffers.work import SafeWork
from safecoll._core.observer import Description, Observer
from safecoll._core.signals import keep_result
from safecoll._faults.alarm import Alarm
from safecoll._torch import c10d, dispatcher, groups, operations
from safecoll._torch import operations as ops
from safecoll._torch.dispatcher import is_profiling
from safecoll._torch.operations import Operation, Step
from safecoll._torch.owners import waits_for_peers

_SECOND = operator.itemgetter(1)


class Transport(ABC):
    """Launches steps on one group."""

    # Why calls do not go straight to libnccl, or the latest one did not. For people to read.
    why_not_direct: str | None = None
    # Set by one that can find a fault in a call that it has launched.
    alarm: Alarm | None = None

    @abstractmethod
    def launch(self, works: list[Any], step: Step, async_op: bool) -> None:
        """Add the step's work to `works`, or something false if there is nothing to wait for.

        Whatever is raised, `works` must show what was sent. `signals.py` says how.
        """


# Given an NCCL group, its backend and its way through torch, this returns the transport to use.
# `_lifecycle.py` puts the direct path here.
choose_nccl_path: Callable[[Any, Any, Transport], Transport] = lambda _, __, usual: usual  # noqa: E731


@functools.cache  # Groups only read their options, so one object serves every call.
def _options(operation: Operation, op: Any, root: int | None, async_op: bool) -> tuple[Any, ...]:
    if not operation.options:
        return ()
    return (ops.new_options(operation.options, async_op, op, root),)


def _as_torch_has_it(step: Step) -> Step:
    """Torch reduces only in place."""
    if step.operation is not ops.ALL_REDUCE_INTO:
        return step
    target, source = step.buffers
    if target is not source:
        target.data.copy_(source.data)  # Through `data`, which autograd does not watch.
    return Step(ops.ALL_REDUCE, ([target],), step.op)


class ThroughDispatcher(Transport):
    """The group's own methods. The observer learns of an `unseen` call if that is really sent."""

    def __init__(
        self, group: Any, observer: Observer | None, unseen: Description | None = None
    ) -> None:
        self._group = weakref.ref(group)
        self._observer = observer
        self._unseen = unseen

    @override
    def launch(self, works: list[Any], step: Step, async_op: bool) -> None:
        step = _as_torch_has_it(step)
        group = self._group()
        method = getattr(group, step.operation.method)
        arguments = step.buffers + _options(step.operation, step.op, step.root, async_op)
        launch = functools.partial(keep_result, works, method, arguments)
        if self._observer:
            self._observer.through_dispatcher(group, self._unseen, works, launch)
        else:
            launch()


class _Launcher(NamedTuple):
    """How to launch all steps with one operation, op, root and `async_op`."""

    target: Any
    # Those after the buffers. None if the step has them.
    last_arguments: tuple[Any, ...] | None


class Methods(Transport):
    """The methods of a backend, or of a group that nobody observes."""

    def __init__(self, group: Any, observer: Observer | None, backend: Any = None) -> None:
        self._long_way = ThroughDispatcher(group, observer)
        self._backend = backend
        self._target = weakref.ref(group if backend is None else backend)
        self._launchers: dict[tuple[Any, ...], _Launcher] = {}

    @override
    def launch(self, works: list[Any], step: Step, async_op: bool) -> None:
        launcher: Any = self._launchers.get((step.operation, step.op, step.root, async_op))
        if launcher is None or is_profiling():
            return self._launch_slowly(works, step, async_op)
        method, options = launcher
        return keep_result(works, method, (self._target(), *step.buffers, *options))

    def _launch_slowly(self, works: list[Any], step: Step, async_op: bool) -> None:
        if step.operation is ops.ALL_REDUCE_INTO:
            return self.launch(works, _as_torch_has_it(step), async_op)
        launcher = self._find_launcher(step, async_op)
        if launcher is None or is_profiling():  # The profiler sees only the dispatcher.
            return self._long_way.launch(works, step, async_op)
        self._launchers[step.operation, step.op, step.root, async_op] = launcher
        return self.launch(works, step, async_op)

    def _find_launcher(self, step: Step, async_op: bool) -> _Launcher | None:
        method = getattr(type(self._target()), step.operation.method)
        return _Launcher(method, _options(step.operation, step.op, step.root, async_op))


class BelowObserver(Methods):
    """Enters the dispatcher below an observer's kernel, where the group's hooks still run.

    Groups have hooks from torch 2.14, and the flight recorder is one.
    """

    def __init__(self, group: Any, observer: Observer, device_type: str) -> None:
        self._boxed = group.boxed()
        self._keys = dispatcher.device_keys(device_type)
        # Its backend is released last: unlike a boxed group, it lets go of the GIL while it ends.
        super().__init__(group, observer, groups.backend_of(group, device_type))

    @override
    @waits_for_peers
    def launch(self, works: list[Any], step: Step, async_op: bool) -> None:
        launcher = self._launchers.get((step.operation, step.op, step.root, async_op))
        if launcher is None or is_profiling():
            return self._launch_slowly(works, step, async_op)
        below, after_group = launcher
        before_group = step.buffers
        if after_group is None:
            if step.operation is ops.BARRIER:
                before_group = dispatcher.barrier_arguments(*step.buffers)
            after_group = before_group[1:]
            before_group = before_group[:1]
        # As `keep_result` does, with the unboxing in C too.
        arguments = self._keys, *before_group, self._boxed, *after_group
        results: Iterator[Any] = starmap(below.redispatch, (arguments,))
        if below.returns_tensors:
            results = map(_SECOND, results)
        return works.extend(map(dispatcher.unbox_work, results))

    @override
    def _find_launcher(self, step: Step, async_op: bool) -> _Launcher | None:
        operation = step.operation
        below = operation.operator and dispatcher.c10d_operator(operation.operator)
        if not below:
            return None
        if operation is ops.BARRIER or operation in ops.P2P:
            return _Launcher(below, None)
        last_arguments = dispatcher.trailing_arguments(below, step.op, step.root, async_op)
        if not last_arguments:
            return None
        return _Launcher(below, tuple(last_arguments))


class TorchFunctions(Transport):
    """Torch's own functions, for one call. They serve subclasses, modes, coalescing and keywords.

    Any of those may keep the call from being sent, so the observer learns of it only if it is.
    """

    def __init__(
        self,
        group: Any,
        keywords: Mapping[str, Any],
        observer: Observer | None,
        unseen: Description | None,
        is_deferred: bool = False,
    ) -> None:
        self._group = group
        self._keywords = keywords
        self._observer = observer
        self._unseen = unseen
        self._is_deferred = is_deferred
        self.returned: Any = None

    @override
    def launch(self, works: list[Any], step: Step, async_op: bool) -> None:
        before = len(works)
        launch = functools.partial(self._send, works, step, async_op)
        try:
            if self._observer and self._unseen:
                unseen = None if works else self._unseen  # Later steps are parts of the same call.
                self._observer.through_dispatcher(self._group, unseen, works, launch)
            else:
                launch()
        except BaseException as error:
            if len(works) == before:
                works += operations.works_left_by(error)
            raise

    def _send(self, works: list[Any], step: Step, async_op: bool) -> None:
        try:
            returned = self._call(_as_torch_has_it(step), async_op)
        except Exception as error:
            if not dispatcher.is_only_unable_to_fake(error):
                raise
            returned = SafeWork([]) if async_op else None
        self.returned = returned
        if not async_op or (self._is_deferred and step.operation in ops.COALESCIBLE):
            works.append(None)
        elif isinstance(returned, torch.Future):
            works.append(_FutureAsWork(returned))
        elif hasattr(returned, "wait"):
            works.append(returned)
        else:  # A __torch_function__ handler has answered in torch's place.
            works.append(None)

    @waits_for_peers
    def _call(self, step: Step, async_op: bool) -> Any:
        operation = step.operation
        if operation is ops.BATCH:
            return c10d.batch_isend_irecv(*step.buffers, **self._keywords)
        name = operation.function
        keywords = {"group": self._group, **self._keywords}
        if operation not in ops.P2P:
            keywords["async_op"] = async_op
        else:
            keywords["tag"] = step.tag
            if async_op:
                name = "i" + name
        if step.op is not None:
            keywords["op"] = OPS[step.op] if isinstance(step.op, str) else step.op
        if operation.root and step.root is not None:
            keywords |= ops.root_keyword(self._group, operation.root, step.root)
        return getattr(c10d, name)(*operation.arguments(*step.buffers), **keywords)


class _FutureAsWork:
    """Torch's `_coalesced` calls hand out the future of their work, not the work."""

    def __init__(self, future: Any) -> None:
        self.get_future = lambda: future
        self.wait = future.wait
        self.is_completed = future.done
