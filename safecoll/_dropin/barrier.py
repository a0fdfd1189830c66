"""A barrier that also waits for the device."""

from __future__ import annotations

import functools
import os
from datetime import timedelta
from typing import Any

import torch

from safecoll import _compat
from safecoll._backends.route import Route, fast_route, finish_all_backlogs, route_of
from safecoll._backends.senders import already_posted
from safecoll._buffers import devices
from safecoll._buffers.devices import Accelerator
from safecoll._buffers.staging import Stage
from safecoll._buffers.work import Handle, finish_backlog
from safecoll._checks.fingerprint import Fingerprint, shortened
from safecoll._compat import NO_TIMEOUT, c10d, is_compiling
from safecoll._config import settings
from safecoll._dropin.arguments import check_keywords, resolve_group
from safecoll._dropin.call import Group, MaybeWork
from safecoll._dropin.compiled import traced
from safecoll._dropin.elsewhere import is_outsider

_UNNAMED = Fingerprint("barrier")
_ON_THE_CPU = torch.empty(0, dtype=torch.uint8, device="cpu")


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

    With `async_op`, this call waits for the device and the handle's `wait()` for the ranks.
    `sync_device=False` skips the wait for the whole device, which deadlocks if a pending receive
    needs a send that its peer posts after the barrier. Barriers with different `name`s are a
    mismatch; an unnamed one matches any.
    """
    if is_compiling():
        numbers = {"device_ids": device_ids, "sync_device": int(sync_device)}
        more = kwargs if timeout is None else {**kwargs, "timeout": timeout}
        return traced(barrier, {}, {}, numbers, None, group, async_op, more, name)
    if not (name is None or isinstance(name, str)):
        raise TypeError(f"barrier: name is {name!r}. Pass a string.")
    found = _UNNAMED if name is None else Fingerprint("barrier", name=shortened(name))
    if device_ids is None and timeout is None and not kwargs and (fast := _cpu_job_route(group)):
        if fast.ledger:
            fast.ledger.post(found)
        return fast.finish(fast.group.barrier(opts=_cpu_options(async_op)), async_op)

    if is_outsider("barrier", group):
        return None
    group = resolve_group("barrier", group)
    _check(device_ids, timeout, kwargs)
    route = _route(group, device_ids)
    accelerator = route.accelerator or devices.default_accelerator()
    index = None
    if accelerator and (route.accelerator or accelerator.is_in_use()):
        index = device_index(accelerator, group, device_ids)
    if route.ledger:  # First: a mismatch can leave the device with work that never ends.
        route.ledger.post(found)
    if accelerator and index is not None and sync_device and settings.sync_device:
        finish_device_work(accelerator, device_ids or [index])
        route.check_not_aborted()
    finish_backlog(route.backlog)

    barrier_options = _compat.new_options("Barrier", bool(async_op))
    barrier_options.device = torch.device(route.device_type)
    if timeout is not None:
        barrier_options.timeout = timeout
    for keyword, value in kwargs.items():
        setattr(barrier_options, keyword, value)
    if not route.accelerator or index is None:
        return route.finish(already_posted(group.barrier, opts=barrier_options), async_op)

    if route.has_one_device:  # The host must wait on the stream that the barrier really uses.
        index, device_ids = device_index(route.accelerator, group, None), None
    barrier_options.device = torch.device(route.device_type, index)
    if device_ids or not _backend_knows_better(route.accelerator, group):
        barrier_options.device_ids = device_ids or [index]
    with route.accelerator.using(index):  # Torch allocates on the current device.
        work = already_posted(group.barrier, opts=barrier_options)
    handle = _DeviceBarrier([] if work is None else [work], route, route.accelerator, index)
    return route.finish(handle, async_op)


def _cpu_job_route(group: Any) -> Route | None:
    """The route of a Gloo group, if this process has no device work to finish."""
    route = fast_route(group, _ON_THE_CPU)
    if route is None or route.backend != "gloo" or not route.is_only_backend:
        return None
    accelerator = devices.default_accelerator()
    return None if accelerator and accelerator.is_in_use() else route


@functools.cache
def _cpu_options(async_op: bool) -> Any:
    built = _compat.new_options("Barrier", async_op)
    built.device = torch.device("cpu")
    return built


def _check(device_ids: Any, timeout: Any, kwargs: dict[str, Any]) -> None:
    check_keywords("barrier", kwargs)
    if device_ids is not None and not (
        isinstance(device_ids, (list, tuple)) and all(type(index) is int for index in device_ids)
    ):
        raise TypeError(f"barrier: device_ids is {device_ids!r}. Pass a list of ints, such as [0].")
    if timeout is not None and not isinstance(timeout, timedelta):
        raise TypeError(f"barrier: timeout is {timeout!r}. Pass a datetime.timedelta.")


def _route(group: Any, device_ids: list[int] | None) -> Route:
    """The backend that torch's own barrier would use, so that a plain rank can meet this one."""
    served = _compat.device_types(group)
    others = [device_type for device_type in served if device_type != "cpu"]
    accelerator = devices.default_accelerator()
    if not others:
        return route_of(group, "cpu")
    is_served = accelerator is not None and accelerator.type in others
    route = route_of(group, accelerator.type if accelerator and is_served else others[0])
    if "cpu" not in served:
        return route
    on_cpu = route_of(group, "cpu")
    names_a_device = device_ids or getattr(group, "bound_device_id", None) is not None
    follows = _compat.BARRIER_FOLLOWS_DEVICE and names_a_device and route.backend != on_cpu.backend
    return route if follows else on_cpu


