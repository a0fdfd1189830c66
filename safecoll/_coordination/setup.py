"""Starts a job from what its launcher has put in the environment."""

from __future__ import annotations

import atexit
import os
from datetime import timedelta
from typing import Any

import torch

from safecoll._core.collectives.call import Group
from safecoll._faults import exiting
from safecoll._faults.alarm import unraised
from safecoll._lifecycle import destroy_group, init_process_group, stop_checks, watch
from safecoll._torch import c10d, devices, groups
from safecoll.functional import get_rank
from safecoll.functional._group_info import own_device


def setup(*, backend: str | None = None, timeout: timedelta | None = None) -> torch.device:
    """Join the job that torchrun, Slurm or mpirun started, and return this rank's device.

    It binds the device, starts the default group and the checks, and destroys the group at exit.
    In a plain process it starts nothing. If the group exists, it only starts the checks.

    Args:
        backend: by default that of torch's current accelerator, such as NCCL for CUDA or XCCL for
            XPU. Without an accelerator it is Gloo.
        timeout: the group's; by default torch's.

    Raises:
        RuntimeError: if a launcher's variable is missing or bad, or a host has too few GPUs.

    Examples:
        >>> device = dist.setup()
        >>> model = torch.nn.Linear(2, 2).to(device)
    """
    if not (timeout is None or isinstance(timeout, timedelta)):
        raise TypeError(f"setup: timeout is {timeout!r}. Pass a datetime.timedelta.")
    if c10d.is_initialized():
        watch()
        return own_device()
    from safecoll._coordination import launchers

    variables = launchers.variables()
    if not variables:
        return own_device()
    accelerator = devices.available_accelerator()
    its_backend = groups.backend_for(accelerator.type) if accelerator else None
    if backend is None:
        backend = its_backend or "gloo"
    else:
        backend = str(backend).strip().lower()
    device = torch.device("cpu")
    options = dict[str, Any]()
    if accelerator and its_backend and its_backend in backend:
        device = launchers.gpu_of(variables, accelerator)
        accelerator.set_device(device.index)
        options = groups.binding_to(device)
    os.environ.update(variables)
    init_process_group(backend, timeout=timeout, **options)
    atexit.unregister(_destroy)
    atexit.register(_destroy, os.getpid())
    return device


def is_main(*, group: Group = None) -> bool:
    """Whether this is the group's first rank, or there is no process group.

    Args:
        group: by default all ranks. A rank outside it is not its main one.

    Raises:
        TypeError: if `group` is not a process group.

    Examples:
        >>> assert dist.is_main() == (rank == 0)
    """
    return get_rank(group=group) == 0


def _destroy(pid: int) -> None:
    if pid == os.getpid() and c10d.is_initialized():
        stop_checks("exited")
        # After an error, NCCL could wait for calls that will never end.
        has_failed = exiting.is_failing() or any(not each.was_raised.is_set() for each in unraised)
        if not (has_failed and own_device().type != "cpu"):
            destroy_group(None)
