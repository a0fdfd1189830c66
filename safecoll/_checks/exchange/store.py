"""The job's store, as the checks use it: no request waits for long, and none raises."""

import contextlib
import copy
import math
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from safecoll._checks import times
from safecoll._checks.exchange.tcp import TcpClient
from safecoll._core.signals import is_interruption
from safecoll._faults.threads import OwnThread

# Returned by compare_set for a key that does not exist, and never a value.
_ABSENT = b"?"


def within(seconds: float, function: Callable[..., Any], *args: Any) -> Any:
    """Call it on another thread. Raises OSError if it fails, and TimeoutError if it is too slow."""
    results: list[Any] = []
    failures: list[OSError] = [TimeoutError(f"no answer in {seconds:g} s")]

    def call() -> None:
        try:
            results.append(function(*args))
        except Exception as error:  # A store written in Python can raise anything.
            failures.append(_detached(error))

    thread = OwnThread("request", call)
    if _has_started(thread):
        thread.join(seconds)
    else:
        call()
    if not results:
        raise failures.pop()
    return results[0]


def _detached(error: BaseException) -> OSError:
    """Return the error without its traceback, whose frames would keep the store alive."""
    return copy.copy(error) if isinstance(error, OSError) else OSError(str(error) or repr(error))


def _has_started(thread: threading.Thread) -> bool:
    """Start it. Python 3.12 refuses that once it is exiting."""
    try:
        thread.start()
    except RuntimeError as error:
        if is_interruption(error):
            raise
        return False
    return True


@dataclass
class Limit:
    """When a thread's requests have to end, and how many it has made under this limit."""

    deadline: float = math.inf
    requests: int = 0


class _ThreadLimit(threading.local):
    """The calling thread's limit on its requests."""

    limit: Limit | None = None


class JobStore:
    """The job's store, behind a time limit on every request.

    It connects on first use. After a failure, requests give None until it answers again.
    """

    def __init__(
        self,
        connect: Callable[[float], Any],
        prefix: str,
        is_served_by_rank_0: bool = False,
        *,
        reconnects: bool = True,
    ) -> None:
        """`connect` is given the seconds that it may take."""
        self.prefix = prefix
        self.is_served_by_rank_0 = is_served_by_rank_0
        self.failure: OSError | None = None
        self._reconnects = reconnects
        self._connect: Callable[[float], Any] | None = connect
        self._client: Any = None
        self._lock = threading.Lock()
        self._thread = _ThreadLimit()
        self._connecting: threading.Thread | None = None
        self._closed = threading.Event()

    @property
    def has_ended_with_rank_0(self) -> bool:
        return self.is_served_by_rank_0 and self.failure is not None

    def close(self) -> None:
        self._connect = self._client = None
        self._closed.set()
        thread = self._connecting
        if thread and thread is not threading.current_thread():
            thread.join(0.1)

    @contextlib.contextmanager
    def until(self, deadline: float) -> Iterator[Limit]:
        """Make this thread's requests in the block give None if they would end after `deadline`."""
        limit = Limit(deadline)
        try:
            self._thread.limit = limit
            yield limit
        finally:
            self._thread.limit = None

    def get(self, key: str) -> bytes | None:
        found = self.compare_set(key, _ABSENT, _ABSENT)
        if found == _ABSENT:
            return None
        return found

    def put(self, key: str, value: bytes) -> bool:
        self.request("set", self.prefix + key, value)
        return not self.failure

    def append(self, key: str, value: bytes) -> None:
        self.request("append", self.prefix + key, value)

    def delete(self, key: str) -> None:
        self.request("delete_key", self.prefix + key)

    def claim(self, key: str, value: bytes) -> bytes | None:
        return self.compare_set(key, b"", value)

    def compare_set(self, key: str, expected: bytes, value: bytes) -> bytes | None:
        found: bytes | None = self.request("compare_set", self.prefix + key, expected, value)
        return found

    def request(self, method: str, *args: Any) -> Any:
        limit = self._thread.limit or Limit()
        if _seconds_left(limit) <= 0 or self.failure or self._closed.is_set():
            return None
        if not self._lock.acquire(timeout=max(_seconds_left(limit), 0)):
            return None
        try:
            if self.failure or _seconds_left(limit) <= 0:
                return None
            limit.requests += 1
            return self._send(limit, method, args)
        except BaseException as error:
            self._client = None
            if is_interruption(error):
                raise
            is_cut_short = isinstance(error, TimeoutError) and _seconds_left(limit) < 0.01
            if not is_cut_short:
                self.failure = _detached(error)
                self._reconnect()
            return None
        finally:
            self._lock.release()

    def _send(self, limit: Limit, method: str, args: tuple[Any, ...]) -> Any:
        client = self._client
        connect = self._connect
        if connect is None:
            return None
        if client is None:
            client = self._client = connect(max(_seconds_left(limit), 0.001))
        seconds = max(_seconds_left(limit), 0.001)
        if isinstance(client, TcpClient):
            return getattr(client, method)(*args, seconds=seconds)
        return within(seconds, getattr(client, method), *args)

    def _reconnect(self) -> None:
        thread = OwnThread("store", self._keep_trying)
        if self._reconnects and _has_started(thread):
            self._connecting = thread

    def _keep_trying(self) -> None:
        pause = times.FIRST_RETRY
        while connect := self._connect:
            try:
                client = connect(times.REQUEST)
                client.compare_set(self.prefix + "probe", _ABSENT, _ABSENT)
                self._client = None if self._closed.is_set() else client
                self.failure = None
                return
            except Exception as error:
                self.failure = _detached(error)
            self._closed.wait(pause)
            pause = min(2 * pause, times.LONGEST_RETRY)


def _seconds_left(limit: Limit) -> float:
    """The longest that the next step of a request may take."""
    return min(limit.deadline - time.monotonic(), times.REQUEST)
