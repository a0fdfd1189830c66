"""Process groups, their backends and their works."""

from __future__ import annotations

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from safecoll._torch import (
    VERSION,
    ProcessGroup,
    c10d,
    c10d_bindings,
    features,
    find,
    untyped_torch,
)

GLOO_AVERAGES = VERSION >= (2, 8)
# Earlier, its own float16 type skipped some assignments: 2690 + 24254 stayed 2690.
GLOO_REDUCES_FLOAT16 = VERSION >= (2, 8)
GLOO_REDUCE_SCATTER_HONOURS_OP = VERSION >= (2, 10)
GLOO_FINISHES_CALLS_AT_EXIT = VERSION < (2, 14)
# Earlier, a group with a CPU backend always ran its barrier there.
BARRIER_FOLLOWS_DEVICE = VERSION >= (2, 8)
GROUPS_HAVE_HOOKS = hasattr(ProcessGroup, "register_pre_hook")

NON_MEMBER: int = c10d.GroupMember.NON_GROUP_MEMBER
_GROUP_TYPES = ProcessGroup, getattr(c10d_bindings, "Backend", ProcessGroup)
NO_TIMEOUT = timedelta(0)
P2P_OP_CHECK = "_check_op"


def backend_for(device_type: str) -> str | None:
    """The name of the backend that is made for such devices, if this torch has one."""
    name: str = c10d.Backend.default_device_backend_map.get(device_type, "gloo")
    return name if name != "gloo" and c10d.is_backend_available(name) else None


def binding_to(device: torch.device) -> dict[str, Any]:
    """Return the arguments that bind a group to a device. Before torch 2.6 subgroups could hang."""
    if VERSION >= (2, 6):
        return {"device_id": device}
    return {}


default_group_or_none: Callable[[], Any] = functools.partial(getattr, c10d.GroupMember, "WORLD")


def default_group() -> Any:
    """Return the default group, or raise torch's own error if there is none."""
    if default_group_or_none() is None:
        c10d.get_rank()
    return default_group_or_none()


def all_groups() -> list[Any]:
    """Return all live groups. Only features that list `pg_map` among their names may call this."""
    return list(c10d._world.pg_map)


# Torch takes a group out of this when it destroys or aborts it.
_registered = find("torch.distributed.distributed_c10d:_world")


def is_registered(group: Any) -> bool:
    return group in getattr(_registered, "pg_map", ())


def served_by(owner: object, device_type: str) -> list[Any]:
    """The live groups that are `owner`, or have it as a backend."""
    return [
        group for group in all_groups() if group is owner or backend_of(group, device_type) is owner
    ]


def group_named(name: str) -> Any:
    return c10d_bindings._resolve_process_group(name)


def is_group(value: object) -> bool:
    return isinstance(value, _GROUP_TYPES)


def group_ranks(group: Any) -> dict[int, int] | None:
    """Map global ranks to the group's; None for a group that torch has not registered."""
    if group is default_group_or_none():
        return {rank: rank for rank in range(group.size())}
    try:
        return {rank: index for index, rank in enumerate(c10d.get_process_group_ranks(group))}
    except (KeyError, ValueError):
        return None


def group_title(group: Any) -> str:
    if group is default_group_or_none():
        return "the default group"
    purpose = getattr(group, "group_desc", "undefined")
    return f"group {group.group_name[:12]}" + ("" if purpose == "undefined" else f" ({purpose})")


def is_resizable(group: Any) -> bool:
    """Whether its size and this rank's place in it may change, as for fault tolerance."""
    if type(group) is not ProcessGroup or not features.BACKENDS.works:
        return True
    return any(
        _backend_option(group, each, "enable_reconfigure", False) for each in device_types(group)
    )


def needs_torch_functions(group: Any) -> bool:
    """Whether only torch's functions can call the group, as with one in Python or of torchcomms."""
    if type(group) is not ProcessGroup or not (
        features.FAST_PATHS.works and features.BACKENDS.works
    ):
        return True
    return bool(getattr(c10d, "_use_torchcomms_enabled", bool)())


def device_types(group: Any) -> list[str]:
    """The device types that the group has a backend for; empty if it does not say."""
    if not features.BACKENDS.works:
        return list(_configured_backends(group))
    return [device.type for device in getattr(group, "_device_types", ())]


