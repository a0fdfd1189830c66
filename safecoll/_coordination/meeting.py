"""How the ranks of `run_on_main` and `main_first` take turns.

The others wait on the job's store and not in a collective, which the group's timeout would end.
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
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from safecoll._core import observer
from safecoll._core.collectives.barrier import barrier
from safecoll._core.collectives.call import Group
from safecoll._core.collectives.device_barrier import device_index, finish_device_work
from safecoll._core.collectives.general import is_non_member
from safecoll._core.observer import Turn
from safecoll._core.settings import settings
from safecoll._faults.alarm import Alarm
from safecoll._faults.errors import with_message
from safecoll._faults.threads import OwnThread
from safecoll._torch import devices, stores, torch_dist
from safecoll.functional._agreement import broadcast_bytes, exchange
from safecoll.functional._group_info import GroupInfo, info_of

_LONGEST_POLL_SECONDS = 0.25
_PULSE_SECONDS = 10.0
# Work that holds the GIL stops the pulse too, so silence must be long to mean death.
_SILENCE_SECONDS = 1800.0
_MAX_TRACEBACK = 20_000


class _ThreadState(threading.local):
    """What the calling thread is doing in a coordination helper."""

    is_in_a_turn = False


_thread = _ThreadState()


def meet(call: str, per_node: bool, group: Group) -> Meeting | None:
    """Meet the other ranks, unless there is nobody to wait for: alone, or during another turn."""
    if is_non_member(call, group):
        return None
    info = info_of(call, group)
    if _thread.is_in_a_turn or info.size == 1:
        return None
    return Meeting(call, per_node, info)


class Meeting:
    """One call of a helper, on the thread that makes it."""

    def __init__(self, call: str, per_node: bool, info: GroupInfo) -> None:
        self._call = call
        self.info = info
        self._turns = 0
        barrier(info.group, name=f"{call} per node" if per_node else call)
        is_later = os.environ.get("LOCAL_RANK", "").strip() not in ("", "0")
        is_first = os.environ.get("LOCAL_RANK", "").strip() == "0"
        rows = exchange([secrets.randbits(62), _node_id(), is_first, is_later], info)
        self._key = f"safecoll/turn/{rows[0][0]}"
        # Some launchers give every rank LOCAL_RANK=0, which then says nothing.
        counting_nodes = {node for _, node, _, is_later_there in rows if is_later_there}
        main_of_node: dict[int, int] = {}
        self._main_of = []
        for rank, (_, node, is_first_there, _) in enumerate(rows):
            if node not in main_of_node or (is_first_there and node in counting_nodes):
                main_of_node[node] = rank
            self._main_of.append(main_of_node[node] if per_node else 0)
        self.mains = sorted(set(self._main_of))

    @contextlib.contextmanager
    def turn(self, ranks: Sequence[int]) -> Iterator[bool]:
        """Yields whether this rank is one of `ranks`, then waits for all of them to finish."""
        self._turns += 1
        store = torch_dist.PrefixStore(f"{self._key}/{self._turns}", stores.default_store())
        if self.info.rank not in ranks:
            yield False
        else:
            _thread.is_in_a_turn = True
            try:
                with _pulsing(store):
                    yield True
                    _finish_own_device()
            except BaseException as error:
                if not _alarm().error:  # Otherwise the others have that report too.
                    self._tell(store, error, len(ranks))
                raise
            finally:
                _thread.is_in_a_turn = False
            store.add("done", 1)
        members = self.info.members()
        working = [members[rank] for rank in ranks]
        with _waiting_for(Turn(f"{self._key}/{self._turns}", self._call, working)):
            self._wait(store, ranks)
        # Nobody ends, with the store, while another still reads it.
        barrier(self.info.group, sync_device=False)

    def share(self, payload: bytes) -> bytes:
        """Give each rank the payload of its main rank."""
        for main in self.mains:
            data = broadcast_bytes(payload, main, self.info)
            if main == self._main_of[self.info.rank]:
                own = data
        return own

    def _tell(self, store: Any, error: BaseException, working: int) -> None:
        kind = type(error)
        text = "".join(traceback.format_exception(error))[-_MAX_TRACEBACK:]
        if store.add("failing", 1) == 1:  # Not every store has compare_set or check.
            store.set(
                "error", json.dumps([torch_dist.get_rank(), kind.__module__, kind.__name__, text])
            )
        # This rank may be about to end, and the store with it.
        deadline = time.monotonic() + 2
        while store.add("left", 0) < self.info.size - working and time.monotonic() < deadline:
            time.sleep(0.01)

    def _wait(self, store: Any, ranks: Sequence[int]) -> None:
        # Pauses are added up, since a clock would also count the time that the job is suspended.
        pause = 0.001
        pulse = 0
        silence = 0.0
        while store.add("done", 0) < len(ranks):
            if store.add("failing", 0):
                rank, module, name, text = json.loads(store.get("error"))
                store.add("left", 1)
                kind = getattr(sys.modules.get(module), name, None)
                raise with_message(kind, f"{self._call} failed on rank {rank}:\n{text}")
            latest = store.add("pulse", 0)
            if latest != pulse:
                pulse = latest
                silence = 0.0
            _alarm().raise_error()
            if silence > _SILENCE_SECONDS:
                raise RuntimeError(f"{self._call}: a rank died while the others waited for it.")
            time.sleep(pause)
            pause, silence = min(2 * pause, _LONGEST_POLL_SECONDS), silence + pause
        is_last = store.add("left", 1) == self.info.size
        with contextlib.suppress(RuntimeError):
            for key in ("done", "pulse", "left", "failing") if is_last else ():
                store.delete_key(key)


def _node_id() -> int:
    names = [socket.gethostname(), os.environ.get("GROUP_RANK"), os.environ.get("NODE_RANK")]
    with contextlib.suppress(OSError):  # Machines that were made from one image may share a name.
        names.append(Path("/proc/sys/kernel/random/boot_id").read_text())
    return zlib.crc32(repr(names).encode())


@contextlib.contextmanager
def _pulsing(store: Any) -> Iterator[None]:
    def pulse() -> None:
        with contextlib.suppress(RuntimeError):  # The working thread will meet a lost store itself.
            while not finished.wait(_PULSE_SECONDS):
                store.add("pulse", 1)

    finished = threading.Event()
    thread = OwnThread("pulse", pulse)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def _finish_own_device() -> None:
    accelerator = devices.default_accelerator()
    if accelerator and accelerator.is_in_use() and settings.sync_device:
        finish_device_work(accelerator, [device_index(accelerator, None)])


def _alarm() -> Alarm:
    job = observer.job
    if job:
        return job.alarm
    return Alarm(bool, None)


def _waiting_for(turn: Turn) -> AbstractContextManager[None]:
    job = observer.job
    if job:
        return job.waiting_for(turn)
    return contextlib.nullcontext()
