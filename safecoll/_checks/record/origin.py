"""Whether a call was made as `safecoll.*`, under a patch that gives torch the same functions."""

from __future__ import annotations

import dis
import itertools
import sys
from types import CodeType, FrameType, ModuleType

from safecoll._checks.record.site import owner_of

_MAX_KNOWN_CALLS = 2048
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")

# The id of the code of each function that the patch has put in torch. Empty without it.
patched: set[int] = set()
_spellings: dict[tuple[int, int, str], tuple[bool, CodeType]] = {}


def is_through_safecoll() -> bool:
    """False in doubt, as for a function that was imported by name or kept in a variable."""
    entry = sys._getframe(1)
    while (caller := entry.f_back) and (owner := owner_of(caller.f_code.co_filename)) == "safecoll":
        entry = caller
    if caller is None or owner == "torch":
        return False
    if id(entry.f_code) not in patched:
        return True
    key = id(caller.f_code), caller.f_lasti, (name := entry.f_code.co_name)
    if (known := _spellings.get(key)) is None:
        if len(_spellings) >= _MAX_KNOWN_CALLS:
            _spellings.clear()
        known = _spellings[key] = _is_spelled_so(caller, name), caller.f_code
    return known[0]


def _is_spelled_so(frame: FrameType, name: str) -> bool:
    """Whether the frame's line takes `name` from safecoll, under any alias, and nowhere else."""
    spans = [range(a, b) for a, b, line in frame.f_code.co_lines() if line == frame.f_lineno]
    steps = [step for step in dis.get_instructions(frame.f_code) if step.opname != "EXTENDED_ARG"]
    owners = [
        owner
        for owner, step in itertools.pairwise(steps)
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD")
        and step.argval == name
        and any(step.offset in span for span in spans)
    ]
    return bool(owners) and all(_loads_safecoll(frame, owner) for owner in owners)


def _loads_safecoll(frame: FrameType, step: dis.Instruction) -> bool:
    if step.opname not in _GLOBAL_LOADS:  # Reading a frame's locals would keep them alive.
        return bool(step.argval == "safecoll")
    value = frame.f_globals.get(step.argval)
    return isinstance(value, ModuleType) and value.__name__ == "safecoll"
