"""`_coalescing_manager`, which defers the calls in its block."""

from __future__ import annotations

import inspect
import weakref
from types import GeneratorType
from typing import Any

import torch

from safecoll._torch import c10d, features, find, instances_of

# Not empty while any group is in such a block.
queues: dict[Any, list[Any]] = find(
    "torch.distributed.distributed_c10d:_world.pg_coalesce_state", {}
)


def queue_of(group: Any) -> list[Any] | None:
    """The calls queued so far inside the block; None outside it."""
    if not features.COALESCING.works:
        return None
    queue: list[Any] | None = c10d._world.pg_coalesce_state.get(group)
    return queue


def end_with_its_block(group: Any) -> None:
    """Make the group leave coalescing mode even if an exception ends the `with` block.

    Torch's manager has no `finally`: after an exception it queues every later all_reduce for
    ever. Its generator is the only sign of whether the block is still open. Slow: for errors only.
    """
    state = c10d._world.pg_coalesce_state
    queue = queue_of(group)
    code = inspect.unwrap(c10d._coalescing_manager).__code__

    def leave(device: torch.device | None) -> None:
        if state.get(group) is queue:
            del state[group]
            if device:
                group._end_coalescing(device)

    for found in instances_of(GeneratorType):
        if found.gi_code is code and found.gi_frame is not None:
            variables = found.gi_frame.f_locals
            if variables.get("op_list") is queue:
                weakref.finalize(found, leave, variables["device"])
