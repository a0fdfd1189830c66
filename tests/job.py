"""Runs a function on forked ranks through to the interpreter's exit, to see how they end.

`run()` starts this file as a program, so that the ranks have no pytest to return into.
"""

import functools
import importlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch

from safecoll._faults.logs import INTERNAL_ERROR
from tests import programs
from tests.differential import status_of
from tests.ranks import join as join_gloo


class Ending(NamedTuple):
    statuses: list  # An exit status, a negated signal, or "hung".
    outputs: list


def run(body, *arguments, ranks=2, join=join_gloo, seconds=40, env=None):
    """Call `body(rank, join, *arguments)` on each rank. Calling `join` forms the group."""
    with tempfile.TemporaryDirectory() as folder:
        names = [[function.__module__, function.__name__] for function in (body, join)]
        job = json.dumps([names, arguments, ranks, seconds, folder])
        variables = {"PYTHONPATH": os.environ.get("PYTHONPATH", "")} | (env or {})
        programs.run([sys.executable, "-m", __name__, job], env=variables, timeout=seconds + 60)
        statuses = json.loads(Path(folder, "statuses").read_text())
        outputs = [Path(folder, f"{rank}.log").read_text() for rank in range(ranks)]
        assert INTERNAL_ERROR not in "".join(outputs), outputs
        return Ending(statuses, outputs)


def _be_a_rank(names, arguments, rank, ranks, folder):
    log = os.open(f"{folder}/{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    # Imported after the fork, since a module may start CUDA.
    body, join = (getattr(importlib.import_module(module), name) for module, name in names)
    body(rank, functools.partial(join, rank, ranks, folder), *arguments)
    sys.exit(0)


if __name__ == "__main__":
    names, arguments, ranks, seconds, folder = json.loads(sys.argv[1])
    torch.set_num_threads(1)
    pids = [os.fork() or _be_a_rank(names, arguments, r, ranks, folder) for r in range(ranks)]
    deadline = time.monotonic() + seconds
    Path(folder, "statuses").write_text(json.dumps([status_of(pid, deadline) for pid in pids]))
