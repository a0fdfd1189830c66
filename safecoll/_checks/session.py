"""The checks' life in one process: from their start until the default group is destroyed."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from safecoll._checks.observer import GroupObserver
from safecoll._checks.running import Session, can_be_observed
from safecoll._checks.start_up import arguments, restart
from safecoll._checks.start_up.arguments import Start
from safecoll._checks.start_up.thread import StartUpThread
from safecoll._checks.watchdog.inbox import How
from safecoll._core import observer
from safecoll._core.signals import is_interruption
from safecoll._faults import exiting
from safecoll._torch import c10d

current: Session | None = None
_start_up: StartUpThread | None = None
_starting = threading.Lock()
_lock = threading.RLock()
_inherited: list[Session] = []


def observer_of(group: Any, device_type: str) -> GroupObserver | None:
    session = current
    if session is None:
        return None
    return session.observer_of(group, device_type)


@contextlib.contextmanager
def checking_the_start(function: Callable[..., Any], args: Any, kwargs: Any) -> Iterator[None]:
    """Run the start-up check around a call of torch's that may start the default group."""
    if not _starting.acquire(blocking=False):  # Under the patch, a device mesh makes another.
        yield
        _finish_starting()
        return
    try:
        stop("destroyed")  # Torch's own function may have destroyed the last group just now.
        with arguments.following(function, args, kwargs, _hear_of):
            yield
    except BaseException as error:
        if _start_up:
            _start_up.after_failure(error)
        raise
    else:
        _finish_starting()
    finally:
        _starting.release()


def _hear_of(start: Start) -> None:
    global _start_up
    if not (_start_up or start.size < 2 or start.rank < 0):
        if start.store is None:
            restart.wait_for_the_old_server(start)
        try:
            _start_up = StartUpThread(start, _has_met)
        except Exception as error:  # If the store is at fault, torch or the checks will say so.
            if is_interruption(error):
                raise
    if _start_up and start.store is None:
        _start_up.before_connecting()
    elif _start_up:
        _start_up.after_connecting()


def _finish_starting() -> None:
    try:
        if _start_up:
            _start_up.after_success()
    except RuntimeError:
        c10d.destroy_process_group()  # A start that fails leaves no group.
        raise


def _has_met() -> bool:
    """Whether a call has finished, or there is no group any more."""
    session = current
    if session is None:
        return not c10d.is_initialized()
    return any(each.count > 1 for each in session.registry.call_logs)


def _end_the_start_up_check() -> None:
    global _start_up
    ending = _start_up
    _start_up = None
    if ending:
        ending.end()


def start(group: Any, is_new: bool) -> None:
    """Start the checks for the default group. `is_new` says that no call has been made yet."""
    with _lock:
        if current and current.group() is group:
            return
        _close("destroyed")
        if not can_be_observed(group):
            return
        exiting.at_the_end(_stop_at_exit)
        _set_current(Session(group, is_new, observer_of, _stop_if_current))


def stop(how: How = "unchecked") -> None:
    """End the checks. `how` tells the other ranks what becomes of this one."""
    _end_the_start_up_check()
    _close(how)


def _close(how: How) -> None:
    with _lock:
        session = current
        if session:
            _set_current(None)
            session.close(how)


def follow_settings() -> None:
    session = current
    if session:
        session.follow_settings()


def _stop_at_exit() -> None:
    stop("exited")


def _stop_if_current(reference: weakref.ref[Session]) -> None:
    # Whoever holds the lock is stopping or replacing the session already.
    if _lock.acquire(blocking=False):
        try:
            if current is reference():
                stop("destroyed")
        finally:
            _lock.release()


def _set_current(session: Session | None) -> None:
    global current
    current = session
    observer.install(session)


def _leave_to_the_parent() -> None:
    """A forked child is not a rank. It keeps the session's objects so as not to close them."""
    global _lock, _start_up, _starting
    _lock = threading.RLock()
    _starting = threading.Lock()
    _start_up = None
    if current:
        _inherited.append(current)
        _set_current(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_the_parent)
