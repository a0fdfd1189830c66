"""Words in host memory that a GPU writes as it passes them. Reading one needs no CUDA call."""

from __future__ import annotations

import ctypes
import functools
import mmap
import time
from collections.abc import Callable
from ctypes import c_uint32, c_void_p

import torch

from safecoll._torch import driver

# Queues a write. It takes the value and 0, and returns the driver's result.
Writer = Callable[[int, int], int]

MASK = 2**32 - 1
WRITE_FUNCTION = "cuStreamWriteValue32_v2"
# The end of each page has a word for each device, for the self-check.
_MAX_DEVICES = 32
USABLE_BYTES = mmap.PAGESIZE - 4 * _MAX_DEVICES
_PROBE_SECONDS = 0.02

# They are never unregistered: a write may be queued until the process ends, and that CUDA call
# could spoil a graph's capture.
_pages: list[Page] = []


class Page:
    """A page of host memory to which GPUs write. Use it only outside a graph's capture."""

    def __init__(self, descriptor: int = -1) -> None:
        """It maps the file, if one is given. Raises OSError, saying why, if CUDA refuses it."""
        self.descriptor = descriptor
        self.memory = mmap.mmap(descriptor, mmap.PAGESIZE)
        self._address = ctypes.addressof(c_uint32.from_buffer(self.memory))
        driver.register(self._address, mmap.PAGESIZE)
        # By device: an event that follows the mark of its self-check.
        self._probes: dict[int, torch.cuda.Event] = {}
        self.free_words = list(range(USABLE_BYTES // 4))
        _pages.append(self)

    def word(self, index: int) -> c_uint32:
        return c_uint32.from_buffer(self.memory, 4 * index)

    def writer(self, stream: int, word: c_uint32) -> Writer:
        """For a stream of the current device."""
        address = driver.device_address_of(self._address) + ctypes.addressof(word) - self._address
        places = map(c_void_p.from_param, (stream, address))
        return functools.partial(driver.function(WRITE_FUNCTION), *places)

    def takes_marks(self, device: int, stream: int) -> bool:
        """Whether a mark has landed here from the current device; False while the first is queued.

        Raises OSError, saying why, if it never will.
        """
        if device >= _MAX_DEVICES:
            raise OSError(f"this process has more than {_MAX_DEVICES} GPUs")
        word = self.word(USABLE_BYTES // 4 + device)
        until = time.monotonic()
        if device not in self._probes:
            write = self.writer(stream, word)
            write_again(write(MASK, 0), write, MASK)
            self._probes[device] = torch.cuda.current_stream().record_event()
            until = time.monotonic() + _PROBE_SECONDS
        while word.value != MASK:
            if self._probes[device].query() and word.value != MASK:
                raise OSError("a mark that the GPU has passed is not in the host's memory")
            if time.monotonic() >= until:
                return False
            time.sleep(0.0002)
        return True


def page_with_room() -> Page:
    """One of no file. A word is given out once, since a write to it may stay queued for long."""
    for page in _pages:
        if page.descriptor < 0 and page.free_words:
            return page
    return Page()


def write_again(result: int, write: Writer, value: int) -> None:
    """After a write gave `result`. Raises OSError if it cannot be made."""
    driver.retry(WRITE_FUNCTION, result, functools.partial(write, value, 0))


def landed(word: c_uint32, count: int) -> int:
    """How many of `count` marks, whose values wrap round. A later one may have landed too."""
    behind = (count - word.value) & MASK
    if behind <= MASK // 2:
        return count - behind
    return count
