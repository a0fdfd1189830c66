"""Tells when a backward pass has done its work and only waits, as DDP does in C++ at its end."""

from __future__ import annotations

import functools

from safecoll._checks.record.gpu_waits import GpuWaits
from safecoll._torch import features, frames
from safecoll._torch.compiler import traced_whole_or_eager


class BackwardWaits:
    """Autograd's threads write it, and the sampler reads `is_ending`."""

    def __init__(self) -> None:
        # It stays set after a pass that has failed, until the next one.
        self.is_ending = False
        self._pass = -1

    def follow(self, is_fsdps: bool, gpu: GpuWaits | None) -> None:
        """A call is being made. DDP adds its own callback only after the last of a pass."""
        number = frames.current_backward_pass()
        if number == self._pass or number < 0 or not features.BACKWARD_WAITS.works:
            return
        self._pass = number
        self.is_ending = False
        if not is_fsdps:
            frames.at_the_end_of_the_backward_pass(functools.partial(self._begin, gpu))
        elif gpu:
            frames.at_the_end_of_the_backward_pass(functools.partial(_after_fsdp, gpu))

    @traced_whole_or_eager
    def _begin(self, gpu: GpuWaits | None) -> None:
        self.is_ending = True
        frames.at_the_end_of_the_backward_pass(functools.partial(self._end, gpu))
        if gpu:
            gpu.before_wait()

    @traced_whole_or_eager
    def _end(self, gpu: GpuWaits | None) -> None:
        self.is_ending = False
        if gpu:
            gpu.after_wait()


@traced_whole_or_eager
def _after_fsdp(gpu: GpuWaits) -> None:
    gpu.after_fsdps_backward_pass()
