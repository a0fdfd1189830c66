"""Finds the parameters for whose gradients DDP is still waiting, to name them in a report."""

import contextlib
from collections.abc import Sequence
from typing import Any

from safecoll._checks import times
from safecoll._checks.exchange.store import within
from safecoll._checks.record.call_log import CallLog
from safecoll._faults import stacks
from safecoll._torch import frames
from safecoll._torch.ddp import live_ddps, without_a_gradient

_MAX_NAMES = 16


def parameters(call_logs: Sequence[CallLog]) -> tuple[str, ...]:
    """Name the parameters that the last backward pass left out, by a slow search of all objects."""
    if not any(each.history.may_have_ddp for each in call_logs) or _is_ddp_at_work():
        return ()
    models = live_ddps()
    # DDP answers under a lock, which it also holds while it waits in a collective.
    with contextlib.suppress(OSError):
        return tuple(within(times.ASKING_DDP, _ask, models)[:_MAX_NAMES])
    return ()


def _ask(models: list[Any]) -> list[str]:
    before = [name for ddp in models for name in without_a_gradient(ddp)]
    if not before or _is_ddp_at_work():
        return []
    # A backward pass that began and ended meanwhile would give another answer now.
    after = [name for ddp in models for name in without_a_gradient(ddp)]
    return before if before == after else []


def _is_ddp_at_work() -> bool:
    """Whether a thread is in a backward pass, or is where DDP may hold its lock."""
    return not stacks.CAN_BE_READ or any(
        frames.is_running_a_backward_pass(code) or frames.is_preparing_ddps_forward(code)
        for stack in stacks.of_other_threads().values()
        for code, _ in stack
    )
