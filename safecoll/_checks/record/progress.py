"""Which calls this rank's GPU has reached. A mark is queued before each, on the caller's stream."""

import math
import time
from typing import NamedTuple

from safecoll._checks import times
from safecoll._checks.record.events import Position, RecordedCall
from safecoll._nccl import marks
from safecoll._torch import accelerators, devices
from safecoll._torch.accelerators import Accelerator

_DEFAULT_STREAM = 0
_MAX_STREAMS = 256


class Mark(NamedTuple):
    """A write to host memory that has been queued on a stream."""

    number: int
    call: RecordedCall | None = None
    # Whether it comes before the call itself, and not beside a wait for it.
    is_own: bool = False
    # Whether the stream waits for the call next.
    is_awaited: bool = False
    # Whether the direct path has added it, after a call.
    follows_a_direct_call: bool = False


class Stream:
    """One stream's log of marks, as the checks write and read it."""

    def __init__(self, log: marks.MarkLog, stream: int) -> None:
        self.is_default = stream == _DEFAULT_STREAM
        self.landed = log.landed
        self.log = log

    @property
    def latest(self) -> Mark | None:
        return self.mark_at(self.log.count)

    def mark_at(self, number: int) -> Mark | None:
        """Return None for one that is not queued yet, or has been forgotten."""
        if not max(self.log.count - marks.REMEMBERED, 0) < number <= self.log.count:
            return None
        owner, *fields = self.log.entry_at(number)
        return Mark(number, *fields) if owner is self else Mark(number, follows_a_direct_call=True)

    def position(self) -> Position:
        landed = self.landed()
        count = self.log.count
        awaited: list[RecordedCall] = []
        unreached: list[RecordedCall] = []
        is_in_a_wait = False  # Then the waits that follow it count too.
        numbers = range(max(landed, count - marks.REMEMBERED), count + 1)
        for number, call, is_own, is_awaited, _ in filter(None, map(self.mark_at, numbers)):
            if call is None:
                continue
            if number > landed and is_own:
                unreached.append(call)
            elif is_awaited and (number == landed or (is_in_a_wait and not unreached)):
                awaited.append(call)
                is_in_a_wait = not is_own
        return Position((id(self), landed), awaited, unreached, landed < count)

    def mark(self, call: RecordedCall | None, is_own: bool, is_awaited: bool) -> None:
        self.log.add((self, call, is_own, is_awaited))


class Progress:
    """The marks of all streams. Callers add them, and the watchdog reads their positions."""

    def __init__(self, device: Accelerator) -> None:
        self._device = device
        self._streams = dict[tuple[int, int], Stream]()
        self._current_device, self._current_stream, _ = accelerators.raw_cuda_getters()
        self._can_mark = True
        self.latest: RecordedCall | None = None
        # That of the latest call's tensors, which need not be the current one.
        self._index = 0
        # By UUID, the index of each GPU on which this process has a context.
        self.gpus: dict[str, int] = {}
        self._gpus_seen_at = -math.inf

    def look_at_gpus(self) -> None:
        """Update `gpus`. The watchdog must not: CUDA can wait for its lock with the GIL held."""
        now = time.monotonic()
        if now - self._gpus_seen_at >= times.SHORTEST_PERIOD or not self.gpus:
            self._gpus_seen_at = now
            self.gpus = devices.gpus_in_use()

    def note(self, call: RecordedCall, is_awaited: bool, index: int | None) -> None:
        """Queue a mark before a call. `index` is the device of its tensors, if it has any."""
        if index is None:
            index = self._current_device()
        self.latest = call
        self._index = index
        where = index, self._current_stream(index)
        stream = self._streams.get(where) or self._adopt(where)
        if stream:
            stream.log.add((stream, call, True, is_awaited))

    def note_wait(self, call: RecordedCall | None) -> None:
        """Queue a mark before the current stream waits for `call`, or with None after any wait."""
        stream = self.current_stream()
        if stream:
            stream.mark(call, False, call is not None)

    def current_stream(self) -> Stream | None:
        """Return the current stream if it has had a call, and can take a mark now."""
        if self._device.is_capturing():
            return None
        return self._streams.get((self._index, self._current_stream(self._index)))

    def default_stream(self) -> Stream | None:
        """Return the default stream of the latest call's device."""
        where = self._index, _DEFAULT_STREAM
        return self._streams.get(where) or self._adopt(where)

    def default_streams(self) -> list[Stream]:
        """Return each device's default stream, with no call into CUDA."""
        return [stream for stream in list(self._streams.values()) if stream.is_default]

    def positions(self) -> list[Position]:
        """Return how far each stream has got, with no call into CUDA."""
        return [stream.position() for stream in list(self._streams.values())]

    def _adopt(self, where: tuple[int, int]) -> Stream | None:
        index, stream = where
        may_try = self._can_mark and len(self._streams) < _MAX_STREAMS
        try:
            if may_try and self._device.has_context(index):
                with self._device.using(index):
                    log = marks.log_of(index, stream)
                if log:
                    return self._streams.setdefault(where, Stream(log, stream))
        except (OSError, RuntimeError):  # Reports then know only how far the host is.
            self._can_mark = False
        return None
