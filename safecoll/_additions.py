"""The names that safecoll adds to those of torch.distributed."""

import safecoll.functional as functional
from safecoll._checks.session import watch
from safecoll._coordination import all_ranks, any_rank, in_lockstep, main_first, run_on_main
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
