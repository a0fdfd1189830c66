"""The checks that a watchdog runs. When several want an inquiry, the first row's is opened."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from typing import NamedTuple

import torch

from safecoll._checks.watchdog.check import Check
from safecoll._checks.watchdog.monitor import Monitor
from safecoll._core.settings import settings


class Row(NamedTuple):
    """One check. Its module is imported when it is first wanted."""

    topic: str
    # As "module:class", below the package `safecoll`.
    name: str
    is_wanted: Callable[[], object] = lambda: True

    def build(self, monitor: Monitor) -> Check:
        check: Check = pkgutil.resolve_name(f"safecoll.{self.name}")(monitor)
        return check


CHECKS = [
    Row("mismatch", "_checks.mismatch.check:MismatchCheck"),
    Row("loss", "_checks.lost_rank.check:LossCheck"),
    Row("devices", "_checks.devices.check:DeviceCheck", torch.backends.cuda.is_built),
    Row("replicas", "_diagnostics.replicas.check:ReplicaCheck", lambda: settings.replica_steps),
    Row("swaps", "_checks.mismatch.swap_check:SwapCheck"),
    Row("nans", "_diagnostics.nans.check:NanCheck", lambda: settings.traces_nans),
    Row("stall", "_checks.stall.check:StallCheck"),
    Row("idle", "_checks.stall.idle_check:IdleCheck"),
    Row("status", "_checks.status.check:StatusCheck"),
    Row("slow", "_diagnostics.slow_ranks.check:SlowCheck", lambda: settings.finds_slow_ranks),
    Row("in flight", "_diagnostics.in_flight:InFlightCheck", lambda: settings.checks == "debug"),
]
