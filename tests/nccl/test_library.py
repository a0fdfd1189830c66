"""The binding, against the real libnccl.so.2 and nccl.h. None of this needs a GPU."""

import ctypes
import re

import pytest
import torch

from safecoll._core.buffers.layout import WIRE_DTYPES
from safecoll._nccl import libnccl
from safecoll._torch import nccl
from tests.nccl import wheel
from tests.nccl.wheel import DTYPE_NAMES, OP_NAMES
from tests.ranks import on_ranks

C_TYPES = {
    **dict.fromkeys(["int", "ncclResult_t", "ncclDataType_t", "ncclRedOp_t"], ctypes.c_int),
    **dict.fromkeys(["void*", "ncclComm_t", "cudaStream_t"], ctypes.c_void_p),
    **dict.fromkeys(["int*", "ncclResult_t*"], ctypes.POINTER(ctypes.c_int)),
    "size_t": ctypes.c_size_t,
    "char*": ctypes.c_char_p,
}


@pytest.fixture
def path():
    wheel.header()
    return wheel.library()


def bind(path):
    return libnccl.Library(ctypes.CDLL(path).__getitem__)


def test_the_enums_are_the_headers():
    numbers = wheel.numbers()
    assert {dtype: numbers[DTYPE_NAMES[dtype]] for dtype in WIRE_DTYPES} == libnccl.DTYPES
    ops = ("SUM", "PRODUCT", "MIN", "MAX", "AVG")
    assert {op: numbers[OP_NAMES[op]] for op in ops} == libnccl.OPS
    results = libnccl.SUCCESS, libnccl.IN_PROGRESS
    assert results == (numbers["ncclSuccess"], numbers["ncclInProgress"])


@pytest.mark.parametrize("symbol", libnccl.SIGNATURES)
def test_the_signature_is_the_headers(symbol):
    [(result, parameters)] = re.findall(rf"([\w *]+)\b{symbol}\(([^)]*)\);", wheel.header())
    types = [result, *re.findall(r"([\w\s]+[\s*]+)\w+\s*(?:,|$)", parameters)]
    declared = [C_TYPES[re.sub(r"\bconst\b|\s", "", each)] for each in types]
    assert tuple(declared) == libnccl.SIGNATURES[symbol]


def test_the_headers_types_have_the_sizes_that_the_binding_assumes(tmp_path):
    checks = [
        f'_Static_assert(sizeof({c}) == {ctypes.sizeof(t)}, "{c}");' for c, t in C_TYPES.items()
    ]
    (source := tmp_path / "sizes.c").write_text("\n".join(["#include <nccl.h>", *checks]))
    assert wheel.compile_c("-fsyntax-only", source) == ""


# These load the library, so each gets a process of its own.


@on_ranks(1)
def test_every_symbol_resolves(join, path):
    library = bind(path)
    for symbol, (result, *arguments) in libnccl.SIGNATURES.items():
        function = getattr(library, symbol)
        assert (function.restype, list(function.argtypes)) == (result, arguments)


@on_ranks(1)
def test_a_real_error_becomes_an_exception_with_nccls_text(join, path):
    library, invalid = bind(path), wheel.numbers()["ncclInvalidArgument"]
    for symbol, (_, *arguments) in libnccl.SIGNATURES.items():
        if len(arguments) > 2:  # A call that sends, given no communicator.
            function = getattr(library, symbol)
            with pytest.raises(torch.distributed.DistBackendError) as caught:
                library.check(function.__name__, function(*[0] * len(arguments)))
            assert str(caught.value).startswith(f"NCCL error {invalid} in {symbol}: invalid argum")
    with pytest.raises(RuntimeError, match=r"(?s)ncclCommCuDevice: invalid.*comm argument is NULL"):
        library.ask(library.ncclCommCuDevice, 0)


@on_ranks(1)
def test_only_the_library_that_torch_calls_is_used(join, path, tmp_path):
    (source := tmp_path / "other.c").write_text("int ncclAllReduce(void) { return 1; }")
    ctypes.CDLL(wheel.build(tmp_path / "other.so", source), ctypes.RTLD_GLOBAL)  # Too late.
    real = ctypes.CDLL(path)
    if not nccl.version():
        with pytest.raises(OSError, match="does not use a shared libnccl"):
            libnccl.load()
        return
    bound, own = (ctypes.cast(e.ncclAllReduce, ctypes.c_void_p) for e in (libnccl.load(), real))
    assert bound.value == own.value and not torch.cuda.is_initialized()
