"""How a call that is held back hears from its partners, and for how long it waits for them."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from safecoll._checks.monitor.budget import Patience, Requests
from safecoll._checks.monitor.channel import Channel
from safecoll._checks.monitor.comparison import Comparison
from safecoll._checks.monitor.messages import Window
from safecoll._checks.record.alarm import untold
from safecoll._checks.record.events import Conflict, Issued
from safecoll._checks.record.ledger import Ledger

# A partner that has not posted for so long may have a familiar call, or no checks.
_POSTING_SECONDS = 0.05
# As a job starts, a rank waits so long for its partners to start their checks.
_JOINING_SECONDS = 0.5
# Between two looks. Polling by a whole large job must not keep the store from serving the posts.
_SHORTEST_PAUSE, _PAUSE_PER_RANK, _LONGEST_PAUSE = 0.0001, 0.00002, 0.1
# A rest is believed for this much longer, since clocks and arrivals differ.
_CLOCK_SLACK_SECONDS = 1.0
# A wait for a late partner is mostly one that a blocking call would have had anyway.
_COST_OF_A_LATE_PARTNER = 0.1


def shortest_pause(ranks: int) -> float:
    return max(_SHORTEST_PAUSE, ranks * _PAUSE_PER_RANK)


class Finding(NamedTuple):
    ledger: Ledger
    conflict: Conflict


@dataclass(eq=False)
class Question:
    """What this rank has yet to hear from one partner, a group rank, on one group."""

    group: Comparison
    partner: int
    # Its collectives up to this number, and its halves of these transfers.
    number: int = 0
    transfers: Sequence[Issued] = ()
    is_open: bool = True

    @property
    def rank(self) -> int:
        return self.group.ledger.members[self.partner]

    def is_answered(self) -> bool:
        is_paired = all(map(self.group.pairing.is_paired, self.transfers))
        return is_paired and self.group.compared[self.partner] >= self.number


class Presence:
    """Which ranks run the checks. Nobody waits for the others."""

    def __init__(self, channel: Channel, has_left: Callable[[int], bool]) -> None:
        self.absent: set[int] = set()
        self._channel, self._has_left = channel, has_left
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
            if time.monotonic() - self._first_asked > _JOINING_SECONDS:
                self.absent.add(rank)


@dataclass(eq=False)
class Hearing:
    """One wait of one of the program's threads."""

    channel: Channel
    presence: Presence
    patience: Patience
    budget: Requests
    # The group of the barrier that is held back, if it is one.
    barrier: Comparison | None = None

    def ask(self, questions: list[Question], seconds: float) -> Finding | None:
        """Look once at least, and then again until all are answered or the time is up."""
        start, waited = time.monotonic(), 0.0
        questions = [each for each in questions if not each.is_answered()]
        while True:
            for question in questions:
                if conflict := self._look(question, waited):
                    return Finding(question.group.ledger, conflict)
            questions = [each for each in questions if each.is_open]
            waited = time.monotonic() - start
            if not questions or untold or self.channel.store.failure:
                return None
            if waited >= seconds:
                is_blocking = self.barrier or not questions[0].group.ledger.device
                self.patience.spend(seconds * (_COST_OF_A_LATE_PARTNER if is_blocking else 1))
                return None
            time.sleep(max(min(waited / 3, _LONGEST_PAUSE), shortest_pause(self.channel.size)))

    def _look(self, question: Question, waited: float) -> Conflict | None:
        group, partner = question.group, question.partner
        if self._is_on_the_board_now(question):
            question.is_open = False
            return None
        is_slow = waited >= _POSTING_SECONDS
        # Asked first: a partner that has come to the barrier has posted all that it made before it.
        has_come, is_done = self._at_the_barrier(question, is_slow) if waited else (False, False)
        posted = self._posted_by(group, partner)
        if posted:
            self.presence.note_post(question.rank)
            if conflict := group.conflict_in(partner, posted, is_posted=True):
                return conflict
            is_done = is_done or self._says_no_more(question, posted)
        is_done = is_done or question.rank in self.presence.absent

        has_a_gap = posted is not None and _may_leave_out(question, posted)
        if not question.is_answered() and (is_slow or has_a_gap or is_done):
            if conflict := self._read_from_its_watchdog(question, posted):
                return conflict
            if question.is_answered() and is_slow and not has_a_gap:
                self.patience.spend(min(waited, 1.0))
        if has_come and group.compared[partner] < question.number and group.is_trusted(partner):
            group.ledger.unmet = question.number
        question.is_open = not (question.is_answered() or is_done or group.ledger.is_disputed)
        if question.is_open and is_slow:
            question.is_open = self._may_answer(question)
        return None

    def _posted_by(self, group: Comparison, index: int) -> Window | None:
        self.budget.spend(1)
        is_remote = not group.ledger.is_on_one_host
        return self.channel.posted(Window, group.key_of("posted", index), is_remote)

    def _read_from_its_watchdog(self, question: Question, posted: Window | None) -> Conflict | None:
        """And then the post again, which goes on from there."""
        group, partner = question.group, question.partner
        self.budget.spend(1)
        window = group.read(partner)
        conflict = group.conflict_in(partner, window) if window else None
        if posted and not conflict:
            return group.conflict_in(partner, posted, is_posted=True)
        return conflict

    def _is_on_the_board_now(self, question: Question) -> bool:
        """As a job starts, a rank of this host seems to be on another until it has joined."""
        ledger, board = question.group.ledger, self.channel.board
        if ledger.count > 2 or ledger.is_on_one_host or ledger.latest_with_splits or ledger.unread:
            return False
        board.refresh()
        return question.rank in board.peers

    def _at_the_barrier(self, question: Question, is_slow: bool) -> tuple[bool, bool]:
        """Whether the partner has come to it, and whether it will say no more before it."""
        barrier = self.barrier
        if barrier is None or (question.group is barrier and not question.transfers):
            return False, False
        index = barrier.ledger.members.index(question.rank)
        window = self._posted_by(barrier, index)
        if window and self._rests(window):
            return False, True
        if is_slow and not (window and window.last >= barrier.ledger.count):
            self.budget.spend(1)
            window = barrier.read(index)  # It posts nothing if it has made no call since the last.
        has_come = window is not None and window.last >= barrier.ledger.count
        return has_come, has_come

    def _says_no_more(self, question: Question, posted: Window) -> bool:
        is_unseen = bool(question.transfers) and posted.has_unseen_receives and not self.barrier
        return is_unseen or posted.is_final or self._rests(posted)

    def _rests(self, posted: Window) -> bool:
        return posted.rests.get(self.budget.name, 0) + _CLOCK_SLACK_SECONDS > time.time()

    def _may_answer(self, question: Question) -> bool:
        group, ledger = question.group, question.group.ledger
        if ledger.error or not (ledger.is_compared and group.is_trusted(question.partner)):
            return False
        self.budget.spend(1)
        self.presence.look_up(question.rank)
        return question.rank not in self.presence.absent


def _may_leave_out(question: Question, posted: Window) -> bool:
    """A post starts where its rank's watchdog has stopped."""
    starts_later = posted.start > question.group.compared[question.partner]
    return starts_later or bool(question.transfers and posted.halves)
