"""Checks of a call's arguments. Each error names the argument, the fault and the remedy."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from torch import Tensor

from safecoll._core.buffers import reductions
from safecoll._core.buffers.overlap import Region, overlapping_pair, overlaps_itself, region_of
from safecoll._core.communicator import communicator_of
from safecoll._faults.errors import ArgumentTypeError, ArgumentValueError, DtypeError
from safecoll._torch import groups, operations
from safecoll._torch.tensors import address_of


def resolve_group(call: str, group: Any) -> Any:
    if group is None:
        return groups.default_group()
    if not groups.is_group(group):
        raise ArgumentTypeError(f"{call}: group is {_kind(group)}. Pass a ProcessGroup or None.")
    return group


def check_keywords(call: str, keywords: Mapping[str, Any]) -> None:
    for keyword in keywords:
        if not operations.accepts(call, keyword):
            raise TypeError(f"{call}() got an unexpected keyword argument {keyword!r}")


def entries(name: str, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return {f"{name}[{index}]": tensor for index, tensor in enumerate(tensors)}


def _kind(value: object) -> str:
    if value is None:
        return "None"
    return f"of type {type(value).__name__}"


def byte_size(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _device_type_of(argument: Any) -> str:
    """Return the device type of a tensor or a list. Anything else is about to be refused."""
    if isinstance(argument, (list, tuple)) and argument:
        argument = argument[0]
    return argument.device.type if isinstance(argument, Tensor) else "cpu"


class Arguments:
    """Checks the arguments of one call against each other and against its group."""

    def __init__(self, name: str, group: Any, keywords: Mapping[str, Any], first: Any) -> None:
        """`first` is the argument that will be checked first, whose device chooses the backend."""
        self.name = name
        self._keywords = keywords
        self.group = resolve_group(name, group)
        self.communicator = communicator_of(self.group, _device_type_of(first))
        self.backend = self.communicator.backend
        self.rank = self.communicator.rank
        self.size = self.communicator.size
        # The tensors that have been checked, by the names of their arguments.
        self.named: dict[str, Tensor] = {}

    def refuse(self, problem: str, error: type[Exception] = ArgumentValueError) -> NoReturn:
        raise error(f"{self.name}: {problem}")

    def tensor(self, name: str, value: Any, *, exact: bool = False) -> None:
        """Require a tensor with the dtype and device of the call's first one.

        Like torch, this lets a complex tensor meet its real view, unless `exact`.
        """
        if not isinstance(value, Tensor):
            self.refuse(f"{name} is {_kind(value)}. Pass a torch.Tensor.", ArgumentTypeError)
        self.named[name] = value
        if len(self.named) == 1:
            check_keywords(self.name, self._keywords)
            self._require_a_backend_for(name, value)
            return
        lead_name, lead = self._first()
        dtypes = {value.dtype, lead.dtype}
        if len(dtypes if exact else set(map(reductions.real_dtype, dtypes))) > 1:
            problem = f"{name} is {value.dtype}, but {lead_name} is {lead.dtype}. Use one dtype."
            self.refuse(problem, DtypeError)
        may_differ = self.backend.mixes_devices and value.device.type == lead.device.type
        if value.device != lead.device and not may_differ:
            self.refuse(
                f"{name} is on {value.device}, but {lead_name} is on {lead.device}. Use one device."
            )

    def tensors(self, name: str, values: Any, *, exact: bool = False) -> None:
        self.sequence(name, values)
        for entry, value in entries(name, values).items():
            self.tensor(entry, value, exact=exact)

    def sequence(self, name: str, values: Any) -> None:
        if not isinstance(values, (list, tuple)):
            self.refuse(f"{name} is {_kind(values)}. Pass a list.", ArgumentTypeError)
        if not values:
            self.refuse(f"{name} is empty. Pass at least one entry.")

    def one_per_rank(self, name: str, values: Sequence[object]) -> None:
        if len(values) != self.size:
            self.refuse(
                f"{name} has {len(values)} entries, but the group has {self.size} ranks. "
                "Pass one entry per rank."
            )

    def same_size(self, name: str, value: Tensor, like_name: str, like: Tensor, n: int = 1) -> None:
        """Require `value` to hold `n` times as much as `like`, in any shape."""
        if byte_size(value) != byte_size(like) * n:
            needed = byte_size(like) * n // value.element_size()
            times = f" for each of {n} ranks" if n > 1 else ""
            self.refuse(
                f"{name} has shape {list(value.shape)}, but {like_name} has shape "
                f"{list(like.shape)}{times}. Give {name} {needed} elements."
            )

    def list_on_root(
        self, name: str, values: Any, root: int, role: str, like: Tensor
    ) -> dict[str, Tensor]:
        """Require one tensor per rank, each the size of `like`, on the root and none elsewhere."""
        is_given = values is not None and not (isinstance(values, (list, tuple)) and not values)
        if root != self.rank:
            if is_given:
                self.refuse(f"Argument ``{name}`` must NOT be specified on non-{role} ranks.")
            return {}
        if not is_given:
            self.refuse(f"Argument ``{name}`` must be specified on {role} rank.")
        self.tensors(name, values)
        self.one_per_rank(name, values)
        named = entries(name, values)
        for entry, value in named.items():
            self.same_size(entry, value, "tensor", like)
        return named

    def integer(self, name: str, value: Any) -> int:
        try:
            return operator.index(value)
        except TypeError:
            pass
        self.refuse(f"{name} is {_kind(value)}. Pass an int.", ArgumentTypeError)

    def peer(self, name: str, global_rank: Any, group_rank: Any) -> int:
        """The group rank given as `name` (a global rank) or as `group_<name>`."""
        if (global_rank is None) == (group_rank is None):
            self.refuse(f"pass exactly one of {name} and group_{name}.")
        size = self.size
        ranks = self.communicator.group_ranks
        if group_rank is not None:
            rank = self.integer(f"group_{name}", group_rank)
            if not 0 <= rank < size:
                self.refuse(f"group_{name} is {rank}. Pass a group rank from 0 to {size - 1}.")
            return rank
        rank = self.integer(name, global_rank)
        if ranks is None:
            self.refuse(f"this group has no global ranks. Pass group_{name} instead of {name}.")
        if rank not in ranks:
            members = ", ".join(map(str, list(ranks)[:8])) + (", ..." if size > 8 else "")
            self.refuse(
                f"{name} is {rank}, which is not part of group [{members}]. "
                f"Pass one of those global ranks, or use group_{name}."
            )
        return ranks[rank]

    def regions(self, destinations: Mapping[str, Tensor]) -> list[Region | None]:
        regions = [region_of(tensor) for tensor in destinations.values()]
        for (name, tensor), region in zip(destinations.items(), regions, strict=True):
            if not tensor.is_nested and overlaps_itself(region):
                self.refuse(
                    f"{name} is written to, but it overlaps itself (shape {list(tensor.shape)}, "
                    f"strides {tensor.stride()}). Pass {name}.contiguous() and keep that tensor."
                )
        return regions

    def separate_regions(self, destinations: Mapping[str, Tensor]) -> list[Region | None]:
        regions = self.regions(destinations)
        pair = overlapping_pair(regions)
        if pair:
            first, second = (list(destinations)[index] for index in pair)
            self.refuse(
                f"{first} and {second} share memory, so one result would overwrite the other. "
                "Allocate each separately: [t] * n repeats one tensor."
            )
        return regions

    def _first(self) -> tuple[str, Tensor]:
        return next(iter(self.named.items()))

    def _require_a_backend_for(self, name: str, tensor: Tensor) -> None:
        if not self.backend.is_served and address_of(tensor) is not None:
            served = " or ".join(groups.device_types(self.group))
            self.refuse(
                f"{name} is on {tensor.device}, but the group has a backend only for {served}. "
                "Move the tensor, or use another group."
            )
