"""Where in the user's program a call is. Capturing is cheap; the text is built only when asked."""

from __future__ import annotations

import functools
import gc
import inspect
import itertools
import operator
import os
import sys
import sysconfig
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from safecoll._torch import frames

Owner = Literal["safecoll", "torch", "python", "package", "user"]

_T = TypeVar("_T")

CHECKS = os.path.dirname(os.path.dirname(__file__)) + os.sep
SAFECOLL = os.path.dirname(os.path.dirname(CHECKS)) + os.sep
_PYTHON = sysconfig.get_path("stdlib") + os.sep
_PACKAGES = tuple(os.sep + name + os.sep for name in ("site-packages", "dist-packages"))
_MAX_SHAPES, _MAX_STACKS = 4, 256
_MAX_PATH = 12
_PROGRAM = ("user", "package")
# The ids of the helpers' code. Code is never hashed, since what Dynamo has rewritten may not be.
_helpers: set[int] = set()


@functools.lru_cache(maxsize=4096)
def owner_of(file: str) -> Owner:
    if file.startswith(SAFECOLL):
        return "safecoll"
    if file.startswith(frames.FOLDER):
        return "torch"
    if any(folder in file for folder in _PACKAGES):
        return "package"
    is_python = file.startswith(("<frozen", _PYTHON)) or frames.is_generated(file)
    return "python" if is_python else "user"


def name_in_sites(*helpers: Callable[..., object]) -> None:
    """They make calls on the user's behalf."""
    _helpers.update(id(inspect.unwrap(helper).__code__) for helper in helpers)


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
        elif owner == "safecoll" and package is None and id(code) in _helpers:
            inside = code
        frame = frame.f_back
    return Site(None, package, inside, may_be_replayed)


def of_caller() -> Site:
    found = capture(sys._getframe(1))
    is_known = found.user or found.package or found.may_be_replayed
    if is_known or threading.get_ident() == threading.main_thread().ident:
        return found
    task = frames.current_backward_pass()
    return _of_backward_pass(task)[0] if task >= 0 else found


@functools.lru_cache(maxsize=1)
def _of_backward_pass(_: int) -> tuple[Site, tuple[object, ...]]:
    """Autograd's threads work for the line that called backward(), which waits there."""
    found = of_main_thread()._replace(may_be_replayed=False)
    return found, found.identity()


class Stacks(Generic[_T]):
    """What was made for stacks that were seen before.

    Walking a stack costs 0.3 µs a frame, so only the few frames that tell sites apart are compared.
    """

    def __init__(self) -> None:
        # The depths of those frames, whether the stacks are of autograd's threads, and by their
        # places a value and the code to keep alive.
        self._shapes: list[tuple[list[int], bool, dict[tuple[Any, ...], tuple[_T, object]]]] = []

    def find(self) -> _T | None:
        for depths, is_autograds, known in self._shapes:
            places: tuple[Any, ...] = ()
            try:
                for depth in depths:
                    frame = sys._getframe(depth)
                    places += id(frame.f_code), frame.f_lasti
            except ValueError:  # This stack is not as deep.
                continue
            if is_autograds:
                if frame.f_back or (task := frames.current_backward_pass()) < 0:
                    continue
                places += _of_backward_pass(task)[1]
            if found := known.get(places):
                return found[0]
        return None

    def keep(self, value: _T, where: Site, caller: FrameType, same: int | None) -> None:
        """`caller` is the frame that calls `find`, and has compared the one `same` above it."""
        if not (where.user or where.package):
            return
        own = capture(caller)
        is_autograds = not (own.user or own.package)
        stack = stack_from(caller)
        stack = stack[: stack.index(own.user) + 1] if own.user else stack
        # The first frame that is not plumbing tells a compiled call from an eager one.
        first = next((place for place in stack if not _is_plumbing(place[0].co_filename)), None)
        inside = [place for place in stack if place[0] is own.inside][-1:]
        telling = {stack.index(place) for place in (first, *inside, own.package) if place}
        indices = sorted(telling - {same} | {len(stack) - 1})
        shape = [index + 1 for index in indices], is_autograds
        known = next((each[2] for each in self._shapes if each[:2] == shape), None)
        if known is None:
            self._shapes = [*self._shapes[1 - _MAX_SHAPES :], (*shape, known := {})]
        if len(known) < _MAX_STACKS:
            places = tuple(n for i in indices for n in (id(stack[i][0]), stack[i][1]))
            known[places + (where.identity() if is_autograds else ())] = value, stack


def _is_plumbing(file: str) -> bool:
    owner = owner_of(file)
    return owner == "safecoll" or (owner == "torch" and file.endswith(frames.PLUMBING))


def of_main_thread() -> Site:
    return capture(current_frames().get(threading.main_thread().ident or 0, sys._getframe(1)))


def current_frames() -> dict[int, FrameType]:
    return of_other_threads(sys._current_frames)


def of_other_threads(read: Callable[[], dict[int, _T]]) -> dict[int, _T]:
    """Python 3.11 can deadlock if the collector runs inside `sys._current_frames()` or its like.

    C code makes all four calls, so that no other thread sees or changes the collector's switch.
    """
    results: list[Any] = []
    restore = itertools.compress([gc.enable], results)
    steps = itertools.chain([gc.isenabled, gc.disable, read], restore)
    results.extend(map(operator.methodcaller("__call__"), steps))
    found: dict[int, _T] = results.pop(2)
    # This thread's frame would keep its callers' variables in a cycle.
    found.pop(threading.get_ident(), None)
    return found


def path_of_caller() -> tuple[Place, ...]:
    """The program's lines that led to this call, the innermost first."""
    for top in (sys._getframe(1), None):
        top = top or current_frames().get(threading.main_thread().ident or 0)
        path = [each for each in stack_from(top) if owner_of(each[0].co_filename) in _PROGRAM]
        if path or frames.current_backward_pass() < 0:
            break
    return tuple(path[:_MAX_PATH])


def stack_from(frame: FrameType | None) -> list[Place]:
    """Not `traceback.walk_stack`, which works out each line's number."""
    stack = []
    while frame is not None:
        stack.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return stack


def line_number(place: Place) -> int:
    code, offset = place
    return next((n for start, end, n in code.co_lines() if start <= offset < end and n), 0)


def _line(place: Place) -> str:
    file = os.path.basename(place[0].co_filename)
    return f"{file}:{line_number(place) or '?'} in {place[0].co_name}"


def _qualified_name(code: CodeType) -> str:
    name = getattr(code, "co_qualname", None)
    return str(name or _name_in_its_class(code.co_filename, code.co_name, code.co_firstlineno))


@functools.lru_cache(maxsize=256)
def _name_in_its_class(file: str, name: str, line: int) -> str:
    """Python 3.10 keeps the class's name only on the function."""
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", {})
        if names.get("__file__") == file:
            values = list(names.values())  # The program's thread may be adding to them.
            for owner in [value for value in values if issubclass(type(value), type)]:
                code = getattr(vars(owner).get(name), "__code__", None)
                if code and code.co_firstlineno == line:
                    return f"{owner.__name__}.{name}"
    return name
