"""What a test's ranks do around its body."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

from safecoll._configure import configure
from safecoll._core import observer
from safecoll._faults.alarm import raise_unraised
from safecoll._lifecycle import init_process_group, stop_checks
from safecoll._patch import patch
from safecoll._torch import groups, torch_dist
from safecoll.testing import _habits

STARTING_SECONDS = 120.0
LOOPBACK = (
    {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    if os.name == "posix"
    else {}
)
# NCCL refuses two ranks on one GPU unless it takes them for two hosts.
SHARED_GPU = {
    "NCCL_HOSTID": "safecoll-test-{rank}",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
}


def yield_to_other_ranks() -> None:
    """Gloo's socket thread spins. With more ranks than cores, it must not preempt the others."""
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def join(size: int, folder: str, backend: str, timeout: float, is_patched: bool, rank: int) -> None:
    yield_to_other_ranks()
    os.environ.update(LOOPBACK, RANK=str(rank), WORLD_SIZE=str(size))
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(size))
    options: dict[str, Any] = {}
    if backend == "nccl":
        if size > (gpus := torch.cuda.device_count()):
            os.environ.update({name: value.format(rank=rank) for name, value in SHARED_GPU.items()})
        os.environ["LOCAL_RANK"] = str(rank % gpus)
        device = torch.device("cuda", rank % gpus)
        torch.cuda.set_device(device)
        options = groups.binding_to(device)
    configure(shm_dir=folder)
    if is_patched:
        patch()
    store = torch_dist.FileStore(os.path.join(folder, "store"), -1)
    # Longer than the test's, so that a hang is shown as one.
    longer = timedelta(seconds=timeout + STARTING_SECONDS)
    init_process_group(backend, store=store, rank=rank, world_size=size, timeout=longer, **options)


def work_and_leave(work: bytes, filters: list[_habits.Filter], rank: int) -> object:
    function = pickle.loads(work)
    _habits.note_failed_comparisons()  # Loading it may have imported pytest.
    _habits.use_warning_filters(filters)
    try:
        result = function()
    except RuntimeError as error:
        # A rank that was waiting in torch's C++ gets the backend's error, which explains nothing.
        better = observer.job and observer.job.latest_unraised()
        if better and "report" not in vars(error):
            raise better from error
        raise
    # Peers that still need this rank are told. Its connections stay open for those that do not.
    stop_checks("destroyed")
    raise_unraised()
    return result


def discarding(body: Callable[..., object], /, *args: object, **kwargs: object) -> None:
    body(*args, **kwargs)
