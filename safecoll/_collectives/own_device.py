"""Which device is this rank's, and how its work there is finished."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from safecoll._buffers import pending
from safecoll._communicator import finish_all_copies
from safecoll._torch import c10d, groups
from safecoll._torch.devices import Accelerator


def device_index(accelerator: Accelerator, group: Any) -> int:
    """A bound device, else the one that this rank works on."""
    for candidate in (group, c10d.GroupMember.WORLD):
        bound = getattr(candidate, "bound_device_id", None)
        if bound is not None and bound.type == accelerator.type and bound.index is not None:
            return int(bound.index)

    # Device 0 is current until the program chooses one, so alone it proves nothing.
    if accelerator.is_in_use() and (current := accelerator.current()):
        return current
    rank = os.environ.get("LOCAL_RANK") or (c10d.get_rank() if c10d.is_initialized() else 0)
    expected = int(rank) % max(accelerator.count(), 1)
    used = _used_devices(accelerator)
    return used[0] if used and expected not in used else expected


def _used_devices(accelerator: Accelerator) -> list[int]:
    return [index for index in range(accelerator.count()) if accelerator.has_context(index)]


def backend_knows_better(accelerator: Accelerator, group: Any) -> bool:
    """With several devices in use, a wrong guess would have one rank open a new communicator."""
    return (
        getattr(group, "bound_device_id", None) is None
        and len(_used_devices(accelerator)) > 1
        and groups.has_run_a_collective(group, accelerator.type)
    )


def finish_device_work(
    accelerator: Accelerator, indices: Sequence[int], awaits_stream: bool = False
) -> None:
    """Wait for whole devices, unless that could deadlock.

    An unfinished send or receive may need what its peer does only after meeting this rank.
    `awaits_stream` says that the caller will wait for the current stream in any case.
    """
    # A device without a context has no work, and waiting for it would create one.
    indices = [index for index in indices if accelerator.has_context(index)]
    if not indices or accelerator.is_capturing():
        return
    if awaits_stream and pending.has_unfinished_transfers():
        accelerator.finish_stream(indices[0])
    if not pending.has_unfinished_transfers():
        finish_all_copies()
        for index in indices:
            accelerator.synchronize(index)
