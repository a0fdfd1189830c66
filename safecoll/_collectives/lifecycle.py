"""Starting and ending the default group, and the checks with it."""

from __future__ import annotations

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from torch.distributed import device_mesh, distributed_c10d

from safecoll import _communicator
from safecoll._checks.monitor import session
from safecoll._checks.record.alarm import raise_untold, wait_for_aborts
from safecoll._collectives.call import Group
from safecoll._torch import c10d, hooks, nccl

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _starting_the_checks(original: Callable[_P, _R]) -> Callable[_P, _R]:
    def function(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        was_initialized = c10d.is_initialized()
        returned = original(*args, **kwargs)
        if c10d.is_initialized() and not was_initialized:
            session.start(is_new=True)
            nccl.follow_early_extensions()
            hooks.note_that_groups_are_new()
        return returned

    # Not functools.wraps: torch's module name would make this function unpicklable.
    function.__name__ = function.__qualname__ = original.__name__
    function.__doc__ = original.__doc__
    function.__annotations__ = original.__annotations__
    vars(function)["__wrapped__"] = original
    return function


init_process_group = _starting_the_checks(distributed_c10d.init_process_group)
# It initialises the default group if the program has not.
init_device_mesh = _starting_the_checks(device_mesh.init_device_mesh)


def destroy_process_group(group: Group = None) -> None:
    """Destroy a group. Destroying the default group destroys all, and ends the checks.

    Args:
        group: by default the default one.

    Raises:
        ValueError: if it is not a live group.
        MismatchError, LostRankError: once the group is destroyed, for a fault that this rank took
            part in and has not had the error of.

    Example:
        >>> dist.barrier(group := dist.new_group([0, 1]))
        >>> dist.destroy_process_group(group)
    """
    session.check_last_calls(group)
    try:
        raise_untold()
    finally:
        wait_for_aborts()
        take_apart(group)


def take_apart(group: Group) -> None:
    if group is None or group is c10d.GroupMember.WORLD:
        _communicator.forget_all()
    c10d.destroy_process_group(group)
    _communicator.forget(group)
