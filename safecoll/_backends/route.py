"""Cached facts about a process group, and the test that opens the fast path."""

from __future__ import annotations

import copy
import functools
import weakref
from typing import Any

from safecoll import _compat, _config
from safecoll._backends.direct import Direct
from safecoll._backends.senders import BelowKernel, ThroughDispatcher
from safecoll._buffers import devices
from safecoll._buffers.layout import PLAIN_TYPES, WIRE_DTYPES
from safecoll._buffers.reductions import Backend, native_reductions
from safecoll._buffers.work import Backlog, Relay, finish_backlog
from safecoll._checks import session
from safecoll._compat import (
    c10d,
    coalescing_queues,
    dispatch_modes,
    has_torch_function,
    is_transforming,
    profiler,
    world,
)
from safecoll._errors import log

# Groups only read their options, so one object serves every call.
options = functools.cache(_compat.new_options)


class Route:
    """How one group carries the tensors of one device type.

    It holds the group weakly: torch closes a group's connections when its last reference goes.
    """

    def __init__(self, group: Any, device_type: str) -> None:
        name = _compat.backend_name(group, device_type)
        self.backend: Backend = "nccl" if "nccl" in name else "gloo" if name == "gloo" else "other"
        self.device_type = device_type
        self.has_one_device = name in _compat.NCCL_ONE_DEVICE_BACKENDS
        self.native = native_reductions(self.backend)
        self.accelerator = devices.accelerator(device_type)
        self.backlog: Backlog = {}
        # By id(op), dtype and async_op: the op's name and the options of an all_reduce seen before.
        self.all_reduces: dict[tuple[int, object, bool], tuple[str, Any]] = {}
        served = _compat.device_types(group)
        self.is_served = not served or device_type in served
        self.is_only_backend = {_compat.backend_name(group, other) for other in served} == {name}
        self.timeout = _compat.group_timeout(group, device_type)
        # Gloo writes to a device with `copy_`, so it needs a stage's untracked aliases.
        via_host = self.backend == "gloo" and self.accelerator is not None
        self.is_fast = self.is_served and not (via_host or _compat.needs_torch_wrappers(group))
        self.is_resizable = _compat.is_resizable(group)
        self.detour: str | None = None
        self.refresh(group)

    def refresh(self, group: Any) -> None:
        """Read what can change: the group's ranks, the settings and whether the checks run."""
        self.needs_refresh = self.is_resizable
        self.size: int = group.size()
        self.rank: int = group.rank()
        self.group_ranks = _compat.group_ranks(group)
        self.ledger = session.ledger_of(group, self.device_type)
        self.direct = self._open_direct_path(group)
        # What the fast path calls. Every choice has the methods of a process group.
        self.group: Any = ThroughDispatcher(group) if self.ledger else weakref.proxy(group)
        # The route for when a dispatch mode or the profiler must see the call, if that differs.
        self.observable: Route | None = None
        if self.backend != "other" and self.is_fast and not self.is_resizable:
            self.observable = copy.copy(self)
            if not _compat.GROUPS_HAVE_HOOKS:
                self.group = _compat.backend_of(group, self.device_type)
            elif self.ledger:  # Torch's flight recorder is such a hook, so do not skip them.
                self.group = BelowKernel(group, self.device_type)

    def _open_direct_path(self, group: Any) -> Direct | None:
        """If there is none, `detour` says why calls go through torch."""
        if self.backend != "nccl" or self.accelerator is None:
            self.detour = f"NCCL does not carry this group's {self.device_type} tensors"
            return None
        if _config.settings.nccl != "direct":
            self.detour = 'the setting nccl is "torch", not "direct"'
            return None
        try:
            if self.is_resizable or not self.is_fast:
                raise OSError("the group can be reconfigured, or is not one of torch's own")
            direct = Direct(group, self.accelerator, self.ledger)
        except OSError as obstacle:
            if self.detour != str(obstacle):
                log.info("safecoll: NCCL calls go through torch, because %s.", obstacle)
            self.detour = str(obstacle)
            return None
        self.detour = None
        return direct

    def peer(self, global_rank: object, group_rank: object) -> int | None:
        """The group rank named by exactly one of the two; None if it needs a closer look."""
        if group_rank is None:
            if type(global_rank) is int and self.group_ranks:
                return self.group_ranks.get(global_rank)
        elif global_rank is None and type(group_rank) is int and 0 <= group_rank < self.size:
            return group_rank
        return None

    def serves_off_root(self, async_op: bool) -> bool:
        """Whether a gather or scatter may return the backend's own handle off its root."""
        return not async_op or self.backend != "nccl"  # There its future can hold a false error.

    def finish(self, work: Any, async_op: bool) -> Any:
        """Turn what a group's method returned into what the fast path returns."""
        if async_op:
            # Only Gloo's wait() blocks the host, and so can be ended by a mismatch.
            return Relay(work, self.explain) if self.ledger and self.backend == "gloo" else work
        if work is not None:
            try:
                work.wait()
            except RuntimeError:
                self.explain()
                raise
        return None

    def explain(self) -> None:
        """A wait failed. Raise the mismatch behind that, if there is one."""
        if self.ledger:
            self.ledger.explain()

    def check_not_aborted(self) -> None:
        """After a wait for the device, which returns as if done when a mismatch ends its work."""
        if self.ledger and self.ledger.is_disputed:
            self.ledger.explain()


_routes: dict[int, dict[str, Route]] = {}


def route_of(group: Any, device_type: str) -> Route:
    routes = _routes.get(id(group))
    if routes is None:
        routes = _routes[id(group)] = {}
        weakref.finalize(group, _routes.pop, id(group), None).atexit = False
    route = routes.get(device_type)
    if route is None:
        route = routes[device_type] = Route(group, device_type)
    elif route.needs_refresh:
        route.refresh(group)
    return route


def fast_route(group: Any, tensor: Any) -> Route | None:
    """The route, if `tensor` is safe and nothing stands between the call and the backend.

    Every fast path starts here, with cold caches, where each further call costs half a microsecond.
    """
    if type(tensor) not in PLAIN_TYPES or has_torch_function(tensor):
        return None
    try:
        # No wire dtype is complex, so there is no conj bit to test.
        if tensor.dtype not in WIRE_DTYPES or not tensor.is_contiguous() or tensor.is_neg():
            return None
    except RuntimeError:  # Compressed sparse tensors cannot answer.
        return None
    if coalescing_queues or c10d._world is not world or is_transforming():
        return None
    if group is None:
        group = world._default_pg
    device_type = "cpu" if tensor.is_cpu else "cuda" if tensor.is_cuda else tensor.device.type
    try:
        route = _routes[id(group)][device_type]
    except KeyError:
        if not _compat.is_group(group):
            return None
        route = route_of(group, device_type)
    if route.needs_refresh:
        route.refresh(group)
    if not route.is_fast or route.backlog:
        return None
    if dispatch_modes() or profiler._is_profiler_enabled:
        return route.observable or route
    return route


def _all_routes() -> list[Route]:
    return [route for routes in list(_routes.values()) for route in list(routes.values())]


def finish_all_backlogs() -> None:
    for route in _all_routes():
        finish_backlog(route.backlog)


def _drop_ledgers() -> None:
    for route in _all_routes():
        route.needs_refresh = True
        route.ledger = route.direct = route.observable = None


def _reread_settings() -> None:
    for route in _all_routes():
        route.needs_refresh = True


session.listeners.append(_drop_ledgers)
_config.listeners.append(_reread_settings)
