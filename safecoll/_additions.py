"""The names that safecoll adds to those of torch.distributed."""

import safecoll.functional as functional
from safecoll._coordination.lockstep import all_ranks, any_rank, in_lockstep
from safecoll._coordination.main_rank import main_first, run_on_main
from safecoll._coordination.setup import is_main, setup
from safecoll._lifecycle import is_watching, watch
from safecoll._patch import is_patched, patch, unpatch
from safecoll._replicas import assert_distinct, assert_same

__all__ = [
    "all_ranks",
    "any_rank",
    "assert_distinct",
    "assert_same",
    "functional",
    "in_lockstep",
    "is_main",
    "is_patched",
    "is_watching",
    "main_first",
    "patch",
    "run_on_main",
    "setup",
    "unpatch",
    "watch",
]
