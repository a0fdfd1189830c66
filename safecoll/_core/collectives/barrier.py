"""A barrier that also waits for the device."""

from __future__ import annotations

import functools
from datetime import timedelta
from typing import Any

import torch

from safecoll._core.backends.transport import ThroughDispatcher, TorchFunctions, Transport
from safecoll._core.buffers.specs import NO_BYTES
from safecoll._core.buffers.staging import NOTHING_STAGED
from safecoll._core.collectives.arguments import check_keywords, resolve_group
from safecoll._core.collectives.call import Group, MaybeWork, traced
from safecoll._core.collectives.general import is_non_member
from safecoll._core.communicator import (
    Communicator,
    Staged,
    communicator_of,
    for_safe,
    is_intercepted,
)
from safecoll._core.observer import Description
from safecoll._core.settings import settings
from safecoll._faults.errors import ArgumentTypeError
from safecoll._torch import devices, groups
from safecoll._torch.compiler import is_compiling
from safecoll._torch.dispatcher import is_transforming
from safecoll._torch.operations import BARRIER, Step, new_options

Indices = tuple[int, ...]


def barrier(
    group: Group = None,
    async_op: bool = False,
    device_ids: list[int] | None = None,
    timeout: timedelta | None = None,
    *,
    name: str | None = None,
    sync_device: bool = True,
    **kwargs: Any,
) -> MaybeWork:
    """Finish this rank's earlier work, on its device too, then wait for every rank to do so.

    Args:
        group: by default all ranks.
        async_op: wait here for the device, and in the `Work`'s `wait()` for the ranks.
        device_ids: this rank's devices, if they cannot be told otherwise.
        timeout: by default the group's.
        name: barriers with different names are a mismatch. An unnamed one matches any.
        sync_device: False leaves out the wait for the whole device. So does an unfinished send or
            receive, or async collective of another group.

    Raises:
        TypeError, ValueError: for a bad argument, before anything is sent.
        MismatchError, LostRankError: if the ranks disagree, or one is gone.

    Examples:
        >>> dist.barrier(name="saved")
    """
    if is_compiling():
        args = group, async_op, device_ids, timeout
        return traced(barrier, "", args, kwargs, name=name, sync_device=sync_device)
    if not (name is None or isinstance(name, str)):
        raise ArgumentTypeError(f"barrier: name is {name!r}. Pass a string.")
    async_op = bool(async_op)
    description = Description(BARRIER, name=name)
    is_usual = device_ids is None and timeout is None and not kwargs
    accelerator = devices.accelerator_in_use()
    if is_usual and not (accelerator or is_transforming()):
        fast = for_safe(group, NO_BYTES)
        if fast and fast.backend.is_only_backend:
            return fast.send(_step("cpu", None, (), async_op, None), description, async_op)
    if group is not None and is_non_member("barrier", group):
        return None
    group = resolve_group("barrier", group)
    if not is_usual:
        _check(device_ids, timeout, kwargs)
    indices = tuple(device_ids or ())
    communicator = _communicator_for(group, indices)
    accelerator = communicator.backend.accelerator or accelerator
    meeting: int | None = None
    named: Indices = ()
    waits = None
    if accelerator:
        from safecoll._core.collectives import device_barrier

        found = device_barrier.devices_of(communicator.backend, accelerator, group, indices)
        if not (sync_device and settings.sync_device):
            found = found._replace(own=())
        waits = device_barrier.DeviceWaits(accelerator, found, communicator, async_op)
        _, meeting, named = found
    step = _step(communicator.backend.device_type, meeting, named, async_op, timeout)
    transport: Transport | None = None
    if kwargs:
        keywords = _keywords_for_torch(named, timeout) | kwargs
        transport = TorchFunctions(group, keywords, communicator.observer, description)
    elif timeout is not None or (meeting is not None and not named) or is_intercepted():
        transport = ThroughDispatcher(group, communicator.observer, description)
    staged = Staged([step], waits or NOTHING_STAGED, transport)
    subject = None if transport else description
    send = functools.partial(communicator.send, step, subject, async_op, staged)
    return waits.around(send) if waits else send()


def _step(
    device_type: str, index: int | None, named: Indices, async_op: bool, timeout: timedelta | None
) -> Step:
    return Step(BARRIER, (_options(device_type, index, named, async_op, timeout),))


@functools.lru_cache(maxsize=64)
def _options(
    device_type: str, index: int | None, named: Indices, async_op: bool, timeout: timedelta | None
) -> Any:
    options = new_options("Barrier", async_op)
    options.device = torch.device(device_type, index)  # type: ignore[arg-type, unused-ignore]
    options.device_ids = list(named)
    if timeout is not None:
        options.timeout = timeout
    return options


def _keywords_for_torch(named: Indices, timeout: timedelta | None) -> dict[str, Any]:
    keywords: dict[str, Any] = {"device_ids": list(named) or None}
    if timeout is not None:
        keywords["timeout"] = timeout
    return keywords


def _check(device_ids: Any, timeout: Any, kwargs: dict[str, Any]) -> None:
    check_keywords("barrier", kwargs)
    if device_ids is not None and not (
        isinstance(device_ids, (list, tuple)) and all(type(index) is int for index in device_ids)
    ):
        raise ArgumentTypeError(
            f"barrier: device_ids is {device_ids!r}. Pass a list of ints, such as [0]."
        )
    if timeout is not None and not isinstance(timeout, timedelta):
        raise ArgumentTypeError(f"barrier: timeout is {timeout!r}. Pass a datetime.timedelta.")


def _communicator_for(group: Any, device_ids: Indices) -> Communicator:
    """Return the communicator that torch's barrier would use, so that plain torch can meet it."""
    usual = devices.default_accelerator()
    if usual:
        found = communicator_of(group, usual.type)
        if found.backend.is_alone:
            return found
    served = groups.device_types(group)
    others = [device_type for device_type in served if device_type != "cpu"]
    if not others:
        return communicator_of(group, "cpu")
    on_device = communicator_of(group, usual.type if usual and usual.type in others else others[0])
    if "cpu" not in served:
        return on_device
    on_cpu = communicator_of(group, "cpu")
    names_a_device = device_ids or getattr(group, "bound_device_id", None) is not None
    follows = groups.BARRIER_FOLLOWS_DEVICE and on_device.backend.name != on_cpu.backend.name
    if follows and names_a_device:
        return on_device
    return on_cpu
