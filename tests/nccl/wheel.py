"""The real libnccl.so.2 and nccl.h of NVIDIA's wheel, and a compiler that uses that header."""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

DTYPE_NAMES = {
    torch.int8: "ncclInt8",
    torch.uint8: "ncclUint8",
    torch.bool: "ncclUint8",
    torch.int32: "ncclInt32",
    torch.int64: "ncclInt64",
    torch.bfloat16: "ncclBfloat16",
    torch.float16: "ncclFloat16",
    torch.float32: "ncclFloat32",
    torch.float64: "ncclFloat64",
}
OP_NAMES = {
    "SUM": "ncclSum",
    "PRODUCT": "ncclProd",
    "AVG": "ncclAvg",
    "MAX": "ncclMax",
    "MIN": "ncclMin",
}
_COMPILER = os.environ.get("CC", "cc")
_DOUBLES = Path(__file__).parent / "doubles"


def folder():
    nvidia = importlib.util.find_spec("nvidia")
    for location in nvidia.submodule_search_locations if nvidia else ():
        if Path(location, "nccl/include/nccl.h").exists():
            return Path(location, "nccl")
    pytest.skip("needs NCCL: a CUDA build of torch, or pip install nvidia-nccl-cu12")


def library():
    return str(folder() / "lib/libnccl.so.2")


def compile_c(*arguments):
    """The compiler's output. The few CUDA types that nccl.h needs come from doubles/include."""
    if not shutil.which(_COMPILER):
        pytest.skip(f"needs a C compiler, and {_COMPILER} was not found")
    command = [_COMPILER, f"-I{_DOUBLES}/include", f"-I{folder()}/include", *map(str, arguments)]
    done = subprocess.run(command, cwd=_DOUBLES, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def build(target, *sources):
    """A shared library from C files in doubles/, known to the loader by its file's name."""
    flags = "-O2", "-Wall", "-shared", "-fPIC", "-fwrapv", "-fno-strict-aliasing"
    compile_c(*flags, *sources, f"-Wl,-soname,{target.name}", "-Wl,-Bsymbolic", "-o", target)
    return str(target)


@functools.cache
def header():
    """nccl.h as a C compiler sees it, with its macros."""
    return compile_c("-E", "-P", "-dD", folder() / "include/nccl.h")


@functools.cache
def numbers():
    """Every enumerator and macro of the header that is given as a number."""
    pairs = re.findall(r"\b(nccl\w+)\s*=\s*(\d+)\s*[,}]", header())
    pairs += re.findall(r"#define (NCCL_\w+) (\d+)\n", header())
    return {name: int(number) for name, number in pairs}
