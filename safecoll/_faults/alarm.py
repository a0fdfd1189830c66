"""How a fault that another thread found reaches the caller."""

from __future__ import annotations

import contextlib
import copy
import os
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from safecoll._faults.errors import raise_report

if TYPE_CHECKING:
    from safecoll._torch.accelerators import Accelerator


class Alarm:
    """The error of one backend of one group. Any thread may set it, and callers raise it."""

    def __init__(self, abort: Callable[[], object], device: Accelerator | None) -> None:
        """`device` is set if the backend only queues calls there, as NCCL does."""
        self.abort = abort
        self.device = device
        # Only copies are raised: a traceback would keep the caller's tensors alive.
        self.error: RuntimeError | None = None
        self.was_raised = threading.Event()
        # True while a caller is in a call that looks at `error` before it returns.
        self.is_attended = False
        self.was_aborted = False
        # An entry for each thread that waits to hear of an error, and will then look at `error`.
        self._askers: list[None] = []

    @property
    def is_awaited(self) -> bool:
        """Whether a caller is sure to raise an error that has been set by now."""
        return self.is_attended or bool(self._askers)

    @contextlib.contextmanager
    def asking(self) -> Iterator[None]:
        self._askers.append(None)
        try:
            yield
        finally:
            self._askers.pop()

    def outlasts_an_abort(self) -> bool:
        """Whether it has a call open that an abort does not end."""
        return False

    def note_abort(self) -> None:
        """A program that aborts the group itself knows that its calls have failed."""
        self.was_aborted = True
        if self.error:
            self.was_raised.set()

    def raise_error(self) -> None:
        if self.error:
            self.was_raised.set()
            raise_report(copy.copy(self.error))

    @contextlib.contextmanager
    def attended(self) -> Iterator[None]:
        """Attend to a wait for the device, which returns as if done when the group is aborted."""
        try:
            self.is_attended = True
            self.raise_error()
            yield
        finally:
            self.is_attended = False
        self.raise_error()


# Those of faults that this rank took part in. It gets such an error at its next call on any group.
unraised: list[Alarm] = []


def raise_unraised() -> None:
    for alarm in unraised.copy():
        with contextlib.suppress(ValueError):  # Another thread may have been quicker.
            unraised.remove(alarm)
        if not alarm.was_raised.is_set():
            alarm.raise_error()


# For each fault, a function that waits for the aborts which raising its error has set off.
settlers: list[Callable[[], None]] = []


def wait_for_aborts() -> None:
    for settle in settlers.copy():
        settle()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=unraised.clear)
    os.register_at_fork(after_in_child=settlers.clear)
