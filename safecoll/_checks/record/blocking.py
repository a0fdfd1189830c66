"""What the program's threads are doing, as seen from the watchdog's. A call pays nothing for it."""

from __future__ import annotations

import contextlib
import dis
import threading
import traceback
from collections.abc import Collection, Iterator
from datetime import timedelta
from typing import Any, Literal, NamedTuple

from safecoll._core.buffers import work
from safecoll._core.observer import Turn
from safecoll._faults import site, stacks
from safecoll._faults.errors import contexts_of
from safecoll._faults.site import Place, Site
from safecoll._faults.stacks import Stack
from safecoll._faults.text import cut
from safecoll._torch import frames, owners
from safecoll._torch.owners import owner_of

# The threads that have communicated.
callers: set[int] = set()

# "call" is one that communicates. "wait" is a bare `wait()`, and "torch" any other work of torch's.
Kind = Literal["call", "turn", "wait", "device", "torch"]

_MAX_STACK = 24
# With no Python frame above them, these are torch's C++.
_DEVICE_WAITS = {"item", "tolist", "cpu", "numpy", "synchronize", "_cuda_synchronize"}
_LOADING_A_METHOD = {"LOAD_METHOD", "LOAD_ATTR", "LOAD_SUPER_ATTR"}
_BEFORE_A_CALL = {"PRECALL", "PUSH_NULL", "EXTENDED_ARG", "NOP"}

# By thread, while it waits for one.
turns: dict[int, TurnWait] = {}
# The name of the last one in which this rank has done its part, if there is one.
latest_turn: list[str] = []


class Blocked(NamedTuple):
    """A thread that seems to be waiting. It is the same wait for as long as this stays equal."""

    kind: Kind
    site: Site
    offset: int


class TurnWait(NamedTuple):
    """A thread's wait for other ranks' turn, as in `run_on_main`."""

    turn: Turn
    site: Site


@contextlib.contextmanager
def waiting_for(turn: Turn) -> Iterator[None]:
    try:
        turns[threading.get_ident()] = TurnWait(turn, site.of_caller())
        latest_turn[:] = [turn.name]
        yield
    finally:
        turns.pop(threading.get_ident(), None)


def in_turns() -> dict[int, Blocked]:
    """The threads that wait for other ranks' turn. They say so, and no stack is read."""
    return {thread: Blocked("turn", each.site, 0) for thread, each in turns.copy().items()}


def blocked() -> dict[int, Blocked]:
    """The threads whose stacks show a wait."""
    found = {}
    for thread, stack in stacks.of_other_threads().items():
        kind, rest = kind_of(thread, stack)
        if kind and kind != "turn":
            where = site.of_stack(rest)
            if where.user or where.package or (thread in callers and kind != "call"):
                found[thread] = Blocked(kind, where, Place(*rest[0]).offset)
    return found


def kind_of(thread: int, stack: Stack) -> tuple[Kind | None, Stack]:
    """What the thread may be waiting in, and its stack from the frame that shows it."""
    if thread in turns:
        return "turn", stack
    for depth, (code, offset) in enumerate(stack):
        if owner_of(code.co_filename) != "python":
            return _kind_of(Place(code, offset), is_top=not depth), stack[depth:]
    return None, stack


def _kind_of(place: Place, is_top: bool) -> Kind | None:
    code = place.code
    if owners.is_marked_as_waiting(code):
        return "call"
    if not is_top:
        return None
    if frames.is_torchs_wait_for_peers(code):
        return "call"
    owner, method = _method_called_at(place)
    if method == "wait" and owner != "os":
        return "wait"
    if method in _DEVICE_WAITS:
        return "device"
    if frames.is_torchs_work(code):
        return "torch"
    return None


def _method_called_at(place: Place) -> tuple[object, object]:
    """The names `loss` and `item` while the instruction is the call in `loss.item()`.

    It is read from the bytecode, because a line may make other calls too, or have no source.
    """
    so_far = [each for each in dis.get_instructions(place.code) if each.offset <= place.offset]
    earlier = [each for each in so_far[:-1] if each.opname not in _BEFORE_A_CALL]
    has_no_arguments = earlier and "CALL" in so_far[-1].opname and so_far[-1].arg == 0
    if has_no_arguments and earlier[-1].opname in _LOADING_A_METHOD:
        return earlier[-2].argval, earlier[-1].argval
    return None, None


class WorkWait(NamedTuple):
    """A thread's wait for one of safecoll's works."""

    call: Any
    timeout: timedelta
    since: float


def work_waits() -> dict[int, WorkWait]:
    """Return each thread's wait for one of safecoll's works, by the id of the thread."""
    return {thread: WorkWait(*wait) for thread, wait in work.waits.copy().items()}


def has_others_than(waiting: Collection[int]) -> bool:
    """Whether another thread or a callback could yet communicate."""
    if work.unfinished_futures or not stacks.CAN_BE_READ:
        return True
    others = [each for thread, each in stacks.of_other_threads().items() if thread not in waiting]
    return not all(map(_is_safecolls, others))


def _is_safecolls(stack: Stack) -> bool:
    return {owner_of(code.co_filename) for code, _ in stack} - {"python"} == {"safecoll"}


def lines_of(stack: Stack) -> tuple[str, ...]:
    """The stack as a report shows it, with the innermost line last."""
    shown = [Place(code, at) for code, at in stack if owner_of(code.co_filename) != "safecoll"]
    return tuple(
        f"{each.code.co_filename}:{each.line_number} in {each.code.co_name}"
        for each in reversed(shown[:_MAX_STACK])
    )


def describe(error: BaseException) -> str:
    """Return the exception's class, the start of its text, and the line that raised it."""
    text = traceback.format_exception_only(type(error), error)[0].strip().partition("\n")[0]
    step = error.__traceback__
    last = None
    while step:
        is_better = owner_of(step.tb_frame.f_code.co_filename) == "user" or not last
        if is_better:
            last = Site(Place(step.tb_frame.f_code, step.tb_lasti))
        step = step.tb_next
    return cut(text, 160) + (f" at {last}" if last else "")


def _stacks_of_callers() -> dict[int, stacks.Stack]:
    wanted = {*callers, threading.main_thread().ident}
    return {thread: each for thread, each in stacks.of_other_threads().items() if thread in wanted}


def stacks_of_callers() -> set[tuple[int, int, int]]:
    """Every instruction that the threads which communicate are at, or have come from."""
    return {
        (thread, id(code), offset)
        for thread, stack in _stacks_of_callers().items()
        for code, offset in stack
    }


def first_of(error: BaseException | None) -> BaseException | None:
    """The exception that began it, leaving out an exit and those that safecoll handled itself."""
    chain = [
        each
        for each in contexts_of(error)
        if not (isinstance(each, (SystemExit, GeneratorExit)) or _is_internal(each))
    ]
    if not chain:
        return None
    return chain[-1]


def _is_internal(error: BaseException) -> bool:
    """Whether safecoll both raised and caught it, as it does the `KeyError` of a cache."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    return set(map(owner_of, files)) - {"python"} == {"safecoll"}
