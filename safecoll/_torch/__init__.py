"""Torch's private names and what differs between its versions, a file per subject."""

from typing import Any

import torch
from packaging.version import Version
from torch._C._distributed_c10d import ProcessGroup as ProcessGroup
from torch._C._distributed_c10d import ReduceOp as ReduceOp
from torch._C._distributed_c10d import Work as Work
from torch.distributed import distributed_c10d
from torch.utils import _pytree

VERSION = Version(torch.__version__).release[:3]

# Untyped on purpose: the names and signatures in these depend on the installed torch.
c10d: Any = distributed_c10d
torch_dist: Any = torch.distributed
untyped_torch: Any = torch
C: Any = torch._C
pytree: Any = _pytree
