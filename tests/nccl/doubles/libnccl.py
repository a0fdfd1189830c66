"""Drives the C test double for libnccl, in a process that launch.py has put it in."""

import contextlib
import ctypes
import functools
import os
from ctypes import c_char_p, c_double, c_int, c_long, c_size_t, c_void_p
from typing import NamedTuple

from tests.nccl import wheel


class _Record(ctypes.Structure):
    _fields_ = (
        *(("function", c_char_p), ("send", c_void_p), ("receive", c_void_p), ("count", c_size_t)),
        *(("dtype", c_int), ("op", c_int), ("peer", c_int)),
        *(("comm", c_void_p), ("stream", c_void_p), ("launch", c_long)),
        ("premultiplier", c_double),
    )


class Call(NamedTuple):
    """`dtype` and `op` are numbers of nccl.h. `peer` is a collective's root."""

    function: str
    send: int | None
    receive: int | None
    count: int
    dtype: int
    op: int = -1
    peer: int = -1


class LibncclDouble(ctypes.CDLL):
    def variable(self, name, kind=c_long):
        return kind.in_dll(self, f"double_{name}")

    def records(self):
        """The calls since they were last asked for."""
        count = self.variable("call_count")
        ring, end = self.variable("calls", _Record * 1024), count.value
        count.value = 0
        return [_Record.from_buffer_copy(ring[n % 1024]) for n in range(end)[-1024:]]

    def calls(self):
        return [
            Call(r.function.decode(), *(getattr(r, field) for field in Call._fields[1:]))
            for r in self.records()
        ]

    def script(self, *names, then="ncclSuccess"):
        """Have the next calls return the results of these names."""
        self.variable("usual_result", c_int).value = wheel.numbers()[then]
        results = [wheel.numbers()[name] for name in reversed(names)]
        self.variable("script", c_int * 64)[: len(results)] = results
        self.variable("script_length", c_int).value = len(results)

    def mute(self):
        """From now on calls are recorded afresh, and not run."""
        self.records()
        self.variable("is_mute", c_int).value = True

    @contextlib.contextmanager
    def muted(self):
        self.mute()
        try:
            yield self
        finally:
            self.variable("is_mute", c_int).value = False
            self.script()


@functools.cache
def load():
    return LibncclDouble("libnccl.so.2", os.RTLD_NOLOAD | os.RTLD_LAZY)
