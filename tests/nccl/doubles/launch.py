"""Runs a command on the test doubles for CUDA and libnccl, under torch's real NCCL backends.

    python -m tests.nccl.doubles.launch python -m pytest tests/gpu

It needs a CUDA build of torch, and no GPU. It shows what is sent and received, and nothing about
NCCL's kernels or a GPU's speed.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.nccl import wheel
from tests.programs import ROOT

_BOOT = "from tests.nccl.doubles import kernels\nkernels.install()\n"


def environment(folder):
    """Build the doubles in `folder`, and return the variables that make Python use them."""
    cuda = wheel.build(folder / "libcuda.so.1", "cuda.c", "-finstrument-functions")
    nccl = wheel.build(folder / "libnccl.so.2", "libnccl.c", "wire.c")
    (folder / "sitecustomize.py").write_text(_BOOT)
    return {
        # The real library comes last, for the symbols that torch links to but never calls here.
        "LD_PRELOAD": f"{cuda} {nccl} {wheel.library()}",
        "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)]),
        "CUDA_DOUBLE_DEVICES": os.environ.get("CUDA_DOUBLE_DEVICES", "4"),
        "NCCL_DOUBLE_FOLDER": str(folder),
    }


if __name__ == "__main__":
    import torch

    if not (torch.version.cuda and torch.distributed.is_nccl_available()):
        sys.exit(f"torch {torch.__version__} is not a CUDA build with NCCL.")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        sys.exit(subprocess.call(sys.argv[1:], env=os.environ | environment(Path(name))))
