"""The checks' life in one process: from `watch()` until the default group is destroyed."""

from __future__ import annotations

import atexit
import collections
import functools
import multiprocessing.util
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from safecoll import _compat, _config
from safecoll._checks import intercept
from safecoll._checks.board import Board
from safecoll._checks.channel import Channel, JobStore, Warnings
from safecoll._checks.ledger import Ledger
from safecoll._checks.watchdog import STORE_SECONDS, Watchdog
from safecoll._config import settings

_TICK_SECONDS = 0.2
_BUSY_TICK_SECONDS = 0.05
_CLOSING_SECONDS = 5.0

current: Session | None = None
# Called when `current` changes.
listeners: list[Callable[[], None]] = []
_lock = threading.RLock()
_inherited: list[Session] = []


def join(store: Any, rank: int) -> tuple[str, int]:
    """The id that this rank shares with its peers, and the number of its first inquiry.

    A store can outlive a group, across a re-init or a restart, so it holds numbered rounds. A
    rank joins the latest, or opens the next if it has been in that one. Nothing here waits.
    """
    round_number = int(store.compare_set("safecoll/round", "", "0"))
    while store.add(f"safecoll/round/{round_number}/{rank}", 1) > 1:
        store.compare_set("safecoll/round", str(round_number), str(round_number + 1))
        round_number += 1
    job = store.compare_set(f"safecoll/round/{round_number}/id", "", secrets.token_hex(8)).decode()
    if not job.isalnum():
        raise ValueError(f"{job!r} is not a job id")
    shared = JobStore(lambda: _compat.bare_store(store), job, Warnings())
    shared.put(f"joined/{rank}", b"1")
    inquiry = 0
    while shared.get(f"inquiry/{inquiry}/verdict"):
        inquiry += 1
    return job, inquiry


class Session:
    def __init__(self, group: Any) -> None:
        rank, size, self._warnings = group.rank(), group.size(), Warnings()
        self.group = weakref.ref(group)
        board = Board(rank)
        store = _compat.default_store()
        job, first_inquiry = join(store, rank)
        try:
            board.share(settings.shm_dir, job)
        except (OSError, ValueError) as error:
            message = (
                f"shared memory in {settings.shm_dir} cannot be used, so a mismatch is found only "
                "after its data has moved. Set SAFECOLL_SHM_DIR, or SAFECOLL_CHECKS=strict."
            )
            self._warnings.once("shm", message, error)
        job_store = JobStore(_compat.store_connector(store), job, self._warnings)
        self.watchdog = Watchdog(rank, size, Channel(size, board, job_store, self._warnings))
        self.watchdog.number = first_inquiry
        self._by_group: dict[tuple[int, str], Ledger | None] = {}
        self._by_backend: dict[tuple[int, str], Ledger] = {}
        self._uses: collections.Counter[str] = collections.Counter()
        self._ledger_lock = threading.Lock()
        self._deadline: float | None = None
        self._thread = threading.Thread(target=self._run, name="safecoll-watchdog", daemon=True)
        self._uninstall = intercept.install(ledger_of)
        self._finalizer = weakref.finalize(group, _stop_if_current, weakref.ref(self))
        self._finalizer.atexit = False
        self._thread.start()

    def ledger_of(self, group: Any, device_type: str) -> Ledger | None:
        try:
            return self._by_group[id(group), device_type]
        except KeyError:
            with self._ledger_lock:
                return self._open_ledger(group, device_type)

    def _open_ledger(self, group: Any, device_type: str) -> Ledger | None:
        ranks = _compat.group_ranks(group)
        if ranks is None:  # Not registered, or not yet: its members are unknown.
            return None
        ledger, backend = None, _compat.backend_name(group, device_type)
        is_real = device_type in _compat.device_types(group) and backend != "fake"
        if is_real and not _compat.is_resizable(group):
            # Each backend of a group has its own order of calls.
            ledger = self._by_backend.get((id(group), backend))
            if ledger is None:
                members = sorted(ranks, key=ranks.__getitem__)
                ledger = self._new_ledger(group, device_type, backend, members)
        self._by_group[id(group), device_type] = ledger
        weakref.finalize(group, _forget, weakref.ref(self), id(group)).atexit = False
        return ledger

    def _new_ledger(self, group: Any, device_type: str, backend: str, members: list[int]) -> Ledger:
        # A destroyed group's name can be used again.
        identity = f"{group.group_name}/{backend}/{members}"
        self._uses[identity] += 1
        channel = self.watchdog.channel
        ledger = self._by_backend[id(group), backend] = Ledger(
            f"{identity}/{self._uses[identity]}",
            "the default group" if group is self.group() else _compat.group_title(group),
            members,
            channel.board,
            channel.store,
            self.watchdog,
            functools.partial(_abort, weakref.ref(group), device_type),
        )
        self.note_nccl_setting()
        self.watchdog.adopt(ledger)
        return ledger

    def note_nccl_setting(self) -> None:
        for (_, backend), ledger in list(self._by_backend.items()):
            ledger.note_nccl_setting("nccl" in backend and settings.nccl == "direct")

    def forget(self, group_id: int) -> None:
        for key in [key for key in list(self._by_group) if key[0] == group_id]:
            self._by_group.pop(key, None)
        for key in [key for key in list(self._by_backend) if key[0] == group_id]:
            if ledger := self._by_backend.pop(key, None):
                self.watchdog.retire(ledger)

    def close(self, *, is_store_up: bool) -> None:
        self._finalizer.detach()
        self._uninstall()
        if not is_store_up:
            self.watchdog.channel.store.close()
        self._deadline = time.monotonic() + _CLOSING_SECONDS
        self.watchdog.wake.set()
        if threading.current_thread() is not self._thread:
            self._thread.join(_CLOSING_SECONDS + 1)
        self.watchdog.channel.store.close()
        self.watchdog.channel.board.close()

    def _run(self) -> None:
        watchdog = self.watchdog
        while self._deadline is None:
            self._step()
            watchdog.wake.wait(_BUSY_TICK_SECONDS if watchdog.is_busy else _TICK_SECONDS)
            watchdog.wake.clear()
            if self.group() is not _compat.c10d.GroupMember.WORLD:  # Destroyed by torch's function.
                _stop_if_current(weakref.ref(self))

        # Compare the last calls, and see through any inquiry that a peer is waiting on.
        self._warnings.mute("store")  # The rank that serves it may have finished first.
        self._step(at_once=True)
        while watchdog.is_busy and time.monotonic() < self._deadline:
            time.sleep(_BUSY_TICK_SECONDS)
            self._step()
        watchdog.has_stopped = True
        refusal = watchdog.stalls.refusal(watchdog.ledgers)
        watchdog.channel.put(f"left/{watchdog.rank}", {"refusal": refusal})
        if watchdog.concluded_at is not None:
            # When this rank ends, the store may go and the launcher ends the others. Let them read.
            linger = STORE_SECONDS if watchdog.channel.spans_hosts else _TICK_SECONDS
            time.sleep(max(watchdog.concluded_at + linger - time.monotonic(), 0))

    def _step(self, at_once: bool = False) -> None:
        try:
            self.watchdog.step(time.monotonic(), at_once=at_once)
        except Exception as error:
            message = "the watchdog could not use what a peer published, and carries on."
            self._warnings.once("watchdog", message, repr(error))


