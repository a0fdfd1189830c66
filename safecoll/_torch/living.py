"""Finds objects of which torch keeps no list."""

from __future__ import annotations

import gc
from itertools import chain, compress, repeat, starmap
from typing import Any


def instances_of(kind: type) -> list[Any]:
    """All in the process. It takes about 0.1 s.

    One C call does it, so that no other thread runs while everything has an extra reference. That
    would break a tuple which the thread is building, or a tensor which it frees.
    """
    everything: list[Any] = []
    filling = map(everything.extend, starmap(gc.get_objects, [()]))
    found = compress(everything, map(issubclass, map(type, everything), repeat(kind)))
    return list(chain(filling, found, map(list.clear, [everything])))[1:-1]
