"""Whether this rank has queued a call that a peer will make only after a barrier.

The barrier must then not wait for the whole device. A call that does not return one of safecoll's
handles leaves no other sign of that.
"""

from __future__ import annotations

import time
from collections.abc import Iterable

from safecoll._checks import times
from safecoll._checks.mismatch.comparison import Comparison
from safecoll._checks.record.board import Board
from safecoll._checks.record.call_log import CallLog


def are_transfers_met(group: Comparison) -> bool:
    """Whether each send and receive of plain torch's is known to have its other half."""
    transfers = group.call_log.transfers
    assert transfers
    for route, (issued, made_at) in list(transfers.of_plain_torch.items()):
        is_met = transfers.has_its_other_half(issued) or group.pairing.is_paired(issued)
        # Torch ends a process whose call outlasts the timeout, so an older one is over.
        if (issued.number and is_met) or time.monotonic() - made_at > group.call_log.traits.timeout:
            transfers.of_plain_torch.pop(route, None)
    return not transfers.of_plain_torch


def is_ahead_of_a_peer(
    barrier: CallLog, call_logs: Iterable[CallLog], board: Board, may_wait: bool
) -> bool:
    """The barrier is its group's latest call. A late peer is given time to show which it makes."""
    deadline = time.monotonic() + times.LATE_PEER * may_wait
    for call_log in call_logs:
        is_queued = call_log.device and call_log.count
        if call_log is barrier or not (is_queued and call_log.is_compared):
            continue
        if call_log.replayable:  # A peer may have replayed calls that it did not count.
            continue
        if call_log.unmet == call_log.count:
            return True
        for rank in call_log.ranks_behind():
            while rank in barrier.members and board.state_of(rank) == "alive":
                has_come = barrier.call_on_the_board(rank, barrier.count) is not None
                if rank not in call_log.ranks_behind():
                    break
                if has_come or barrier.error or time.monotonic() > deadline:
                    return True
                time.sleep(0.0002)
    return False
