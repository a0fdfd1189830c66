"""The store that the default group was formed on."""

from __future__ import annotations

import contextlib
import os
import socket
import stat
import struct
from collections.abc import Callable, Container
from typing import Any

from safecoll._torch import VERSION, c10d, find, torch_dist

# From torch's TCPStoreBackend.hpp, as seen up to 2.16.
QUERIES = {"VALIDATE": 0, "SET": 1, "COMPARE_SET": 2, "ADD": 4, "DELETE_KEY": 8, "APPEND": 9}
MAGIC_NUMBER = 0x3C85F7CE
_NUMBER = struct.Struct("=q")
_INTERNET = socket.AF_INET, socket.AF_INET6


def default_store() -> Any:
    private = find("torch.distributed.distributed_c10d:_get_default_store")
    if private:
        return private()
    return c10d.GroupMember.WORLD.get_group_store()


def bare_store(store: Any) -> Any:
    """The store behind any prefixes."""
    while isinstance(store, torch_dist.PrefixStore):
        store = store.underlying_store
    return store


def is_served_by_rank_0(store: Any) -> bool:
    """As it is with `env://` and `tcp://`, unless a launcher has its own."""
    is_launchers = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return type(bare_store(store)) is torch_dist.TCPStore and not is_launchers


def address_of(store: Any) -> tuple[str, int] | None:
    bare = bare_store(store)
    if type(bare) is not torch_dist.TCPStore:
        return None
    return bare.host, bare.port


def connector(store: Any, seconds: float) -> Callable[[], Any]:
    """A way to reach the bare store that a blocking `get` by the program cannot hold up."""
    address = address_of(store)
    if address is None:
        bare = bare_store(store)
        return lambda: bare
    # Not a reference to the store, which would keep its server up after the group is destroyed.
    return lambda: connect_to(address, seconds)


def connect_to(address: tuple[str, int], seconds: float) -> Any:
    """Raises OSError at once if nothing listens there, where torch would go on trying."""
    connection = socket.create_connection(address, seconds)
    if VERSION < (2, 17):
        return TcpClient(connection)
    connection.close()
    return torch_dist.TCPStore(*address, wait_for_workers=False)


def open_sockets() -> dict[int, int]:
    """This process's, each as its descriptor by its inode."""
    found = {}
    for name in os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ():
        with contextlib.suppress(OSError):
            status = os.fstat(int(name))
            if stat.S_ISSOCK(status.st_mode):
                found[status.st_ino] = int(name)
    return found


def break_connections_to(port: int, spared: Container[int]) -> None:
    """Whatever waits on such a store then raises. Torch has no way to interrupt it."""
    for inode, descriptor in open_sockets().items():
        if inode not in spared:
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as found:
                if found.family in _INTERNET and found.getpeername()[1] == port:
                    found.shutdown(socket.SHUT_RDWR)


class TcpClient:
    """A few requests to a `TCPStore`'s server, which raise OSError at the socket's timeout.

    Torch's own client waits for ever for a server that is stopped, and prints a C++ stack trace
    when one has ended, as it may in any job whose first rank finishes first.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(struct.pack("=BI", QUERIES["VALIDATE"], MAGIC_NUMBER))

    def __del__(self) -> None:
        self._socket.close()

    def set(self, key: str, value: bytes) -> None:
        self._send("SET", key, _sized(value))

    def append(self, key: str, value: bytes) -> None:
        self._send("APPEND", key, _sized(value))

    def compare_set(self, key: str, expected: bytes, value: bytes) -> bytes:
        self._send("COMPARE_SET", key, _sized(expected) + _sized(value))
        answer = self._receive(b"", _NUMBER.size)
        return self._receive(answer, _NUMBER.size + _NUMBER.unpack_from(answer)[0])[_NUMBER.size :]

    def add(self, key: str, amount: int) -> int:
        self._send("ADD", key, _NUMBER.pack(amount))
        return int(_NUMBER.unpack(self._receive(b"", _NUMBER.size))[0])

    def delete_key(self, key: str) -> None:
        self._send("DELETE_KEY", key, b"")
        self._receive(b"", _NUMBER.size)

    def _send(self, query: str, key: str, rest: bytes) -> None:
        self._socket.sendall(bytes([QUERIES[query]]) + _sized(b"/" + key.encode()) + rest)

    def _receive(self, received: bytes, at_least: int) -> bytes:
        while len(received) < at_least:
            more = self._socket.recv(65536)
            if not more:
                raise ConnectionResetError("its server has ended")
            received += more
        return received


def _sized(value: bytes) -> bytes:
    return _NUMBER.pack(len(value)) + value
