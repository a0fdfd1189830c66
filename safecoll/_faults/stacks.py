"""Reads the stacks of other threads, safely and as plain data."""

import gc
import itertools
import operator
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, TypeAlias

# Without the GIL, nothing keeps a thread from freeing a frame while another one reads it.
CAN_BE_READ = not sysconfig.get_config_var("Py_GIL_DISABLED")

# The code of each frame and the offset of its current instruction, the innermost frame first.
Stack: TypeAlias = tuple[tuple[CodeType, int], ...]

_call = operator.methodcaller("__call__")


def of_other_threads() -> dict[int, Stack]:
    """The stack of every other thread, by the thread's id.

    On Python 3.11, asking for a frame's caller may create a frame object and so run the garbage
    collector. A finaliser can then hand the GIL to the thread that is being read, which pops that
    frame, and the process crashes. So all frames are found and copied in one uninterrupted step.
    """
    if not CAN_BE_READ:
        return {}
    tops: dict[int, FrameType] = {}
    frames: list[FrameType] = []
    copies: list[tuple[CodeType, int, FrameType | None]] = []
    # The list of frames grows while this reads it, until every stack has been followed to its end.
    callers = filter(None, map(operator.attrgetter("f_back"), frames))
    try:
        _run_uninterrupted(
            map(tops.update, map(_call, [sys._current_frames])),
            map(frames.extend, [tops.values(), callers]),
            map(copies.append, map(operator.attrgetter("f_code", "f_lasti", "f_back"), frames)),
        )
        del tops[threading.get_ident()]
        by_frame = dict(zip(frames, copies, strict=True))
        return {thread: tuple(_follow(top, by_frame)) for thread, top in tops.items()}
    finally:
        # This function's own frame is among them, and the cycle would keep them all alive.
        tops.clear()
        frames.clear()
        copies.clear()
        by_frame = {}


def _follow(
    frame: FrameType | None, copies: dict[FrameType, tuple[CodeType, int, FrameType | None]]
) -> Iterator[tuple[CodeType, int]]:
    while frame is not None:
        code, offset, frame = copies[frame]
        yield code, offset


def of_thread(thread: int | None) -> Stack:
    """The stack of one thread, which may be the caller's. None stands for the main thread."""
    thread = thread or threading.main_thread().ident or 0
    if thread == threading.get_ident():
        return of_caller()
    return of_other_threads().get(thread, ())


def of_caller() -> Stack:
    stack = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        stack.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return tuple(stack)


def exception_of_the_main_thread() -> BaseException | None:
    """The exception that the main thread is handling, as it is in an `except` or a `finally`."""
    if threading.current_thread() is threading.main_thread():
        return sys.exc_info()[1]
    handled: dict[int | None, Any] = {}
    if CAN_BE_READ:
        _run_uninterrupted(map(handled.update, map(_call, [sys._current_exceptions])))
    found = handled.get(threading.main_thread().ident)
    return found[1] if isinstance(found, tuple) else found  # It is a tuple before Python 3.12.


def _run_uninterrupted(*steps: Iterable[object]) -> None:
    """Exhaust iterators that run only C code, with the garbage collector off meanwhile.

    No Python code runs from start to end, so no other thread runs or sees the collector's switch.
    """
    results: list[object] = []
    switch_off = map(_call, [gc.isenabled, gc.disable])
    switch_on_if_it_was = map(_call, itertools.compress([gc.enable], results))
    try:
        results.extend(itertools.chain(switch_off, *steps, switch_on_if_it_was))
    except BaseException:  # An audit hook may refuse.
        if results and results[0]:
            gc.enable()
        raise
