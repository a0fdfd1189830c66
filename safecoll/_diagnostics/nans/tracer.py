"""Under `trace_nans`: looks at each reduction's input before it is sent."""

import collections
import math
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safecoll._checks.record.call_log import CallLog
from safecoll._checks.record.events import Event
from safecoll._diagnostics.reading import Reading
from safecoll._torch import frames, replicas
from safecoll._torch.ddp import ddps_in
from safecoll._torch.tensors import owns_plain_memory, version_of


class InputSummary(NamedTuple):
    """What was read of one reduction's input."""

    call_log: CallLog
    number: int
    event: Event
    time: float
    extremes: Reading
    # An infinity is how a rank says "nothing" in a minimum or a maximum.
    allows_infinity: bool
    # DDP's gradients that have changed in this backward pass: their names and their sizes.
    gradients: tuple[tuple[list[str], Reading], ...]

    def is_finite(self) -> bool | None:
        values = self.extremes.values()
        if values is None:
            return None
        if self.allows_infinity:
            return not any(map(math.isnan, values))
        return all(map(math.isfinite, values))

    def parameters(self) -> list[str]:
        pairs = (
            pair
            for names, sizes in self.gradients
            for pair in zip(names, sizes.values() or (), strict=False)
        )
        return list(dict.fromkeys(name for name, size in pairs if not math.isfinite(size)))


class Tracer:
    """Finds the first reduction whose input on this rank was not finite.

    The program's threads add looks, and any thread reads them under its lock.
    """

    def __init__(self) -> None:
        # The first look of each line's run of inputs that are not finite, by the line.
        self.runs: dict[object, InputSummary] = {}
        # The earliest of those that no report has covered, even if its run is over.
        self.first: InputSummary | None = None
        self._covered: set[object] = set()
        self._unread: collections.deque[InputSummary] = collections.deque()
        self._looked: dict[str, int] = {}
        self._lock = threading.RLock()
        self._wrappers: list[weakref.ref[Any]] = []
        self._sites_of_passes: set[object] = set()
        self._pass = -1
        self._gradients = list[tuple[list[str], Reading]]()
        self._versions: dict[int, tuple[int, int]] = {}

    def look(self, call_log: CallLog, tensors: Sequence[Tensor], op: str | None) -> None:
        """Look for NaNs in the input of the group's latest call."""
        number = call_log.count
        event = call_log.event_at(call_log.count)
        real = [_as_real(tensor) for tensor in tensors if _may_hold_a_nan(tensor)]
        is_capturing = call_log.device and call_log.device.is_capturing()
        if event and real and not is_capturing:
            gradients = self._look_at_gradients(event)  # Read first, and so landed by then.
            extremes = [end.to(real[0].device) for tensor in real for end in torch.aminmax(tensor)]
            found = Reading(torch.stack(extremes)), op in ("MIN", "MAX"), gradients
            self._unread.append(InputSummary(call_log, number, event, time.time(), *found))
            self.read()
        self._looked[call_log.key] = number

    def read(self) -> None:
        with self._lock:
            while self._unread and (is_finite := self._unread[0].is_finite()) is not None:
                look = self._unread.popleft()
                line = look.call_log.key, look.event.site.identity(), look.event.fingerprint
                if is_finite:
                    self.runs.pop(line, None)
                    self._covered.discard(line)
                elif self.runs.setdefault(line, look) is look:
                    self.first = self.first or look

    def has_read(self, call_log: CallLog, number: int) -> bool:
        is_waiting = any(e.call_log is call_log and e.number <= number for e in self._unread.copy())
        return (
            not is_waiting and max(call_log.count - 1, self._looked.get(call_log.key, 0)) >= number
        )

    def forget_what_has_passed(self) -> None:
        with self._lock:
            lasting = [look for line, look in self.runs.items() if line not in self._covered]
            self.first = min(lasting, key=lambda look: look.time, default=None)

    def note_reported(self) -> None:
        with self._lock:
            self._covered = set(self.runs)
            self.first = None

    def _look_at_gradients(self, event: Event) -> tuple[tuple[list[str], Reading], ...]:
        """DDP holds its lock while it sends a bucket, so it cannot be asked what is in one."""
        current = frames.current_backward_pass()
        if current < 0:
            return ()
        if current != self._pass:
            self._pass = current
            self._gradients = []
            self._versions = {}
        if event.site.identity() not in self._sites_of_passes:
            self._sites_of_passes.add(event.site.identity())
            self._wrappers = [*map(weakref.ref, ddps_in(replicas.live_modules()))]
        changed: dict[torch.device, dict[str, Tensor]] = {}
        for ddp in filter(None, (wrapper() for wrapper in self._wrappers)):
            for name, parameter in ddp.module.named_parameters():
                gradient = parameter.grad
                if gradient is not None and _may_hold_a_nan(gradient):
                    state = id(gradient), version_of(gradient)
                    if self._versions.get(id(parameter)) != state:
                        changed.setdefault(gradient.device, {})[name] = gradient.detach()
                    self._versions[id(parameter)] = state
        for named in changed.values():
            self._gradients.append(([*named], Reading(replicas.sizes_of([*named.values()]))))
        return tuple(self._gradients)


def _may_hold_a_nan(tensor: Tensor) -> bool:
    is_float = tensor.is_complex() or tensor.is_floating_point()
    return is_float and owns_plain_memory(tensor) and tensor.numel() > 0


def _as_real(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    if tensor.element_size() == 1:  # Torch has no arithmetic in float8.
        return tensor.float()
    return tensor
