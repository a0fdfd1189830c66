"""The work of a Gloo send or receive.

Gloo's own can be waited on only once, never reports completion, has no future, and loses its
message if dropped. Its one usable operation is a blocking `wait()`, so this work makes that call
exactly once: in the caller's thread when it can, and otherwise in the background.
"""

from __future__ import annotations

import _thread
import collections
import concurrent.futures
import contextlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from datetime import timedelta
from threading import get_ident
from typing import Any

import torch
from typing_extensions import override

from safecoll._core.buffers.staging import Stage
from safecoll._core.buffers.work import (
    EXIT_GRACE_SECONDS,
    Future,
    SafeWork,
    unfinished_futures,
    waits,
)
from safecoll._core.signals import is_interruption
from safecoll._faults import exiting
from safecoll._faults.errors import DistBackendError
from safecoll._torch.groups import NO_TIMEOUT
from safecoll._torch.owners import waits_for_peers

# A Gloo wait that times out closes the group's connections, so background waits must not.
_FOREVER = timedelta(days=3650)
_USUAL_THREADS = 16
_MAX_ROUTES = 256
_STARVED_SECONDS = 0.5


class _Message:
    """One send or receive. Its caller's thread or a background one waits for it, never both."""

    # Empty until it has ended, and then None or its error.
    ending: tuple[BaseException | None, ...] = ()
    _outcome: concurrent.futures.Future[None] | None = None
    # Whoever clears it makes the one wait. Python runs no other thread or signal handler between a
    # test and an assignment.
    is_unclaimed = True

    def __init__(self, work: Any, stage: Stage, is_send: bool, route: object) -> None:
        """Messages with one `route` end in order."""
        self.work = work
        self.stage = stage
        self.is_send = is_send
        self.route = route

    @property
    def outcome(self) -> concurrent.futures.Future[None]:
        """A future for other threads to wait on. Most messages end without needing one."""
        new: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._outcome = found = self._outcome or new  # No other thread runs within this line.
        self._tell()
        return found

    @waits_for_peers
    def complete(self, timeout: timedelta = NO_TIMEOUT, has_claimed: bool = False) -> None:
        if not (self.is_unclaimed or has_claimed):
            return
        self.is_unclaimed = False
        try:
            self.work.wait(timeout) if timeout else self.work.wait()
            self.stage.copy_back()
            self.ending = (None,)
        except BaseException as error:
            if not is_interruption(error):
                self.ending = (error,)
                return
            if not self.work.is_completed():  # The signal came before the wait, not during it.
                self.complete(timeout, has_claimed=True)
            elif not self.ending:
                self.stage.copy_back()
                self.ending = (None,)
            raise
        finally:
            if self._outcome:
                self._tell()

    @waits_for_peers
    def wait_for_its_thread(self, limit: timedelta) -> None:
        if not concurrent.futures.wait([self.outcome], limit.total_seconds()).done:
            operation = "send" if self.is_send else "recv"
            waited = limit // timedelta(milliseconds=1)
            raise DistBackendError(f"Timed out waiting {waited}ms for {operation} operation")

    def _tell(self) -> None:
        if self.ending:
            outcome = self._outcome
            if outcome and not outcome.done():
                with contextlib.suppress(concurrent.futures.InvalidStateError):
                    error = self.ending[0]
                    outcome.set_exception(error) if error else outcome.set_result(None)


