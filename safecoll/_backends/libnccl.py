"""NCCL's C interface, through ctypes. Names and numbers are those of nccl.h."""

from __future__ import annotations

import ctypes
import functools
import os
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

import torch

from safecoll._torch import nccl

SUCCESS, IN_PROGRESS = 0, 7
# Torch numbers its ops differently.
OPS = {"SUM": 0, "PRODUCT": 1, "MAX": 2, "MIN": 3, "AVG": 4}
# Every other dtype is staged as one of these.
DTYPES = {
    torch.int8: 0,
    torch.uint8: 1,
    torch.bool: 1,
    torch.int32: 2,
    torch.int64: 4,
    torch.float16: 6,
    torch.float32: 7,
    torch.float64: 8,
    torch.bfloat16: 9,
}

_DATA = (c_void_p, c_size_t, c_int)  # A buffer, a count and a dtype.
_WHERE = (c_void_p, c_void_p)  # A communicator and a stream.
# The type of each function's result, then of its arguments.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ncclAllReduce": (c_int, c_void_p, *_DATA, c_int, *_WHERE),
    "ncclReduce": (c_int, c_void_p, *_DATA, c_int, c_int, *_WHERE),
    "ncclBroadcast": (c_int, c_void_p, *_DATA, c_int, *_WHERE),
    "ncclAllGather": (c_int, c_void_p, *_DATA, *_WHERE),
    "ncclReduceScatter": (c_int, c_void_p, *_DATA, c_int, *_WHERE),
    "ncclSend": (c_int, *_DATA, c_int, *_WHERE),
    "ncclRecv": (c_int, *_DATA, c_int, *_WHERE),
    "ncclGroupStart": (c_int,),
    "ncclGroupEnd": (c_int,),
    "ncclCommGetAsyncError": (c_int, c_void_p, POINTER(c_int)),
    "ncclCommCuDevice": (c_int, c_void_p, POINTER(c_int)),
    "ncclGetVersion": (c_int, POINTER(c_int)),
    "ncclGetErrorString": (c_char_p, c_int),
    "ncclGetLastError": (c_char_p, c_void_p),
}


class Library(ctypes.CDLL):
    """A libnccl. Its functions release the GIL, so the watchdog runs while one blocks."""

    def __init__(self, name: str, mode: int = ctypes.DEFAULT_MODE) -> None:
        super().__init__(name, mode)
        for symbol, (result, *arguments) in SIGNATURES.items():
            function = getattr(self, symbol)
            function.restype, function.argtypes = result, arguments

    def version(self) -> tuple[int, int, int]:
        code = self.ask(self.ncclGetVersion)
        return code // 10000, code // 100 % 100, code % 100

    def ask(self, function: Any, *arguments: int) -> int:
        """Call a function that answers through its last argument."""
        answer = c_int()
        self.check(function, function(*arguments, ctypes.byref(answer)))
        return answer.value

    def check(self, function: Any, result: int) -> None:
        if result == SUCCESS:
            return
        text = self.ncclGetErrorString(result).decode(errors="replace")
        # NCCL keeps one last error for the process, and ignores the communicator.
        last = (self.ncclGetLastError(None) or b"").decode(errors="replace").strip()
        raise torch.distributed.DistBackendError(
            f"NCCL error {result} in {function.__name__}: {text}"
            + (f"\nLast error: {last}" if last else "")
        )


@functools.cache
def load() -> Library:
    """The copy that torch has loaded, as only that one can use torch's communicators.

    Raises OSError, saying why, if there is none.
    """
    try:
        library = Library("libnccl.so.2", os.RTLD_NOLOAD | os.RTLD_LAZY)
    except (OSError, AttributeError):
        raise OSError("this build of torch does not use a shared libnccl.so.2") from None
    versions = library.version(), nccl.version()
    if versions[0] != versions[1]:
        loaded, expected = (".".join(map(str, version)) for version in versions)
        raise OSError(f"libnccl.so.2 is version {loaded}, but torch was built with {expected}")
    return library
