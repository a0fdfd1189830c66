"""Times Python's garbage collector, which holds the GIL and so cannot be sampled."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import itertools
import operator
import time

from safecoll._torch.changes import Changes


class CollectorClock:
    """Adds up the time spent in the garbage collector. Any thread may read it.

    Its callback runs no Python. That would run signal handlers, whose exceptions the collector
    drops: a Ctrl-C during a collection would be lost. So the callback is `getattr`, which takes the
    collector's two arguments, and each phase is a property that advances an iterator.
    """

    def __init__(self) -> None:
        clock = iter(time.monotonic, None)
        began = collections.deque([time.monotonic()], maxlen=1)
        self._total = collections.deque([0.0], maxlen=1)
        beginnings = map(operator.itemgetter(0), itertools.repeat(began))
        totals = itertools.accumulate(map(operator.sub, clock, beginnings))
        phases = {
            "start": property(functools.partial(next, map(began.append, clock))),
            "stop": property(functools.partial(next, map(self._total.append, totals))),
        }
        self._callback = functools.partial(getattr, type("Phases", (), phases)())
        gc.callbacks.append(self._callback)
        self._changes = Changes()
        self._changes.note("gc.callbacks", self._remove_the_callback)

    @property
    def seconds(self) -> float:
        return self._total[0]

    def close(self) -> None:
        self._changes.undo()

    def _remove_the_callback(self) -> None:
        with contextlib.suppress(ValueError):  # The program may have cleared them.
            gc.callbacks.remove(self._callback)
