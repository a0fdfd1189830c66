"""What the program's threads are doing, as seen from the watchdog's. A call pays nothing for it."""

from __future__ import annotations

import contextlib
import linecache
import os
import re
import sys
import threading
import traceback
from collections.abc import Collection, Iterator
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

from safecoll._core.buffers import transfer
from safecoll._core.observer import Turn
from safecoll._faults import site
from safecoll._faults.site import Place, Site, owner_of
from safecoll._faults.text import cut
from safecoll._faults.threads import callers, frames_of
from safecoll._torch import frames

# "call" is one that communicates. "wait" is a bare `wait()`, and "torch" any other work of torch's.
Kind = Literal["call", "turn", "wait", "device", "torch"]

_MAX_STACK = 24
# The parts of safecoll that wait for peers. The rest may be running the program's own code.
_SENDING = tuple(
    site.SAFECOLL + part
    for part in (
        *(
            os.path.join("_core", each)
            for each in ("communicator", "signals", "backends", "buffers")
        ),
        *(os.path.join("_nccl", each) for each in ("direct", "libnccl", "calls")),
        os.path.join("_torch", "devices"),
    )
)
# A wait() with no Python frame above it is C++: that of a Work or a future.
_BARE_WAIT = re.compile(r"(?<!\bos)\.wait\(\)")
_DEVICE_WAIT = re.compile(r"\.(item|tolist|cpu|numpy|synchronize)\(|_synchronize\(")

# By thread, while it waits for one.
turns: dict[int, Turn] = {}
# The name of the last one in which this rank has done its part, if there is one.
latest_turn: list[str] = []


class Blocked(NamedTuple):
    """A thread that seems to be waiting. It is the same wait for as long as this stays equal."""

    kind: Kind
    site: Site
    offset: int


@contextlib.contextmanager
def waiting_for(turn: Turn) -> Iterator[None]:
    try:
        turns[threading.get_ident()] = turn
        latest_turn[:] = [turn.name]
        yield
    finally:
        turns.pop(threading.get_ident(), None)


def blocked() -> dict[int, Blocked]:
    found = {}
    for thread, top in site.current_frames().items():
        kind, frame = kind_of(thread, top)
        if kind:
            where = site.capture(frame)
            if where.user or where.package or (thread in callers and kind != "call"):
                found[thread] = Blocked(kind, where, 0 if kind == "turn" else frame.f_lasti)
    return found


def kind_of(thread: int, top: FrameType) -> tuple[Kind | None, FrameType]:
    """What the thread may be waiting in, and the frame that shows it."""
    frame = top
    while owner_of(frame.f_code.co_filename) == "python":
        if frame.f_back is None:
            return None, top
        frame = frame.f_back
    if thread in turns:
        return "turn", frame
    return _kind_of(frame, frame is top), frame


def is_in_wait_tensor(top: FrameType) -> bool:
    """That is how the functional collectives wait."""
    if _is_the_timed_wait(top.f_code):
        return True
    caller = top.f_back if frames.is_calling_an_operator(top.f_code) else None
    if caller is None:
        return False
    return "wait_tensor" in linecache.getline(caller.f_code.co_filename, caller.f_lineno or 0)


def _is_the_timed_wait(code: CodeType) -> bool:
    return code.co_name == "timed_wait" and code.co_filename.startswith(site.CHECKS)


def _kind_of(frame: FrameType, is_top: bool) -> Kind | None:
    code = frame.f_code
    owner = owner_of(frame.f_code.co_filename)
    if code.co_filename.startswith(_SENDING) or (owner, code.co_name) == ("safecoll", "kernel"):
        return "call"
    if _is_the_timed_wait(code):  # It may be for any earlier call.
        return "torch"
    if not is_top or code.co_filename.startswith(site.CHECKS):
        return None
    if owner == "torch" and code.co_filename.endswith(frames.WAITS_FOR_PEERS):
        return "call"
    line = linecache.getline(code.co_filename, frame.f_lineno or 0)
    if _BARE_WAIT.search(line):
        return "wait"
    if _DEVICE_WAIT.search(line):
        return "device"
    if owner == "torch":
        return "torch"
    return None


def awaited_by(thread: int) -> tuple[Any, bool]:
    """The record of the call whose handle the thread waits for, and whether it set a timeout."""
    for frame in frames_of(thread):
        if frame.f_code.co_name == "wait" and owner_of(frame.f_code.co_filename) == "safecoll":
            names = frame.f_locals  # Never those of the user's frames, which this would keep alive.
            return getattr(names.get("self"), "ticket", None), bool(names.get("timeout"))
    return None, False


def has_others_than(waiting: Collection[int]) -> bool:
    """Whether another thread or a callback could yet communicate."""
    others = [frame for thread, frame in site.current_frames().items() if thread not in waiting]
    return transfer.has_pending_futures() or not all(map(_is_safecolls, others))


def _is_safecolls(top: FrameType) -> bool:
    owners = {owner_of(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(top)}
    return owners - {"python"} == {"safecoll"}


def stack_of(thread: int | None) -> tuple[str, ...]:
    """The innermost line comes last. None is the main thread."""
    shown = [f for f in frames_of(thread) if owner_of(f.f_code.co_filename) != "safecoll"]
    lines = [f"{f.f_code.co_filename}:{f.f_lineno} in {f.f_code.co_name}" for f in shown]
    return tuple(reversed(lines[:_MAX_STACK]))


def handled_by(thread: int | None) -> BaseException | None:
    handled: dict[int, Any] = site.of_other_threads(sys._current_exceptions)
    found = handled.get(thread or threading.main_thread().ident or 0)
    return found[1] if isinstance(found, tuple) else found  # A tuple before Python 3.12.


def describe(error: BaseException) -> str:
    """Its class, the start of its text, and the line that raised it."""
    text = traceback.format_exception_only(type(error), error)[0].strip().partition("\n")[0]
    step = error.__traceback__
    last = None
    while step:
        is_better = owner_of(step.tb_frame.f_code.co_filename) == "user" or not last
        if is_better:
            last = Site(Place(step.tb_frame.f_code, step.tb_lasti))
        step = step.tb_next
    return cut(text, 160) + (f" at {last}" if last else "")
