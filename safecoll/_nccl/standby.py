"""Watches a rank's direct calls while its Python is blocked: standby.py PID CALLS MARKS MESSAGE

CALLS and MARKS are the rank's descriptors of two pages. It imports nothing of torch or safecoll,
and leaves as soon as the rank's own thread is back, or the rank has ended.
"""

import contextlib
import ctypes
import mmap
import os
import signal
import sys
import time

MAX_STREAMS = 160
# After the timeout, an orderly stop gets so long to come first.
MARGIN_SECONDS = 8.0
# A rank that is resumed gets so long to show that it is well.
_RESUMING_SECONDS = 3.0
_TICK_SECONDS = 0.1
# A mark that seems to be further ahead has landed long ago, and the counter has wrapped round.
_MOST_QUEUED = 2**20


class Slot(ctypes.Structure):
    """The direct calls on one stream. The counts wrap round."""

    _fields_ = (
        # The place of the stream's counter among the marks, and the mark of the latest call.
        ("place", ctypes.c_uint32),
        ("issued", ctypes.c_uint32),
        # What had landed when the rank last looked, and since when its next call has been waiting.
        ("seen", ctypes.c_uint32),
        ("since", ctypes.c_double),
    )


class PageLayout(ctypes.Structure):
    """The page that describes a group's calls. Times are by the host's monotonic clock."""

    _fields_ = (
        ("started_at", ctypes.c_double),
        ("timeout", ctypes.c_double),
        ("streams", ctypes.c_uint32),
        ("slots", Slot * MAX_STREAMS),
    )


def _state_of(pid: int) -> bytes:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b") ")[2][:1]
    return b"Z"


def _is_stuck(pid: int, page: PageLayout, marks: memoryview) -> bool:
    started_at = page.started_at
    not_before = time.monotonic() + _RESUMING_SECONDS
    # By slot: what had landed, and when that was first seen.
    waits = {i: (slot.seen, slot.since) for i, slot in enumerate(page.slots) if slot.since}
    looked_at = time.monotonic()
    while started_at and page.started_at == started_at and (state := _state_of(pid)) != b"Z":
        now = time.monotonic()
        if state in b"Tt" or now - looked_at > 1:  # It is suspended, or both of us were.
            not_before = now + _RESUMING_SECONDS
        looked_at = now
        for index, slot in enumerate(page.slots[: page.streams]):
            landed = marks[slot.place]
            if not 0 < (slot.issued - landed) % 2**32 <= _MOST_QUEUED:
                waits.pop(index, None)
            elif index not in waits or waits[index][0] != landed:
                waits[index] = landed, now
        oldest = min((since for _, since in waits.values()), default=now)
        if now >= max(oldest + page.timeout + MARGIN_SECONDS, not_before):
            return True
        time.sleep(_TICK_SECONDS)
    return False


def _map(pid: int, descriptor: str) -> mmap.mmap:
    with open(f"/proc/{pid}/fd/{descriptor}", "r+b") as file:
        return mmap.mmap(file.fileno(), mmap.PAGESIZE)


def _main(pid: int, calls: str, marks: str, message: str) -> None:
    os.closerange(3, 2**16)  # The rank's sockets must close when it ends.
    page = PageLayout.from_buffer(_map(pid, calls))
    if _is_stuck(pid, page, memoryview(_map(pid, marks)).cast("I")):
        with contextlib.suppress(OSError):
            print(message, file=sys.stderr, flush=True)
        os.kill(pid, signal.SIGABRT)
        time.sleep(1)
        if _state_of(pid) != b"Z":
            os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    with contextlib.suppress(OSError):  # The rank has ended.
        _main(int(sys.argv[1]), *sys.argv[2:5])
