"""Starts and ends the default group, and joins the core to the direct path and the checks."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from torch.distributed import device_mesh, distributed_c10d

from safecoll._core import communicator, observer
from safecoll._core.backends import transport
from safecoll._core.backends.backend import Backend
from safecoll._core.backends.transport import Transport
from safecoll._core.collectives.arguments import check_keywords
from safecoll._core.collectives.call import Call, Group
from safecoll._core.settings import STRICT_LEVELS, settings
from safecoll._core.signals import is_interruption
from safecoll._faults.alarm import raise_unraised, wait_for_aborts
from safecoll._faults.logs import Warnings
from safecoll._torch import c10d, devices, features, groups
from safecoll._torch.changes import for_the_direct_path

if TYPE_CHECKING:
    from safecoll._checks.watchdog.inbox import How

# A call must not be the first to import a module, because a signal handler's call in the middle of
# that would find half of it. A build of torch for the CPU never needs these two.
if devices.TORCH_HAS_GPUS:
    importlib.import_module("safecoll._core.backends.nccl")
    importlib.import_module("safecoll._core.collectives.device_barrier")

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _choose_nccl_path(group: Any, backend: Backend, through_torch: Transport) -> Transport:
    from safecoll._nccl import choice

    return choice.transport_for(group, backend, through_torch)


def _choose_the_inspector() -> None:
    Call.inspector = None
    if settings.audit:
        from safecoll._diagnostics.audit.findings import inspect

        Call.inspector = inspect


def _start_the_diagnostics() -> None:
    from safecoll._checks import session

    running = session.current
    if running and settings.wants_diagnostics:
        from safecoll import _diagnostics

        _diagnostics.start_those_wanted(running.watchdog)
        settings.revision = object()


transport.choose_nccl_path = _choose_nccl_path
_choose_the_inspector()


def _starting_the_checks(original: Callable[_P, _R]) -> Callable[_P, _R]:
    def function(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        was_initialized = c10d.is_initialized()
        with _start_up_check(original, args, kwargs):
            returned = original(*args, **kwargs)
        if c10d.is_initialized() and not was_initialized:
            _start(is_new=True)
        return returned

    # Not functools.wraps: torch's module name would make this function unpicklable.
    function.__name__ = function.__qualname__ = original.__name__
    function.__doc__ = original.__doc__
    function.__annotations__ = original.__annotations__
    vars(function)["__wrapped__"] = original
    return function


def _start_up_check(
    function: Callable[..., Any], args: Any, kwargs: Any
) -> AbstractContextManager[None]:
    if settings.checks != "off" and features.CHECKS.is_there and not c10d.is_initialized():
        with suppress(ImportError):  # `_start` says so.
            from safecoll._checks import session

            return session.checking_the_start(function, args, kwargs)
    return nullcontext()


init_process_group = _starting_the_checks(distributed_c10d.init_process_group)
# It initialises the default group if the program has not.
init_device_mesh = _starting_the_checks(device_mesh.init_device_mesh)


def watch() -> None:
    """Start the checks for a process group that someone else initialised.

    Every rank must call it at the same point in its sequence of collectives. It does nothing if
    the checks are already running, or are configured "off".

    Raises:
        RuntimeError: if they cannot start, and `checks` is "strict" or "debug". Otherwise it warns.
        ValueError: if there is no process group.

    Examples:
        >>> dist.watch()
    """
    _start(is_new=False)


def _start(*, is_new: bool) -> None:
    """Start the checks. `is_new` says that no group has been used yet."""
    group = groups.default_group()
    if settings.nccl != "torch" and features.DIRECT_PATH.is_there:
        from safecoll._torch import direct

        direct.listen(are_groups_new=is_new)
        if "nccl" in groups.backend_name(group, "cuda"):
            importlib.import_module("safecoll._nccl.choice")
            importlib.import_module("safecoll._nccl.direct")
    if settings.checks == "off":
        return
    if settings.checks not in STRICT_LEVELS and not features.CHECKS.works:
        return
    try:
        features.CHECKS.require()
        from safecoll._checks import session

        session.start(group, is_new)
        _start_the_diagnostics()
    except Exception as error:
        if is_interruption(error):
            raise
        if settings.checks in STRICT_LEVELS:
            raise RuntimeError(
                f"safecoll: the checks could not start ({error}), and checks is "
                f'"{settings.checks}". Repair that, or set checks to "on" to run without them.'
            ) from error
        Warnings().once("start", "the checks could not start, and are off.", error)


def is_watching() -> bool:
    """Whether the checks are running in this process.

    They start with safecoll's `init_process_group`, `setup()` or `watch()`, and end with the
    default group. Collectives give the right values either way.

    Examples:
        >>> if dist.is_initialized() and not dist.is_watching():
        ...     dist.watch()
    """
    return observer.job is not None


def stop_checks(how: How) -> None:
    """End the checks. `how` tells the other ranks what becomes of this one."""
    if _were_checks_loaded():
        from safecoll._checks import session

        session.stop(how)


def _were_checks_loaded() -> bool:
    """Whether they ever ran. Another thread may be stopping them, and must be waited for."""
    return "safecoll._checks.session" in sys.modules


def apply_settings() -> None:
    if settings.checks == "off":
        stop_checks("unchecked")
    elif is_watching():
        from safecoll._checks import session

        session.follow_settings()
        _start_the_diagnostics()
    if settings.nccl == "torch":
        for_the_direct_path.undo()
    _choose_the_inspector()
    settings.revision = object()


def destroy_process_group(group: Group = None, **kwargs: Any) -> None:
    """Destroy a group. Destroying the default group destroys all, and ends the checks.

    Args:
        group: by default the default one.

    Raises:
        ValueError: if it is not a live group.
        MismatchError, LostRankError: once the group is destroyed, for a fault that this rank took
            part in and has not had the error of.

    Examples:
        >>> dist.barrier(group := dist.new_group([0, 1]))
        >>> dist.destroy_process_group(group)
    """
    check_keywords("destroy_process_group", kwargs)
    job = observer.job
    if _is_the_default(group):
        stop_checks("destroyed")
    elif job:
        job.before_destroying(group)
    try:
        raise_unraised()
    finally:
        wait_for_aborts()
        destroy_group(group, **kwargs)


def destroy_group(group: Group, **kwargs: Any) -> None:
    if _is_the_default(group):
        communicator.forget_all()
    c10d.destroy_process_group(group, **kwargs)
    communicator.forget(group)
    job = observer.job
    if job:
        job.forget(id(group))
    if not c10d.is_initialized():
        for_the_direct_path.undo()


def _is_the_default(group: Group) -> bool:
    return group is None or group is groups.default_group_or_none()
