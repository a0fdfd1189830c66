"""Lets some ranks work alone while the rest wait.

They wait on the job's store and not in a collective, which the group's timeout would end.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import socket
import sys
import threading
import time
import traceback
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from safecoll import _compat
from safecoll._buffers import devices
from safecoll._checks import session
from safecoll._config import settings
from safecoll._dropin.barrier import barrier, device_index, finish_device_work
from safecoll._functional.agreement import exchange
from safecoll._functional.primitives import run
from safecoll._functional.team import Team, team_of

_LONGEST_POLL_SECONDS = 0.25
_PULSE_SECONDS = 10.0
# Work that holds the GIL stops the pulse too, so silence must be long to mean death.
_SILENCE_SECONDS = 1800.0
_MAX_TRACEBACK = 20_000

_is_inside = False


def meet(call: str, per_node: bool) -> Meeting | None:
    """None if there is nobody to wait for: in a world of one, or during another turn."""
    team = team_of(call, None)
    return None if _is_inside or team.size == 1 else Meeting(call, per_node, team)


class Meeting:
    def __init__(self, call: str, per_node: bool, team: Team) -> None:
        self._call, self.team, self._turns = call, team, 0
        barrier(name=f"{call} per node" if per_node else call)
        node = [socket.gethostname(), os.environ.get("GROUP_RANK"), os.environ.get("NODE_RANK")]
        is_first = os.environ.get("LOCAL_RANK") == "0"
        own = [secrets.randbits(62), zlib.crc32(repr(node).encode()), is_first]
        rows = exchange(own, team)
        self._key = f"safecoll/turn/{rows[0][0]}"
        main_of_node: dict[int, int] = {}
        self._main_of = []
        for rank, (_, node_id, starts_a_node) in enumerate(rows):
            if node_id not in main_of_node or starts_a_node:
                main_of_node[node_id] = rank
            self._main_of.append(main_of_node[node_id] if per_node else 0)
        self.mains = sorted(set(self._main_of))

    @contextlib.contextmanager
    def turn(self, ranks: Sequence[int]) -> Iterator[bool]:
        """Yields whether this rank is one of `ranks`, then waits for all of them to finish."""
        global _is_inside
        self._turns += 1
        store = _compat.torch_dist.PrefixStore(
            f"{self._key}/{self._turns}", _compat.default_store()
        )
        if self.team.rank not in ranks:
            yield False
        else:
            _is_inside = True
            try:
                with _pulsing(store):
                    yield True
                    _finish_own_device()
            except BaseException as error:
                self._tell(store, error, len(ranks))
                raise
            finally:
                _is_inside = False
            store.add("done", 1)
        self._wait(store, ranks)

    def share(self, payload: bytes) -> bytes:
        """Give each rank the payload of its main rank."""
        sizes, own = exchange([len(payload)], self.team), payload
        for main in self.mains:
            data = bytearray(payload if main == self.team.rank else sizes[main][0])
            tensor = torch.frombuffer(data, dtype=torch.uint8)
            tensor.copy_(run("broadcast", tensor, self.team, "SUM", main))
            own = bytes(data) if main == self._main_of[self.team.rank] else own
        return own

    def _tell(self, store: Any, error: BaseException, working: int) -> None:
        kind, text = type(error), "".join(traceback.format_exception(error))[-_MAX_TRACEBACK:]
        store.compare_set(
            "error", "", json.dumps([self.team.rank, kind.__module__, kind.__name__, text])
        )
        # This rank may be about to end, and the store with it.
        deadline = time.monotonic() + 2
        while store.add("left", 0) < self.team.size - working and time.monotonic() < deadline:
            time.sleep(0.01)

    def _wait(self, store: Any, ranks: Sequence[int]) -> None:
        pause, pulse, heard = 0.001, 0, time.monotonic()
        while store.add("done", 0) < len(ranks):
            if store.check(["error"]):
                failure = _remote_error(self._call, *json.loads(store.get("error")))
                store.add("left", 1)
                raise failure
            if (latest := store.add("pulse", 0)) != pulse:
                pulse, heard = latest, time.monotonic()
            if _has_died(ranks) or time.monotonic() - heard > _SILENCE_SECONDS:
                raise RuntimeError(f"{self._call}: a rank died while the others waited for it.")
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_POLL_SECONDS)
        is_last = store.add("left", 1) == self.team.size
        for key in ("done", "pulse", "left") if is_last else ():
            store.delete_key(key)
        barrier(sync_device=False)  # Nobody ends, with the store, while another still reads it.


@contextlib.contextmanager
def _pulsing(store: Any) -> Iterator[None]:
    def pulse() -> None:
        with contextlib.suppress(RuntimeError):  # The working thread will meet a lost store itself.
            while not finished.wait(_PULSE_SECONDS):
                store.add("pulse", 1)

    finished, thread = threading.Event(), threading.Thread(target=pulse, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def _finish_own_device() -> None:
    accelerator = devices.default_accelerator()
    if accelerator and accelerator.is_in_use() and settings.sync_device:
        finish_device_work(accelerator, [device_index(accelerator, None, None)])


def _has_died(ranks: Sequence[int]) -> bool:
    """Known at once only for this host's ranks. One that merely ended its checks said so."""
    if (checks := session.current) is None:
        return False
    channel = checks.watchdog.channel
    gone = [rank for rank in ranks if channel.board.is_alive(rank) is False]
    return not all(channel.get(f"left/{rank}", from_store=False) for rank in gone)


def _remote_error(call: str, rank: int, module: str, name: str, text: str) -> Exception:
    """A RuntimeError that is of the original's class too, so one `except` serves all ranks."""
    message = f"{call} failed on rank {rank}:\n{text}"
    kind = getattr(sys.modules.get(module), name, None)
    if isinstance(kind, type) and issubclass(kind, Exception):
        bases = (kind,) if issubclass(kind, RuntimeError) else (kind, RuntimeError)
        methods = {
            "__module__": module,
            "__init__": lambda self, *args: None,
            "__str__": lambda self: message,
            "__reduce__": lambda self: (RuntimeError, (message,)),
        }
        with contextlib.suppress(TypeError):  # Not every class can be combined or made this way.
            error: Exception = type(name, bases, methods)(message)
            return error
    return RuntimeError(message)
