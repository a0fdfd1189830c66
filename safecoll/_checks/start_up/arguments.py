"""What `init_process_group` is about to do, as far as that can be told from outside."""

import contextlib
import inspect
import ipaddress
import os
import socket
import urllib.parse
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple

from safecoll._torch import c10d, stores
from safecoll._torch.changes import Changes


class Start(NamedTuple):
    """How one rank is about to join: by the address of a `TCPStore`, a store, or both."""

    rank: int
    size: int
    timeout: float
    device: str
    may_use_gloo: bool
    address: tuple[str, int] | None = None
    store: Any = None


@contextlib.contextmanager
def following(
    function: Callable[..., Any], args: Any, kwargs: Any, hear: Callable[[Start], None]
) -> Iterator[None]:
    """Follow a call that may start the default group.

    `hear` is called before torch connects to an address, and once torch has its store.
    """
    given = _arguments(function, args, kwargs)
    device = str(given.get("device_id") or "")
    store = given.get("store")
    rank = given.get("rank")
    size = given.get("world_size")
    backend = str(given.get("backend")).lower()
    is_real = backend != "mpi" and "fake" not in backend
    may_use_gloo = backend == "none" or "gloo" in backend
    if is_real and store is not None and isinstance(rank, int) and isinstance(size, int):
        address = stores.address_of(store)
        hear(Start(rank, size, _seconds(given), device, may_use_gloo, address, store))
    original = getattr(c10d, "rendezvous", None)
    if original is None or not is_real:
        yield
        return

    def rendezvous(url: str, rank: int = -1, world_size: int = -1, **options: Any) -> Iterator[Any]:
        start = _start_at(url, Start(rank, world_size, _seconds(options), device, may_use_gloo))
        if start.address:
            hear(start)
        for found in original(url, rank, world_size, **options):
            store, rank, size = found
            hear(start._replace(rank=rank, size=size, store=store))
            yield found

    changes = Changes()
    changes.replace(vars(c10d), "rendezvous", rendezvous)
    try:
        yield
    finally:
        changes.undo()


def does_gloo_offer_loopback() -> bool:
    """Whether Gloo gives its peers an address that only this host can reach. It may ask DNS."""
    interfaces = os.environ.get("GLOO_SOCKET_IFNAME")
    if interfaces:
        return interfaces in ("lo", "lo0")
    try:
        return ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback
    except OSError:  # Gloo then falls back on the loopback address.
        return True


def _arguments(function: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    names = inspect.signature(function).parameters
    return dict(zip(names, args, strict=False)) | dict(kwargs)


def _seconds(arguments: dict[str, Any]) -> float:
    timeout = arguments.get("timeout")
    if not isinstance(timeout, timedelta):
        timeout = c10d.default_pg_timeout
    return timeout.total_seconds()


def _start_at(url: str, start: Start) -> Start:
    """Add the store's address from the URL, if it names one. Torch will object to a bad URL."""
    with contextlib.suppress(KeyError, TypeError, ValueError):
        parts = urllib.parse.urlparse(url)
        known = dict(urllib.parse.parse_qsl(parts.query))
        if parts.scheme == "env":
            address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            rank = known.get("rank", os.environ.get("RANK", -1))
            size = known.get("world_size", os.environ.get("WORLD_SIZE", -1))
        elif parts.scheme == "tcp" and parts.hostname and parts.port:
            address = parts.hostname, parts.port
            rank = known.get("rank", -1)
            size = known.get("world_size", -1)
        else:
            return start
        if start.rank == -1:
            start = start._replace(rank=int(rank))
        if start.size == -1:
            start = start._replace(size=int(size))
        if 0 < address[1] < 2**16:
            return start._replace(address=address)
    return start
