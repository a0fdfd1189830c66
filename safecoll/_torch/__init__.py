"""Torch's private names and what differs between its versions, a file per subject.

A private name is used only behind its row in `features.py`, or through `find` with a default.
"""

from __future__ import annotations

import functools
import gc
import importlib
from itertools import chain, compress, repeat, starmap
from typing import TYPE_CHECKING, Any

import torch
from packaging.version import Version

VERSION = Version(torch.__version__).release[:3]


def find(path: str, default: Any = None) -> Any:
    """What "module" or "module:a.b" names, or `default` if this torch has no such thing."""
    module, _, attributes = path.partition(":")
    try:
        names = filter(None, attributes.split("."))
        return functools.reduce(getattr, names, importlib.import_module(module))
    except (ImportError, AttributeError, RuntimeError):
        return default


# Untyped on purpose: the names and signatures in these depend on the installed torch.
c10d: Any = find("torch.distributed.distributed_c10d")
torch_dist: Any = torch.distributed
untyped_torch: Any = torch
C: Any = find("torch._C")
c10d_bindings: Any = find("torch._C._distributed_c10d")
pytree: Any = find("torch.utils._pytree")

if TYPE_CHECKING:
    from torch._C._distributed_c10d import ProcessGroup as ProcessGroup
    from torch._C._distributed_c10d import ReduceOp as ReduceOp
    from torch._C._distributed_c10d import Work as Work
elif torch.distributed.is_available():
    from torch.distributed.distributed_c10d import ProcessGroup as ProcessGroup
    from torch.distributed.distributed_c10d import ReduceOp as ReduceOp
    from torch.distributed.distributed_c10d import Work as Work


def instances_of(kind: type) -> list[Any]:
    """Return all instances of a class in the process. It takes about 0.1 s.

    One C call does it, so that no other thread runs while everything has an extra reference. That
    would break a tuple which the thread is building, or a tensor which it frees.
    """
    everything: list[Any] = []
    filling = map(everything.extend, starmap(gc.get_objects, [()]))
    found = compress(everything, map(issubclass, map(type, everything), repeat(kind)))
    return list(chain(filling, found, map(list.clear, [everything])))[1:-1]
