"""What torchrun, an MPI launcher and Slurm tell a rank through its environment."""

from __future__ import annotations

import contextlib
import os
import re
import zlib
from pathlib import Path
from typing import NamedTuple

import torch

from safecoll._torch.accelerators import Accelerator

_OF_A_RANK = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
# From here on, Slurm's step ids are those of a batch script or an interactive shell. Some versions
# print them as negative numbers.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish")
_REMEDY = (
    "Start the job with torchrun, srun or mpirun, or set RANK, WORLD_SIZE, MASTER_ADDR and "
    "MASTER_PORT."
)


class _Mpi(NamedTuple):
    """The names of one MPI launcher's variables, and its option that gives every rank another."""

    rank: str
    size: str
    local_rank: str
    local_size: str
    exporting: str


_OPEN_MPI = _Mpi(
    rank="OMPI_COMM_WORLD_RANK",
    size="OMPI_COMM_WORLD_SIZE",
    local_rank="OMPI_COMM_WORLD_LOCAL_RANK",
    local_size="OMPI_COMM_WORLD_LOCAL_SIZE",
    exporting="-x {}={}",
)
# The launcher of MPICH and of Intel MPI.
_HYDRA = _Mpi(
    rank="PMI_RANK",
    size="PMI_SIZE",
    local_rank="MPI_LOCALRANKID",
    local_size="MPI_LOCALNRANKS",
    exporting="-genv {} {}",
)
# Other launchers set one of these, and do not say enough.
_OF_OTHER_LAUNCHERS = ("PMIX_RANK", "PMI_ID", "MV2_COMM_WORLD_RANK", "PALS_RANKID")


def variables() -> dict[str, str]:
    """Return the variables that torchrun would set. A plain process has none."""
    found = _from_torchrun() or _from_mpi() or _from_slurm()
    if found and "LOCAL_RANK" not in found and _get("PALS_LOCAL_RANKID"):  # Cray's launcher.
        found["LOCAL_RANK"] = str(_number("PALS_LOCAL_RANKID", ""))
    if not found:
        name = next(filter(_get, _OF_OTHER_LAUNCHERS), None)
        if name:
            raise RuntimeError(f"setup: {name} is set, but nothing gives the job's size. {_REMEDY}")
    return found


def _get(name: str) -> str:
    return os.environ.get(name, "").strip()


def _number(name: str, because: str, below: float = float("inf")) -> int:
    text = _get(name)
    if not text:
        raise RuntimeError(f"setup: {because} is set, but {name} is not. {_REMEDY}")
    if not (text.isascii() and text.isdigit() and int(text) < below):
        limit = f" below {below}" if isinstance(below, int) else ""
        raise RuntimeError(f"setup: {name} is {text!r}. Set it to a whole number{limit}.")
    return int(text)


def _from_torchrun() -> dict[str, str]:
    because = next(filter(_get, _OF_A_RANK), None)
    if not because:
        return {}
    missing = [
        name for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT") if not _get(name)
    ]
    if missing:
        if "RANK" in missing and (_mpi_launcher() or _is_a_slurm_task()):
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


def _port(job: int) -> int:
    """Unless one is given: below those that the system hands out, and another for each job."""
    if _get("MASTER_PORT"):
        return _number("MASTER_PORT", "", 65536)
    return 20000 + job % 10000


def _mpi_launcher() -> _Mpi | None:
    """Find an MPI launcher, which comes first because Slurm's variables are then the launcher's."""
    if _get(_OPEN_MPI.rank):
        return _OPEN_MPI
    is_sruns = _is_a_slurm_task() and not _get(_HYDRA.local_rank)  # With --mpi=pmi2.
    if _get(_HYDRA.rank) and not is_sruns:
        return _HYDRA
    return None


