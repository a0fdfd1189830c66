"""Drives the C test double for CUDA, in a process that launch.py has put it in."""

import contextlib
import ctypes
from ctypes import c_char_p, c_int, c_long

_MAX_TRACED = 4096


class _Traced(ctypes.Structure):
    _fields_ = (("function", c_char_p), ("thread", c_long))


def variable(name, kind=c_int):
    return kind.in_dll(ctypes.CDLL("libcuda.so.1"), f"double_{name}")


@contextlib.contextmanager
def traced():
    """Yields a list that gets the block's CUDA calls at its end, as (thread's id, function)."""
    calls, count, is_tracing = [], variable("traced_count"), variable("is_tracing")
    count.value, is_tracing.value = 0, True
    try:
        yield calls
    finally:
        is_tracing.value = False
    assert count.value <= _MAX_TRACED
    entries = variable("traced", _Traced * _MAX_TRACED)[: count.value]
    calls += [(each.thread, each.function.decode()) for each in entries]
