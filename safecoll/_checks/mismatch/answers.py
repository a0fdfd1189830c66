"""How a call that is held back hears from its partners, and for how long it waits for them."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from safecoll._checks import times
from safecoll._checks.exchange.channel import Channel
from safecoll._checks.mismatch.budget import Hold, Use
from safecoll._checks.mismatch.comparison import Comparison
from safecoll._checks.mismatch.window import Window
from safecoll._checks.record.call_log import CallLog
from safecoll._checks.record.events import Conflict, RecordedCall
from safecoll._faults.alarm import unraised


def shortest_pause(ranks: int) -> float:
    return max(times.SHORTEST_PAUSE, ranks * times.PAUSE_PER_RANK)


class Finding(NamedTuple):
    """A conflict, and the group that has it."""

    call_log: CallLog
    conflict: Conflict


@dataclass(eq=False)
class Query:
    """What this rank has yet to hear from one partner, a group rank, on one group."""

    group: Comparison
    partner: int
    # Its collectives up to this number, and its halves of these p2p calls.
    number: int = 0
    p2p_ops: Sequence[RecordedCall] = ()
    is_open: bool = True
    # Whether the partner's own call gave the answer, which shows that it has only just arrived.
    was_late: bool = False

    @property
    def rank(self) -> int:
        return self.group.call_log.members[self.partner]

    def is_answered(self) -> bool:
        is_paired = all(map(self.group.pairing.is_paired, self.p2p_ops))
        return is_paired and self.group.compared[self.partner] >= self.number


class Presence:
    """Which ranks run the checks. Nobody waits for the others."""

    def __init__(self, channel: Channel, has_left: Callable[[int], bool]) -> None:
        self.absent: set[int] = set()
        self._channel = channel
        self._has_left = has_left
        self._joined: set[int] = set()
        self._first_asked: float | None = None

    def note_post(self, rank: int) -> None:
        if rank not in self._joined:
            self._joined.add(rank)
            self.absent.discard(rank)

    def look_up(self, rank: int) -> None:
        if self._has_left(rank):
            self._joined.add(rank)
            self.absent.add(rank)
        elif rank in self._joined or self._channel.store.get(f"joined/{rank}"):
            self._joined.add(rank)
        else:
            self._first_asked = self._first_asked or time.monotonic()
            if time.monotonic() - self._first_asked > times.PARTNER_JOINING:
                self.absent.add(rank)


@dataclass(eq=False)
class PeerWait:
    """A held-back call's wait to hear from the ranks that it is compared with."""

    channel: Channel
    presence: Presence
    use: Use
    hold: Hold
    # The group of the barrier that is held back, if it is one.
    barrier: Comparison | None = None

    def ask(self, queries: list[Query]) -> Finding | None:
        """Look once at least, and then again until all are answered or the time is up."""
        start = time.monotonic()
        waited = 0.0
        slept = 0.0
        pause = 0.0
        queries = [each for each in queries if not each.is_answered()]
        while True:
            for query in queries:
                conflict = self._look(query, waited)
                if conflict:
                    return Finding(query.group.call_log, conflict)
                if query.was_late and (self.barrier or not query.group.call_log.device):
                    self.hold.free_seconds = slept  # The last pause may have been too long.
            queries = [each for each in queries if each.is_open]
            waited = time.monotonic() - start
            left = self.hold.patience - waited
            slept += pause
            pause = max(min(waited / 3, times.LONGEST_PAUSE), shortest_pause(self.channel.size))
            if not queries or unraised or self.channel.store.failure or pause >= left:
                return None
            time.sleep(pause)

    def _look(self, query: Query, waited: float) -> Conflict | None:
        group = query.group
        partner = query.partner
        if self._has_joined_this_host(query):
            query.is_open = False
            return None
        is_slow = waited >= times.POSTING
        # Asked first: a partner that has come to the barrier has posted all that it made before it.
        if waited:
            has_come, is_done = self._at_the_barrier(query, is_slow)
        else:
            has_come = False
            is_done = False
        posted = self._posted_by(group, partner)
        if posted:
            self.presence.note_post(query.rank)
            conflict = group.conflict_in(partner, posted, "call")
            if conflict:
                return conflict
            query.was_late = query.is_answered()
            is_done = is_done or self._says_no_more(query, posted)
        is_done = is_done or query.rank in self.presence.absent

        has_a_gap = posted is not None and _may_leave_out(query, posted)
        if not query.is_answered() and (is_slow or has_a_gap or is_done):
            conflict = self._read_from_its_watchdog(query, posted)
            if conflict:
                return conflict
            query.was_late = has_a_gap and query.is_answered()
        if has_come and group.compared[partner] < query.number and group.is_trusted(partner):
            group.call_log.unmet = query.number
        query.is_open = not (query.is_answered() or is_done or group.call_log.is_disputed)
        if query.is_open and is_slow:
            query.is_open = self._may_answer(query)
        return None

    def _posted_by(self, group: Comparison, index: int) -> Window | None:
        is_remote = not group.call_log.is_on_one_host
        return self.channel.posted(Window, group.key_of("posted", index), is_remote)

    def _read_from_its_watchdog(self, query: Query, posted: Window | None) -> Conflict | None:
        """Compare the window that the partner's watchdog has published, and then its later post."""
        group = query.group
        partner = query.partner
        window = group.read(partner)
        conflict = group.conflict_in(partner, window) if window else None
        if posted and not conflict:
            return group.conflict_in(partner, posted, "call")
        return conflict

    def _has_joined_this_host(self, query: Query) -> bool:
        """Whether the partner has turned up in shared memory, and so is on this host after all."""
        call_log = query.group.call_log
        shm = self.channel.shm
        if (
            call_log.count > 2
            or call_log.is_on_one_host
            or call_log.latest_with_splits
            or call_log.unread
        ):
            return False
        shm.refresh()
        return query.rank in shm.peers

    def _at_the_barrier(self, query: Query, is_slow: bool) -> tuple[bool, bool]:
        """Whether the partner has come to it, and whether it will say no more before it."""
        barrier = self.barrier
        if barrier is None or (query.group is barrier and not query.p2p_ops):
            return False, False
        index = barrier.call_log.members.index(query.rank)
        window = self._posted_by(barrier, index)
        if window and self._is_paused(window):
            return False, True
        if is_slow and not (window and window.last >= barrier.call_log.count):
            window = barrier.read(index)  # It posts nothing if it has made no call since the last.
        has_come = window is not None and window.last >= barrier.call_log.count
        return has_come, has_come

    def _says_no_more(self, query: Query, posted: Window) -> bool:
        is_unseen = bool(query.p2p_ops) and posted.has_unseen_receives and not self.barrier
        return is_unseen or posted.is_final or self._is_paused(posted)

    def _is_paused(self, posted: Window) -> bool:
        return posted.paused_until.get(self.use, 0) + times.CLOCK_SLACK > time.time()

    def _may_answer(self, query: Query) -> bool:
        group = query.group
        call_log = query.group.call_log
        if call_log.error or not (call_log.is_compared and group.is_trusted(query.partner)):
            return False
        self.presence.look_up(query.rank)
        return query.rank not in self.presence.absent


def _may_leave_out(query: Query, posted: Window) -> bool:
    """A post starts where its rank's watchdog has stopped."""
    starts_later = posted.start > query.group.compared[query.partner]
    return starts_later or bool(query.p2p_ops and posted.halves)
