"""The few functions of the CUDA driver that torch does not offer, from the library that it loaded.

Unlike a call of the CUDA runtime, one of these that fails leaves no error for the next kernel.
"""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from ctypes import byref, c_size_t, c_uint64, c_void_p

import torch

_INVALID_CONTEXT = 201
_NON_BLOCKING_STREAM = 1
_PORTABLE_AND_MAPPED = 3


@functools.cache
def function(name: str) -> Callable[..., int]:
    """Return a function of the driver, or raise OSError if it has none of that name."""
    try:
        return ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD | os.RTLD_LAZY)[name]
    except (OSError, AttributeError):
        raise OSError(f"the CUDA driver has no {name}") from None


def retry(name: str, result: int, call: Callable[[], int]) -> None:
    """Repeat a call that has failed with `result`, or raise OSError if it cannot succeed."""
    if result == _INVALID_CONTEXT:  # This thread has yet to use CUDA.
        torch.cuda.current_stream().query()
        result = call()
    if result:
        raise OSError(f"{name} gave error {result}")


def _call(name: str, *arguments: object) -> None:
    call = functools.partial(function(name), *arguments)
    retry(name, call(), call)


def register(address: int, size: int) -> None:
    """Pin host memory, so that every GPU can write to it."""
    _call("cuMemHostRegister_v2", c_void_p(address), c_size_t(size), _PORTABLE_AND_MAPPED)


def device_address_of(address: int) -> int:
    """Return the current device's address of registered memory, which differs under WSL2."""
    found = c_uint64()
    _call("cuMemHostGetDevicePointer_v2", byref(found), c_void_p(address), 0)
    return found.value


def new_stream() -> int:
    """Create a stream on the current device. Torch's come from a pool, and so may be shared."""
    made = c_void_p()
    _call("cuStreamCreate", byref(made), _NON_BLOCKING_STREAM)
    return made.value or 0
