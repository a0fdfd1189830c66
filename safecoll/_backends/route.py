"""Cached facts about a process group, and the test that opens the fast path."""

from __future__ import annotations

import functools
import weakref
from typing import Any

from safecoll import _compat
from safecoll._buffers import devices
from safecoll._buffers.layout import is_safe
from safecoll._buffers.reductions import Backend, native_reductions
from safecoll._buffers.work import Backlog, finish_backlog
from safecoll._compat import c10d, has_torch_function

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
        self.group: Any = weakref.proxy(group)
        self.native = native_reductions(self.backend)
        self.accelerator = devices.accelerator(device_type)
        self.backlog: Backlog = {}
        served = _compat.device_types(group)
        self.is_served = not served or device_type in served
        self.is_only_backend = {_compat.backend_name(group, other) for other in served} == {name}
        self.timeout = _compat.group_timeout(group, device_type)
        self.is_fast = self.is_served and not _compat.needs_torch_wrappers()
        self.is_resizable = _compat.is_resizable(group)
        self.measure(group)

    def measure(self, group: Any) -> None:
        self.size: int = group.size()
        self.rank: int = group.rank()
        self.group_ranks = _compat.group_ranks(group)

    def peer(self, global_rank: object, group_rank: object) -> int | None:
        """The group rank named by exactly one of the two; None if it needs a closer look."""
        if group_rank is None:
            if type(global_rank) is int and self.group_ranks:
                return self.group_ranks.get(global_rank)
        elif global_rank is None and type(group_rank) is int and 0 <= group_rank < self.size:
            return group_rank
        return None

    def finish(self, work: Any, async_op: bool) -> Any:
        """Turn what a group's method returned into what the fast path returns."""
        if async_op:
            return work
        if work is not None:
            work.wait()
        return None


_routes: dict[int, dict[str, Route]] = {}


def route_of(group: Any, device_type: str) -> Route:
    routes = _routes.get(id(group))
    if routes is None:
        routes = _routes[id(group)] = {}
        weakref.finalize(group, _routes.pop, id(group), None).atexit = False
    route = routes.get(device_type)
    if route is None:
        route = routes[device_type] = Route(group, device_type)
    elif route.is_resizable:
        route.measure(group)
    return route


def fast_route(group: Any, tensor: Any) -> Route | None:
    """The route, if `tensor` is safe and nothing stands between the call and the backend."""
    world = c10d._world
    if not is_safe(tensor) or has_torch_function(tensor) or world.pg_coalesce_state:
        return None
    if group is None:
        group = world.default_pg
    device_type = "cpu" if tensor.is_cpu else tensor.device.type
    routes = _routes.get(id(group))
    route = routes.get(device_type) if routes else None
    if route is None or route.is_resizable:
        if not _compat.is_group(group):
            return None
        route = route_of(group, device_type)
    return route if route.is_fast and not route.backlog else None


def cpu_job_route(group: Any) -> Route | None:
    """The group's CPU route, if it has been used and this process has no device work."""
    routes = _routes.get(id(c10d._world.default_pg if group is None else group))
    route = routes.get("cpu") if routes else None
    if route is None or route.backend != "gloo" or not route.is_only_backend:
        return None
    accelerator = devices.default_accelerator()
    return None if accelerator and accelerator.is_in_use() else route


def finish_all_backlogs() -> None:
    for routes in list(_routes.values()):
        for route in list(routes.values()):
            finish_backlog(route.backlog)
