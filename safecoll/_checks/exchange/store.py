"""The job's store, as the checks use it: no request waits for long, and none raises."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from safecoll._checks import times
from safecoll._core.signals import is_interruption
from safecoll._torch.stores import TcpClient

# Returned by compare_set for a key that does not exist, and never a value.
_ABSENT = b"?"


def within(seconds: float, function: Callable[..., Any], *args: Any) -> Any:
    """Call it on another thread. Raises OSError if it fails or takes too long."""
    results: list[Any] = []
    failures = [f"no answer in {seconds:g} s"]

    def call() -> None:
        try:
            results.append(function(*args))
        except Exception as error:  # A store written in Python can raise anything.
            failures.append(str(error) or repr(error))

    thread = threading.Thread(target=call, name="safecoll-request", daemon=True)
    thread.start()
    thread.join(seconds)
    if not results:
        raise OSError(failures[-1])
    return results[0]


class JobStore:
    """It connects on first use. After a failure, requests give None until it answers again."""

    def __init__(
        self, connect: Callable[[], Any], prefix: str, is_served_by_rank_0: bool = False
    ) -> None:
        self.prefix = prefix
        self.is_served_by_rank_0 = is_served_by_rank_0
        self.failure: str | None = None
        self._connect: Callable[[], Any] | None = connect
        self._client: Any = None
        self._lock = threading.Lock()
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
        if self._closed.is_set() or not self._lock.acquire(timeout=times.REQUEST):
            return None
        try:
            if not (self._client or self.failure):
                self.failure = "it does not answer"
                self._reconnect().wait(times.REQUEST)
            client = self._client
            if client is None:
                return None
            if isinstance(client, TcpClient):
                return getattr(client, method)(*args)
            return within(times.REQUEST, getattr(client, method), *args)
        except BaseException as error:
            self._client = None  # Half an answer may be left on it.
            if is_interruption(error):
                raise
            self.failure = str(error)
            self._reconnect()
            return None
        finally:
            self._lock.release()

    def _reconnect(self) -> threading.Event:
        """Returns an event that is set after the first attempt."""
        has_tried = threading.Event()
        thread = threading.Thread(
            None, self._keep_trying, "safecoll-store", [has_tried], daemon=True
        )
        thread.start()
        self._connecting = thread
        return has_tried

    def _keep_trying(self, has_tried: threading.Event) -> None:
        pause = times.FIRST_RETRY
        while connect := self._connect:
            try:
                client = connect()
                client.compare_set(self.prefix + "probe", _ABSENT, _ABSENT)
                self._client = None if self._closed.is_set() else client
                self.failure = None
                return
            except Exception as error:
                self.failure = str(error) or repr(error)
            finally:
                has_tried.set()
            self._closed.wait(pause)
            pause = min(2 * pause, times.LONGEST_RETRY)
