"""Starts a job from what its launcher has put in the environment."""

from __future__ import annotations

import atexit
import os
import re
import sys
from datetime import timedelta
from typing import Any

import torch

from safecoll._checks.monitor import session
from safecoll._collectives.call import Group
from safecoll._collectives.lifecycle import destroy_process_group, init_process_group
from safecoll._torch import c10d, groups
from safecoll.functional import get_rank
from safecoll.functional._group_info import own_device

_OF_A_RANK = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
# From here on, Slurm's step ids are those of a batch script or an interactive shell.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


def setup(*, backend: str | None = None, timeout: timedelta | None = None) -> torch.device:
    """Join the job that torchrun or Slurm started, and return this rank's device.

    It binds the device, starts the default group and the checks, and destroys the group at exit.
    In a plain process it starts nothing. If the group exists, it only starts the checks.

    Args:
        backend: by default NCCL if there is a GPU, and otherwise Gloo.
        timeout: the group's; by default torch's.

    Raises:
        RuntimeError: if a launcher's variable is missing or bad, or a host has too few GPUs.

    Example:
        >>> device = dist.setup()
        >>> model = torch.nn.Linear(2, 2).to(device)
    """
    if not (timeout is None or isinstance(timeout, timedelta)):
        raise TypeError(f"setup: timeout is {timeout!r}. Pass a datetime.timedelta.")
    if c10d.is_initialized():
        session.watch()
        return own_device()
    if not (variables := _from_torchrun() or _from_slurm()):
        return own_device()
    has_gpus = torch.cuda.is_available() and c10d.is_nccl_available()
    backend = ("nccl" if has_gpus else "gloo") if backend is None else str(backend).strip().lower()
    device, options = torch.device("cpu"), dict[str, Any]()
    if has_gpus and "nccl" in backend:
        torch.cuda.set_device(device := _gpu_of(variables))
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

    Example:
        >>> assert dist.is_main() == (rank == 0)
    """
    return get_rank(group=group) == 0


def _destroy(pid: int) -> None:
    if pid == os.getpid() and c10d.is_initialized():
        session.stop("exited")
        # After an error, NCCL could wait for calls that will never end.
        if not (hasattr(sys, "last_value") and own_device().type == "cuda"):
            destroy_process_group()


def _get(name: str) -> str:
    return os.environ.get(name, "").strip()


def _number(name: str, because: str, below: float = float("inf")) -> int:
    if not (text := _get(name)):
        raise RuntimeError(f"setup: {because} is set, but {name} is not. {_REMEDY}")
    if not (text.isascii() and text.isdigit() and int(text) < below):
        limit = f" below {below}" if isinstance(below, int) else ""
        raise RuntimeError(f"setup: {name} is {text!r}. Set it to a whole number{limit}.")
    return int(text)


_REMEDY = (
    "Start the job with torchrun or srun, or set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT."
)


def _from_torchrun() -> dict[str, str]:
    if not (because := next(filter(_get, _OF_A_RANK), None)):
        return {}
    if missing := [
        name for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT") if not _get(name)
    ]:
        if "RANK" in missing and _is_a_slurm_task():
            return {}
        raise RuntimeError(f"setup: {because} is set, but not {' or '.join(missing)}. {_REMEDY}")
    size = _number("WORLD_SIZE", because)
    numbers = {"WORLD_SIZE": size, "RANK": _number("RANK", because, size)}
    numbers["MASTER_PORT"] = _number("MASTER_PORT", because, 65536)
    numbers |= {
        name: _number(name, because) for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE") if _get(name)
    }
    return {name: str(number) for name, number in numbers.items()} | {
        "MASTER_ADDR": _get("MASTER_ADDR")
    }


def _is_a_slurm_task() -> bool:
    """A batch script has the variables of its whole job, though it is one process."""
    step = _get("SLURM_STEP_ID")
    is_a_shell = (
        int(step) >= _FIRST_SPECIAL_STEP if step.isdigit() else _get("ENVIRONMENT") == "BATCH"
    )
    return bool(_get("SLURM_PROCID")) and not is_a_shell


def _from_slurm() -> dict[str, str]:
    if not _is_a_slurm_task():
        return {}
    size = _number(
        "SLURM_STEP_NUM_TASKS" if _get("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS", "SLURM_PROCID"
    )
    hosts = _get("SLURM_STEP_NODELIST") or _get("SLURM_JOB_NODELIST") or _get("SLURM_NODELIST")
    # The first of a list such as "gpu[07-09,12],cpu3".
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]
    if not (address := _get("MASTER_ADDR") or first):
        raise RuntimeError(
            f"setup: SLURM_PROCID is set, but not SLURM_JOB_NODELIST or MASTER_ADDR. {_REMEDY}"
        )
    if _get("MASTER_PORT"):
        port = _number("MASTER_PORT", "SLURM_PROCID", 65536)
    else:  # Below the ports that the system hands out, and another for each step.
        step = _number("SLURM_STEP_ID", "") if _get("SLURM_STEP_ID") else 0
        port = 20000 + (_number("SLURM_JOB_ID", "SLURM_PROCID") * 16 + step) % 10000
    numbers = {"RANK": _number("SLURM_PROCID", "", size), "WORLD_SIZE": size, "MASTER_PORT": port}
    numbers |= {"LOCAL_RANK": _number("SLURM_LOCALID", "")} if _get("SLURM_LOCALID") else {}
    return {name: str(number) for name, number in numbers.items()} | {"MASTER_ADDR": address}


def _gpu_of(variables: dict[str, str]) -> torch.device:
    """A launcher may show each rank only its own GPU."""
    count, local_rank = torch.cuda.device_count(), variables.get("LOCAL_RANK")
    index = int(variables["RANK"]) % count if local_rank is None else int(local_rank)
    needed = max(int(variables.get("LOCAL_WORLD_SIZE", 0)), index + 1)
    if 1 < count < needed:
        raise RuntimeError(
            f"setup: this host has {count} GPUs for {needed} or more ranks. Start one rank for "
            'each GPU, or pass backend="gloo".'
        )
    return torch.device("cuda", index % count)
