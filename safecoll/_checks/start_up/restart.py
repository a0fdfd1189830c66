"""Lets a job destroy its default group and start another on the same port.

Rank 0 serves the store until it has destroyed its own group. A rank that is quicker would connect
to that old server, read the old group's addresses, and lose the connection a moment later.
"""

import contextlib
import time
from typing import NamedTuple

from safecoll._checks import times
from safecoll._checks.exchange import tcp
from safecoll._checks.exchange.store import JobStore
from safecoll._checks.start_up.arguments import Start
from safecoll._core.settings import settings

_ENDED = "ended"


class _OldStore(NamedTuple):
    """A store that rank 0 served for this process's latest default group."""

    address: tuple[str, int]
    prefix: str


_old: _OldStore | None = None


def note_the_end(store: JobStore, address: tuple[str, int] | None, rank: int) -> None:
    """The checks of the default group are ending."""
    global _old
    _old = None
    if not (address and store.is_served_by_rank_0):
        return
    if rank:
        _old = _OldStore(address, store.prefix)
    else:
        with store.until(time.monotonic() + times.SERVER_CLOSING):
            store.put(_ENDED, b"1")


def wait_for_the_old_server(start: Start) -> None:
    """Nothing is lost by this wait, since no group can start before rank 0 has come to it."""
    global _old
    old = _old
    _old = None
    if old is None or old.address != start.address or not start.rank:
        return
    deadline = time.monotonic() + min(start.timeout, settings.patience)
    pause = max(0.005, start.size * times.PAUSE_PER_RANK * 10)
    with contextlib.suppress(OSError):  # The server has closed.
        connection = tcp.connect_to(old.address, times.REQUEST)
        while time.monotonic() < deadline and _has(connection, f"{old.prefix}joined/0"):
            if _has(connection, old.prefix + _ENDED):  # The program may keep the server for good.
                deadline = min(deadline, time.monotonic() + times.SERVER_CLOSING)
            time.sleep(pause)


def _has(connection: tcp.TcpClient, key: str) -> bool:
    return connection.compare_set(key, b"?", b"?") != b"?"
