"""Where in the user's program a call is. Capturing is cheap; the text is built only when asked."""

from __future__ import annotations

import functools
import gc
import itertools
import linecache
import operator
import os
import sys
import sysconfig
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple, TypeVar

from safecoll._torch import frames

Owner = Literal["safecoll", "torch", "python", "package", "user"]

_F = TypeVar("_F", bound=Callable[..., Any])

_CHECKS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_SAFECOLL = os.path.dirname(os.path.dirname(_CHECKS)) + os.sep
_PYTHON = sysconfig.get_path("stdlib") + os.sep
_PACKAGES = tuple(os.sep + name + os.sep for name in ("site-packages", "dist-packages"))
_intended_waits: set[CodeType] = set()


@functools.lru_cache(maxsize=4096)
def owner_of(file: str) -> Owner:
    if file.startswith(_SAFECOLL):
        return "safecoll"
    if file.startswith(frames.FOLDER):
        return "torch"
    if any(folder in file for folder in _PACKAGES):
        return "package"
    is_python = file.startswith(("<frozen", _PYTHON)) or frames.is_generated(file)
    return "python" if is_python else "user"


Place = tuple[CodeType, int]


class Site(NamedTuple):
    """The user's innermost line, and the library code between it and the call."""

    user: Place | None
    package: Place | None = None
    inside: CodeType | None = None
    may_be_replayed: bool = False

    def identity(self) -> tuple[object, ...]:
        """Cheaper to hash than code is, and valid for as long as the site is kept."""
        user, package, inside, may_be_replayed = self
        places = user and (id(user[0]), user[1]), package and (id(package[0]), package[1])
        return *places, id(inside), may_be_replayed

    def __str__(self) -> str:
        places = [_line(place) for place in (self.user, self.package) if place]
        text = ", via ".join(places) or "a background thread"
        return f"{text}, inside {_qualified_name(self.inside)}" if self.inside else text


def capture(frame: FrameType | None) -> Site:
    package = inside = None
    may_be_replayed = False
    while frame is not None:
        code = frame.f_code
        owner = owner_of(code.co_filename)
        if owner == "user":
            return Site((code, frame.f_lasti), package, inside, may_be_replayed)
        if owner == "torch":
            may_be_replayed = may_be_replayed or frames.manages_cuda_graphs(code)
            if package is None and not code.co_filename.endswith(frames.PLUMBING):
                inside = code
        elif owner == "package" and package is None:
            package = code, frame.f_lasti
        frame = frame.f_back
    return Site(None, package, inside, may_be_replayed)


def of_caller() -> Site:
    found = capture(sys._getframe(1))
    is_known = found.user or found.package or found.may_be_replayed
    if is_known or threading.get_ident() == threading.main_thread().ident:
        return found
    # Autograd's threads work for the line that called backward().
    return of_main_thread()._replace(may_be_replayed=False)


def of_main_thread() -> Site:
    return capture(current_frames().get(threading.main_thread().ident or 0, sys._getframe(1)))


def current_frames() -> dict[int, FrameType]:
    """Python 3.11 can deadlock if the collector runs inside `sys._current_frames()`.

    C code makes all four calls, so that no other thread sees or changes the collector's switch.
    """
    results: list[Any] = []
    restore = itertools.compress([gc.enable], results)
    steps = itertools.chain([gc.isenabled, gc.disable, sys._current_frames], restore)
    results.extend(map(operator.methodcaller("__call__"), steps))
    found: dict[int, FrameType] = results.pop(2)
    del found[threading.get_ident()]  # This frame would keep its callers' variables in a cycle.
    return found


def waits_on_purpose(function: _F) -> _F:
    """Time spent in this function of ours is the program's own wish, and no stall."""
    _intended_waits.add(function.__code__)
    return function


def blocked_threads() -> dict[int, tuple[Place, Site]]:
    """The program's threads that seem to be waiting for a peer at this moment."""
    found = {}
    for thread, top in current_frames().items():
        frame: FrameType | None = top
        while frame and owner_of(frame.f_code.co_filename) == "python":
            frame = frame.f_back
        if frame and _waits_for_peers(frame, is_top=frame is top):
            where = capture(frame)
            if where.user or where.package:
                found[thread] = (frame.f_code, frame.f_lasti), where
    return found


def _waits_for_peers(frame: FrameType, is_top: bool) -> bool:
    file = frame.f_code.co_filename
    if owner_of(file) == "safecoll":
        return not (file.startswith(_CHECKS) or frame.f_code in _intended_waits)
    if not is_top:
        return False
    if owner_of(file) == "torch" and file.endswith(frames.WAITS_FOR_PEERS):
        return True
    # A wait() with no Python frame above it is C++: a Work or a future.
    return ".wait(" in linecache.getline(file, frame.f_lineno or 0)


@functools.lru_cache(maxsize=1024)
def _line(place: Place) -> str:
    code, offset = place
    line = next((n for start, end, n in code.co_lines() if start <= offset < end and n), "?")
    return f"{os.path.basename(code.co_filename)}:{line} in {code.co_name}"


@functools.lru_cache(maxsize=256)
def _qualified_name(code: CodeType) -> str:
    if name := getattr(code, "co_qualname", None):
        return str(name)
    # Python 3.10 keeps the class's name only on the function.
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", {})
        if names.get("__file__") == code.co_filename:
            for owner in [value for value in names.values() if issubclass(type(value), type)]:
                if getattr(vars(owner).get(code.co_name), "__code__", None) is code:
                    return f"{owner.__name__}.{code.co_name}"
    return code.co_name
