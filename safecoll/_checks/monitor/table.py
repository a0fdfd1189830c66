"""The checks that a watchdog runs. When several want an inquiry, the first row's is opened."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from typing import NamedTuple

import torch

from safecoll._checks.monitor.check import Check
from safecoll._checks.monitor.monitor import Monitor
from safecoll._core.settings import settings


class Row(NamedTuple):
    """One check. Its module is imported when it is first wanted."""

    topic: str
    # As "module:class", in this package.
    name: str
    is_wanted: Callable[[], object] = lambda: True

    def build(self, monitor: Monitor) -> Check:
        check: Check = pkgutil.resolve_name(f"{__package__}.{self.name}")(monitor)
        return check


CHECKS = [
    Row("mismatch", "mismatch_check:MismatchCheck"),
    Row("loss", "loss_check:LossCheck"),
    Row("devices", "device_check:DeviceCheck", torch.backends.cuda.is_built),
    Row("replicas", "replica_check:ReplicaCheck", lambda: settings.replica_steps),
    Row("swaps", "swap_check:SwapCheck"),
    Row("nans", "nan_check:NanCheck", lambda: settings.traces_nans),
    Row("stall", "stall_check:StallCheck"),
    Row("idle", "idle_check:IdleCheck"),
    Row("status", "status_check:StatusCheck"),
    Row("slow", "slow_check:SlowCheck", lambda: settings.finds_slow_ranks),
]
