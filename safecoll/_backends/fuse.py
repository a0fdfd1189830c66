"""Ends the process unless it is put out in time. It needs neither the GIL nor a thread of ours."""

from __future__ import annotations

import ctypes
import functools
import os
import time
from ctypes import byref, c_int, c_long, c_void_p
from typing import Any

_SIGEV_THREAD = 2


class _Event(ctypes.Structure):
    """A `sigevent` that has a new thread call `function(argument)`."""

    _fields_ = (
        *(("argument", c_void_p), ("signal", c_int), ("kind", c_int)),
        *(("function", c_void_p), ("rest", c_int * 12)),
    )


@functools.cache
def _libc() -> Any:
    return ctypes.PyDLL("librt.so.1", use_errno=True)  # Nothing that is called here blocks.


class Fuse:
    """Two of the kernel's timers. One prints `message`, and a second later the other aborts."""

    def __init__(self, message: str) -> None:
        """Raises OSError, saying why, if there are no timers to be had."""
        libc, self._timers, self._pid = _libc(), list[c_void_p](), os.getpid()
        self._format = ctypes.create_string_buffer(
            message.replace("%", "%%").encode(errors="replace")
        )
        for function in (libc.warnx, libc.abort):
            pointer, timer = ctypes.cast(function, c_void_p), c_void_p()
            event = _Event(ctypes.addressof(self._format), 0, _SIGEV_THREAD, pointer)
            if libc.timer_create(time.CLOCK_MONOTONIC, byref(event), byref(timer)):
                reason = os.strerror(ctypes.get_errno())
                self.discard()
                raise OSError(f"a kernel timer could not be made ({reason})")
            self._timers.append(timer)

    def light(self, seconds: int) -> None:
        """Lighting it again moves it on, and 0 puts it out."""
        for delay, timer in enumerate(self._timers):
            _libc().timer_settime(timer, 0, _expiry(seconds and seconds + delay), None)

    def discard(self) -> None:
        while self._timers and os.getpid() == self._pid:  # A forked child has no timers.
            _libc().timer_delete(self._timers.pop())


@functools.lru_cache(maxsize=16)
def _expiry(seconds: int) -> Any:
    return (c_long * 4)(0, 0, seconds, 0)
