"""Checks that run only when a setting asks for them. Only `_lifecycle.py` imports this."""

from __future__ import annotations

import importlib
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from safecoll._core.settings import settings

if TYPE_CHECKING:
    from safecoll._checks.watchdog.loop import Watchdog

# By its name: the module whose `start` adds a diagnostic to the watchdog, and when it is wanted.
_DIAGNOSTICS: dict[str, tuple[str, Callable[[], object]]] = {
    "replicas": ("replicas.check", lambda: settings.replica_steps),
    "nans": ("nans.check", lambda: settings.traces_nans),
    "slow": ("slow_ranks.check", lambda: settings.finds_slow_ranks),
    "in flight": ("in_flight", lambda: settings.checks == "debug"),
}
_lock = threading.RLock()


def start_those_wanted(watchdog: Watchdog) -> None:
    """Start each diagnostic that is wanted. One that no longer is stays, and is idle."""
    with _lock:
        for name, (module, is_wanted) in _DIAGNOSTICS.items():
            if is_wanted() and name not in watchdog.monitor.registry.listeners:
                importlib.import_module(f"{__name__}.{module}").start(watchdog)
