"""This process's DDP and FSDP wrappers, of which torch keeps no list."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch.nn.modules.module import register_module_module_registration_hook

from safecoll._faults import threads
from safecoll._torch import frames, replicas

_MAX_NAMES = 16

_known: dict[int, weakref.ref[Any]] = {}
# Whether some may have been made while nobody was listening.
_is_partial = False


def follow(is_new: bool) -> Callable[[], None]:
    """`is_new` says that there can be none yet. Returns what ends it."""
    global _is_partial
    _is_partial = not is_new
    return register_module_module_registration_hook(_note).remove


def _note(parent: Any, *_: object) -> None:
    if replicas.is_a_wrapper(parent):
        key = id(parent)
        _known[key] = weakref.ref(parent, lambda _: _known.pop(key, None))


def live(may_be_slow: bool = False) -> list[Any]:
    """In the order of their making. The slow way also finds those that were copied or loaded."""
    global _is_partial
    if _is_partial or may_be_slow:
        _is_partial = False
        for module in replicas.live_modules():
            _note(module)
    found = [reference() for reference in _known.copy().values()]
    return [each for each in found if each is not None]


def unused_parameters() -> tuple[str, ...]:
    """Those for whose gradients a DDP is still waiting, although the backward pass has ended."""
    wrappers = replicas.ddps_in(live())
    if not wrappers or _is_in_a_backward_pass():
        return ()
    before = [name for ddp in wrappers for name in replicas.without_a_gradient(ddp)]
    # A pass that began and ended meanwhile would give another answer now.
    if not before or _is_in_a_backward_pass():
        return ()
    after = [name for ddp in wrappers for name in replicas.without_a_gradient(ddp)]
    return tuple(before[:_MAX_NAMES] if before == after else ())


def _is_in_a_backward_pass() -> bool:
    stacks = [threads.frames_of(thread) for thread in (None, *threads.callers.copy())]
    return any(frames.is_running_a_backward_pass(f.f_code) for stack in stacks for f in stack)
