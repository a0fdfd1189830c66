"""Ends a process whose direct call is stuck while Python cannot run, as when the GIL is held.

If the deadline's thread misses its turn, a kernel timer starts `standby.py` as a process. That
needs neither the GIL nor a thread of ours. It maps the GPU's marks, and a page that says which of
them the group's calls wait for.
"""

import ctypes
import functools
import mmap
import os
import shlex
import sys
import time
from ctypes import byref, c_int, c_long, c_void_p
from typing import Any

from safecoll._nccl import marks, standby
from safecoll._nccl.standby import PageLayout

_SIGEV_THREAD = 2
STANDBY_AFTER_SECONDS = 2

# The files of groups that have ended. None is closed, because a standby process may be opening it.
_spare: list[int] = []


class _SigEvent(ctypes.Structure):
    """A `sigevent` that has a new thread call `function(argument)`."""

    _fields_ = (
        *(("argument", c_void_p), ("signal", c_int), ("kind", c_int)),
        *(("function", c_void_p), ("rest", c_int * 12)),
    )


@functools.cache
def _libc() -> Any:
    return ctypes.PyDLL("librt.so.1", use_errno=True)  # Nothing that is called here blocks.


class KillTimer:
    """Ends the process when a call is overdue and Python cannot run. A `Deadline` guards it."""

    def __init__(self, marks_page: marks.Page, message: str, may_kill: bool) -> None:
        """Raises OSError, saying why, if there can be none."""
        if marks_page.descriptor < 0:
            raise OSError("this Python has no os.memfd_create")
        if not sys.executable:
            raise OSError("Python does not know its own executable")
        self._descriptor = _spare.pop() if _spare else marks.new_file()
        self.page = PageLayout.from_buffer(mmap.mmap(self._descriptor, mmap.PAGESIZE))
        ctypes.memset(ctypes.addressof(self.page), 0, ctypes.sizeof(self.page))
        self._pid = os.getpid()
        self._timer = c_void_p()
        self._has_timer = False
        if not may_kill:
            return
        files = self._descriptor, marks_page.descriptor
        words = sys.executable, "-I", "-S", standby.__file__, self._pid, *files, message
        # In the background, because `system` ignores Ctrl-C for as long as it waits.
        self._command = ctypes.create_string_buffer(os.fsencode(shlex.join(map(str, words)) + " &"))
        system = ctypes.cast(_libc().system, c_void_p)
        event = _SigEvent(ctypes.addressof(self._command), 0, _SIGEV_THREAD, system)
        if _libc().timer_create(time.CLOCK_MONOTONIC, byref(event), byref(self._timer)):
            raise OSError(f"a kernel timer could not be made ({os.strerror(ctypes.get_errno())})")
        self._has_timer = True

    def start(self, timeout: float) -> None:
        """Starting it again moves it on."""
        self.page.timeout = timeout
        self.page.started_at = time.monotonic()
        self._set(STANDBY_AFTER_SECONDS)

    def cancel(self) -> None:
        self.page.started_at = 0
        self._set(0)

    def discard(self) -> None:
        if os.getpid() == self._pid:  # A forked child has no timers.
            self.cancel()
            if self._has_timer:
                _libc().timer_delete(self._timer)
            self._has_timer = False
            _spare.append(self._descriptor)

    def _set(self, seconds: int) -> None:
        if self._has_timer:
            _libc().timer_settime(self._timer, 0, (c_long * 4)(0, 0, seconds, 0), None)
