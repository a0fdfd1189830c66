"""How a call stays whole when a signal handler raises in the middle of it.

Python may run a handler after any call that it makes, and so between a backend's accepting a
collective and our storing its work. Such a call would be on the wire without our knowing: its
results would never be copied back, and an observer would take it for unsent. Hence three rules:

1. A transport launches with `keep_result`, in which C code both makes the call and stores what it
   returns. Whatever is raised afterwards, the list of works shows what was sent.
2. If that list is empty, the call was not sent, and `Communicator.send` has the observer forget it.
3. If it is not, and `is_interruption` says that a handler raised, `Communicator.send` finishes the
   call and copies back before it raises the handler's error. Torch does the same, because its C++
   runs no handler.
"""

from __future__ import annotations

import inspect
import itertools
import signal
import traceback
from collections.abc import Callable, Sequence
from itertools import starmap
from types import FrameType
from typing import Any

from safecoll._torch.owners import LIBRARY_FOLDERS, waits_for_peers


@waits_for_peers
def keep_result(results: list[Any], function: Callable[..., Any], arguments: Sequence[Any]) -> None:
    """Append `function(*arguments)` to `results`, with no chance for a handler in between."""
    results.extend(starmap(function, (arguments,)))


def is_interruption(error: BaseException) -> bool:
    """Whether a signal handler raised it, and not the backend, store or hook that was called."""
    if not isinstance(error, Exception):
        return True
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(_is_a_handlers(frame, caller) for caller, frame in itertools.pairwise(frames))


def _is_a_handlers(frame: FrameType, caller: FrameType) -> bool:
    """A handler is given the frame that it interrupts. It may have deleted it, or its own entry."""
    if frame.f_code.co_filename.startswith(LIBRARY_FOLDERS):
        return False
    _, starred, _, variables = inspect.getargvalues(frame)
    given = [*variables.values(), *variables.get(starred or "", ())]
    if any(value is caller for value in given):
        return True
    handlers = map(signal.getsignal, signal.valid_signals())
    return any(getattr(handler, "__code__", None) is frame.f_code for handler in handlers)


class Postponed(BaseException):
    """A signal handler raised `error` while an observer held a call back.

    In torch the call would have been sent by then, so it is finished before that is raised.
    """

    def __init__(self, error: BaseException) -> None:
        super().__init__()
        self.error = error
