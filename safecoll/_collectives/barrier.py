"""A barrier that also waits for the device."""

from __future__ import annotations

import contextlib
import functools
from datetime import timedelta
from typing import Any

import torch
from typing_extensions import override

from safecoll._backends.backend import Backend
from safecoll._backends.transport import ThroughKernel
from safecoll._buffers.forms import NO_BYTES
from safecoll._buffers.queued import finish_copies
from safecoll._buffers.staging import Stage
from safecoll._buffers.work import Handle
from safecoll._checks.monitor import session
from safecoll._checks.record.fingerprint import Fingerprint, shortened
from safecoll._collectives import own_device
from safecoll._collectives.arguments import check_keywords, resolve_group
from safecoll._collectives.call import Group, MaybeWork, traced
from safecoll._collectives.overrides import is_outsider
from safecoll._communicator import (
    Communicator,
    Staged,
    communicator_of,
    for_safe,
    is_intercepted,
)
from safecoll._config import settings
from safecoll._torch import devices, groups
from safecoll._torch.compiler import is_compiling
from safecoll._torch.devices import Accelerator
from safecoll._torch.dispatcher import is_transforming
from safecoll._torch.groups import NO_TIMEOUT
from safecoll._torch.operations import BARRIER, Step, new_options

Indices = tuple[int, ...]

