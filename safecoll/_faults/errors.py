"""The exceptions that safecoll raises."""

from __future__ import annotations

import contextlib
import sys
from typing import TYPE_CHECKING, Any, NoReturn, cast

import torch.distributed

from safecoll._faults.saved import ReportDict
from safecoll._torch.owners import LIBRARY_FOLDERS

# Torch refuses many arguments with a RuntimeError, and programs catch that. Which ones depends on
# the backend and the version of torch, so every refusal is one.


class ArgumentValueError(ValueError, RuntimeError):
    """A call has refused an argument's value, and has sent nothing."""


class ArgumentTypeError(TypeError, RuntimeError):
    """A call has refused an argument's type, and has sent nothing."""


class DtypeError(ArgumentTypeError, ArgumentValueError):
    """A call has refused a dtype. Torch raises a `ValueError` for some of them."""


# The text of each fault that this process has logged.
logged_faults: set[str] = set()


class _Reported(RuntimeError):
    """An error that carries a report."""

    # Empty in one that safecoll did not raise.
    report: ReportDict = cast(ReportDict, {})

    def __str__(self) -> str:
        """The traceback that ends a process does not repeat what is printed above it."""
        text = super().__str__()
        uncaught = contexts_of(getattr(sys, "last_value", None))
        if text in logged_faults and any(self is each for each in uncaught):
            return "the report is above, and in this error's `report`."
        return text


def raise_report(error: BaseException) -> NoReturn:
    """Raise a report's error. It hides the backend's error, but never one of the program's."""
    handled, step = sys.exc_info()[1:]
    is_ours = step and step.tb_frame.f_code.co_filename.startswith(LIBRARY_FOLDERS)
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
    from torch.distributed import DistBackendError as DistBackendError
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
        self.calls = calls or {}
        self.number = number
        self.ranks = ranks


class DivergenceError(MismatchError):
    """Values that must be the same on all ranks differ, or values that must differ are the same."""

    __module__ = "safecoll"


def with_message(kind: object, message: str) -> Exception:
    """A RuntimeError that is of the class `kind` too, so that one `except` serves all ranks."""
    if isinstance(kind, type) and issubclass(kind, Exception):
        bases: tuple[type, ...] = (kind,)
        if not issubclass(kind, RuntimeError):
            bases = (kind, RuntimeError)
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
