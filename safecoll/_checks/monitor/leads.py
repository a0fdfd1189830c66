"""Whether this rank has queued a collective that a peer will make only after a barrier.

The barrier must then not wait for the whole device. A call that does not return a handle leaves no
other sign of that.
"""

from __future__ import annotations

import time
from collections.abc import Iterable

from safecoll._checks.record.board import Board
from safecoll._checks.record.ledger import Ledger

_PATIENCE_SECONDS = 3.0


def is_ahead_of_a_peer(
    barrier: Ledger, ledgers: Iterable[Ledger], board: Board, may_wait: bool
) -> bool:
    """The barrier is its ledger's latest call. A late peer is given time to show which it makes."""
    deadline = time.monotonic() + _PATIENCE_SECONDS * may_wait
    for ledger in ledgers:
        if ledger is barrier or not (ledger.device and ledger.count and ledger.is_compared):
            continue
        if ledger.replayable:  # A peer may have replayed calls that it did not count.
            continue
        if ledger.unmet == ledger.count:
            return True
        for rank in ledger.ranks_behind():
            while rank in barrier.members and board.state_of(rank) == "alive":
                has_come = barrier.call_on_the_board(rank, barrier.count) is not None
                if rank not in ledger.ranks_behind():
                    break
                if has_come or barrier.error or time.monotonic() > deadline:
                    return True
                time.sleep(0.0002)
    return False