_UNNAMED = Fingerprint("barrier")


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
        async_op: wait here for the device, and in the handle's `wait()` for the ranks.
        device_ids: this rank's devices, if they cannot be told otherwise.
        timeout: by default the group's.
        name: barriers with different names are a mismatch. An unnamed one matches any.
        sync_device: False leaves out the wait for the whole device, as an unfinished transfer, or
            async collective of another group, does.

    Raises:
        TypeError, ValueError: for a bad argument, before anything is sent.
        MismatchError, LostRankError: if the ranks disagree, or one is gone.

    Example:
        >>> dist.barrier(name="saved")
    """
    if is_compiling():
        args = group, async_op, device_ids, timeout
        return traced(barrier, "", args, kwargs, name=name, sync_device=sync_device)
    if not (name is None or isinstance(name, str)):
        raise TypeError(f"barrier: name is {name!r}. Pass a string.")
    found = _UNNAMED if name is None else Fingerprint("barrier", name=shortened(name))
    is_usual = device_ids is None and timeout is None and not kwargs
    accelerator = _accelerator_in_use()
    fast = is_usual and not (accelerator or is_transforming()) and for_safe(group, NO_BYTES)
    if fast and fast.backend.is_only_backend:
        return fast.send(_step("cpu", None, (), bool(async_op)), found, async_op)

    if group is not None and is_outsider("barrier", group):
        return None
    group = resolve_group("barrier", group)
    if not is_usual:
        _check(device_ids, timeout, kwargs)
        kwargs |= {} if timeout is None else {"timeout": timeout}
    indices = tuple(device_ids or ())
    backend = (communicator := _communicator_for(group, indices)).backend
    accelerator = backend.accelerator or accelerator
    own, index, named = _place(backend, accelerator, group, indices)
    step = _step(backend.device_type, index, named, bool(async_op))
    if kwargs:
        step = _new_step(backend.device_type, index, named, bool(async_op), **kwargs)
    if communicator.is_debugged:
        from safecoll._checks.record import in_flight

        in_flight.land_all()
    finished = own if sync_device and settings.sync_device else ()
    waits = _Waits(accelerator, finished, communicator, None if async_op else index, not async_op)
    # Only torch's backend can see to a timeout, or choose a device.
    is_plain = not (kwargs or (index is not None and not named) or is_intercepted())
    staged = Staged([step], waits, None if is_plain else ThroughKernel(group, found))
    subject = found if is_plain else None
    if index is None or not accelerator or (not async_op and index == accelerator.current()):
        return communicator.send(step, subject, async_op, staged)
    with accelerator.using(index):  # Torch allocates on the current device.
        work = communicator.send(step, subject, async_op, staged)
    return _DeviceBarrier(work, communicator, accelerator, index) if async_op else None


class _Waits(Stage):
    """A barrier has no tensors to stage, only the device to wait for."""

    def __init__(
        self,
        accelerator: Accelerator | None,
        own: Indices,
        communicator: Communicator,
        at: int | None,
        may_wait: bool,
    ) -> None:
        """It finishes the devices in `own` first, and the current stream of `at` afterwards."""
        self._accelerator, self._own, self._at = accelerator, own, at
        self._backend, self._ledger = communicator.backend, communicator.ledger
        self._may_wait = may_wait
        self._unfinished: Indices = ()
        self.results = []

    @override
    def prepare(self) -> None:
        # After the call is recorded: a mismatch can leave the device with work that never ends.
        if self._accelerator and self._own:
            own, self._own = self._own, ()  # Once sent, the barrier is itself such work.
            meeting = self._backend.group_id if self._backend.accelerator else None
            awaits_stream = self._at is not None
            if session.is_ahead_of_a_peer(
                self._ledger, self._may_wait
            ) or not own_device.finish_device_work(self._accelerator, own, meeting, awaits_stream):
                self._unfinished = own
        if self._backend.pending_copies:
            finish_copies(self._backend.pending_copies)

    @override
    def copy_back(self) -> None:
        if self._accelerator and self._at is not None:  # NCCL blocks only a stream.
            self._accelerator.finish_stream(self._at)
        if (
            self._accelerator
            and self._unfinished
            and not session.is_ahead_of_a_peer(self._ledger, False)
        ):
            own_device.finish_device_work_after_meeting(self._accelerator, self._unfinished)


def _accelerator_in_use() -> Accelerator | None:
    accelerator = devices.default_accelerator()
    return accelerator if accelerator and accelerator.is_in_use() else None


def _new_step(
    device_type: str, index: int | None, named: Indices, async_op: bool, **keywords: Any
) -> Step:
    options = new_options("Barrier", async_op)
    options.device = torch.device(device_type if index is None else f"{device_type}:{index}")
    options.device_ids = list(named)
    for keyword, value in keywords.items():
        setattr(options, keyword, value)
    return BARRIER, (options,), None, None


_step = functools.cache(_new_step)


def _check(device_ids: Any, timeout: Any, kwargs: dict[str, Any]) -> None:
    check_keywords("barrier", kwargs)
    if device_ids is not None and not (
        isinstance(device_ids, (list, tuple)) and all(type(index) is int for index in device_ids)
    ):
        raise TypeError(f"barrier: device_ids is {device_ids!r}. Pass a list of ints, such as [0].")
    if timeout is not None and not isinstance(timeout, timedelta):
        raise TypeError(f"barrier: timeout is {timeout!r}. Pass a datetime.timedelta.")


def _place(
    backend: Backend, accelerator: Accelerator | None, group: Any, indices: Indices
) -> tuple[Indices, int | None, Indices]:
    """This rank's devices, that on which the barrier really runs, and those to tell the backend."""
    if not accelerator:
        return (), None, ()
    if indices and not all(0 <= index < accelerator.count() for index in indices):
        raise ValueError(
            f"barrier: device_ids is {list(indices)}. Pass indices below {accelerator.count()}."
        )
    if not backend.accelerator:
        return indices or (own_device.device_index(accelerator, group),), None, ()
    if indices and not backend.has_one_device:
        return indices, indices[0], indices
    if (index := own_device.bound_index(accelerator, group)) is not None:
        return indices or (index,), index, (index,)
    index = own_device.device_index(accelerator, group)
    is_left_open = own_device.backend_knows_better(accelerator, group)
    return indices or (index,), index, () if is_left_open else (index,)


def _communicator_for(group: Any, device_ids: Indices) -> Communicator:
    """That of the backend which torch's barrier would use, so a plain rank can meet this one."""
    usual = devices.default_accelerator()
    if usual and (found := communicator_of(group, usual.type)).backend.is_alone:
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
    return on_device if follows and names_a_device else on_cpu


class _DeviceBarrier(Handle):
    """Its `wait()` blocks the host."""

    def __init__(
        self, work: Any, communicator: Communicator, accelerator: Accelerator, index: int
    ) -> None:
        super().__init__([work] if work else [])
        self.ledger, self._accelerator, self._index = communicator.ledger, accelerator, index

    @override
    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        attended = self.ledger.attended() if self.ledger else contextlib.nullcontext()
        with attended, self._accelerator.using(self._index):
            is_done = super().wait(timeout)
            self._accelerator.finish_stream(self._index)
        return is_done

    @override
    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)
