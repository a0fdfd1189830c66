"""Which calls this rank's GPU has reached. A mark is queued before each, on the caller's stream."""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
from typing import NamedTuple

import torch

from safecoll._checks.record.events import Issued
from safecoll._nccl import marks
from safecoll._nccl.marks import MASK
from safecoll._torch import devices
from safecoll._torch.devices import Accelerator

_DEFAULT_STREAM = 0
_MAX_STREAMS = 256
_REMEMBERED = 4096


class Position(NamedTuple):
    """How far one stream has got. `mark` changes whenever it gets to another call."""

    mark: tuple[int, int]
    # The calls that it does not pass until they end, which they may have.
    awaited: list[Issued]
    unreached: list[Issued]
    # Whether it has yet to get to its last mark.
    is_behind: bool


class Mark(NamedTuple):
    """A write to host memory that has been queued on a stream."""

    number: int
    call: Issued | None
    # Whether it comes before the call itself, and not beside a wait for it.
    is_own: bool
    # Whether the stream waits for the call next.
    is_awaited: bool


class Stream:
    """The marks of one stream. Callers add them, and the watchdog reads them."""

    def __init__(self, stream: int, page: marks.Page) -> None:
        self.is_default = stream == _DEFAULT_STREAM
        self._word = page.word(page.free_words.pop())
        self._write = page.writer(stream, self._word)
        self._current_device, _, _ = devices.raw_cuda_getters()
        self._device = self._current_device()
        self._count = 0
        # The fields of each `Mark`. Every call adds one, and few are ever read.
        self._marks = collections.deque[tuple[int, Issued | None, bool, bool]](maxlen=_REMEMBERED)
        self._lock = threading.RLock()

    @property
    def latest(self) -> Mark | None:
        return self.mark_at(self._count)

    def landed(self) -> int:
        return marks.landed(self._word, self._count)

    def mark_at(self, number: int) -> Mark | None:
        """None if it is not queued or is forgotten, and now and then while another is added."""
        with contextlib.suppress(IndexError):
            found = Mark(*self._marks[number - self._count - 1])
            if found.number == number:
                return found
        return None

    def position(self) -> Position:
        queued = self._marks.copy()
        count = self._count
        landed = marks.landed(self._word, count)
        awaited: list[Issued] = []
        unreached: list[Issued] = []
        current = [*itertools.takewhile(lambda mark: mark[0] >= landed, reversed(queued))]
        is_in_a_wait = False  # Then the waits that follow it count too.
        for number, call, is_own, is_awaited in reversed(current):
            if call is None:
                continue
            if number > landed and is_own:
                unreached.append(call)
            elif is_awaited and (number == landed or (is_in_a_wait and not unreached)):
                awaited.append(call)
                is_in_a_wait = not is_own
        return Position((id(self), landed), awaited, unreached, landed < count)

    def mark(self, call: Issued | None, is_own: bool, is_awaited: bool) -> None:
        if self._device != self._current_device():  # A default stream is the current device's.
            with torch.cuda.device(self._device):
                self.mark(call, is_own, is_awaited)
            return
        with self._lock:  # Threads may share a stream, and its marks must land in order.
            count = self._count + 1
            if not self._write(count & MASK, 0):  # A thread without a context cannot.
                self._count = count
                self._marks.append((count, call, is_own, is_awaited))


class Progress:
    """The marks of all streams. Callers add them, and the watchdog reads their positions."""

    def __init__(self, device: Accelerator) -> None:
        self._device = device
        self._streams = dict[tuple[int, int], Stream]()
        self._current_device, self._current_stream, _ = devices.raw_cuda_getters()
        self._can_mark = True
        self.latest: Issued | None = None
        # That of the latest call's tensors, which need not be the current one.
        self._index = 0

    def note(self, call: Issued, is_awaited: bool, index: int | None) -> None:
        """`index` is the device of the call's tensors, or None if it has none."""
        if index is None:
            index = self._current_device()
        self.latest = call
        self._index = index
        where = index, self._current_stream(index)
        stream = self._streams.get(where) or self._adopt(where)
        if stream:
            stream.mark(call, True, is_awaited)

    def note_wait(self, call: Issued | None) -> None:
        """Before the current stream is made to wait for an async call. None follows any wait."""
        stream = self.current_stream()
        if stream:
            stream.mark(call, False, call is not None)

    def current_stream(self) -> Stream | None:
        """None unless it has had a call, and can take a mark now."""
        if self._device.is_capturing():
            return None
        return self._streams.get((self._index, self._current_stream(self._index)))

    def default_stream(self) -> Stream | None:
        """That of the latest call's device."""
        where = self._index, _DEFAULT_STREAM
        return self._streams.get(where) or self._adopt(where)

    def default_streams(self) -> list[Stream]:
        """It makes no CUDA call."""
        return [stream for stream in list(self._streams.values()) if stream.is_default]

    def positions(self) -> list[Position]:
        """It makes no CUDA call."""
        return [stream.position() for stream in list(self._streams.values())]

    def _adopt(self, where: tuple[int, int]) -> Stream | None:
        index, stream = where
        may_try = self._can_mark and len(self._streams) < _MAX_STREAMS
        try:
            if may_try and self._device.has_context(index):
                with self._device.using(index):
                    page = marks.page_with_room()
                    if page.takes_marks(index, self._current_stream(index)):
                        return self._streams.setdefault(where, Stream(stream, page))
        except (OSError, RuntimeError):  # Reports then know only how far the host is.
            self._can_mark = False
        return None
