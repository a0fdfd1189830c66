"""Finds split sizes that do not pair up, from one number for each rank and call."""

from __future__ import annotations

import collections

from safecoll._checks.record.call_log import CallLog

_MAX_OPEN = 8192


class SplitSums:
    """The balances of one group's all_to_all calls, summed as peers are heard from.

    Its `Comparison` guards it, and gives it each peer's balance for a call only once.
    """

    def __init__(self, call_log: CallLog) -> None:
        self._others = len(call_log.members) - 1
        # By number: the sum so far, and how many peers are in it.
        self._open: collections.OrderedDict[int, tuple[int, int]] = collections.OrderedDict()

    def is_uneven_with(self, number: int, own: int, theirs: int) -> bool:
        """Add a peer's balance. True if it was the last one, and the sum is not 0."""
        total, heard = self._open.get(number, (own, 0))
        if heard + 1 == self._others:
            self._open.pop(number, None)
            return total + theirs != 0
        self._open[number] = total + theirs, heard + 1
        if len(self._open) > _MAX_OPEN:
            self._open.popitem(last=False)
        return False
