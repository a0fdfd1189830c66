"""Marks around a GPU's waits for its peers, from which another thread sees whether it is in one.

Only the default stream's waits count. A call on a side stream is meant to be overlapped with work.
"""

import collections
import math
from typing import Literal, NamedTuple

from safecoll._checks.record.events import RecordedCall
from safecoll._checks.record.progress import Progress, Stream
from safecoll._torch import sharding

_REMEMBERED = 4096


class _Span(NamedTuple):
    """The default stream waits from its mark `start` until the mark `end` of `stream` lands."""

    start: int
    stream: Stream
    # Infinite if nothing marks the end, and the stream may then be waiting or not.
    end: float
    call: RecordedCall


class GpuState(NamedTuple):
    """What a GPU is doing. It is `busy` if it has yet to reach a mark."""

    doing: Literal["waiting", "busy", "idle"]
    # The call that it waits for, or may be waiting for in a way that no mark shows.
    call: RecordedCall | None = None


class GpuWaits:
    """The stretches for which the default stream waits for a collective.

    Callers add marks, and the sampler reads them.
    """

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        # By their start, as a ring.
        self._spans: dict[Stream, dict[int, _Span]] = collections.defaultdict(dict)
        # FSDP's latest calls on its side streams, each up to its end, by kind.
        self._aside: dict[str, _Span] = {}
        self._last_gate: _Span | None = None

    def before_wait(self) -> None:
        """The current stream is about to wait for an async call, taken to be the latest."""
        stream = self._progress.current_stream()
        if stream and stream.is_default:
            stream.mark(None, False, True)

    def after_wait(self) -> bool:
        """Mark the end of a synchronous call or a wait, and return whether it is marked."""
        stream = self._progress.current_stream()
        latest = start = stream.latest if stream else None
        if stream and latest and latest.follows_a_direct_call:
            start = stream.mark_at(latest.number - 1)
        call = self._progress.latest
        if not (stream and start and start.is_awaited and call):
            return False
        if not (stream.is_default or call.event.origin.is_fsdps):
            return False
        if start is latest:
            stream.mark(None, False, False)
        span = _Span(start.number, stream, start.number + 1, start.call or call)
        if stream.is_default:
            self._keep(stream, span)
        else:
            self._after_fsdp(span)
        return True

    def note_unseen_wait(self) -> None:
        """Note that the latest call's work goes to the program, whose `wait()` is all C++."""
        stream = self._progress.current_stream()
        start = stream.latest if stream else None
        if stream and stream.is_default and start and start.call:
            self._keep(stream, _Span(start.number, stream, math.inf, start.call))

    def _after_fsdp(self, span: _Span) -> None:
        """Put a *gate* on the default stream, where that needs the latest gathered parameters.

        It does at once, unless they are prefetched, and then after the next reduction is queued.
        """
        kind = span.call.event.fingerprint.call
        self._aside[kind] = span
        is_needed = kind == "reduce_scatter" or (
            kind == "all_gather" and not sharding.is_prefetching()
        )
        gather = self._aside.get("all_gather")
        default = self._progress.default_stream()
        if is_needed and gather and default:
            default.mark(None, False, False)
            gate = default.latest
            if gate:
                self._last_gate = gather._replace(start=gate.number)
                self._keep(default, self._last_gate)

    def after_fsdps_backward_pass(self) -> None:
        """Note that FSDP's last wait has turned out to be for its last reduction."""
        gate = self._last_gate
        reduction = self._aside.get("reduce_scatter")
        default = self._progress.default_stream()
        if gate and reduction and default:
            self._keep(default, reduction._replace(start=gate.start))

    def _keep(self, default: Stream, span: _Span) -> None:
        self._spans[default][span.start % _REMEMBERED] = span

    def state(self, is_host_in_a_call: bool) -> GpuState:
        """Say what the GPU is doing, with no call into CUDA."""
        states = [
            self._state_of(each, is_host_in_a_call) for each in self._progress.default_streams()
        ]
        return min(states, key=lambda each: each.doing == "idle", default=GpuState("idle"))

    def _state_of(self, default: Stream, is_host_in_a_call: bool) -> GpuState:
        landed = default.landed()
        is_behind = default.mark_at(landed + 1) is not None
        span = self._spans[default].get(landed % _REMEMBERED)
        if span and span.start == landed and span.stream.landed() < span.end:
            if span.end < math.inf:
                return GpuState("waiting", span.call)
            return GpuState("busy" if is_behind else "idle", span.call)
        if is_behind:
            return GpuState("busy")
        mark = default.mark_at(landed)
        if mark and mark.is_awaited and is_host_in_a_call:  # The end is marked once that returns.
            return GpuState("waiting", mark.call or self._progress.latest)
        return GpuState("idle")
