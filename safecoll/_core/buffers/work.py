"""The work of an async call, which finishes the call exactly once."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from threading import get_ident
from typing import Any, TypeAlias

import torch
from torch import Tensor
from typing_extensions import override

from safecoll._core.buffers.staging import NOTHING_STAGED, Stage
from safecoll._core.observer import Observer
from safecoll._core.signals import is_interruption
from safecoll._faults import exiting
from safecoll._torch import Work, groups
from safecoll._torch.groups import NO_TIMEOUT
from safecoll._torch.owners import waits_for_peers

EXIT_GRACE_SECONDS = 10.0
# For each callback that a backend's thread has yet to run: what makes it run at once.
_callbacks: dict[object, Callable[[], object]] = {}

Future: TypeAlias = "torch.futures.Future[list[Tensor]]"

# For each thread that is in a work's `wait()`: the call's id, its timeout, and its start.
waits: dict[int, tuple[Any, timedelta, float]] = {}
# The ids of the futures of sends and receives whose end may yet run a callback of the program's.
unfinished_futures: set[int] = set()


class SafeWork(Work):
    """Stands for one or more of a backend's works, and copies their stage back at the end."""

    # An observer that follows the work sets these.
    observer: Observer | None = None
    call_id: Any = None
    _future: Future | None = None
    # A subclass sets it last, so that `__del__` is idle if a signal cuts `__init__` short.
    _stage = NOTHING_STAGED

    def __init__(self, works: Sequence[Any], stage: Stage = NOTHING_STAGED) -> None:
        super().__init__()
        self._works = works
        self._stage = stage

    @override
    @waits_for_peers
    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        try:
            waits[get_ident()] = self.call_id, timeout, time.monotonic()
            for work in self._works:
                if (work.wait(timeout) if timeout else work.wait()) is False:
                    return False
        except RuntimeError as error:
            if not is_interruption(error) and (not timeout or self._works[-1].is_completed()):
                self._explain(error)
            raise
        finally:
            waits.pop(get_ident(), None)
        self._copy_back()
        return True

    @override
    def is_completed(self) -> bool:
        if not all(work.is_completed() for work in self._works):
            return False
        with contextlib.suppress(RuntimeError):  # A failed call is complete too; wait() raises.
            self.wait()
        return True

    @override
    def get_future(self) -> Future:
        if self._future is None:
            self._future = self._new_future()
        return self._future

    @override
    def result(self) -> list[Tensor]:
        self.wait()
        return self._stage.results

    @override
    def synchronize(self) -> None:
        self.wait()

    def copy_back_unattended(self, abort: Callable[[], object]) -> None:
        """Copy back when the backend finishes, as torch's results arrive even if nobody waits."""
        if self._stage.must_copy_back:
            # A backend without futures leaves it to wait().
            with contextlib.suppress(RuntimeError):
                future = self.get_future()
                key = object()
                note_callback(key, abort)
                future.add_done_callback(functools.partial(forget_callback, key))

    def _explain(self, failure: BaseException) -> None:
        """The observer may have a better error to raise."""
        if self.observer:
            self.observer.wait_failed(self.call_id, failure)

    def _copy_back(self) -> None:
        self._stage.copy_back()

    def _new_future(self) -> Future:
        futures = [work.get_future() for work in self._works]
        return when_done(futures, self._stage.copy_back, self._stage.results)


def _delegate(name: str) -> None:
    """Answer for the backend's work, not for the empty C++ base of `SafeWork`."""
    setattr(SafeWork, name, lambda self, *args: getattr(self._works[-1], name)(*args))


for _name in groups.WORK_QUERIES:
    if hasattr(Work, _name):
        _delegate(_name)


def when_done(futures: list[Any], copy_back: Callable[[], object], results: list[Tensor]) -> Future:
    def finish(_: object) -> list[Tensor]:
        for future in futures:
            future.wait()  # Raises if the call failed, and then nothing is written back.
        copy_back()
        return results  # A future on a device orders streams only for the tensors in its value.

    if len(futures) == 1:
        done = futures[0]
    else:
        done = torch.futures.collect_all(futures)
    chained: Future = done.then(finish)
    return chained


class CheckedWork(SafeWork):
    """A work that has nothing to copy back, and only needs its failure explained."""

    @override
    def get_future(self) -> Future:
        future: Future = self._works[0].get_future()
        return future

    @override
    def result(self) -> list[Tensor]:
        results: list[Tensor] = self._works[0].result()
        return results


class RegisteredWork(CheckedWork):
    """A work that torch's `wait_tensor` finds through any of `tensors`."""

    def __init__(self, work: Any, tensors: Sequence[Tensor]) -> None:
        super().__init__([work])
        self._registered = list(tensors)
        for tensor in tensors:
            groups.register_work(tensor, self)

    @override
    @waits_for_peers
    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        is_done = super().wait(timeout)
        while is_done and self._registered:
            groups.wait_tensor(self._registered.pop())
        return is_done


def note_callback(key: object, abort: Callable[[], object]) -> None:
    _callbacks[key] = abort
    exiting.before_shutdown(_outlast_callbacks)


def forget_callback(key: object, _: object) -> None:
    _callbacks.pop(key, None)


def outlast_callbacks_of(abort: Callable[[], object], _backend: object) -> None:
    """Keep a backend alive for them. Older torch holds the GIL while it waits for its calls."""
    while abort in list(_callbacks.values()):
        time.sleep(0.005)


def _outlast_callbacks() -> None:
    """A callback that ran while Python shuts down would abort the process."""
    _wait_for_callbacks(math.inf if groups.GLOO_FINISHES_CALLS_AT_EXIT else EXIT_GRACE_SECONDS)
    for abort in set(_callbacks.values()):
        abort()
    _wait_for_callbacks(1)
    time.sleep(0.05)  # The last one's thread needs the GIL once more, to let go of it.


def _wait_for_callbacks(seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while _callbacks and time.monotonic() < deadline:
        time.sleep(0.005)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_callbacks.clear)
