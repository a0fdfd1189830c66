"""Whether `patch()` is in effect, and whether a call came by way of it."""

from __future__ import annotations

import sys

from safecoll._faults.site import owner_of

# The id of the code that the patch has put in torch. Empty without the patch.
patched: set[int] = set()


def is_through_the_patch() -> bool:
    """Whether the call in progress was made by torch, or under one of torch's names."""
    entry = sys._getframe(1)
    while entry.f_back and owner_of(entry.f_back.f_code.co_filename) == "safecoll":
        entry = entry.f_back
    if id(entry.f_code) in patched:
        return True
    return entry.f_back is not None and owner_of(entry.f_back.f_code.co_filename) == "torch"
