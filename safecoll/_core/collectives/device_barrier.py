"""How a barrier finds this rank's device, and when it may wait for all of its work."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from typing_extensions import override

from safecoll._core.backends.backend import Backend
from safecoll._core.buffers import pending
from safecoll._core.buffers.staging import Stage
from safecoll._core.buffers.work import SafeWork
from safecoll._core.communicator import Communicator, finish_all_copies
from safecoll._faults.alarm import Alarm
from safecoll._faults.errors import ArgumentValueError
from safecoll._faults.threads import has_the_program_several_threads
from safecoll._torch import c10d, groups
from safecoll._torch.accelerators import Accelerator
from safecoll._torch.groups import NO_TIMEOUT

Indices = tuple[int, ...]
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
    """Whether to leave the device to torch, because a wrong guess would open a new communicator."""
    has_several = len(_used_devices(accelerator)) > 1
    return has_several and groups.has_run_a_collective(group, accelerator.type)


def finish_device_work(
    accelerator: Accelerator,
    indices: Sequence[int],
    meeting: int | None = None,
    awaits_stream: bool = False,
) -> bool:
    """Wait for whole devices, unless that could deadlock. Returns False in that case.

    A p2p call, or a collective of another group, may need what a peer does only after meeting this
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
        if pending.has_p2p() or time.monotonic() > deadline:
            return
        time.sleep(0.0002)


class BarrierDevices(NamedTuple):
    """The devices of one barrier."""

    # This rank's, whose work it finishes.
    own: Indices
    # The one on which the ranks meet, unless they meet on the CPU.
    meeting: int | None = None
    # Those to tell the backend.
    named: Indices = ()


def devices_of(
    backend: Backend, accelerator: Accelerator, group: Any, given: Indices
) -> BarrierDevices:
    if given and not all(0 <= index < accelerator.count() for index in given):
        raise ArgumentValueError(
            f"barrier: device_ids is {list(given)}. Pass indices below {accelerator.count()}."
        )
    if not backend.accelerator:
        return BarrierDevices(given or (device_index(accelerator, group),))
    if given and not backend.has_one_device:
        return BarrierDevices(given, given[0], given)
    index = bound_index(accelerator, group)
    if index is None:
        index = device_index(accelerator, group)
        if backend_knows_better(accelerator, group):
            return BarrierDevices(given or (index,), index)
    return BarrierDevices(given or (index,), index, (index,))


class DeviceWaits(Stage):
    """The stage of a barrier, which has no tensors and only waits for the device."""

    def __init__(
        self,
        accelerator: Accelerator,
        devices: BarrierDevices,
        communicator: Communicator,
        async_op: bool,
    ) -> None:
        self._accelerator = accelerator
        self._own = devices.own
        self._meeting = devices.meeting
        self._communicator = communicator
        self._async_op = async_op
        self._unfinished: Indices = ()
        self.results = []

    def around(self, send: Callable[[], Any]) -> Any:
        """Send the barrier on the device where the ranks meet, and return its work."""
        if self._meeting is None:
            return send()
        with self._accelerator.using(self._meeting):  # Torch allocates on the current device.
            work = send()
        if not self._async_op:
            return None
        return _DeviceBarrier(work, self._communicator, self._accelerator, self._meeting)

    @override
    def prepare(self) -> None:
        # After the observer has the call: a mismatch can leave work on the device for ever.
        own = self._own
        self._own = ()  # Once sent, the barrier is itself such work.
        if own and not self._finish_devices(own):
            self._unfinished = own
        self._communicator.backend.finish_copies()

    @override
    def copy_back(self) -> None:
        if self._meeting is not None and not self._async_op:  # NCCL blocks only a stream.
            self._accelerator.finish_stream(self._meeting)
        if self._unfinished and not self._is_ahead_of_a_peer(may_wait=False):
            finish_device_work_after_meeting(self._accelerator, self._unfinished)

    def _finish_devices(self, own: Indices) -> bool:
        """Return False if that could deadlock."""
        if self._is_ahead_of_a_peer(may_wait=not self._async_op):
            return False
        backend = self._communicator.backend
        meeting = backend.group_id if backend.accelerator else None
        awaits_stream = self._meeting is not None and not self._async_op
        return finish_device_work(self._accelerator, own, meeting, awaits_stream)

    def _is_ahead_of_a_peer(self, may_wait: bool) -> bool:
        observer = self._communicator.observer
        return observer is not None and observer.is_ahead_of_a_peer(may_wait)


class _DeviceBarrier(SafeWork):
    """The work of an async barrier on a device, whose `wait()` blocks the host."""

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
