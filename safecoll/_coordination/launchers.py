"""What torchrun and Slurm tell a rank through its environment."""

from __future__ import annotations

import os
import re

import torch

_OF_A_RANK = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
# From here on, Slurm's step ids are those of a batch script or an interactive shell.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
_REMEDY = (
    "Start the job with torchrun or srun, or set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT."
)


def variables() -> dict[str, str]:
    """As torchrun would set them. There are none in a plain process."""
    return _from_torchrun() or _from_slurm()


def _get(name: str) -> str:
    return os.environ.get(name, "").strip()


def _number(name: str, because: str, below: float = float("inf")) -> int:
    if not (text := _get(name)):
        raise RuntimeError(f"setup: {because} is set, but {name} is not. {_REMEDY}")
    if not (text.isascii() and text.isdigit() and int(text) < below):
        limit = f" below {below}" if isinstance(below, int) else ""
        raise RuntimeError(f"setup: {name} is {text!r}. Set it to a whole number{limit}.")
    return int(text)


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


def gpu_of(variables: dict[str, str]) -> torch.device:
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
