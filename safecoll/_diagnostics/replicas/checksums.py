"""Checksums of replicated parameters, taken after an optimizer's step."""

import collections
import hashlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from safecoll._core.buffers import checksum
from safecoll._core.settings import settings
from safecoll._core.signals import is_interruption
from safecoll._diagnostics.reading import Reading, can_be_read
from safecoll._faults import site
from safecoll._faults.logs import Warnings
from safecoll._torch import devices, groups, replicas
from safecoll._torch.changes import Changes
from safecoll._torch.ddp import ddps_in, parameters_of
from safecoll._torch.tensors import owns_plain_memory, version_of

_REMEMBERED = 512
# Under "auto", the interval between two samples doubles up to this.
_LONGEST_INTERVAL = 1024
# Under "auto". A program may have an optimizer for each parameter, or a new one at each step.
_MAX_OPTIMIZERS = 16
_MAX_NAMES = 6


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


@dataclass
class _Replicated:
    """What one group replicates of an optimizer's parameters, while that is being worked out."""

    # By their place in the optimizer, which is the same on every replica, and by their name.
    parameters: dict[tuple[int, str], Tensor] = field(default_factory=dict)
    models: list[nn.Module] = field(default_factory=list)


@dataclass
class _Parameters:
    """The parameters of one series.

    It knows them only by their ids, and finds them again in their optimizer or their models.
    `Module.to` and `swap_tensors` refuse a parameter to which there is a weak reference.
    """

    series: Series
    ids: list[int]
    optimizer: weakref.ref[Any]
    models: list[weakref.ref[nn.Module]]
    ddps: list[weakref.ref[Any]]
    # What shows a later write to the optimizer's parameters, as of its latest step.
    versions: dict[int, object] = field(default_factory=dict)

    def parameters(self) -> list[Tensor] | None:
        """Find the parameters again, or return None if some are gone."""
        optimizer = self.optimizer()
        found = [] if optimizer is None else _parameters_of(optimizer)
        for model in (reference() for reference in self.models):
            if model is not None:
                found += model.parameters()
                found += [each.tensor for each in replicas.replicated_shards_in([model])]
        by_id = {id(each): each for each in found}
        if not by_id.keys() >= set(self.ids):
            return None
        return [by_id[each] for each in self.ids]


