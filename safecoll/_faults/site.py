"""Where in the user's program a call is. Capturing is cheap; the text is built only when asked."""

import functools
import inspect
import linecache
import os
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import NamedTuple

from safecoll._faults import stacks
from safecoll._faults.stacks import Stack
from safecoll._torch import frames
from safecoll._torch.owners import owner_of

_MAX_PATH = 64
_WRAPPER = inspect.CO_NESTED | inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_PROGRAM = ("user", "package")
# The ids of the helpers' code. Code is never hashed, since what Dynamo has rewritten may not be.
_helpers: set[int] = set()


def name_in_sites(*helpers: Callable[..., object]) -> None:
    """Have reports name these helpers, which make calls on the user's behalf."""
    _helpers.update(id(inspect.unwrap(helper).__code__) for helper in helpers)


class Place(NamedTuple):
    """An instruction in a function."""

    code: CodeType
    offset: int

    @property
    def line_number(self) -> int:
        spans = self.code.co_lines()
        return next((n for start, end, n in spans if start <= self.offset < end and n), 0)

    def identity(self) -> tuple[int, int]:
        return id(self.code), self.offset

    @property
    def source(self) -> str:
        """The text of its line. It is empty if the file cannot be read."""
        return linecache.getline(self.code.co_filename, self.line_number)

    @property
    def is_in_a_package(self) -> bool:
        return owner_of(self.code.co_filename) == "package"

    def __str__(self) -> str:
        file = self.code.co_filename
        line = f"{os.path.basename(file)}:{self.line_number or '?'} in {self.code.co_name}"
        if not self.is_in_a_package:
            return line
        package = file.rpartition("-packages" + os.sep)[2].partition(os.sep)[0]
        return f"{package.removesuffix('.py')} ({line})"


class Where(NamedTuple):
    """A `Site` as text, which can go to another rank."""

    line: str
    # The function of torch's, or the helper, that made the call.
    inside: str = ""

    @property
    def is_in_a_backward_pass(self) -> bool:
        return self.inside.endswith(frames.BACKWARD)

    def __str__(self) -> str:
        if self.inside:
            return f"{self.line}, inside {self.inside}"
        return self.line


class Site(NamedTuple):
    """The user's innermost line, and the library code between it and the call."""

    user: Place | None
    package: Place | None = None
    inside: CodeType | None = None
    may_be_replayed: bool = False
    # Whether a package makes the call from a module's hook, as sharded training does.
    is_in_a_hook: bool = False

    def identity(self) -> tuple[object, ...]:
        """Return a key that is cheaper to hash than code is, and valid while the site is kept."""
        user = self.user and self.user.identity()
        package = self.package and self.package.identity()
        return user, package, id(self.inside), self.may_be_replayed

    @property
    def is_the_users_own(self) -> bool:
        """Whether the user's line makes the call, and not a trainer or a wrapper such as DDP."""
        if self.package or not self.user:
            return False
        code = self.inside
        return code is None or id(code) in _helpers or frames.is_of_torch_distributed(code)

    def text(self) -> Where:
        places = [str(place) for place in (self.user, self.package) if place]
        line = ", via ".join(places) or "a background thread"
        if self.inside is None:
            return Where(line)
        return Where(line, _qualified_name(self.inside))

    def __str__(self) -> str:
        return str(self.text())


def of_stack(stack: Stack) -> Site:
    package = inside = None
    may_be_replayed = False
    is_in_a_hook = False
    for code, offset in stack:
        owner = owner_of(code.co_filename)
        if owner == "user":
            return Site(Place(code, offset), package, inside, may_be_replayed, is_in_a_hook)
        if owner == "torch":
            may_be_replayed = may_be_replayed or frames.manages_cuda_graphs(code)
            if package is not None:
                is_in_a_hook = is_in_a_hook or frames.is_calling_a_module(code)
            elif not (code.co_filename.endswith(frames.PLUMBING) or _is_a_decorators(code)):
                inside = code
        elif owner == "package" and package is None and not _is_a_decorators(code):
            package = Place(code, offset)
        elif owner == "safecoll" and package is None and id(code) in _helpers:
            inside = code
    return Site(None, package, inside, may_be_replayed, is_in_a_hook)


def _is_a_decorators(code: CodeType) -> bool:
    """Whether it is an inner function that takes any arguments."""
    return code.co_flags & _WRAPPER == _WRAPPER


def of_caller() -> Site:
    found = of_stack(stacks.of_caller())
    if found.user or found.package or found.may_be_replayed:
        return found
    return _of_waiting_backward() or found


def key_of(frame: FrameType | None) -> tuple[object, ...]:
    """Return a key that is equal only for calls with one site. It is cheaper than `of_caller`."""
    key: tuple[object, ...] = ()
    has_a_package = False
    while frame is not None:
        code = frame.f_code
        owner = owner_of(code.co_filename)
        if owner == "user":
            return key + (id(code), frame.f_lasti)  # noqa: RUF005 - it is quicker than unpacking
        if not has_a_package or owner == "torch":  # A site names only the innermost package.
            key += id(code), frame.f_lasti
            has_a_package = has_a_package or (owner == "package" and not _is_a_decorators(code))
        frame = frame.f_back
    waiting = _of_waiting_backward()
    if waiting:
        return key + waiting.identity()
    return key


def key_of_stack() -> tuple[int, ...]:
    """Return a key that is equal only for calls with one path. It is cheaper than the path."""
    key: list[int] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        key += id(frame.f_code), frame.f_lasti
        frame = frame.f_back
    return tuple(key)


def _of_waiting_backward() -> Site | None:
    """Autograd's threads work for the line that called backward(), which waits there."""
    task = frames.current_backward_pass()
    if task < 0 or threading.get_ident() == threading.main_thread().ident:
        return None
    return _of_backward_pass(task)


@functools.lru_cache(maxsize=1)
def _of_backward_pass(_task: int) -> Site:
    return of_main_thread()._replace(may_be_replayed=False)


def of_main_thread() -> Site:
    return of_stack(stacks.of_thread(None))


def path_of_caller() -> tuple[Place, ...]:
    """The program's lines that led to this call, the innermost first."""
    path = path_in(stacks.of_caller())
    if path or frames.current_backward_pass() < 0:
        return path
    return path_in(stacks.of_thread(None))


def path_in(stack: Stack) -> tuple[Place, ...]:
    path = [Place(code, at) for code, at in stack if owner_of(code.co_filename) in _PROGRAM]
    return tuple(path[:_MAX_PATH])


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
