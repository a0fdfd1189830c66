"""The checks' own connection to a `TCPStore`, on which every request has a timeout."""

import functools
import os
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from safecoll._torch import stores, torch_dist
from safecoll._torch.stores import address_of, bare_store

# From torch's TCPStoreBackend.hpp, as seen up to 2.16.
QUERIES = {"VALIDATE": 0, "SET": 1, "COMPARE_SET": 2, "ADD": 4, "DELETE_KEY": 8, "APPEND": 9}
MAGIC_NUMBER = 0x3C85F7CE
_NUMBER = struct.Struct("=q")
_USUAL_SECONDS = 3.0
# By process and address.
_clients: weakref.WeakValueDictionary[tuple[int, tuple[str, int]], Any]
_clients = weakref.WeakValueDictionary()
_connecting = threading.Lock()


def connector(store: Any) -> Callable[[float], Any]:
    """A way to reach the bare store that a blocking `get` by the program cannot hold up."""
    address = address_of(store)
    if address is None:
        bare = bare_store(store)
        return lambda seconds: bare
    # Not a reference to the store, which would keep its server up after the group is destroyed.
    return functools.partial(connect_to, address)


def connect_to(address: tuple[str, int], seconds: float) -> Any:
    """Return this process's one client of that server, which in a large job is short of sockets.

    Raises OSError at once if nothing listens there, where torch would go on trying.
    """
    key = os.getpid(), address
    if not _connecting.acquire(timeout=seconds):
        raise TimeoutError("timed out")
    try:
        client = _clients.get(key)
        if client is None or not getattr(client, "is_open", True):
            client = _clients[key] = _new_client(address, seconds)
        return client
    finally:
        _connecting.release()


def _new_client(address: tuple[str, int], seconds: float) -> Any:
    connection = socket.create_connection(address, seconds)
    if stores.HAS_A_KNOWN_PROTOCOL:
        return TcpClient(connection)
    connection.close()
    return torch_dist.TCPStore(*address, wait_for_workers=False)


class TcpClient:
    """A few requests to a `TCPStore`'s server. Any thread may make one, and each has a timeout.

    Torch's own client waits for ever for a server that is stopped, and prints a C++ stack trace
    when one has ended, as it may in any job whose first rank finishes first.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.is_open = True
        self._socket = connection
        self._lock = threading.Lock()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(struct.pack("=BI", QUERIES["VALIDATE"], MAGIC_NUMBER))

    def __del__(self) -> None:
        self._socket.close()

    def set(self, key: str, value: bytes, seconds: float = _USUAL_SECONDS) -> None:
        self._request("SET", key, _sized(value), seconds)

    def append(self, key: str, value: bytes, seconds: float = _USUAL_SECONDS) -> None:
        self._request("APPEND", key, _sized(value), seconds)

    def compare_set(
        self, key: str, expected: bytes, value: bytes, seconds: float = _USUAL_SECONDS
    ) -> bytes:
        return self._request("COMPARE_SET", key, _sized(expected) + _sized(value), seconds)

    def add(self, key: str, amount: int, seconds: float = _USUAL_SECONDS) -> int:
        return int(_NUMBER.unpack(self._request("ADD", key, _NUMBER.pack(amount), seconds))[0])

    def delete_key(self, key: str, seconds: float = _USUAL_SECONDS) -> None:
        self._request("DELETE_KEY", key, b"", seconds)

    def _request(self, query: str, key: str, rest: bytes, seconds: float) -> bytes:
        deadline = time.monotonic() + seconds
        if not self._lock.acquire(timeout=seconds):
            raise TimeoutError("timed out")
        try:
            self._wait_until(deadline)
            self._socket.sendall(bytes([QUERIES[query]]) + _sized(b"/" + key.encode()) + rest)
            if query in ("SET", "APPEND"):  # The server does not answer these.
                return b""
            number = self._receive(_NUMBER.size, deadline)
            if query == "COMPARE_SET":
                return self._receive(_NUMBER.unpack(number)[0], deadline)
            return number
        except BaseException:  # Half an answer may be left on the connection.
            self.is_open = False
            self._socket.close()
            raise
        finally:
            self._lock.release()

    def _wait_until(self, deadline: float) -> None:
        self._socket.settimeout(max(deadline - time.monotonic(), 0.001))

    def _receive(self, size: int, deadline: float) -> bytes:
        received = b""
        while len(received) < size:
            self._wait_until(deadline)
            more = self._socket.recv(size - len(received))
            if not more:
                raise ConnectionResetError("its server has ended")
            received += more
        return received


def _sized(value: bytes) -> bytes:
    return _NUMBER.pack(len(value)) + value
