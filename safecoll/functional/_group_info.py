"""The ranks that a call runs on: a group, or this process alone if there is none."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from safecoll._core.collectives.arguments import resolve_group
from safecoll._core.collectives.device_barrier import device_index
from safecoll._torch import c10d, devices, groups
from safecoll._torch.compiler import is_compiling


class GroupInfo(NamedTuple):
    """A group, and this rank's place in it. A group of None is the default one, if there is one."""

    group: Any
    rank: int
    size: int

    def is_alone(self) -> bool:
        return self.group is None and not torch.distributed.is_initialized()

    def members(self) -> list[int]:
        if self.group is None:
            return list(range(self.size))
        return list(c10d.get_process_group_ranks(self.group))

    def root(self, call: str, name: str, global_rank: int | None) -> int:
        """The group rank of a global rank; by default the group's first."""
        if global_rank is None:
            return 0
        members = self.members()
        if global_rank not in members:
            raise ValueError(f"{call}: {name} is {global_rank!r}. Pass a global rank of the group.")
        return members.index(global_rank)


def info_of(call: str, group: Any) -> GroupInfo:
    if group is None and not torch.distributed.is_initialized():
        return GroupInfo(None, 0, 1)
    if not is_compiling():
        resolve_group(call, group)
    return GroupInfo(group, c10d.get_rank(group), c10d.get_world_size(group))


def own_device(*, prefers_gpu: bool = False) -> torch.device:
    """Return this rank's GPU if it has one, unless the default group is for the CPU alone."""
    accelerator = devices.available_accelerator()
    if not accelerator:
        return torch.device("cpu")
    if not c10d.is_initialized():
        return torch.device(accelerator.type, accelerator.current())
    world = groups.default_group()
    its_backend = groups.backend_for(accelerator.type)
    if prefers_gpu or (its_backend and its_backend in groups.backend_name(world, accelerator.type)):
        return torch.device(accelerator.type, device_index(accelerator, world))
    return torch.device("cpu")


def carrying_device(group: Any, device: torch.device) -> torch.device:
    """Return where a tensor must be for the group to carry it. On NCCL that is a GPU."""
    group = groups.default_group() if group is None else group
    served = groups.device_types(group)
    if not served or device.type in served:
        return device
    if "cpu" in served or (accelerator := devices.accelerator(served[0])) is None:
        return torch.device("cpu")
    return torch.device(served[0], device_index(accelerator, group))
