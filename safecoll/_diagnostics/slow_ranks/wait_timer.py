"""Finds out when this rank waits in a way that no Python frame shows."""

from __future__ import annotations

import functools
from typing import Any

import torch
from typing_extensions import override

from safecoll._checks import kernel
from safecoll._checks.record.call_log import CallLog
from safecoll._checks.record.events import Event
from safecoll._checks.watchdog.registry import Listener, Registry
from safecoll._core.settings import settings
from safecoll._diagnostics.slow_ranks.gpu_waits import GpuWaits
from safecoll._faults.site import Place
from safecoll._faults.stacks import Stack
from safecoll._torch import features, frames, observing
from safecoll._torch.compiler import traced_whole_or_eager

# The kernel can outlive the checks that installed it, so it looks this up.
_current: WaitTimer | None = None


class WaitTimer(Listener):
    """Notes when a backward pass or a GPU waits. Callers write it, and the sampler reads it."""

    def __init__(self, registry: Registry) -> None:
        global _current
        # Whether a backward pass has done its work and only waits, as DDP does in C++ at its end.
        # It stays set after a pass that has failed, until the next one.
        self.is_backward_ending = False
        self._registry = registry
        self._backward_pass = -1
        self._gpu: GpuWaits | None = None
        _current = self
        _install_the_kernel()

    @override
    def close(self) -> None:
        global _current
        _current = None

    @property
    def gpu(self) -> GpuWaits | None:
        """The GPU's waits, once a group has marks."""
        if self._gpu is None and self._registry.progress:
            made = GpuWaits(self._registry.progress)
            self._gpu = self._gpu or made  # Another thread may have been quicker.
        return self._gpu

    @override
    def follows_every_wait(self) -> bool:
        return settings.finds_slow_ranks

    @override
    def before_wait(self) -> None:
        if self.gpu:
            self.gpu.before_wait()

    @override
    def after_wait(self) -> bool:
        return bool(self.gpu and self.gpu.after_wait())

    @override
    def on_unseen_wait(self) -> None:
        if self.gpu:
            self.gpu.note_unseen_wait()

    @override
    def on_call(self, call_log: CallLog, event: Event, async_op: bool, inputs: Any) -> None:
        origin = event.origin
        if origin.thread is None and (async_op or origin.is_fsdps) and settings.finds_slow_ranks:
            self._note_call_in_backward(origin.is_fsdps, call_log.progress is not None)

    def _note_call_in_backward(self, is_fsdps: bool, is_on_a_gpu: bool) -> None:
        """DDP adds its own callback only after the last call of a pass, so ours comes first."""
        number = frames.current_backward_pass()
        if number == self._backward_pass or number < 0 or not features.BACKWARD_WAITS.works:
            return
        self._backward_pass = number
        self.is_backward_ending = False
        gpu = self.gpu if is_on_a_gpu else None
        if not is_fsdps:
            frames.at_the_end_of_the_backward_pass(functools.partial(self._before_ddps_wait, gpu))
        elif gpu:
            frames.at_the_end_of_the_backward_pass(functools.partial(_after_fsdp, gpu))

    @traced_whole_or_eager
    def _before_ddps_wait(self, gpu: GpuWaits | None) -> None:
        self.is_backward_ending = True
        frames.at_the_end_of_the_backward_pass(functools.partial(self._after_ddps_wait, gpu))
        if gpu:
            gpu.before_wait()

    @traced_whole_or_eager
    def _after_ddps_wait(self, gpu: GpuWaits | None) -> None:
        self.is_backward_ending = False
        if gpu:
            gpu.after_wait()


@traced_whole_or_eager
def _after_fsdp(gpu: GpuWaits) -> None:
    gpu.after_fsdps_backward_pass()


def _install_the_kernel() -> None:
    """The functional collectives, and so DTensor and compiled code, wait in an operator."""
    if not kernel.changes or "wait_tensor" in kernel.changes or not features.FUNCTIONAL_WAITS.works:
        return
    library = observing.library_of_functional_collectives()
    kernel.changes.note("wait_tensor", lambda: observing.destroy_library(library))
    below = observing.below_wait_tensor(), observing.keys_below_backend_select()
    timed = functools.partial(traced_whole_or_eager(_timed_wait), *below)
    library.impl("wait_tensor", timed, "BackendSelect", with_keyset=True)


@frames.stands_for_torch
def _timed_wait(redispatch: Any, keys_below: Any, keys: Any, tensor: Any) -> Any:
    kernel.note_this_thread()
    is_timed = settings.finds_slow_ranks and type(tensor) is torch.Tensor and tensor.is_cuda
    timer = _current if is_timed else None
    if timer:
        timer.before_wait()
    result = redispatch(keys & keys_below, tensor)
    if timer:
        timer.after_wait()
    return result


def is_in_wait_tensor(stack: Stack) -> bool:
    top, _ = stack[0]
    if top is _timed_wait.__code__:
        return True
    is_in_an_operator = len(stack) > 1 and frames.is_calling_an_operator(top)
    return is_in_an_operator and "wait_tensor" in Place(*stack[1]).source