class Checksummer:
    """Takes checksums of the replicated parameters after optimizer steps.

    The optimizer's thread adds samples, and the watchdog's reads them.
    """

    def __init__(self, warnings: Warnings) -> None:
        self.series: dict[str, Series] = {}
        self._warnings = warnings
        self._accelerator = devices.default_accelerator()
        self._wrappers = Wrappers()
        # By a digest of their shapes: each model so far.
        self._models: dict[str, list[weakref.ref[Any]]] = {}
        # By DDP: the name of the parameter whose optimizer also covers the frozen ones.
        self._anchors: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._searches = 0
        self._steps = 0
        self._has_failed = False
        # By optimizer: what it held when its parts were found, and those.
        self._parts: weakref.WeakKeyDictionary[Any, tuple[object, list[_Parameters]]]
        self._parts = weakref.WeakKeyDictionary()
        # By the key of its series. An optimizer is often gone before its group is destroyed.
        self._latest_parts: dict[str, _Parameters] = {}

    def close(self) -> None:
        self._wrappers.close()

    def after_step(self, optimizer: Any) -> None:
        self._harmlessly(self._after_step, optimizer)

    def take_last_samples(self) -> None:
        if settings.replica_steps == "auto":
            self._harmlessly(self._take_last_samples)

    def _harmlessly(self, work: Callable[..., None], *arguments: object) -> None:
        device = self._accelerator
        if self._has_failed or (device and device.is_in_use() and device.is_capturing()):
            return
        try:
            work(*arguments)
        except Exception as error:
            if is_interruption(error):
                raise
            self._has_failed = True
            self._warnings.internal_error("comparison of replicas", error)

    def _after_step(self, optimizer: Any) -> None:
        parts = self._parts_of(optimizer)
        versions = {}
        if parts and settings.replica_steps == "auto":
            versions = _versions_of(_parameters_of(optimizer))
        for part in parts:
            series = part.series
            series.steps += 1
            part.versions = versions
            self._latest_parts[series.key] = part
            for reference in part.ddps:
                ddp = reference()
                series.excused += ddp is None or replicas.skips_reductions(ddp)
            if _is_due(series.steps):
                _sample(part, site.of_caller().text().line)
        if not self.series:
            self._say_if_nothing_is_compared()

    def _take_last_samples(self) -> None:
        for part in list(self._latest_parts.values()):
            series = part.series
            now = _versions_of(part.parameters() or [])
            # One rank may have loaded its best checkpoint since, and that is no fault.
            is_untouched = all(part.versions.get(key, each) == each for key, each in now.items())
            if is_untouched and not series.sample_at(series.steps):
                _sample(part, "the last one, compared as the job ended")

    def _say_if_nothing_is_compared(self) -> None:
        self._steps += 1
        is_asked_for = settings.replicas_every and groups.default_group().size() > 1
        if is_asked_for and _is_due(self._steps) and self._steps > 1:
            message = (
                "replicas_every is set, but no optimizer updates parameters that DDP, FSDP or "
                "DTensor replicates, so nothing is compared. Use safecoll.assert_same."
            )
            self._warnings.once("no replicas", message)

    def _parts_of(self, optimizer: Any) -> list[_Parameters]:
        is_auto = settings.replica_steps == "auto"
        held = is_auto, [len(group["params"]) for group in optimizer.param_groups]
        known = self._parts.get(optimizer)
        if known is None or known[0] != held:
            self._searches += 1
            parts = []
            if self._searches <= _MAX_OPTIMIZERS or not is_auto:
                parts = self._find_parts(optimizer)
            known = self._parts[optimizer] = held, parts
        return known[1]

    def _find_parts(self, optimizer: Any) -> list[_Parameters]:
        own = _parameters_of(optimizer)
        places = {id(parameter): index for index, parameter in enumerate(own)}
        modules = replicas.live_modules()
        wrappers = self._wrappers.among(modules)
        owners = _owners_of(modules)
        found: dict[Any, _Replicated] = collections.defaultdict(_Replicated)
        for ddp in ddps_in(wrappers):
            if any(id(each) in places for each in ddp.parameters()):
                found[ddp.process_group].models.append(ddp)
                for name, each in self._covered_of(ddp, places):
                    key = places.get(id(each), len(own)), name.removeprefix("module.")
                    found[ddp.process_group].parameters[key] = each
        for shard in replicas.replicated_shards_in(wrappers):
            held = [places[id(e)] for e in (shard.tensor, *shard.parameters) if id(e) in places]
            if held:
                found[shard.group].parameters[held[0], shard.name] = shard.tensor
                found[shard.group].models.append(shard.wrapper)
        for each in filter(replicas.is_dtensor, own):
            name, model = owners.get(id(each), ("parameter", None))
            for group in replicas.replicating_groups(each):
                found[group].parameters[places[id(each)], name] = each
                if model is not None and not any(model is e for e in found[group].models):
                    found[group].models.append(model)
        self._say_what_is_left_out(own, found, owners)
        return [
            self._part(optimizer, group, each)
            for group, each in found.items()
            if group.size() > 1 and each.parameters
        ]

    def _covered_of(self, ddp: Any, places: dict[int, int]) -> Iterator[tuple[str, Tensor]]:
        """The optimizer's parameters of this model. One optimizer also gets the frozen ones."""
        named = parameters_of(ddp)
        first = next((name for name, each in named.items() if each.requires_grad), "")
        covers_the_frozen = id(named.get(self._anchors.setdefault(ddp, first))) in places
        for name, each in named.items():
            if id(each) in places or (covers_the_frozen and not each.requires_grad):
                yield name, each

    def _say_what_is_left_out(
        self, own: list[Tensor], found: dict[Any, _Replicated], owners: dict[int, tuple[str, Any]]
    ) -> None:
        """An optimizer with no distributed parameter at all is taken to be a rank's private one."""
        known = {id(p) for each in found.values() for m in each.models for p in _wrapped_in(m)}
        unknown = [
            owners.get(id(each), (f"parameter {place}", None))[0]
            for place, each in enumerate(own)
            if not (
                id(each) in known or replicas.is_dtensor(each) or replicas.is_a_flat_shard(each)
            )
        ]
        if 0 < len(unknown) < len(own):
            names = ", ".join(unknown[:_MAX_NAMES]) + (", ..." if unknown[_MAX_NAMES:] else "")
            message = (
                f"{len(unknown)} of an optimizer's {len(own)} parameters cannot be compared "
                "between replicas, because no DDP, FSDP or DTensor says which ranks hold them: "
                f"{names}. Use safecoll.assert_same for those."
            )
            self._warnings.once(f"left out {names}", message)

    def _number_of_model(self, digest: str, model: Any) -> int:
        """Tell alike models apart, because each counts its own steps."""
        known = self._models.setdefault(digest, [])
        for number, reference in enumerate(known):
            if reference() is model:
                return number
        known.append(weakref.ref(model))
        return len(known) - 1

    def _part(self, optimizer: Any, group: Any, found: _Replicated) -> _Parameters:
        named = found.parameters
        members = sorted(groups.group_ranks(group) or ())
        order = sorted(named)
        # Ranks that update different parameters, as inside ZeRO, are then never compared.
        forms = [(each, tuple(named[each].shape)) for each in order]
        digest = hashlib.sha256(repr([members, forms]).encode()).hexdigest()[:14]
        first = named[order[0]]
        model = next(
            (m for m in found.models if any(p is first for p in m.parameters())), optimizer
        )
        key = f"{digest}-{self._number_of_model(digest, model)}"
        names = [name for _, name in order]
        return _Parameters(
            series=self.series.setdefault(
                key, Series(key, groups.group_title(group), members, names)
            ),
            ids=[id(named[each]) for each in order],
            optimizer=weakref.ref(optimizer),
            models=[*map(weakref.ref, found.models)],
            ddps=[*map(weakref.ref, ddps_in(found.models))],
        )


