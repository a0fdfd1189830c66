"""Holds a call back while it, or what came before it, is compared with ranks that the board misses.

A comparison through the store is too slow for every call. But a training loop repeats itself, so it is
made only for a call that is new, and at a *check point*: a barrier, or the end of a group. The rank
posts its latest calls and reads those of a few partners. A partner whose own call is familiar posts
nothing, and its watchdog answers for it. Every wait is bounded, and all of it draws on a budget.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from safecoll._checks.monitor.budget import Patience, Requests
from safecoll._checks.monitor.channel import Channel
from safecoll._checks.monitor.comparison import Comparison
from safecoll._checks.monitor.messages import Window
from safecoll._checks.monitor.pace import Pace
from safecoll._checks.record.alarm import untold
from safecoll._checks.record.board import ENTRIES, WORDS
from safecoll._checks.record.events import Conflict, Issued
from safecoll._checks.record.ledger import Ledger

_NEW_CALL_BURST, _CHECK_POINT_BURST = 256, 2048
# A partner that has yet to post for so long may have a familiar call, or no checks.
_POSTING_SECONDS = 0.05
# After its first call, a rank waits so long for partners to start their checks.
_JOINING_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 0.1
# A rest is believed for this much longer, since clocks and arrivals differ.
_CLOCK_SLACK_SECONDS = 1.0
# A wait for a late partner is mostly one that the call would have had anyway.
_COST_OF_A_LATE_PARTNER = 0.1


class Finding(NamedTuple):
    ledger: Ledger
    conflict: Conflict


@dataclass(eq=False)
class _Question:
    """What this rank has yet to hear from one partner on one group."""

    group: Comparison
    partner: int
    # Its collectives up to this number, and its halves of these transfers.
    number: int = 0
    transfers: Sequence[Issued] = ()
    is_open: bool = True

    def is_answered(self) -> bool:
        is_paired = all(map(self.group.pairing.is_paired, self.transfers))
        return is_paired and self.group.compared[self.partner] >= self.number


class Gate:
    """One rank's. Only the program's threads use it, and each has a wait of its own."""

    def __init__(self, channel: Channel, pace: Pace, has_left: Callable[[int], bool]) -> None:
        self._channel, self._pace, self._has_left = channel, pace, has_left
        self.patience = Patience(pace)
        self._for_check_points = Requests("check points", pace, _CHECK_POINT_BURST, False)
        self._groups: dict[str, _Group] = {}
        self._joined: set[int] = set()
        # Ranks that do not run the checks, or no longer do. Nobody waits for them.
        self._absent: set[int] = set()
        self._first_wait: float | None = None

    def forget(self, key: str) -> None:
        self._groups.pop(key, None)

    def check_new_call(
        self, group: Comparison, transfer: Issued | None, may_wait: bool
    ) -> Finding | None:
        ledger, budget = group.ledger, self._state_of(group).for_new_calls
        if not ledger.is_compared or self._is_resting(group, budget):
            return None
        if transfer:
            questions = [_Question(group, transfer.peer or 0, transfers=[transfer])]
        else:
            sums = ledger.latest_with_splits == ledger.count
            partners = self._partners(group, sums, budget)
            questions = [_Question(group, partner, ledger.count) for partner in partners]
        self._post(group, budget)
        return self._ask(questions, budget, self.patience.seconds * may_wait, None)

    def announce(self, group: Comparison) -> None:
        self._post(group, self._state_of(group).for_new_calls)

    def check_barrier(
        self, own: Comparison, groups: Iterable[Comparison], is_new: bool
    ) -> Finding | None:
        """`groups` are all of this rank's. It checks those whose ranks all come to the barrier."""
        due = [
            each
            for each in groups
            if self._has_news(each, each is own, WORDS) and self._is_within(each, own)
        ]
        budget = self._for_check_points
        if not due or self._is_resting(own, budget):
            return self.check_new_call(own, None, may_wait=True) if is_new else None
        # The barrier's own group comes last, so that its post shows the others to be there too.
        due = [*(each for each in due if each is not own), own]
        questions = self._check_point(due, budget, is_final=False)
        return self._ask(questions, budget, self.patience.seconds, own)

    def check_last_calls(self, groups: Iterable[Comparison]) -> Finding | None:
        """These groups are ending. That happens once, so it has a budget of its own."""
        budget = Requests("last calls", self._pace, _CHECK_POINT_BURST, False)
        due = [each for each in groups if self._has_news(each, False, ENTRIES)]
        questions = self._check_point(due, budget, is_final=True)
        return self._ask(questions, budget, self._pace.answer_seconds, None)

    # What to ask, and whom

    def _state_of(self, group: Comparison) -> _Group:
        key = group.ledger.key
        if key not in self._groups:
            self._groups[key] = _Group(Requests("new calls", self._pace, _NEW_CALL_BURST, True))
        return self._groups[key]

    def _has_news(self, group: Comparison, but_the_latest: bool, safe_lead: int) -> bool:
        """Whether it has calls since its last check point that the board may not have compared.

        The board can miss a call of a rank that is more than `safe_lead` ahead of a peer.
        """
        ledger, state = group.ledger, self._state_of(group)
        if ledger.has_optional_calls or not ledger.is_compared or len(ledger.members) == 1:
            return False
        count = ledger.count - but_the_latest
        if ledger.is_on_one_host:
            is_unread = max(ledger.unread, ledger.latest_with_splits) > state.checked
            return is_unread or count - state.checked > safe_lead
        if count == state.checked:
            state.checked = ledger.count
        is_remote = any(rank not in self._channel.board.peers for rank in self._others(ledger))
        has_transfers = ledger.transfers and ledger.transfers.total > state.checked_transfers
        return is_remote and (count > state.checked or bool(has_transfers))

    def _is_within(self, group: Comparison, barrier: Comparison) -> bool:
        members = barrier.ledger.members
        is_everyone = len(members) == self._channel.size
        return is_everyone or group is barrier or set(group.ledger.members) <= set(members)

    def _check_point(
        self, groups: Iterable[Comparison], budget: Requests, is_final: bool
    ) -> list[_Question]:
        questions = []
        for group in groups:
            ledger, state = group.ledger, self._state_of(group)
            if ledger.count > state.checked and ledger.is_compared:
                partners = self._partners(group, ledger.latest_with_splits > state.checked, budget)
                questions += [_Question(group, partner, ledger.count) for partner in partners]
            remote = group.pairing.remote()
            for peer in group.pairing.unpaired_peers():
                halves = [each for each in remote if each.peer == peer]
                questions.append(_Question(group, peer, transfers=halves))
            state.checked = ledger.count
            state.checked_transfers = ledger.transfers.total if ledger.transfers else 0
            self._post(group, budget, is_final)
        return questions

    def _partners(self, group: Comparison, sums_splits: bool, budget: Requests) -> list[int]:
        """The nearest rank before this one on another host, and the group's first such rank.

        The first kind make a ring, in which any disagreement shows. With the second, no two ranks
        that disagree on a new call both send it.
        """
        ledger, local = group.ledger, self._channel.board.peers
        size = len(ledger.members)
        if sums_splits and size <= budget.left:
            return [index for index in range(size) if index != ledger.index]

        def first_remote(indices: Iterable[int]) -> set[int]:
            for index in indices:
                if index != ledger.index and ledger.members[index] not in local:
                    return {index}
            return set()

        before = first_remote((ledger.index - step) % size for step in range(1, size))
        partners = before | first_remote(range(size))
        if ledger.is_on_one_host or ledger.unread > self._state_of(group).checked:
            partners |= {(ledger.index - 1) % size, (ledger.index + 1) % size}
        return sorted(partners)

    @staticmethod
    def _others(ledger: Ledger) -> Iterable[int]:
        return (rank for index, rank in enumerate(ledger.members) if index != ledger.index)

    # Posting and reading

    def _is_resting(self, group: Comparison, budget: Requests) -> bool:
        """The group's partners are told once, so that they do not wait for this rank."""
        if not budget.is_resting():
            return False
        if self._state_of(group).rests.get(budget.name) != budget.rests_until:
            self._post(group, budget)
        return True

    def _post(self, group: Comparison, budget: Requests, is_final: bool = False) -> None:
        ledger, state = group.ledger, self._state_of(group)
        budgets = state.for_new_calls, self._for_check_points
        now = self._pace.wall_time
        state.rests = {each.name: each.rests_until for each in budgets if each.rests_until > now}
        window = group.unpublished()._replace(rests=state.rests, is_final=is_final)
        group.has_posted = True
        self._channel.post(group.key_of("posted", ledger.index), window, not ledger.is_on_one_host)
        budget.spend(1)

    def _posted_by(self, group: Comparison, index: int, budget: Requests) -> Window | None:
        budget.spend(1)
        is_remote = not group.ledger.is_on_one_host
        return self._channel.posted(Window, group.key_of("posted", index), is_remote)

    def _ask(
        self,
        questions: list[_Question],
        budget: Requests,
        seconds: float,
        barrier: Comparison | None,
    ) -> Finding | None:
        """Look once at least, and then again until all are answered or the time is up."""
        start, waited = time.monotonic(), 0.0
        # Polling by a whole large job must not keep the store from serving the posts.
        shortest_pause = max(0.0001, self._channel.size * 0.00002)
        questions = [each for each in questions if not each.is_answered()]
        while True:
            for question in questions:
                if conflict := self._look(question, budget, waited, barrier):
                    return Finding(question.group.ledger, conflict)
            questions = [each for each in questions if each.is_open]
            waited = time.monotonic() - start
            if not questions or untold or self._channel.store.failure:
                return None
            if waited >= seconds:
                is_blocking = barrier or not questions[0].group.ledger.device
                self.patience.spend(seconds * (_COST_OF_A_LATE_PARTNER if is_blocking else 1))
                return None
            time.sleep(max(min(waited / 3, _LONGEST_PAUSE_SECONDS), shortest_pause))

    def _look(
        self, question: _Question, budget: Requests, waited: float, barrier: Comparison | None
    ) -> Conflict | None:
        group, partner = question.group, question.partner
        if self._is_on_the_board_now(question):
            question.is_open = False
            return None
        is_slow = waited >= _POSTING_SECONDS
        # A partner that has come to the barrier has said all that it will before it.
        has_come = has_said_all = False
        if waited and barrier and (question.group is not barrier or question.transfers):
            has_come, has_said_all = self._progress_at(barrier, question, budget)
        posted = self._posted_by(group, partner, budget)
        if posted and (conflict := group.conflict_in(partner, posted, is_posted=True)):
            return conflict
        rank = group.ledger.members[partner]
        if posted:
            has_said_all = has_said_all or posted.is_final or _rests(posted, budget)
            if question.transfers and not barrier and posted.has_unseen_receives:
                has_said_all = True
            if rank not in self._joined:  # It has started its checks since.
                self._joined.add(rank)
                self._absent.discard(rank)
        has_said_all = has_said_all or rank in self._absent
        has_a_gap = posted is not None and (
            posted.start > group.compared[partner] or bool(question.transfers and posted.halves)
        )
        if not question.is_answered() and (is_slow or has_a_gap or has_said_all):
            budget.spend(1)
            for window, is_posted in ((group.read(partner), False), (posted, True)):
                if window and (conflict := group.conflict_in(partner, window, is_posted=is_posted)):
                    return conflict
            if question.is_answered() and is_slow and not has_a_gap:  # By its watchdog.
                self.patience.spend(min(waited, self._pace.window_seconds))
        if has_come and group.compared[partner] < question.number and group.is_trusted(partner):
            group.ledger.unmet = question.number
        is_hopeless = has_said_all or (is_slow and not self._may_answer(question, budget))
        question.is_open = not (question.is_answered() or is_hopeless or group.ledger.is_disputed)
        return None

    def _is_on_the_board_now(self, question: _Question) -> bool:
        """As a job starts, a rank of this host seems to be on another until it has joined."""
        ledger, board = question.group.ledger, self._channel.board
        if ledger.count > 2 or ledger.is_on_one_host or ledger.latest_with_splits or ledger.unread:
            return False
        board.refresh()
        return ledger.members[question.partner] in board.peers

    def _progress_at(
        self, barrier: Comparison, question: _Question, budget: Requests
    ) -> tuple[bool, bool]:
        """Whether the partner has come to the barrier's check point, and whether it will say no more."""
        rank = question.group.ledger.members[question.partner]
        posted = self._posted_by(barrier, barrier.ledger.members.index(rank), budget)
        if posted is None:
            return False, False
        if _rests(posted, budget):
            return False, True
        has_come = posted.last >= barrier.ledger.count
        return has_come, has_come

    def _may_answer(self, question: _Question, budget: Requests) -> bool:
        group, ledger = question.group, question.group.ledger
        rank = ledger.members[question.partner]
        if ledger.error or not (ledger.is_compared and group.is_trusted(question.partner)):
            return False
        budget.spend(1)
        if self._has_left(rank):
            self._joined.add(rank)
            self._absent.add(rank)
            return False
        if rank in self._joined or self._channel.store.get(f"joined/{rank}"):
            self._joined.add(rank)
            return True
        self._first_wait = self._first_wait or time.monotonic()
        if time.monotonic() - self._first_wait > _JOINING_SECONDS:
            self._absent.add(rank)
        return rank not in self._absent


def _rests(posted: Window, budget: Requests) -> bool:
    return posted.rests.get(budget.name, 0) + _CLOCK_SLACK_SECONDS > time.time()


class _Group:
    """What the gate keeps of one group."""

    def __init__(self, for_new_calls: Requests) -> None:
        self.for_new_calls = for_new_calls
        # How many collectives and transfers it had made at its last check point.
        self.checked = self.checked_transfers = 0
        # Those in its latest post.
        self.rests: dict[str, float] = {}
