"""Whether this rank has queued a call that a peer will make only after a barrier.

The barrier must then not wait for the whole device. A call that does not return one of safecoll's
handles leaves no other sign of that.
"""

import time
from collections.abc import Iterable

from safecoll._checks import times
from safecoll._checks.mismatch.comparison import Comparison
from safecoll._checks.record.call_log import CallLog
from safecoll._checks.record.shared_table import SharedTable


def is_all_p2p_met(group: Comparison) -> bool:
    """Whether each send and receive of plain torch's is known to have its other half."""
    p2p_log = group.call_log.p2p_log
    assert p2p_log
    for route, (recorded, made_at) in list(p2p_log.of_plain_torch.items()):
        is_met = p2p_log.has_its_other_half(recorded) or group.pairing.is_paired(recorded)
        # Torch ends a process whose call outlasts the timeout, so an older one is over.
        if (
            recorded.number and is_met
        ) or time.monotonic() - made_at > group.call_log.traits.timeout:
            p2p_log.of_plain_torch.pop(route, None)
    return not p2p_log.of_plain_torch


def is_ahead_of_a_peer(
    barrier: CallLog, call_logs: Iterable[CallLog], shm: SharedTable, may_wait: bool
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
            while rank in barrier.members and shm.state_of(rank) == "alive":
                has_come = barrier.call_in_shm(rank, barrier.count) is not None
                if rank not in call_log.ranks_behind():
                    break
                if has_come or barrier.error or time.monotonic() > deadline:
                    return True
                time.sleep(0.0002)
    return False
