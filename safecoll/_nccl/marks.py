"""Words in pinned memory that a GPU writes as it passes them. Reading one needs no CUDA call."""

from __future__ import annotations

import ctypes
import functools
import os
import time
from collections.abc import Callable
from ctypes import c_uint32, c_void_p

import torch

# Queues a write. It takes the value and 0, and returns the driver's result.
Writer = Callable[[int, int], int]

MASK = 2**32 - 1
INVALID_CONTEXT = 201
_WORDS_PER_PAGE = 1024
_PROBE_SECONDS = 0.02

# Never freed, since a write may be queued until the process ends.
_pages: list[torch.Tensor] = []
_spare: list[int] = []
# By device: the probe's word, and what follows it on its stream.
_probes: dict[int, tuple[c_uint32, torch.cuda.Event]] = {}


@functools.cache
def driver_function() -> Callable[..., int]:
    """Raises OSError, saying why, if there is none."""
    try:
        return ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD | os.RTLD_LAZY).cuStreamWriteValue32_v2
    except (OSError, AttributeError):
        raise OSError("the CUDA driver has no cuStreamWriteValue32_v2") from None


def writer(stream: int, word: c_uint32) -> Writer:
    places = map(c_void_p.from_param, (stream, ctypes.addressof(word)))
    return functools.partial(driver_function(), *places)


def write_again(result: int, write: Writer, value: int) -> None:
    """After a write gave `result`. Raises OSError if it cannot be made."""
    if result == INVALID_CONTEXT:  # This thread has yet to use CUDA.
        torch.cuda.current_stream().query()
        result = write(value, 0)
    if result:
        raise OSError(f"cuStreamWriteValue32 gave error {result}")


def landed(word: c_uint32, count: int) -> int:
    """How many of `count` marks, whose values wrap round. A later one may have landed too."""
    behind = (count - word.value) & MASK
    if behind <= MASK // 2:
        return count - behind
    return count


def new_word() -> c_uint32:
    """Not while a graph is being captured."""
    if not _spare:
        page = torch.empty(_WORDS_PER_PAGE, dtype=torch.int32, device="cpu", pin_memory=True)
        _pages.append(page)
        _spare.extend(range(page.data_ptr(), page.data_ptr() + page.nbytes, 4))
    word = c_uint32.from_address(_spare.pop())
    word.value = 0
    return word


def have_worked(index: int, stream: int) -> bool:
    """Whether a mark has landed from the current device; False while the first is still queued.

    Raises OSError, saying why, if it never will.
    """
    patience = 0.0
    if index not in _probes:
        word = new_word()
        event = torch.cuda.Event()
        patience = _PROBE_SECONDS
        write = writer(stream, word)
        write_again(write(MASK, 0), write, MASK)
        event.record()
        _probes[index] = word, event
    word, event = _probes[index]
    until = time.monotonic() + patience
    while word.value != MASK:
        if event.query() and word.value != MASK:
            raise OSError("a mark that the GPU has passed is not in the host's memory")
        if time.monotonic() >= until:
            return False
        time.sleep(0.0002)
    return True
