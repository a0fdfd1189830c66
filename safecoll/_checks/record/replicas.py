"""Checksums of replicated parameters, taken after an optimizer's step."""

from __future__ import annotations

import collections
import hashlib
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.utils.weak import TensorWeakRef

from safecoll._checks.record import wrappers
from safecoll._checks.record.inputs import Inputs
from safecoll._checks.record.reading import Reading, can_be_read
from safecoll._core.settings import settings
from safecoll._core.signals import is_interruption
from safecoll._faults import site
from safecoll._faults.logs import Warnings
from safecoll._torch import devices, groups, replicas
from safecoll._torch.tensors import owns_plain_memory

_REMEMBERED = 512
# Without a setting. A program may have an optimizer for each parameter, or a new one at each step.
_MAX_OPTIMIZERS = 16


_Named: TypeAlias = dict[tuple[int, str], Tensor]


class Sample(NamedTuple):
    """The checksums after one step."""

    step: int
    # How many steps so far may have parted the replicas on purpose.
    excused: int
    # That of all parameters together, and then each one's.
    checksums: Reading
    site: str
    # That of the step's first input, if it is of a DDP.
    input: Reading | None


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

    def __init__(self, warnings: Warnings) -> None:
        self.series: dict[str, Series] = {}
        self._warnings = warnings
        self._accelerator = devices.default_accelerator()
        self._inputs = Inputs()
        # By a digest of their shapes: a parameter of each model so far.
        self._models: dict[str, list[Callable[[], Any]]] = {}
        self._searches = 0
        self._steps = 0
        self._has_failed = False
        # By optimizer: what it held when its parts were found, and those.
        self._parts: weakref.WeakKeyDictionary[Any, tuple[object, list[_Part]]]
        self._parts = weakref.WeakKeyDictionary()

    def before_forward(self, ddp: Any, arguments: object) -> None:
        if self._inputs.is_wanted(ddp):
            self._harmlessly(self._inputs.note, ddp, arguments)

    def after_step(self, optimizer: Any) -> None:
        self._harmlessly(self._after_step, optimizer)

    def _harmlessly(self, work: Callable[..., None], *arguments: object) -> None:
        if self._has_failed or not settings.replicas_every:
            return
        if self._accelerator and self._accelerator.is_in_use() and self._accelerator.is_capturing():
            return
        try:
            work(*arguments)
        except Exception as error:
            if is_interruption(error):
                raise
            self._has_failed = True
            self._warnings.once("replicas", "replicas can no longer be compared.", repr(error))

    def _after_step(self, optimizer: Any) -> None:
        for part in self._parts_of(optimizer):
            series = part.series
            series.steps += 1
            for reference in part.wrappers:
                ddp = reference()
                series.excused += ddp is None or replicas.skips_reductions(ddp)
            if _is_due(series.steps) or _is_due(series.steps + 1):
                self._around_a_sample(part)
        if not self.series:
            self._say_if_nothing_is_compared()

    def _around_a_sample(self, part: _Part) -> None:
        series = part.series
        ddps = [each for each in _alive(part.wrappers) if each is not None]
        if _is_due(series.steps):
            series.excused += any(map(replicas.may_differ, ddps))
            first_input = self._inputs.take(ddps[0]) if ddps else None
            _sample(series, _alive(part.parameters), first_input)
        if ddps and _is_due(series.steps + 1):
            self._inputs.want(ddps[0])

    def _say_if_nothing_is_compared(self) -> None:
        self._steps += 1
        if settings.replicas_every != "auto" and _is_due(self._steps) and self._steps > 1:
            message = (
                "replicas_every is set, but no optimizer updates parameters that DDP, FSDP or "
                "DTensor replicates, so nothing is compared. Use safecoll.assert_same."
            )
            self._warnings.once("no replicas", message)

    def _parts_of(self, optimizer: Any) -> list[_Part]:
        is_auto = settings.replicas_every == "auto"
        held = is_auto, [len(group["params"]) for group in optimizer.param_groups]
        known = self._parts.get(optimizer)
        if known is None or known[0] != held:
            self._searches += 1
            parts = []
            if self._searches <= _MAX_OPTIMIZERS or not is_auto:
                parts = self._find_parts(optimizer, wrappers.live(may_be_slow=not is_auto))
            known = self._parts[optimizer] = held, parts
        return known[1]

    def _find_parts(self, optimizer: Any, modules: list[Any]) -> list[_Part]:
        own = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        # Two models may use one name. The optimizer's order is the same on every replica.
        places = {id(parameter): index for index, parameter in enumerate(own)}
        # By group: the parameters by their places and names, and the DDPs that hold them.
        found: dict[Any, _Named] = collections.defaultdict(dict)
        ddps: dict[Any, list[Any]] = collections.defaultdict(list)
        for ddp in replicas.ddps_in(modules):
            named = replicas.parameters_of(ddp)
            if any(id(each) in places for each in named.values()):
                ddps[ddp.process_group].append(ddp)
                for name, each in named.items():
                    if id(each) in places or not each.requires_grad:
                        key = places.get(id(each), len(own)), name.removeprefix("module.")
                        found[ddp.process_group][key] = each
        for shard in replicas.replicated_shards_in(modules):
            held = [places[id(e)] for e in (shard.tensor, *shard.parameters) if id(e) in places]
            if held:
                found[shard.group][held[0], shard.name] = shard.tensor
        copied = [e for e in own if replicas.is_dtensor(e) and replicas.local_part(e)[1]]
        names = _names_of(copied)
        for each in copied:
            for group in replicas.local_part(each)[1]:
                found[group][places[id(each)], names.get(id(each), "parameter")] = each
        return [self._part(g, named, ddps[g]) for g, named in found.items() if g.size() > 1]

    def _number_of_model(self, digest: str, parameter: Tensor) -> int:
        """Each of several alike models counts its own steps, since one may have had uneven ones."""
        known = self._models.setdefault(digest, [])
        for number, reference in enumerate(known):
            if reference() is parameter:
                return number
        known.append(TensorWeakRef(parameter))
        return len(known) - 1

    def _part(self, group: Any, named: _Named, ddps: list[Any]) -> _Part:
        members = sorted(groups.group_ranks(group) or ())
        order = sorted(named)
        # Ranks that update different parameters, as inside ZeRO, are then never compared.
        forms = [(each, tuple(named[each].shape)) for each in order]
        digest = hashlib.sha256(repr([members, forms]).encode()).hexdigest()[:14]
        key = f"{digest}-{self._number_of_model(digest, named[order[0]])}"
        names = [name for _, name in order]
        series = self.series.setdefault(key, Series(key, groups.group_title(group), members, names))
        parameters: list[Callable[[], Any]] = [TensorWeakRef(named[each]) for each in order]
        return _Part(series, parameters, [*map(weakref.ref, ddps)])


