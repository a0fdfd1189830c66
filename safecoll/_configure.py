"""`configure()`, which tells what is running about a change of settings."""

from __future__ import annotations

import os
from datetime import timedelta
from typing import Literal

import torch.distributed

from safecoll._core.settings import Level, NcclPath, update
from safecoll._faults.saved import Callback


def configure(
    *,
    checks: Level | None = None,
    stall_after: float | timedelta | Literal["off"] | None = None,
    slow_after: float | timedelta | Literal["off"] | None = None,
    shm_dir: str | os.PathLike[str] | None = None,
    sync_device: bool | None = None,
    nccl: NcclPath | None = None,
    fail_after: float | timedelta | Literal["off"] | None = None,
    on_report: Callback | str | Literal[False] | None = None,
    report_dir: str | os.PathLike[str] | Literal[False] | None = None,
    replicas_every: int | Literal["auto", "off"] | None = None,
    trace_nans: bool | None = None,
    audit: bool | None = None,
) -> None:
    """Change settings for this process. An argument left out keeps its value.

    A call that another thread has begun ends under the settings that it began with.

    Args:
        checks: "warn" only logs and delivers reports. "strict" stops a mismatch before data moves
            across hosts too. "debug" also watches async calls, compares replicas and traces NaNs.
            "off" ends running checks; to start them again, call `watch()` on every rank.
        stall_after: the seconds that a rank may wait before a warning says for whom, or a
            deadlock raises.
        slow_after: the seconds for which waiting must have cost a tenth of the time before a
            warning names the slow rank and its line. It is "off" by default; 300 suits most jobs.
        shm_dir: where one host's ranks share memory. Read when the checks start.
        sync_device: False stops every `barrier()` from waiting for the whole device.
        nccl: whether the main synchronous collectives go straight to libnccl: "auto" where nothing
            is lost by that, "direct" wherever they can, and "torch" never.
        fail_after: the seconds that a rank may wait before every rank gets `StallError`, or ends.
        on_report: called with each report, on a thread of its own. False removes it.
        report_dir: a folder in which to save each report as JSON. False stops that.
        replicas_every: compare replicated parameters after every so many optimizer steps, and
            stop the job if they differ. "auto" compares after steps 1, 2, 4 and so on, then every
            1,024 steps and at the end, and only warns. The default, 0, is never. Every rank must
            set it at the same point.
        trace_nans: warn which ranks first brought a NaN or an infinity into a reduction.
        audit: warn once of each line at which plain torch would give wrong values, change an
            input or raise, and list those lines when the process ends.

    Raises:
        ValueError: for a bad value, or `fail_after` with "warn". Then no setting changes.

    Examples:
        >>> dist.configure(stall_after=300, fail_after=1800)
    """
    update(locals())
    if torch.distributed.is_available():
        from safecoll import _lifecycle

        _lifecycle.apply_settings()
