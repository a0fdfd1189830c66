"""The checks' life in one process: from their start until the default group is destroyed."""

from __future__ import annotations

import os
import threading
import weakref
from typing import Any

from safecoll._checks.monitor.inbox import How
from safecoll._checks.observer import GroupObserver
from safecoll._checks.running import Session
from safecoll._core import observer
from safecoll._faults import exiting
from safecoll._torch import groups

current: Session | None = None
_lock = threading.RLock()
_inherited: list[Session] = []


def observer_of(group: Any, device_type: str) -> GroupObserver | None:
    session = current
    if session is None:
        return None
    return session.observer_of(group, device_type)


def start(group: Any, is_new: bool) -> None:
    """`group` is the default one. `is_new` says that no call has been made yet."""
    with _lock:
        if current and current.group() is group:
            return
        stop("destroyed")
        if groups.is_resizable(group) or groups.backend_name(group, "cpu") == "fake":
            return  # Its ranks are not fixed processes.
        exiting.at_the_end(_stop_at_exit)
        _set_current(Session(group, is_new, observer_of, _stop_if_current))


def stop(how: How = "unchecked") -> None:
    """`how` says what becomes of this rank."""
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
    global _lock
    _lock = threading.RLock()
    if current:
        _inherited.append(current)
        _set_current(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_the_parent)
