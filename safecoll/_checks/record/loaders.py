"""Where a DataLoader's workers are stuck. No other process can read their stacks, so they tell."""

from __future__ import annotations

import contextlib
import functools
import glob
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from torch.utils.data import get_worker_info

from safecoll._checks import times
from safecoll._checks.record import folder
from safecoll._checks.record.board import Board
from safecoll._faults import site, threads
from safecoll._torch import frames

_boards: list[Board] = []


def follow(board: Board) -> Callable[[], None]:
    """Watch the workers that are forked from now on. Returns what ends that."""
    _listen_for_forks()
    _boards[:] = [board]
    return _boards.clear


@functools.cache
def _listen_for_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_in_a_child)


def _in_a_child() -> None:
    boards = _boards.copy()
    _boards.clear()
    if not (boards and boards[0].folder):
        return
    callers = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())]
    if any(map(frames.is_starting_workers, callers)):
        arguments = _prefix_of(boards[0]), threading.get_ident()
        with contextlib.suppress(RuntimeError):  # No more threads are to be had.
            threading.Thread(None, _watch, "safecoll-loader", arguments, daemon=True).start()


def _prefix_of(board: Board) -> str:
    return os.path.join(board.folder or "", f"loader-{board.rank}-")


def _watch(prefix: str, worker: int) -> None:
    """In a worker: write its line for as long as one batch takes."""
    batch = None
    began = 0.0
    while True:
        time.sleep(times.LOADER_TICK)
        before = batch
        batch, line = _fetch_in(worker)
        if batch is None or batch is not before:
            began = time.time()
            continue
        info = get_worker_info()
        with contextlib.suppress(OSError):
            folder.require_private(os.path.dirname(prefix))
            draft = Path(f"{prefix}{info.id if info else 0}.new")
            draft.write_text(json.dumps([began, time.time(), line]))
            draft.replace(draft.with_suffix(".json"))


def _fetch_in(worker: int) -> tuple[object, str]:
    """The frame of the current fetch, and the line that it has got to."""
    stack = threads.frames_of(worker)
    for frame in stack:
        if frames.is_fetching_a_batch(frame.f_code):
            return frame, str(site.capture(stack[0]))
    return None, ""


def line_of_a_worker(board: Board, thread: int | None) -> str | None:
    """If the thread waits for a DataLoader, that of the worker which has been busy for longest."""
    stack = threads.frames_of(thread)
    if not (board.folder and any(frames.is_waiting_for_a_worker(each.f_code) for each in stack)):
        return None
    busy: list[tuple[float, str]] = []
    for path in glob.glob(glob.escape(_prefix_of(board)) + "*.json"):
        with contextlib.suppress(OSError, ValueError):
            began, written, line = json.loads(Path(path).read_text())
            if time.time() - written < times.FROZEN:
                busy.append((began, line))
    if not busy:
        return ""
    return min(busy)[1]
