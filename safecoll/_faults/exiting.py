"""What safecoll does as the process ends, once the program's handlers and threads have finished.

Any of those may still communicate, whether it was registered before safecoll was imported or after.
"""

import atexit
import functools
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable

_Step = Callable[[], object]

_before_shutdown: dict[_Step, None] = {}
_at_the_end: dict[_Step, None] = {}
_raised_in_child: BaseException | None = None


def before_shutdown(step: _Step) -> None:
    """Run it if the interpreter shuts down, which a forked child of multiprocessing leaves out."""
    _before_shutdown[step] = None


def at_the_end(step: _Step) -> None:
    """Run it after those, and in such a child too. Steps run once, in the order of their coming."""
    _at_the_end[step] = None
    if multiprocessing.parent_process():
        _follow_child(os.getpid())


def uncaught_error() -> BaseException | None:
    return _raised_in_child or getattr(sys, "last_value", None)


def is_failing() -> bool:
    """Whether the process is known to end with a status other than 0."""
    error = uncaught_error()
    if isinstance(error, SystemExit):
        return bool(error.code)
    return error is not None


class _AfterAllHandlers:
    """Python lets go of its exit handlers when it has run them all, and before it shuts down."""

    _is_exiting = False

    def __call__(self) -> None:
        self._is_exiting = True

    def __del__(self) -> None:
        if self._is_exiting:
            try:
                _run(_before_shutdown)
            finally:
                _run(_at_the_end)


def _run(steps: dict[_Step, None]) -> None:
    while steps:
        step = next(iter(steps))
        del steps[step]
        step()


@functools.cache
def _follow_child(_pid: int) -> None:
    multiprocessing.util.Finalize(None, _end_child, exitpriority=0)


def _end_child() -> None:
    """Multiprocessing calls this as the child's function ends, before it waits for any thread."""
    global _raised_in_child
    _raised_in_child = sys.exc_info()[1]
    if multiprocessing.get_start_method(allow_none=True) == "spawn":
        return  # It shuts down as any program does.
    if _lasting_threads():
        threading.Thread(target=_outlast_threads, name="safecoll-exit").start()
    else:
        _run(_at_the_end)


def _lasting_threads() -> list[threading.Thread]:
    own = threading.current_thread(), threading.main_thread()
    return [each for each in threading.enumerate() if not each.daemon and each not in own]


def _outlast_threads() -> None:
    while threads := _lasting_threads():
        threads[0].join()
    _run(_at_the_end)


atexit.register(_AfterAllHandlers())
if hasattr(os, "register_at_fork"):  # A forked child is not a rank.
    os.register_at_fork(after_in_child=_at_the_end.clear)
