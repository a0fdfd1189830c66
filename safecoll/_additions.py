"""The names that safecoll adds to those of torch.distributed."""

import safecoll.functional as functional
from safecoll._checks.monitor.session import watch
from safecoll._coordination.lockstep import all_ranks, any_rank, in_lockstep
from safecoll._coordination.main_rank import main_first, run_on_main
from safecoll._patch import is_patched, patch, unpatch

__all__ = [
    "all_ranks",
    "any_rank",
    "functional",
    "in_lockstep",
    "is_patched",
    "main_first",
    "patch",
    "run_on_main",
    "unpatch",
    "watch",
]
