"""The handle of an async call, which finishes the call exactly once."""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import torch
from torch import Tensor

from safecoll._buffers.devices import Accelerator
from safecoll._buffers.staging import Stage
from safecoll._compat import NO_TIMEOUT, Work

Future: TypeAlias = "torch.futures.Future[list[Tensor]]"
# A group's device handles that have yet to land, by the order in which they were issued.
Backlog: TypeAlias = "dict[int, weakref.ref[DeviceHandle]]"

_tickets = itertools.count()
_NOTHING = Stage("")


class Handle(Work):
    """Stands for one or more of a backend's works, and lands their stage when they are done."""

    # Called when a wait fails. It may raise a better error.
    explain: Callable[[], object] = object

    def __init__(self, works: Sequence[Any], stage: Stage) -> None:
        super().__init__()
        self._works, self._stage = works, stage
        self._future: Future | None = None

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        try:
            for work in self._works:
                if (work.wait(timeout) if timeout else work.wait()) is False:
                    return False
        except RuntimeError:
            if not timeout or self._works[-1].is_completed():
                self.explain()
            raise
        self._land()
        return True

    def is_completed(self) -> bool:
        if not all(work.is_completed() for work in self._works):
            return False
        with contextlib.suppress(RuntimeError):  # A failed call is complete too; wait() raises.
            self.wait()
        return True

    def get_future(self) -> Future:
        if self._future is None:
            self._future = self._new_future()
        return self._future

    def result(self) -> list[Tensor]:
        self.wait()
        return self._stage.results

    def synchronize(self) -> None:
        self.wait()

    def land_unattended(self) -> None:
        """Land when the backend finishes, as torch's results do even if nobody waits."""
        if self._stage.must_land:
            with contextlib.suppress(RuntimeError):  # A backend without futures lands in wait().
                self.get_future()

    def _land(self) -> None:
        self._stage.land()

    def _new_future(self) -> Future:
        futures = [work.get_future() for work in self._works]
        return _when_done(futures, self._stage.land, self._stage.results)


class Relay(Handle):
    """A backend's work that has nothing to land, and only needs its failure explained."""

    def __init__(self, work: Any, explain: Callable[[], object]) -> None:
        super().__init__((work,), _NOTHING)
        self.explain = explain

    def get_future(self) -> Future:
        future: Future = self._works[0].get_future()
        return future

    def result(self) -> list[Tensor]:
        results: list[Tensor] = self._works[0].result()
        return results


def _delegate(name: str) -> None:
    """Answer for the backend's work, not for the empty C++ base of `Handle`."""
    setattr(Handle, name, lambda self, *args: getattr(self._works[-1], name)(*args))


for _name in ("exception", "is_success", "source_rank", "_source_rank", "get_future_result",
              "_get_duration", "_get_op_type", "_get_sequence_number"):  # fmt: skip
    if hasattr(Work, _name):
        _delegate(_name)


def _when_done(futures: list[Any], land: Callable[[], None], results: list[Tensor]) -> Future:
    def finish(_: object) -> list[Tensor]:
        for future in futures:
            future.wait()  # Raises if the call failed, and then nothing is written back.
        land()
        return results  # A future on a device orders streams only for the tensors in its value.

    done = futures[0] if len(futures) == 1 else torch.futures.collect_all(futures)
    chained: Future = done.then(finish)
    return chained


class DeviceHandle(Handle):
    """Lands on the stream that first waits. Any other stream then waits for that one."""

    def __init__(
        self,
        works: Sequence[Any],
        stage: Stage,
        accelerator: Accelerator,
        index: int | None,
        *,
        on_stream: bool,
        backlog: Backlog | None,
    ) -> None:
        """`on_stream` says that the works' `wait()` blocks a stream, not the host, as on NCCL."""
        super().__init__(works, stage)
        self._accelerator, self._index = accelerator, index
        self._on_stream, self._backlog = on_stream, backlog
        self._origin = accelerator.stream(index)
        self._ticket = next(_tickets)
        self._landed: Any = None
        self._lock = threading.Lock()
        if backlog is not None and stage.must_land:
            backlog[self._ticket] = weakref.ref(self)

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        if not super().wait(timeout):
            return False
        if self._backlog:
            # NCCL runs a group's calls in order, so programs wait on the last handle alone.
            self._backlog.pop(self._ticket, None)
            finish_backlog(self._backlog, before=self._ticket)
        return True

    def is_completed(self) -> bool:
        return super().is_completed() and (self._landed is None or self._landed.query())

    def block_current_stream(self) -> None:
        for work in self._works:
            work.block_current_stream()
        self._land()

    def land_unattended(self) -> None:
        if not self._on_stream:
            super().land_unattended()

    def __del__(self) -> None:
        if self._backlog:
            self._backlog.pop(self._ticket, None)
        if self._stage.must_land and self._on_stream and not sys.is_finalizing():
            if self._backlog is None:  # A receive must not hold up the stream that sends.
                super().land_unattended()
            if self._future is None:
                self.wait()

    def _land(self) -> None:
        stream = self._accelerator.stream(self._index)
        with self._lock:
            if stream != self._origin:
                for tensor in self._stage.tensors:
                    self._accelerator.keep_alive(tensor, stream)
            if self._stage.must_land:
                self._stage.land()
                self._landed = stream.record_event()
            elif self._landed is not None:
                stream.wait_event(self._landed)

    def _new_future(self) -> Future:
        def land() -> None:
            if self._on_stream:
                for work in self._works:
                    work.wait()
            self._land()
            if not self._on_stream and self._landed is not None:
                self._landed.synchronize()

        if self._on_stream:
            # NCCL's own are complete at once too, but some are null and some hold a false error.
            futures = [self._accelerator.completed_future(self._index)]
        else:
            futures = [work.get_future() for work in self._works]
        return _when_done(futures, land, self._stage.results)


def finish_backlog(backlog: Backlog, before: float = float("inf")) -> None:
    """Make the current stream wait for the backlog's calls and land them. The host goes on."""
    for ticket in list(backlog):
        if ticket >= before:
            break
        reference = backlog.pop(ticket, None)
        if reference and (handle := reference()):
            Handle.wait(handle)
