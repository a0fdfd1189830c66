"""Which device is this rank's, and how its work there is finished."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Sequence
from typing import Any

import torch

from safecoll._core.buffers import pending
from safecoll._core.communicator import finish_all_copies
from safecoll._faults.threads import has_the_program_several_threads
from safecoll._torch import c10d, groups
from safecoll._torch.devices import Accelerator

_ENDING_SECONDS = 0.1


def bound_index(accelerator: Accelerator, group: Any) -> int | None:
    return _index_of(getattr(group, "bound_device_id", None), accelerator)


def device_index(accelerator: Accelerator, group: Any) -> int:
    """A bound device, else the one that this rank works on."""
    for each in (group, c10d.GroupMember.WORLD):
        index = bound_index(accelerator, each)
        if index is not None:
            return index

    # Device 0 is current until the program chooses one, so alone it proves nothing.
    if accelerator.is_in_use():
        current = accelerator.current()
        if current:
            return current
    rank = os.environ.get("LOCAL_RANK") or (c10d.get_rank() if c10d.is_initialized() else 0)
    expected = int(rank) % max(accelerator.count(), 1)
    used = _used_devices(accelerator)
    if used and expected not in used:
        return used[0]
    return expected


@functools.cache  # Torch is slow to spell a device's type.
def _index_of(device: torch.device | None, accelerator: Accelerator) -> int | None:
    if device is not None and device.type == accelerator.type:
        return device.index
    return None


def _used_devices(accelerator: Accelerator) -> list[int]:
    return list(filter(accelerator.has_context, range(accelerator.count())))


def backend_knows_better(accelerator: Accelerator, group: Any) -> bool:
    """With several devices in use, a wrong guess would have one rank open a new communicator."""
    has_several = len(_used_devices(accelerator)) > 1
    return has_several and groups.has_run_a_collective(group, accelerator.type)


def finish_device_work(
    accelerator: Accelerator,
    indices: Sequence[int],
    meeting: int | None = None,
    awaits_stream: bool = False,
) -> bool:
    """Wait for whole devices, unless that could deadlock. Returns False in that case.

    A transfer, or a collective of another group, may need what a peer does only after meeting this
    rank. `meeting` is the id of the group, if they meet on the device. `awaits_stream` says that
    the caller will wait for the current stream in any case.
    """
    # A device without a context has no work, and waiting for it would create one.
    indices = list(filter(accelerator.has_context, indices))
    if not indices or accelerator.is_capturing():
        return True
    may_capture = has_the_program_several_threads()
    if may_capture and any(map(accelerator.is_another_thread_capturing, indices)):
        return True
    if pending.may_wait_for_a_peer(meeting):
        if awaits_stream:
            accelerator.finish_stream(indices[0])
        if pending.may_wait_for_a_peer(meeting):
            return False
    finish_all_copies()
    for index in indices:
        accelerator.synchronize(index)
    return True


def finish_device_work_after_meeting(accelerator: Accelerator, indices: Sequence[int]) -> None:
    """Collectives that were unfinished only because a peer was late end about now."""
    deadline = time.monotonic() + _ENDING_SECONDS
    while not finish_device_work(accelerator, indices):
        if pending.has_transfers() or time.monotonic() > deadline:
            return
        time.sleep(0.0002)
