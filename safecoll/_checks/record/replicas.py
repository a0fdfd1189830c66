"""Under `replicas_every`: checksums of replicated parameters, taken after an optimizer's step."""

from __future__ import annotations

import collections
import hashlib
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import TensorWeakRef

from safecoll._checks.record.reading import Reading
from safecoll._core.buffers import checksum
from safecoll._core.settings import settings
from safecoll._faults import site
from safecoll._torch import devices, groups, replicas
from safecoll._torch.tensors import owns_plain_memory

_REMEMBERED = 512


class Sample(NamedTuple):
    """The checksums after one step."""

    step: int
    # How many steps so far may have parted the replicas on purpose.
    excused: int
    # That of all parameters together, and then each one's.
    checksums: Reading
    site: str


class Series:
    """The samples of parameters that one optimizer updates and one group replicates."""

    def __init__(self, key: str, title: str, members: list[int], names: list[str]) -> None:
        self.key = key
        self.title = title
        self.members = members
        self.names = names
        self.steps = self.excused = 0
        self.samples: collections.deque[Sample] = collections.deque(maxlen=_REMEMBERED)

    def sample_at(self, step: int) -> Sample | None:
        return next((each for each in self.samples.copy() if each.step == step), None)


class _Part(NamedTuple):
    """The parameters of one series, and their DDP wrappers, held weakly."""

    series: Series
    parameters: list[Callable[[], Any]]
    wrappers: list[weakref.ref[Any]]


class Sampler:
    """The optimizer's thread adds samples, and the watchdog's reads them."""

    def __init__(self) -> None:
        self.series: dict[str, Series] = {}
        # By optimizer: what it held when its parts were found, and those.
        self._parts: weakref.WeakKeyDictionary[Any, tuple[object, list[_Part]]]
        self._parts = weakref.WeakKeyDictionary()

    def after_step(self, optimizer: Any) -> None:
        accelerator = devices.default_accelerator()
        if accelerator and accelerator.is_in_use() and accelerator.is_capturing():
            return
        held = [len(group["params"]) for group in optimizer.param_groups]
        known = self._parts.get(optimizer)
        if known is None or known[0] != held:
            known = self._parts[optimizer] = held, self._find_parts(optimizer)
        for series, parameters, wrappers in known[1]:
            series.steps += 1
            series.excused += any(not ddp or replicas.may_differ(ddp) for ddp in _alive(wrappers))
            if not series.steps % settings.replicas_every:
                _sample(series, _alive(parameters))

    def _find_parts(self, optimizer: Any) -> list[_Part]:
        own = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        modules = replicas.live_modules()
        updated = set(map(id, own))
        # By group: the parameters by name, and the wrappers that hold them.
        found: dict[Any, tuple[dict[str, Tensor], list[Any]]] = {}
        for ddp in replicas.wrappers_in(modules):
            named = replicas.parameters_of(ddp)
            if updated.intersection(map(id, named.values())):
                parameters, wrappers = found.setdefault(ddp.process_group, ({}, []))
                wrappers.append(ddp)
                for name, each in named.items():
                    if id(each) in updated or not each.requires_grad:
                        parameters[_unique(name.removeprefix("module."), each, own)] = each
        sharded = [each for each in own if replicas.is_dtensor(each)]
        names = _names_of(sharded, modules)
        for each in sharded:
            for group in replicas.local_part(each)[1]:
                found.setdefault(group, ({}, []))[0][
                    _unique(names.get(id(each), "parameter"), each, own)
                ] = each
        return [self._part(group, *held) for group, held in found.items() if group.size() > 1]

    def _part(self, group: Any, named: dict[str, Tensor], wrappers: list[Any]) -> _Part:
        members = sorted(groups.group_ranks(group) or ())
        order = sorted(named, key=lambda name: (int(name.rpartition("#")[2]), name))
        # Ranks that update different parameters, as inside ZeRO, are then never compared.
        forms = [(name, tuple(named[name].shape)) for name in order]
        key = hashlib.sha256(repr([members, forms]).encode()).hexdigest()[:14]
        names = [name.rpartition("#")[0] for name in order]
        series = self.series.setdefault(key, Series(key, groups.group_title(group), members, names))
        parameters: list[Callable[[], Any]] = [TensorWeakRef(named[name]) for name in order]
        return _Part(series, parameters, [*map(weakref.ref, wrappers)])


def _unique(name: str, parameter: Tensor, own: list[Tensor]) -> str:
    """Two models may use one name. The optimizer's order is the same on every replica."""
    return f"{name}#{next((i for i, each in enumerate(own) if each is parameter), len(own))}"


def _names_of(parameters: list[Tensor], modules: list[torch.nn.Module]) -> dict[int, str]:
    """In the outermost module that holds each."""
    if not parameters:
        return {}
    inner = {id(child) for module in modules for child in module.children()}
    roots = [module for module in modules if id(module) not in inner]
    named = [(name, id(each)) for root in roots for name, each in root.named_parameters()]
    return {key: name for name, key in sorted(named)}


def _alive(references: list[Callable[[], Any]] | list[weakref.ref[Any]]) -> list[Any]:
    return [reference() for reference in references]


def _sample(series: Series, parameters: list[Any]) -> None:
    local = [replicas.local_part(p)[0] if replicas.is_dtensor(p) else p for p in parameters]
    if all(each is not None and owns_plain_memory(each) for each in local):
        each = checksum.of_each(local, local[0].device)
        checksums = Reading(torch.cat([checksum.combined(each).view(1), each]))
        series.samples.append(
            Sample(
                series.steps, series.excused, checksums, str(site.of_caller()._replace(inside=None))
            )
        )
