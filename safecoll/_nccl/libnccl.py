"""NCCL's C interface, through ctypes. Names and numbers are those of nccl.h."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from typing import TYPE_CHECKING, Any

import torch

from safecoll._torch import direct

SUCCESS = 0
IN_PROGRESS = 7
_RTLD_DL_LINKMAP = 2  # RTLD_DI_LINKMAP too.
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
_NUMBERS: dict[object, int] = dict([*OPS.items(), *DTYPES.items()])
_NUMBERS_FOR_BOOLS = _NUMBERS | {"SUM": OPS["MAX"]}  # Their sum is a logical or.

# A function's name, then its arguments up to the communicator, with a dtype and an op as in a step.
Call = tuple[Any, ...]
# A function that converts nothing, and one set of arguments for it, as `starmap` takes them.
Bound = tuple[Callable[..., int], tuple[tuple[Any, ...]]]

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
    "ncclCommCount": (c_int, c_void_p, POINTER(c_int)),
    "ncclCommUserRank": (c_int, c_void_p, POINTER(c_int)),
    "ncclGetErrorString": (c_char_p, c_int),
    "ncclGetLastError": (c_char_p, c_void_p),
}


class Library:
    """A libnccl. Its functions release the GIL, so the watchdog runs while one blocks."""

    def __init__(self, find: Callable[[str], Any]) -> None:
        for symbol, (result, *arguments) in SIGNATURES.items():
            function = vars(self)[symbol] = find(symbol)
            function.restype = result
            function.argtypes = arguments
        self._unchecked = {symbol: find(symbol) for symbol in SIGNATURES}

    if TYPE_CHECKING:

        def __getattr__(self, symbol: str) -> Any: ...

    def bind(self, communicator: int, stream: int, symbol: str, *arguments: Any) -> Bound:
        """Converting arguments is most of what ctypes costs, and the same ones come every step."""
        where = (communicator, stream) if arguments else ()
        numbers = _NUMBERS_FOR_BOOLS if torch.bool in arguments else _NUMBERS
        pairs = zip(SIGNATURES[symbol][1:], arguments + where, strict=True)
        converted = [kind.from_param(numbers.get(value, value)) for kind, value in pairs]
        return self._unchecked[symbol], (tuple(converted),)

    def ask(self, function: Any, *arguments: int) -> int:
        """Call a function that answers through its last argument."""
        answer = c_int()
        self.check(function.__name__, function(*arguments, ctypes.byref(answer)))
        return answer.value

    def async_error(self, communicator: int) -> str | None:
        result = self.ask(self.ncclCommGetAsyncError, communicator)
        if result in (SUCCESS, IN_PROGRESS):
            return None
        return self._explain(result, "")

    def check(self, symbol: str, result: int) -> None:
        if result != SUCCESS:
            raise torch.distributed.DistBackendError(self._explain(result, f" in {symbol}"))

    def _explain(self, result: int, where: str) -> str:
        text = self.ncclGetErrorString(result).decode(errors="replace")
        # NCCL keeps one last error for the process, and ignores the communicator.
        last = (self.ncclGetLastError(None) or b"").decode(errors="replace").strip()
        return f"NCCL error {result}{where}: {text}" + (f"\nLast error: {last}" if last else "")


@functools.cache
def load() -> Library:
    """The functions that torch calls, as only those can use its communicators.

    Raises OSError, saying why, if there are none.
    """
    try:
        caller = ctypes.CDLL(direct.LIBRARY_THAT_CALLS_NCCL, os.RTLD_NOLOAD | os.RTLD_LAZY)
        return Library(functools.partial(_as_linked, caller))
    except (OSError, AttributeError):
        raise OSError("this build of torch does not use a shared libnccl") from None


class _LinkMap(ctypes.Structure):
    """The loader's record of one shared library."""

    _fields_ = [(name, c_void_p) for name in ("base", "name", "dynamic", "next", "previous")]


def _as_linked(caller: ctypes.CDLL, symbol: str) -> Any:
    """A global one that was loaded earlier, as by LD_PRELOAD, comes before the caller's own."""
    own = caller[symbol]
    process = ctypes.CDLL(None)
    if not hasattr(process, symbol):
        return own
    libdl = ctypes.CDLL("libdl.so.2")
    found = c_void_p()
    entry = c_void_p()
    libdl.dladdr1(process[symbol], (c_void_p * 4)(), ctypes.byref(found), _RTLD_DL_LINKMAP)
    libdl.dlinfo(c_void_p(caller._handle), _RTLD_DL_LINKMAP, ctypes.byref(entry))
    earlier = entry.value
    while earlier and earlier != found.value:
        earlier = _LinkMap.from_address(earlier).previous
    if earlier:
        return process[symbol]
    return own
