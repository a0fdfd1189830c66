"""Exceptions, and the line of the user's code that a message points to."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import logging
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

import torch.distributed

log = logging.getLogger("safecoll")

_LIBRARY_FOLDERS = tuple(os.path.dirname(file) + os.sep for file in (__file__, torch.__file__))


class DtypeError(TypeError, ValueError):
    """A wrong dtype. Also a `ValueError`, which is what torch raises for some of them."""


# The text of each fault that this process has logged.
logged_faults: set[str] = set()


class _Reported(RuntimeError):
    # Empty in one that safecoll did not raise.
    report: dict[str, Any] = {}  # noqa: RUF012

    def __str__(self) -> str:
        """The traceback that ends a process does not repeat what is printed above it."""
        text, last = super().__str__(), getattr(sys, "last_value", None)
        is_repeat = text in logged_faults and any(self is each for each in contexts_of(last))
        return "the report is above, and in this error's `report`." if is_repeat else text


def raise_report(error: BaseException) -> NoReturn:
    """It takes the place of the backend's error or of itself, but never hides the program's."""
    handled, step = sys.exc_info()[1:]
    is_ours = step and step.tb_frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS)
    error.__suppress_context__ = bool(is_ours) or isinstance(handled, _Reported)
    try:
        raise error
    finally:
        del error, handled, step  # A cycle through this frame would keep tensors alive.


def contexts_of(error: BaseException | None) -> list[BaseException]:
    """The error, then the one that was being handled when it was raised, and so on."""
    chain: list[BaseException] = []
    while error is not None and not any(error is each for each in chain):
        chain.append(error)
        error = error.__context__
    return chain


if TYPE_CHECKING or torch.distributed.is_available():
    from torch.distributed import DistBackendError
else:
    DistBackendError = RuntimeError


class LostRankError(_Reported, DistBackendError):
    """A rank that this one needs has returned, raised or died. `report` has the details."""

    __module__ = "safecoll"


class StallError(_Reported):
    """Ranks have waited for longer than `fail_after`. `report` has the details."""

    __module__ = "safecoll"


class MismatchError(_Reported):
    """Ranks disagree on a call, or wait for each other.

    Attributes:
        report: the report as a plain dict.
        calls: for each global rank that reached it, a dict of "call", "dtype", "shape", "op",
            "root", "name" and "site". What does not apply or is not known is None.
        number: which of the group's collectives it was, counting from 1; None if not counted.
        ranks: the global ranks of the group.
    """

    __module__ = "safecoll"

    def __init__(
        self,
        message: str = "",
        calls: dict[int, dict[str, Any]] | None = None,
        number: int | None = None,
        ranks: tuple[int, ...] = (),
    ) -> None:
        super().__init__(message)
        self.calls, self.number, self.ranks = calls or {}, number, ranks


class DivergenceError(MismatchError):
    """Values that must be the same on all ranks differ, or values that must differ are the same."""

    __module__ = "safecoll"


def with_message(kind: object, message: str) -> Exception:
    """A RuntimeError that is of the class `kind` too, so that one `except` serves all ranks."""
    if isinstance(kind, type) and issubclass(kind, Exception):
        bases = (kind,) if issubclass(kind, RuntimeError) else (kind, RuntimeError)
        methods = {
            "__module__": kind.__module__,
            "__init__": lambda self, *args: None,
            "__str__": lambda self: message,
            "__reduce__": lambda self: (RuntimeError, (message,)),
        }
        with contextlib.suppress(TypeError):  # Not every class can be combined or made this way.
            error: Exception = type(kind.__name__, bases, methods)(message)
            return error
    return RuntimeError(message)


def _user_frame() -> tuple[FrameType, int]:
    """The innermost frame outside safecoll and torch, and its distance from our caller."""
    frame, depth = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def user_line() -> str:
    frame, _ = _user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"


def warn_user(message: str) -> None:
    warnings.warn(message, stacklevel=_user_frame()[1])


def is_interruption(error: BaseException) -> bool:
    """Whether a signal handler raised it, and not the backend, store or hook that was called."""
    if not isinstance(error, Exception):
        return True
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(_is_a_handlers(frame, caller) for caller, frame in itertools.pairwise(frames))


def _is_a_handlers(frame: FrameType, caller: FrameType) -> bool:
    """A handler is given the frame that it interrupts. It may have deleted it, or its own entry."""
    if frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        return False
    _, starred, _, variables = inspect.getargvalues(frame)
    given = [*variables.values(), *variables.get(starred or "", ())]
    if any(value is caller for value in given):
        return True
    handlers = map(signal.getsignal, signal.valid_signals())
    return any(getattr(handler, "__code__", None) is frame.f_code for handler in handlers)


def say(text: str, level: int = logging.WARNING, label: str = "safecoll") -> bool:
    """Log it, or print it if the program's logging would drop it. Returns whether it is printed.

    Only a level on safecoll's own logger is taken as a wish for silence.
    """
    handlers = [handler for handler in _handlers() if handler.level <= level]
    if log.level > level or (log.isEnabledFor(level) and handlers):
        log.log(level, "%s: %s", label, text)
        streams = [getattr(handler, "stream", None) for handler in handlers]
        return log.level <= level and (sys.stderr in streams or sys.stdout in streams)
    with contextlib.suppress(OSError, ValueError):
        sys.stderr.write(f"{label}: {text}\n")
    return True


def _handlers() -> Iterator[logging.Handler]:
    logger: logging.Logger | None = log
    while logger:
        yield from (each for each in logger.handlers if type(each) is not logging.NullHandler)
        logger = logger.parent if logger.propagate else None
    if not log.hasHandlers() and logging.lastResort:
        yield logging.lastResort


class Warnings:
    """Logs one warning for each topic."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def once(self, topic: str, message: str, cause: object = "") -> None:
        if topic not in self._given:
            self._given.add(topic)
            reason = str(cause).partition("\n")[0][:200]
            say(message + (f" ({reason})" if reason else ""))


class Postponed(BaseException):
    """A signal handler raised `error` while the checks held a call back.

    In torch the call would have been sent by then, so it is finished before that is raised.
    """

    def __init__(self, error: BaseException) -> None:
        super().__init__()
        self.error = error