def _is_due(step: int) -> bool:
    every = settings.replica_steps
    if every == "auto":
        return step.bit_count() == 1 or not step % _LONGEST_INTERVAL
    return every > 0 and not step % every


def _parameters_of(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _wrapped_in(model: nn.Module) -> Iterator[Tensor]:
    if replicas.is_a_wrapper(model):
        yield from model.parameters()


def _versions_of(parameters: list[Tensor]) -> dict[int, object]:
    return {id(each): (version_of(each), each.dtype) for each in parameters}


def _owners_of(modules: list[nn.Module]) -> dict[int, tuple[str, Any]]:
    """Map each parameter's id to its name and the outermost module that holds it."""
    inner = {id(child) for module in modules for child in module.children()}
    roots = [module for module in modules if id(module) not in inner]
    named = [(name, id(each), root) for root in roots for name, each in root.named_parameters()]
    return {key: (name, root) for name, key, root in sorted(named, key=lambda each: each[0])}


def _sample(part: _Parameters, line: str) -> None:
    series = part.series
    ddps = [each for each in (reference() for reference in part.ddps) if each is not None]
    series.excused += any(map(replicas.may_differ, ddps))
    parameters = part.parameters() or []
    local = [replicas.local_part(p) if replicas.is_dtensor(p) else p for p in parameters]
    # Under "auto", nothing may wait for a device that is not a GPU.
    is_readable = can_be_read if settings.replica_steps == "auto" else owns_plain_memory
    if local and all(map(is_readable, local)):
        each = checksum.of_each(local, local[0].device)
        checksums = Reading(torch.cat([checksum.combined(each).view(1), each]))
        series.samples.append(Sample(series.steps, series.excused, checksums, line))


class Wrappers:
    """Notes each wrapper as it is made, since `gc.freeze()` would hide it from a later search."""

    def __init__(self) -> None:
        self._known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        hook = register_module_module_registration_hook(self._note)
        changes = Changes()
        changes.note("register_module_module_registration_hook", hook.remove)
        self.close = changes.undo

    def _note(self, parent: Any, *_: object) -> None:
        if replicas.is_a_wrapper(parent):
            self._known[id(parent)] = parent

    def among(self, modules: list[Any]) -> list[Any]:
        """Return all wrappers. `modules` has those that were made earlier, copied or loaded."""
        for module in modules:
            self._note(module)
        return list(self._known.values())