def _abort(reference: weakref.ref[Any], device_type: str) -> None:
    if (group := reference()) is not None:
        _compat.abort_backend(group, device_type)


def _forget(reference: weakref.ref[Session], group_id: int) -> None:
    if session := reference():
        session.forget(group_id)


def ledger_of(group: Any, device_type: str) -> Ledger | None:
    session = current
    return session.ledger_of(group, device_type) if session else None


def note_refusal(error: BaseException) -> None:
    if session := current:
        session.watchdog.stalls.note_refusal(error, session.watchdog.ledgers)


def watch() -> None:
    """Start the checks for a process group that someone else initialised.

    Every rank must call it at the same point in its sequence of collectives. It does nothing if
    the checks are already running, or are configured "off".
    """
    group = _compat.default_group()
    with _lock:
        if settings.checks == "off" or (current and current.group() is group):
            return
        stop(is_store_up=False)
        if _compat.is_resizable(group) or _compat.backend_name(group, "cpu") == "fake":
            return  # Its ranks are not fixed processes.
        try:
            session = Session(group)
        except Exception as error:
            Warnings().once("start", "the checks could not start, and are off.", error)
            return
        _set_current(session)
        # multiprocessing ends its children without running atexit handlers.
        multiprocessing.util.Finalize(None, stop, exitpriority=0)


def stop(*, is_store_up: bool = True) -> None:
    with _lock:
        if session := current:
            _set_current(None)
            session.close(is_store_up=is_store_up)


def _stop_if_current(reference: weakref.ref[Session]) -> None:
    # Whoever holds the lock is stopping or replacing the session already.
    if _lock.acquire(blocking=False):
        try:
            if current is reference():
                stop(is_store_up=False)
        finally:
            _lock.release()


def _set_current(session: Session | None) -> None:
    global current
    current = session
    for listener in listeners:
        listener()


def _leave_to_the_parent() -> None:
    """A forked child is not a rank. It keeps the session's objects so as not to close them."""
    global _lock
    _lock = threading.RLock()
    if current:
        _inherited.append(current)
        _set_current(None)


def _apply_settings() -> None:
    if settings.checks == "off":
        stop()
    elif session := current:
        session.note_nccl_setting()


_config.listeners.append(_apply_settings)
atexit.register(stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_the_parent)
