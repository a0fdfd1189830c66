"""Torch's private names and what differs between its versions, a file per subject.

A private name is used only behind its row in `features.py`, or through `find` with a default.
"""

import functools
import importlib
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
