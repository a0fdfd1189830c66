"""Which module FSDP2 is working for, from its frames."""

from __future__ import annotations

import itertools
import sys
import traceback
import weakref
from types import FrameType
from typing import Any, NamedTuple

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")
_MAX_DEPTH = 32


class Unit(NamedTuple):
    """Parameters that are gathered together."""

    name: str
    # Its place among the model's.
    number: int


_units: weakref.WeakKeyDictionary[Any, Unit] = weakref.WeakKeyDictionary()


def is_at_work() -> bool:
    return _self_in("_fsdp_param_group.py") is not None


def is_prefetching() -> bool:
    """Whether it gathers a module that it will not wait for yet."""
    callers = itertools.islice(traceback.walk_stack(sys._getframe(1)), _MAX_DEPTH)
    return any(frame.f_code.co_name == "_prefetch_unshard" for frame, _ in callers)


def unit_at_work() -> Unit | None:
    """Return the parameters that FSDP2 is working on, if this torch says so."""
    parameters = _self_in("_fsdp_param_group.py")
    try:
        if parameters not in _units:
            _units[parameters] = _unit_of(parameters, _self_in("_fsdp_state.py"))
        return _units[parameters]
    except (AttributeError, TypeError, ValueError):
        return None


def _unit_of(parameters: Any, state: Any) -> Unit:
    model = [
        group
        for each in state._state_ctx.all_states
        for group in getattr(each, "_fsdp_param_groups", None) or [each._fsdp_param_group]
    ]
    name = ".".join(part for part in parameters._module_fqn.split(".") if part not in _WRAPPERS)
    return Unit(name or "the root module", model.index(parameters))


def _self_in(file: str) -> Any:
    frame: FrameType | None = sys._getframe()
    for _ in range(_MAX_DEPTH):
        if frame is None:
            break
        code = frame.f_code
        if code.co_filename.endswith(file) and code.co_varnames[:1] == ("self",):
            return frame.f_locals["self"]
        frame = frame.f_back
    return None
