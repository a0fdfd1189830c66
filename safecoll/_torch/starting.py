"""What `init_process_group` is about to do, as far as that can be told from outside."""

from __future__ import annotations

import contextlib
import inspect
import os
import urllib.parse
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple

from safecoll._torch import c10d, stores


class Start(NamedTuple):
    """One rank's. It has the address of a `TCPStore`, a store, or both."""

    rank: int
    size: int
    timeout: float
    device: str
    address: tuple[str, int] | None = None
    store: Any = None


@contextlib.contextmanager
def following(
    function: Callable[..., Any], args: Any, kwargs: Any, hear: Callable[[Start], None]
) -> Iterator[None]:
    """Around a call that may start the default group.

    `hear` is called before torch connects to an address, and once torch has its store.
    """
    given = _arguments(function, args, kwargs)
    device = str(given.get("device_id") or "")
    store = given.get("store")
    rank = given.get("rank")
    size = given.get("world_size")
    is_real = str(given.get("backend")).lower() not in ("fake", "mpi")
    if is_real and store is not None and isinstance(rank, int) and isinstance(size, int):
        hear(Start(rank, size, _seconds(given), device, stores.address_of(store), store))
    original = getattr(c10d, "rendezvous", None)
    if original is None or not is_real:
        yield
        return

    def rendezvous(url: str, rank: int = -1, world_size: int = -1, **options: Any) -> Iterator[Any]:
        start = _start_at(url, Start(rank, world_size, _seconds(options), device))
        if start.address:
            hear(start)
        for found in original(url, rank, world_size, **options):
            store, rank, size = found
            hear(start._replace(rank=rank, size=size, store=store))
            yield found

    c10d.rendezvous = rendezvous
    try:
        yield
    finally:
        c10d.rendezvous = original


def _arguments(function: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    names = inspect.signature(function).parameters
    return dict(zip(names, args, strict=False)) | dict(kwargs)


def _seconds(arguments: dict[str, Any]) -> float:
    timeout = arguments.get("timeout")
    if not isinstance(timeout, timedelta):
        timeout = c10d.default_pg_timeout
    return timeout.total_seconds()


def _start_at(url: str, start: Start) -> Start:
    """It has no address if the URL names none. Torch says what is wrong with a bad one."""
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