class _Background:
    """Waits for messages that no caller is waiting for. Each wait takes a thread.

    So only a few are waited for at once. Another gets its thread when one of those ends, when its
    data begins to arrive, or, as equal bytes show no arrival, when it has been queued for long.
    The threads come from `_thread`, which unlike `threading` is safe to use in a finaliser.
    """

    def __init__(self) -> None:
        self._open: set[_Message] = set()
        self._queued: dict[_Message, None] = {}
        self._adopted: weakref.WeakSet[Any] = weakref.WeakSet()
        # By route. Each queue has a thread for as long as it is here.
        self._dropped_sends: dict[object, collections.deque[_Message]] = {}
        self._has_poller = threading.Lock()

    def start(self, message: _Message) -> None:
        self._queued.pop(message, None)
        if message.is_unclaimed:
            message.is_unclaimed = False
            try:
                self._open.add(message)
            finally:
                _thread.start_new_thread(self._complete, (message,))

    def watch(self, message: _Message) -> None:
        if len(self._open) < _USUAL_THREADS:
            self.start(message)
        elif not (message in self._open or message.ending):
            self._queued[message] = None
            if self._has_poller.acquire(blocking=False):
                _thread.start_new_thread(self._poll, ())

    def adopt(self, message: _Message) -> None:
        """Nobody will ask when a dropped send ends, so one thread serves a route's in turn."""
        if message.work in self._adopted:  # A signal had its caller make a second work.
            return
        self._adopted.add(message.work)
        if not message.is_send:
            self.watch(message)
        elif message.is_unclaimed:
            message.is_unclaimed = False
            self._open.add(message)
            self._queue_dropped(message)

    def _queue_dropped(self, message: _Message) -> None:
        route = message.route
        if route not in self._dropped_sends and len(self._dropped_sends) >= _MAX_ROUTES:
            route = None
        own = collections.deque([message])
        sends = self._dropped_sends.setdefault(route, own)
        if sends is not own:
            sends.append(message)
        if sends is own or self._dropped_sends.get(route) is not sends:  # Its thread has just left.
            _thread.start_new_thread(self._reap, (route, sends))

    def _poll(self) -> None:
        served = time.monotonic()
        while True:
            for message in list(self._queued):
                is_due = len(self._open) < _USUAL_THREADS or message.stage.has_changed()
                if is_due or time.monotonic() - served > _STARVED_SECONDS:
                    self.start(message)
                    served = served if is_due else time.monotonic()
                elif message.ending:
                    self._queued.pop(message, None)
            time.sleep(0.005)
            self._has_poller.release()
            if not (self._queued and self._has_poller.acquire(blocking=False)):
                return

    def close(self) -> None:
        """Let sends leave, then end the rest: a wait that returned during shutdown would abort."""
        for message in [message for message in list(self._queued) if message.is_send]:
            self.adopt(message)
        self._queued.clear()
        sends = [message.outcome for message in self._open.copy() if message.is_send]
        concurrent.futures.wait(sends, EXIT_GRACE_SECONDS)
        left = self._open.copy()
        for message in left:
            with contextlib.suppress(RuntimeError):
                message.work.wait(timedelta(milliseconds=1))
        concurrent.futures.wait([message.outcome for message in left], 1.0)

    def _complete(self, message: _Message) -> None:
        message.complete(_FOREVER, has_claimed=True)
        self._open.discard(message)

    def _reap(self, route: object, sends: collections.deque[_Message]) -> None:
        self._complete_all(sends)
        if self._dropped_sends.get(route) is sends:
            self._dropped_sends.pop(route, None)
        self._complete_all(sends)

    def _complete_all(self, sends: collections.deque[_Message]) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._complete(sends.popleft())


_background = _Background()
exiting.before_shutdown(_background.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _Background.__init__(_background))


class GlooP2PWork(SafeWork):
    """What `isend` and `irecv` return on Gloo."""

    def __init__(
        self, works: Sequence[Any], stage: Stage, is_send: bool, route: object, timeout: timedelta
    ) -> None:
        super().__init__(works, stage)
        self._message = _Message(works[0], stage, is_send, route)
        self._group_timeout = timeout

    @override
    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        message = self._message
        try:
            waits[get_ident()] = self.call_id, timeout, time.monotonic()
            if timeout:
                _background.start(message)
            else:
                message.complete()
            if not message.ending:
                message.wait_for_its_thread(timeout or self._group_timeout)
        finally:
            waits.pop(get_ident(), None)
        error = message.ending[0]
        if error:
            self._explain(error)
            raise error
        if self.observer and not message.is_send:
            self.observer.after_wait()
        return True

    @override
    def is_completed(self) -> bool:
        _background.watch(self._message)
        return bool(self._message.ending)

    def __del__(self) -> None:
        try:
            if not (self._message.ending or sys.is_finalizing()):
                _background.adopt(self._message)
        except AttributeError:  # A signal cut `__init__` short.
            pass

    @override
    def _new_future(self) -> Future:
        future: Future = torch.futures.Future()
        results = self._stage.results

        def relay(outcome: concurrent.futures.Future[None]) -> None:
            error = outcome.exception()
            try:
                if isinstance(error, Exception):
                    future.set_exception(error)  # type: ignore[arg-type, unused-ignore]
                else:
                    future.set_result(results)
            finally:
                unfinished_futures.discard(id(future))

        unfinished_futures.add(id(future))
        self._message.outcome.add_done_callback(relay)
        _background.watch(self._message)
        return future
