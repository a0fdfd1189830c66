"""Marks, which are numbers that a GPU writes to host memory as its stream gets to them.

Each stream has one log of marks. The checks add a mark before a call, and the direct path adds one
after it. Reading how far a stream has got needs no CUDA call.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import threading
import time
from collections.abc import Callable
from ctypes import c_uint32, c_void_p
from typing import Any

import torch

from safecoll._torch import accelerators, driver

# Queues a write. It takes the value and 0, and returns the driver's result.
Writer = Callable[[int, int], int]

MASK = 2**32 - 1
WRITE_FUNCTION = "cuStreamWriteValue32_v2"
# A log remembers so many marks. A GPU queues fewer than that.
REMEMBERED = 4096
# The page has a counter for each stream, and then one for each device's self-check.
_MAX_DEVICES = 32
_MAX_STREAMS = mmap.PAGESIZE // 4 - _MAX_DEVICES
_PROBE_SECONDS = 0.02

# Neither is ever released: a write may be queued until the process ends, and unregistering the page
# could spoil a graph's capture.
_pages: list[Page] = []
_logs: dict[tuple[int, int], MarkLog] = {}
_lock = threading.RLock()


class Page:
    """A page of host memory to which GPUs write. Use it only outside a graph's capture."""

    def __init__(self) -> None:
        """Raises OSError, saying why, if CUDA refuses it."""
        # It is in a file if possible, so that `standby.py` can read it too.
        self.descriptor = new_file() if hasattr(os, "memfd_create") else -1
        self.memory = mmap.mmap(self.descriptor, mmap.PAGESIZE)
        self._address = ctypes.addressof(c_uint32.from_buffer(self.memory))
        try:
            driver.register(self._address, mmap.PAGESIZE)
        except OSError:
            if self.descriptor >= 0:
                os.close(self.descriptor)
            raise
        # By device: an event that follows the mark of its self-check.
        self._probes: dict[int, torch.cuda.Event] = {}
        _pages.append(self)

    def counter(self, index: int) -> c_uint32:
        return c_uint32.from_buffer(self.memory, 4 * index)

    def writer(self, stream: int, counter: c_uint32) -> Writer:
        """Return the function that queues a write to `counter` on a stream of this device."""
        address = (
            driver.device_address_of(self._address) + ctypes.addressof(counter) - self._address
        )
        places = map(c_void_p.from_param, (stream, address))
        return functools.partial(driver.function(WRITE_FUNCTION), *places)

    def takes_marks(self, device: int) -> bool:
        """Whether a mark has landed here from the current device; False while the first is queued.

        Raises OSError, saying why, if it never will.
        """
        if device >= _MAX_DEVICES:
            raise OSError(f"this process has more than {_MAX_DEVICES} GPUs")
        counter = self.counter(_MAX_STREAMS + device)
        until = time.monotonic()
        if device not in self._probes:
            write = self.writer(torch.cuda.current_stream().cuda_stream, counter)
            write_again(write(MASK, 0), write, MASK)
            self._probes[device] = torch.cuda.current_stream().record_event()
            until = time.monotonic() + _PROBE_SECONDS
        while counter.value != MASK:
            if self._probes[device].query() and counter.value != MASK:
                raise OSError("a mark that the GPU has passed is not in the host's memory")
            if time.monotonic() >= until:
                return False
            time.sleep(0.0002)
        return True


class MarkLog:
    """The marks of one stream, which are numbered from 1. Any thread may add or read them.

    To add one, store its entry and raise `count`, with no call in between. Then write `count` while
    holding `lock`, so that the marks of threads which share the stream land in order.
    """

    def __init__(self, page: Page, place: int, device: int, stream: int) -> None:
        self._device = device
        self._current_device, _, _ = accelerators.raw_cuda_getters()
        self.page = page
        self.place = place
        self.counter = page.counter(place)
        self.write = page.writer(stream, self.counter)
        self.lock = threading.RLock()
        self.count = 0
        # A ring of what each mark stands for. An entry's first item says who added it.
        self.entries: list[tuple[Any, ...]] = [(None,)] * REMEMBERED

    def add(self, entry: tuple[Any, ...]) -> None:
        """Queue a mark. On a thread that has no CUDA context, this does nothing."""
        if self._device != self._current_device():  # A default stream is the current device's.
            with torch.cuda.device(self._device):
                self.add(entry)
            return
        with self.lock:
            number = self.count + 1
            self.entries[number % REMEMBERED] = entry
            self.count = number
            if self.write(number & MASK, 0) and self.count == number:
                self.count = number - 1

    def landed(self) -> int:
        """Return the number of the latest mark that the GPU has got to."""
        value = self.counter.value  # First, so that it is not ahead of the count.
        count = self.count
        behind = (count - value) & MASK
        return count - behind if behind <= MASK // 2 else count

    def entry_at(self, number: int) -> tuple[Any, ...]:
        return self.entries[number % REMEMBERED]


def log_of(device: int, stream: int) -> MarkLog | None:
    """Return the log of a stream of the current device, or None until the self-check has passed.

    Raises OSError, saying why, if the stream can have none. No graph may be being captured.
    """
    with _lock:
        if (device, stream) not in _logs:
            if len(_logs) >= _MAX_STREAMS:
                raise OSError(f"this process has used more than {_MAX_STREAMS} streams")
            page = _pages[0] if _pages else Page()
            if not page.takes_marks(device):
                return None
            _logs[device, stream] = MarkLog(page, len(_logs), device, stream)
        return _logs[device, stream]


def new_file() -> int:
    """Return the descriptor of a page of memory that another process can map too."""
    descriptor = os.memfd_create("safecoll-marks")
    os.ftruncate(descriptor, mmap.PAGESIZE)
    return descriptor


def write_again(result: int, write: Writer, value: int) -> None:
    """Repeat a write that has failed with `result`, or raise OSError if it cannot be made."""
    driver.retry(WRITE_FUNCTION, result, functools.partial(write, value, 0))
