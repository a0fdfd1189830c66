"""A barrier that also waits for the device."""

from __future__ import annotations

import functools
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from typing_extensions import override

from safecoll._core.backends.backend import Backend
from safecoll._core.backends.transport import ThroughDispatcher, TorchFunctions
from safecoll._core.buffers.specs import NO_BYTES
from safecoll._core.buffers.staging import Stage
from safecoll._core.buffers.work import Handle
from safecoll._core.collectives import own_device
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
from safecoll._faults.alarm import Alarm
from safecoll._faults.errors import ArgumentTypeError, ArgumentValueError
from safecoll._torch import devices, groups
from safecoll._torch.compiler import is_compiling
from safecoll._torch.devices import Accelerator
from safecoll._torch.dispatcher import is_transforming
from safecoll._torch.groups import NO_TIMEOUT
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
        async_op: wait here for the device, and in the handle's `wait()` for the ranks.
        device_ids: this rank's devices, if they cannot be told otherwise.
        timeout: by default the group's.
        name: barriers with different names are a mismatch. An unnamed one matches any.
        sync_device: False leaves out the wait for the whole device, as an unfinished transfer, or
            async collective of another group, does.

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
    accelerator = _accelerator_in_use()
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
    place = _place(communicator.backend, accelerator, group, indices)
    if not (sync_device and settings.sync_device):
        place = place._replace(own=())
    step = _step(communicator.backend.device_type, place.meeting, place.named, async_op, timeout)
    staged = Staged([step], _Waits(accelerator, place, communicator, async_op))
    subject = None
    if kwargs:
        keywords = _keywords_for_torch(place, timeout) | kwargs
        staged.transport = TorchFunctions(group, keywords, communicator.observer, description)
    elif timeout is not None or place.is_left_to_torch or is_intercepted():
        staged.transport = ThroughDispatcher(group, communicator.observer, description)
    else:
        subject = description
    if place.meeting is None or not accelerator:
        return communicator.send(step, subject, async_op, staged)
    with accelerator.using(place.meeting):  # Torch allocates on the current device.
        work = communicator.send(step, subject, async_op, staged)
    if not async_op:
        return None
    return _DeviceBarrier(work, communicator, accelerator, place.meeting)


class _Place(NamedTuple):
    """The devices of one barrier."""

    # This rank's, whose work it finishes.
    own: Indices = ()
    # That on which the ranks meet, unless they meet on the CPU.
    meeting: int | None = None
    # Those to tell the backend.
    named: Indices = ()

    @property
    def is_left_to_torch(self) -> bool:
        return self.meeting is not None and not self.named


class _Waits(Stage):
    """A barrier has no tensors to stage, only the device to wait for."""

    def __init__(
        self,
        accelerator: Accelerator | None,
        place: _Place,
        communicator: Communicator,
        async_op: bool,
    ) -> None:
        self._accelerator = accelerator
        self._own = place.own
        # The device whose current stream is finished afterwards.
        self._awaited = None if async_op else place.meeting
        self._backend = communicator.backend
        self._observer = communicator.observer
        self._may_wait = not async_op
        self._unfinished: Indices = ()
        self.results = []

    @override
    def prepare(self) -> None:
        # After the observer has the call: a mismatch can leave work on the device for ever.
        own = self._own
        self._own = ()  # Once sent, the barrier is itself such work.
        if self._accelerator and own and not self._finish_devices(self._accelerator, own):
            self._unfinished = own
        self._backend.finish_copies()

    @override
    def copy_back(self) -> None:
        if not self._accelerator:
            return
        if self._awaited is not None:  # NCCL blocks only a stream.
            self._accelerator.finish_stream(self._awaited)
        if self._unfinished and not self._is_ahead_of_a_peer(may_wait=False):
            own_device.finish_device_work_after_meeting(self._accelerator, self._unfinished)

    def _finish_devices(self, accelerator: Accelerator, own: Indices) -> bool:
        """False if that could deadlock."""
        if self._is_ahead_of_a_peer(self._may_wait):
            return False
        meeting = self._backend.group_id if self._backend.accelerator else None
        return own_device.finish_device_work(accelerator, own, meeting, self._awaited is not None)

    def _is_ahead_of_a_peer(self, may_wait: bool) -> bool:
        return self._observer is not None and self._observer.is_ahead_of_a_peer(may_wait)


def _accelerator_in_use() -> Accelerator | None:
    accelerator = devices.default_accelerator()
    if accelerator and accelerator.is_in_use():
        return accelerator
    return None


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


def _keywords_for_torch(place: _Place, timeout: timedelta | None) -> dict[str, Any]:
    keywords: dict[str, Any] = {"device_ids": list(place.named) or None}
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


def _place(backend: Backend, accelerator: Accelerator | None, group: Any, given: Indices) -> _Place:
    if not accelerator:
        return _Place()
    if given and not all(0 <= index < accelerator.count() for index in given):
        raise ArgumentValueError(
            f"barrier: device_ids is {list(given)}. Pass indices below {accelerator.count()}."
        )
    if not backend.accelerator:
        return _Place(given or (own_device.device_index(accelerator, group),))
    if given and not backend.has_one_device:
        return _Place(given, given[0], given)
    index = own_device.bound_index(accelerator, group)
    if index is None:
        index = own_device.device_index(accelerator, group)
        if own_device.backend_knows_better(accelerator, group):
            return _Place(given or (index,), index)
    return _Place(given or (index,), index, (index,))


def _communicator_for(group: Any, device_ids: Indices) -> Communicator:
    """That of the backend which torch's barrier would use, so a plain rank can meet this one."""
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


class _DeviceBarrier(Handle):
    """The handle of an async barrier on a device, whose `wait()` blocks the host."""

    def __init__(
        self, work: Any, communicator: Communicator, accelerator: Accelerator, index: int
    ) -> None:
        super().__init__([work] if work else [])
        self.observer = communicator.observer
        self._alarm = communicator.alarm or Alarm(bool, None)
        self._accelerator = accelerator
        self._index = index

    @override
    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        with self._alarm.attended(), self._accelerator.using(self._index):
            is_done = super().wait(timeout)
            self._accelerator.finish_stream(self._index)
        return is_done

    @override
    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)
