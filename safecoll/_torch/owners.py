"""Whose code a frame runs: the user's, a package's, torch's or safecoll's own."""

from __future__ import annotations

import functools
import os
import sysconfig
from collections.abc import Callable
from types import CodeType
from typing import Any, Literal, TypeVar

import torch

Owner = Literal["safecoll", "torch", "python", "package", "user"]
_F = TypeVar("_F", bound=Callable[..., Any])

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
LIBRARY_FOLDERS = OWN_FOLDER, TORCH_FOLDER
_PYTHON = sysconfig.get_path("stdlib") + os.sep
_PACKAGES = tuple(os.sep + name + os.sep for name in ("site-packages", "dist-packages"))

# The ids of the code of the functions that `waits_for_peers` has marked.
_waiting: set[int] = set()


@functools.lru_cache(maxsize=4096)
def owner_of(file: str) -> Owner:
    if file.startswith(OWN_FOLDER):
        return "safecoll"
    if file.startswith(TORCH_FOLDER):
        return "torch"
    if any(folder in file for folder in _PACKAGES):
        return "package"
    if file.startswith(("<frozen", _PYTHON)) or _is_generated_by_the_compiler(file):
        return "python"
    return "user"


def _is_generated_by_the_compiler(file: str) -> bool:
    cache = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    is_cached = "torchinductor_" in file or bool(cache and file.startswith(os.path.join(cache, "")))
    return is_cached or file.startswith("<eval_with_key>")


def waits_for_peers(function: _F) -> _F:
    """Mark a function that calls a backend. A thread that is found in it may be blocked there."""
    _waiting.add(id(function.__code__))
    return function


def is_marked_as_waiting(code: CodeType) -> bool:
    return id(code) in _waiting
