"""Exceptions, and the line of the user's code that a message points to."""

from __future__ import annotations

import logging
import os
import sys
import warnings
from types import FrameType

import torch

log = logging.getLogger("safecoll")

_LIBRARY_FOLDERS = tuple(os.path.dirname(file) + os.sep for file in (__file__, torch.__file__))


class DtypeError(TypeError, ValueError):
    """A wrong dtype. Also a `ValueError`, which is what torch raises for some of them."""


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
