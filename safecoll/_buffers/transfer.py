"""The handle of a Gloo send or receive.

Gloo's own can be waited on only once, never reports completion, has no future, and loses its
message if dropped. Its one usable operation is a blocking `wait()`, so this handle makes that call
exactly once: in the caller's thread when it can, and otherwise in the background.
"""

from __future__ import annotations

import _thread
import atexit
import concurrent.futures
import contextlib
import os
import queue
import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

from safecoll._buffers.staging import Stage
from safecoll._buffers.work import Future, Handle
from safecoll._compat import NO_TIMEOUT

# A Gloo wait that times out closes the group's connections, so background waits must not.
_FOREVER = timedelta(days=3650)
_EXIT_GRACE_SECONDS = 10.0


class _Message:
    def __init__(self, work: Any, stage: Stage, is_send: bool) -> None:
        self.work, self.stage, self.is_send = work, stage, is_send
        self.outcome: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._claimed = threading.Lock()

    def claim(self) -> bool:
        """True for exactly one caller, who must then call `complete`."""
        return self._claimed.acquire(blocking=False)

    def complete(self, timeout: timedelta = NO_TIMEOUT) -> None:
        try:
            try:
                self.work.wait(timeout)
            except KeyboardInterrupt:  # Python raises it only after the wait has succeeded.
                self._succeed()
                raise
            self._succeed()
        except Exception as error:
            self.outcome.set_exception(error)

    def _succeed(self) -> None:
        self.stage.land()
        self.outcome.set_result(None)


class _Background:
    """Waits for messages that no caller is waiting for.

    Its threads come from `_thread`, which unlike `threading` is safe to use in a finaliser.
    """

    def __init__(self) -> None:
        self._open: set[_Message] = set()
        self._dropped_sends: queue.SimpleQueue[_Message] = queue.SimpleQueue()
        self._has_reaper = threading.Lock()

    def watch(self, message: _Message) -> None:
        if message.claim():
            self._open.add(message)
            _thread.start_new_thread(self._complete, (message,))

    def adopt(self, message: _Message) -> None:
        """Nobody will ask when a dropped send ends, so one thread can serve them all in turn."""
        if not message.is_send:
            self.watch(message)
        elif message.claim():
            self._open.add(message)
            self._dropped_sends.put(message)
            if self._has_reaper.acquire(blocking=False):
                _thread.start_new_thread(self._reap, ())

    def close(self) -> None:
        """Let sends leave, then end the rest: a wait that returned during shutdown would abort."""
        sends = [message.outcome for message in self._open.copy() if message.is_send]
        concurrent.futures.wait(sends, _EXIT_GRACE_SECONDS)
        left = self._open.copy()
        for message in left:
            with contextlib.suppress(RuntimeError):
                message.work.wait(timedelta(milliseconds=1))
        concurrent.futures.wait([message.outcome for message in left], 1.0)

    def _complete(self, message: _Message) -> None:
        message.complete(_FOREVER)
        self._open.discard(message)

    def _reap(self) -> None:
        while True:
            self._complete(self._dropped_sends.get())


_background = _Background()
atexit.register(_background.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _Background.__init__(_background))


class Transfer(Handle):
    def __init__(
        self,
        work: Any,
        stage: Stage,
        is_send: bool,
        timeout: timedelta,
        explain: Callable[[], object],
    ) -> None:
        super().__init__([work], stage)
        self.explain = explain
        self._message, self._group_timeout = _Message(work, stage, is_send), timeout

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        message = self._message
        if timeout:
            _background.watch(message)
        elif message.claim():
            message.complete()
        limit = timeout or self._group_timeout
        try:
            message.outcome.result(limit.total_seconds())
        except concurrent.futures.TimeoutError:
            operation = "send" if message.is_send else "recv"
            waited = limit // timedelta(milliseconds=1)
            raise RuntimeError(f"Timed out waiting {waited}ms for {operation} operation") from None
        except RuntimeError:
            self.explain()
            raise
        return True

    def is_completed(self) -> bool:
        _background.watch(self._message)
        return self._message.outcome.done()

    def __del__(self) -> None:
        if not sys.is_finalizing():
            _background.adopt(self._message)

    def _new_future(self) -> Future:
        future: Future = torch.futures.Future()
        results = self._stage.results

        def relay(outcome: concurrent.futures.Future[None]) -> None:
            if isinstance(error := outcome.exception(), Exception):
                future.set_exception(error)  # type: ignore[arg-type, unused-ignore]
            else:
                future.set_result(results)

        self._message.outcome.add_done_callback(relay)
        _background.watch(self._message)
        return future
