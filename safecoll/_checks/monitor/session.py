"""The checks' life in one process: from `watch()` until the default group is destroyed."""

from __future__ import annotations

import os
import threading
import weakref
from typing import TYPE_CHECKING, Any

from safecoll import _exit
from safecoll._config import STRICT_LEVELS, settings
from safecoll._errors import Warnings, is_interruption
from safecoll._torch import c10d, groups, nccl

if TYPE_CHECKING:
    from safecoll._checks.monitor.farewell import How
    from safecoll._checks.monitor.running import Session
    from safecoll._checks.record.ledger import Ledger

current: Session | None = None
_lock = threading.RLock()
_inherited: list[Session] = []


def ledger_of(group: Any, device_type: str) -> Ledger | None:
    session = current
    return session.ledger_of(group, device_type) if session else None


def is_ahead_of_a_peer(barrier: Ledger | None, may_wait: bool) -> bool:
    session = current
    if not (session and barrier):
        return False
    return session.watchdog.gatekeeper.is_ahead_of_a_peer(barrier, may_wait)


def note_refusal(error: BaseException) -> None:
    if session := current:
        session.watchdog.testimony.note_refusal(error)


def watch() -> None:
    """Start the checks for a process group that someone else initialised.

    Every rank must call it at the same point in its sequence of collectives. It does nothing if
    the checks are already running, or are configured "off".

    Raises:
        RuntimeError: if they cannot start, and `checks` is "strict" or "debug". Otherwise it warns.
        ValueError: if there is no process group.

    Example:
        >>> dist.watch()
    """
    start(is_new=False)


def start(*, is_new: bool) -> None:
    group = groups.default_group()
    with _lock:
        if settings.checks == "off" or (current and current.group() is group):
            return
        stop("destroyed")
        if groups.is_resizable(group) or groups.backend_name(group, "cpu") == "fake":
            return  # Its ranks are not fixed processes.
        from safecoll._checks.monitor.running import Session

        _exit.at_the_end(_stop_at_exit)
        nccl.follow_early_extensions()
        try:
            _set_current(Session(group, is_new, ledger_of, _stop_if_current))
        except Exception as error:
            if is_interruption(error):
                raise
            if settings.checks in STRICT_LEVELS:
                raise RuntimeError(
                    f"safecoll: the checks could not start ({error}), and checks is "
                    f'"{settings.checks}". Repair the job\'s store, or set checks to "on" to run '
                    "without them."
                ) from error
            Warnings().once("start", "the checks could not start, and are off.", error)


def stop(how: How = "unchecked") -> None:
    """`how` says what becomes of this rank."""
    with _lock:
        if session := current:
            _set_current(None)
            session.close(how)


def check_last_calls(group: Any) -> None:
    """Before the group is destroyed. With the default group, the checks end."""
    if group is None or group is c10d.GroupMember.WORLD:
        stop("destroyed")
    elif session := current:
        session.check_last_calls(group)


def apply_settings() -> None:
    if settings.checks == "off":
        stop()
    elif session := current:
        session.follow_settings()
    settings.revision = object()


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
    settings.revision = object()


def _leave_to_the_parent() -> None:
    """A forked child is not a rank. It keeps the session's objects so as not to close them."""
    global _lock
    _lock = threading.RLock()
    if current:
        _inherited.append(current)
        _set_current(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_the_parent)
