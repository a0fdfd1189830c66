"""Where in the user's program a call is. Capturing is cheap; the text is built only when asked."""

from __future__ import annotations

import functools
import linecache
import os
import sys
import sysconfig
import threading
from types import CodeType, FrameType
from typing import Literal, NamedTuple

import torch

Owner = Literal["safecoll", "torch", "python", "package", "user"]

_SAFECOLL = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_PYTHON = sysconfig.get_path("stdlib") + os.sep
_PACKAGES = tuple(os.sep + name + os.sep for name in ("site-packages", "dist-packages"))
# Frames in these say how torch got somewhere, not what it was doing.
_PLUMBING = ("module.py", "_contextlib.py", "c10d_logger.py", "_ops.py", "eval_frame.py")
_WAITS_FOR_PEERS = ("distributed_c10d.py", "_functional_collectives.py", "distributed.py")


@functools.lru_cache(maxsize=4096)
def owner_of(file: str) -> Owner:
    if file.startswith(_SAFECOLL):
        return "safecoll"
    if file.startswith(_TORCH):
        return "torch"
    if any(folder in file for folder in _PACKAGES):
        return "package"
    is_generated = file.startswith(("<frozen", "<eval_with_key>")) or "torchinductor_" in file
    return "python" if is_generated or file.startswith(_PYTHON) else "user"


Place = tuple[CodeType, int]


class Site(NamedTuple):
    """The user's innermost line, and the library code between it and the call."""

    user: Place | None
    package: Place | None = None
    inside: CodeType | None = None

    def __str__(self) -> str:
        places = [_line(place) for place in (self.user, self.package) if place]
        text = ", via ".join(places) or "a background thread"
        return f"{text}, inside {_qualified_name(self.inside)}" if self.inside else text


def capture(frame: FrameType | None) -> Site:
    package = inside = None
    while frame is not None:
        code = frame.f_code
        owner = owner_of(code.co_filename)
        if owner == "user":
            return Site((code, frame.f_lasti), package, inside)
        if package is None:
            if owner == "package":
                package = code, frame.f_lasti
            elif owner == "torch" and not code.co_filename.endswith(_PLUMBING):
                inside = code
        frame = frame.f_back
    return Site(None, package, inside)


def of_caller() -> Site:
    found = capture(sys._getframe(1))
    if found.user or found.package or threading.current_thread() is threading.main_thread():
        return found
    return of_main_thread()  # Autograd's threads work for the line that called backward().


def of_main_thread() -> Site:
    return capture(sys._current_frames().get(threading.main_thread().ident or 0))


def blocked_threads() -> dict[int, tuple[Place, Site]]:
    """The program's threads that seem to be waiting for a peer at this moment."""
    found = {}
    for thread, top in sys._current_frames().items():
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
        # Waiting for a turn of run_on_main is the program's own wish.
        return os.sep + "_checks" + os.sep not in file and not file.endswith("turns.py")
    if not is_top:
        return False
    if owner_of(file) == "torch" and file.endswith(_WAITS_FOR_PEERS):
        return True
    # A wait() with no Python frame above it is C++: a Work or a future.
    return ".wait(" in linecache.getline(file, frame.f_lineno or 0)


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