def _is_due(step: int) -> bool:
    every = settings.replicas_every
    if every == "auto":
        return step.bit_count() == 1
    return every > 0 and not step % every


def _names_of(parameters: list[Tensor]) -> dict[int, str]:
    """In the outermost module that holds each."""
    if not parameters:
        return {}
    modules = replicas.live_modules()
    inner = {id(child) for module in modules for child in module.children()}
    roots = [module for module in modules if id(module) not in inner]
    named = [(name, id(each)) for root in roots for name, each in root.named_parameters()]
    return {key: name for name, key in sorted(named)}


def _alive(references: list[Callable[[], Any]] | list[weakref.ref[Any]]) -> list[Any]:
    return [reference() for reference in references]


def _sample(series: Series, parameters: list[Any], input: Reading | None) -> None:
    local = [replicas.local_part(p)[0] if replicas.is_dtensor(p) else p for p in parameters]
    # Without a setting, nothing may wait for a device that is not a GPU.
    is_readable = can_be_read if settings.replicas_every == "auto" else owns_plain_memory
    if all(each is not None and is_readable(each) for each in local):
        from safecoll._core.buffers import checksum

        each = checksum.of_each(local, local[0].device)
        checksums = Reading(torch.cat([checksum.combined(each).view(1), each]))
        line = site.of_caller().text().line
        series.samples.append(Sample(series.steps, series.excused, checksums, line, input))