def _from_mpi() -> dict[str, str]:
    mpi = _mpi_launcher()
    if mpi is None:
        return {}
    size = _number(mpi.size, mpi.rank)
    numbers = {"WORLD_SIZE": size, "RANK": _number(mpi.rank, "", size)}
    for name, source in (("LOCAL_RANK", mpi.local_rank), ("LOCAL_WORLD_SIZE", mpi.local_size)):
        if _get(source):
            numbers[name] = _number(source, "")
    is_on_one_host = numbers.get("LOCAL_WORLD_SIZE", 1) == size
    if not (_get("MASTER_ADDR") or is_on_one_host):
        option = mpi.exporting.format("MASTER_ADDR", "HOST")
        raise RuntimeError(
            f"setup: {mpi.rank} is set, but not MASTER_ADDR, and the ranks may be on several "
            f"hosts. Name the host of rank 0 to the launcher, as with {option}."
        )
    numbers["MASTER_PORT"] = _port(zlib.crc32(_get("PMIX_NAMESPACE").encode()))
    found = {name: str(number) for name, number in numbers.items()}
    return found | {"MASTER_ADDR": _get("MASTER_ADDR") or "127.0.0.1"}


def _is_a_slurm_task() -> bool:
    """A batch script or a shell has the variables of its whole job, though it is one process."""
    task = _get("SLURM_PROCID")
    step = _get("SLURM_STEP_ID")
    if not task:
        return False
    if not step:
        return _get("ENVIRONMENT") != "BATCH"
    if not step.isdigit() or int(step) >= _FIRST_SPECIAL_STEP:
        return False
    return task != "0" or not _is_in_a_slurm_shell()


def _is_in_a_slurm_shell() -> bool:
    """One from `srun --pty`, or a batch script that has inherited the variables of a step.

    An `srun` inside either inherits their variables in turn, so the task's command decides.
    """
    with contextlib.suppress(OSError, ValueError):
        command = Path("/proc", str(int(_get("SLURM_TASK_PID"))), "cmdline").read_bytes()
        program, *arguments = map(os.path.basename, os.fsdecode(command).rstrip("\0").split("\0"))
        if "slurm_script" in arguments[:2]:
            return True
        if program.lstrip("-") in _SHELLS and all(each.startswith("-") for each in arguments):
            return True
        return _has_a_stale_step()
    return bool(_get("SLURM_PTY_PORT")) or _has_a_stale_step()


def _has_a_stale_step() -> bool:
    """A batch script is its node's only task, whatever the step that submitted it had."""
    on_first_node = re.match(r"\d+", _get("SLURM_STEP_TASKS_PER_NODE"))
    is_alone = _get("ENVIRONMENT") == "BATCH" and _get("SLURM_GTIDS") == "0"
    return bool(is_alone and on_first_node and int(on_first_node[0]) > 1)


def _from_slurm() -> dict[str, str]:
    if not _is_a_slurm_task():
        return {}
    size = _number(
        "SLURM_STEP_NUM_TASKS" if _get("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS", "SLURM_PROCID"
    )
    hosts = _get("SLURM_STEP_NODELIST") or _get("SLURM_JOB_NODELIST") or _get("SLURM_NODELIST")
    # The first of a list such as "gpu[07-09,12],cpu3".
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]
    address = _get("MASTER_ADDR") or first
    if not address:
        raise RuntimeError(
            f"setup: SLURM_PROCID is set, but not SLURM_JOB_NODELIST or MASTER_ADDR. {_REMEDY}"
        )
    if _get("MASTER_PORT"):
        job = 0
    else:
        job = _number("SLURM_JOB_ID", "SLURM_PROCID")
    port = _port(job * 16 + int(_get("SLURM_STEP_ID") or 0))
    numbers = {"RANK": _number("SLURM_PROCID", "", size), "WORLD_SIZE": size, "MASTER_PORT": port}
    numbers |= {"LOCAL_RANK": _number("SLURM_LOCALID", "")} if _get("SLURM_LOCALID") else {}
    return {name: str(number) for name, number in numbers.items()} | {"MASTER_ADDR": address}


def gpu_of(variables: dict[str, str], accelerator: Accelerator) -> torch.device:
    """A launcher may show each rank only its own GPU."""
    count = accelerator.count()
    local_rank = variables.get("LOCAL_RANK")
    if local_rank is None:
        index = int(variables["RANK"]) % count
    else:
        index = int(local_rank)
    needed = max(int(variables.get("LOCAL_WORLD_SIZE", 0)), index + 1)
    if 1 < count < needed:
        raise RuntimeError(
            f"setup: this host has {count} GPUs for {needed} or more ranks. Start one rank for "
            'each GPU, or pass backend="gloo".'
        )
    return torch.device(accelerator.type, index % count)