def _configured_backends(group: Any) -> dict[str, str]:
    """Their names, by device type."""
    try:
        return dict(pair.split(":") for pair in c10d.get_backend_config(group).split(","))
    except (AssertionError, RuntimeError, ValueError):  # It is not registered.
        return {}


def backend_of(group: Any, device_type: str) -> Any:
    """The object that carries the group's tensors of one device type."""
    if features.BACKENDS.works and device_type in device_types(group):
        return group._get_backend(torch.device(device_type))
    return group


def backend_name(group: Any, device_type: str) -> str:
    if not features.BACKENDS.works:
        return _configured_backends(group).get(device_type, "custom")
    try:
        return str(backend_of(group, device_type).name()).lower()
    except RuntimeError:  # A group written in Python need not have a name.
        return "custom"


def _backend_option(group: Any, device_type: str, name: str, default: Any) -> Any:
    try:
        return getattr(backend_of(group, device_type).options, name)
    except (AttributeError, RuntimeError, TypeError):  # Not every backend exposes its options.
        return default


def group_timeout(group: Any, device_type: str) -> timedelta:
    return known_timeout(group, device_type) or c10d.default_pg_timeout


def known_timeout(group: Any, device_type: str) -> timedelta | None:
    timeout: timedelta | None = _backend_option(group, device_type, "_timeout", None)
    return timeout


def set_timeout(group: Any, timeout: timedelta) -> None:
    (getattr(c10d, "set_timeout", None) or c10d._set_pg_timeout)(timeout, group)


def has_run_a_collective(group: Any, device_type: str) -> bool:
    """Whether the backend has run a collective, or that cannot be told."""
    if not (features.CALL_COUNTS.works and features.BACKENDS.works):
        return True
    return bool(backend_of(group, device_type)._get_sequence_number_for_group())


def aborter(group: Any, device_type: str) -> Callable[[], None]:
    """Return a function that aborts the backend, and does not keep the group alive."""
    reference = weakref.ref(group)

    def abort() -> None:
        living = reference()
        if living is not None:
            _abort_backend(living, device_type)

    return abort


def _abort_backend(group: Any, device_type: str) -> None:
    """End every wait on the backend. On Gloo they raise; on NCCL they return, with bad data."""
    backend = backend_of(group, device_type)
    if backend_name(group, device_type) != "gloo":
        for method in ("abort", "_abort", "_shutdown"):
            if hasattr(backend, method):
                with contextlib.suppress(RuntimeError):
                    getattr(backend, method)()
                return
        return
    # Gloo has no abort, but a receive that times out closes all connections of its context.
    # There is one context per network device, chosen by the tag.
    contexts = len(_backend_option(group, device_type, "_devices", [None]))
    for tag in range(2**30, 2**30 + contexts):
        for peer in set(range(group.size())) - {group.rank()}:
            with contextlib.suppress(RuntimeError):
                buffer = torch.empty(1, device="cpu")
                backend.recv([buffer], peer, tag).wait(timedelta(milliseconds=1))


# Works

# What a work answers from its backend's state, where this torch has them.
WORK_QUERIES = (
    *("exception", "is_success", "source_rank", "_source_rank", "get_future_result"),
    *("_get_duration", "_get_op_type", "_get_sequence_number"),
)
# True under `allow_inflight_collective_as_graph_input_ctx`.
registers_works: Callable[[], bool] = features.REGISTERED_WORKS.function(
    "torch._C._distributed_c10d:_allow_inflight_collective_as_graph_input", fallback=False
)


@contextlib.contextmanager
def not_registering() -> Iterator[None]:
    c10d_bindings._set_allow_inflight_collective_as_graph_input(False)
    try:
        yield
    finally:
        c10d_bindings._set_allow_inflight_collective_as_graph_input(True)


def register_work(tensor: Tensor, work: Any) -> None:
    """Have `wait_tensor(tensor)` wait for the work. Nothing else takes it off the register."""
    c10d_bindings._register_work(tensor, work)


def make_stream_wait(work: Any) -> None:
    """Make the current stream wait for a work, even where `wait()` is set to block the host."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Torch has deprecated the method, and has no other.
        work.synchronize()


def wait_tensor(tensor: Tensor) -> None:
    untyped_torch.ops._c10d_functional.wait_tensor(tensor)
