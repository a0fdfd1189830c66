"""Exceptions, and the line of the user's code that a message points to."""

from __future__ import annotations

import logging
import os
import sys
import traceback
import warnings
from types import FrameType
from typing import Any

import torch

log = logging.getLogger("safecoll")

_LIBRARY_FOLDERS = tuple(os.path.dirname(file) + os.sep for file in (__file__, torch.__file__))


class DtypeError(TypeError, ValueError):
    """A wrong dtype. Also a `ValueError`, which is what torch raises for some of them."""


class MismatchError(RuntimeError):
    """Ranks disagree on a collective.

    Attributes:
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
    """Whether a signal handler raised it, and not the C or torch code that was running."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_ours = frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS)
    return not (is_ours and isinstance(error, Exception))


class Warnings:
    """Logs one warning for each topic."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def once(self, topic: str, message: str, cause: object = "") -> None:
        if topic not in self._given:
            self._given.add(topic)
            reason = str(cause).partition("\n")[0][:200]
            log.warning("safecoll: %s%s", message, f" ({reason})" if reason else "")
