"""Lets `safecoll status` see a rank that has been starting for a while."""

from __future__ import annotations

import contextlib
import hashlib
import threading
import time

from safecoll._checks import times
from safecoll._checks.record import snapshot
from safecoll._checks.record.board import Board
from safecoll._checks.record.snapshot import RankStatus
from safecoll._checks.start_up.caller import StartUpCheck
from safecoll._checks.start_up.detector import Process
from safecoll._checks.status import status_request
from safecoll._core.settings import settings


class StatusFile:
    """Keeps a file from which `safecoll status` sees a rank that is still starting.

    The roll call's thread updates it. It must be closed before the checks open their board.
    """

    def __init__(self, own: Process, store: str) -> None:
        self._own = own
        self._job = "starting-" + hashlib.sha256(store.encode(errors="replace")).hexdigest()[:12]
        self._board = Board(own.rank)
        self._lock = threading.Lock()
        self._is_closed = False

    def update(self, seconds: float, caller: StartUpCheck) -> None:
        with self._lock, contextlib.suppress(OSError, ValueError):
            if self._is_closed or seconds < times.STARTING:
                return
            board = self._board
            if not board.folder:
                board.share(settings.shm_dir, self._job)
            own = self._own
            since = time.time() - seconds
            board.write_note(snapshot.new_note(own.size, own.line, "starting", since))
            self._answer(caller)

    def _answer(self, caller: StartUpCheck) -> None:
        if status_request.take(self._board.folder):
            caller.wants_status = True
            caller.present = None if caller.roll else []
        if caller.wants_status and caller.present is not None:
            caller.wants_status = False
            seen = {each.rank: _sighting_of(each) for each in caller.present}
            status_request.answer(self._board.folder, seen)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._board.close()


def _sighting_of(process: Process) -> RankStatus:
    if process.is_through:
        return RankStatus("running", process.host, process.pid)
    return RankStatus("starting", process.host, process.pid, process.seconds, line=process.line)