def device_index(accelerator: Accelerator, group: Any, device_ids: list[int] | None) -> int:
    """`device_ids`, else a bound device, else the one that this rank works on."""
    count = accelerator.count()
    if device_ids:
        if not all(0 <= index < count for index in device_ids):
            raise ValueError(f"barrier: device_ids is {device_ids}. Pass indices below {count}.")
        return device_ids[0]
    for candidate in (group, c10d.GroupMember.WORLD):
        bound = getattr(candidate, "bound_device_id", None)
        if bound is not None and bound.type == accelerator.type and bound.index is not None:
            return int(bound.index)

    # Device 0 is current until the program chooses one, so alone it proves nothing.
    if accelerator.is_in_use() and (current := accelerator.current()):
        return current
    rank = os.environ.get("LOCAL_RANK") or (c10d.get_rank() if c10d.is_initialized() else 0)
    expected = int(rank) % max(count, 1)
    used = _used_devices(accelerator)
    return used[0] if used and expected not in used else expected


def _used_devices(accelerator: Accelerator) -> list[int]:
    if not accelerator.is_in_use():
        return []
    return [index for index in range(accelerator.count()) if accelerator.has_context(index)]


def _backend_knows_better(accelerator: Accelerator, group: Any) -> bool:
    """With several devices in use, a wrong guess would have one rank open a new communicator."""
    return (
        getattr(group, "bound_device_id", None) is None
        and len(_used_devices(accelerator)) > 1
        and _compat.has_run_a_collective(group, accelerator.type)
    )


def finish_device_work(accelerator: Accelerator, indices: list[int]) -> None:
    if accelerator.is_in_use() and accelerator.is_capturing():
        return
    finish_all_backlogs()
    for index in indices:
        # A device without a context has no work, and syncing it would create one.
        if accelerator.is_in_use() and accelerator.has_context(index):
            accelerator.synchronize(index)


class _DeviceBarrier(Handle):
    """The newer NCCL backend's `wait()` blocks only a stream; this one blocks the host."""

    def __init__(
        self, works: list[Any], route: Route, accelerator: Accelerator, index: int
    ) -> None:
        super().__init__(works, Stage("barrier"))
        self._accelerator, self._index = accelerator, index
        self._route, self.explain = route, route.explain

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        with self._accelerator.using(self._index):
            is_done = super().wait(timeout)
            if not self._accelerator.is_capturing():
                self._accelerator.stream(self._index).synchronize()
        self._route.check_not_aborted()
        return is_done

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)
