"""Where the program's threads are, as seen from another thread."""

from __future__ import annotations

import threading
import traceback

from safecoll._faults import stacks
from safecoll._faults.errors import LostRankError, MismatchError, StallError, contexts_of
from safecoll._faults.site import owner_of
from safecoll._torch import frames, groups

# The threads that have communicated.
callers: set[int] = set()


def is_making_a_group() -> bool:
    return any(frames.is_making_a_group(code) for code, _ in stacks.of_thread(None))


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


def is_due_to_a_peer(error: BaseException) -> bool:
    is_reported = isinstance(error, (LostRankError, MismatchError, StallError))
    return is_reported or groups.is_connection_loss(error)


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
