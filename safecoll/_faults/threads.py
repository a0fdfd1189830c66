"""Where the program's threads are, as seen from another thread."""

from __future__ import annotations

import linecache
import re
import threading
import traceback
from types import FrameType

from safecoll._faults import site
from safecoll._faults.errors import LostRankError, MismatchError, StallError, contexts_of
from safecoll._faults.site import owner_of
from safecoll._torch import frames, groups

_HOST_WORK = re.compile(r"\b(sleep|write|write_record|fsync|flush)\(")

# The threads that have communicated.
callers: set[int] = set()


def frames_of(thread: int | None) -> list[FrameType]:
    top = site.current_frames().get(thread or threading.main_thread().ident or 0)
    if not top:
        return []
    return [frame for frame, _ in traceback.walk_stack(top)]


def is_making_a_group() -> bool:
    return any(frames.is_making_a_group(frame.f_code) for frame in frames_of(None))


def places_of_callers() -> set[tuple[int, int, int]]:
    """Where the threads that may read a call's result are, unless they sleep or write a file."""
    places = set()
    for thread, frame in site.current_frames().items():
        file = frame.f_code.co_filename
        if thread in callers or thread == threading.main_thread().ident:
            line = linecache.getline(file, frame.f_lineno or 0)
            if owner_of(file) != "python" and not _HOST_WORK.search(line):
                places.add((thread, id(frame.f_code), frame.f_lasti))
    return places


def stacks_of_callers() -> set[tuple[int, int, int]]:
    """Every instruction that the threads which communicate are at, or have come from."""
    main = threading.main_thread().ident
    return {
        (thread, id(frame.f_code), frame.f_lasti)
        for thread, top in site.current_frames().items()
        if thread in callers or thread == main
        for frame, _ in traceback.walk_stack(top)
    }


def is_due_to_a_peer(error: BaseException) -> bool:
    return isinstance(error, (LostRankError, MismatchError, StallError)) or (
        groups.is_connection_loss(error)
    )


def first_of(error: BaseException | None) -> BaseException | None:
    """The exception that began it, leaving out an exit."""
    chain = [
        each for each in contexts_of(error) if not isinstance(each, (SystemExit, GeneratorExit))
    ]
    if not chain:
        return None
    return chain[-1]
