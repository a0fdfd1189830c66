"""Warns of a rank that slows the job down, and of uneven work.

A rank opens an inquiry if it waits a lot, or if a peer that does waits much more than it. A *panel*
of ranks answers. If single calls must be compared, the verdict is to look closely and ask again.
"""

from __future__ import annotations

import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from typing_extensions import override

from safecoll._checks import times
from safecoll._checks.detectors import slow, slow_report
from safecoll._checks.detectors.evidence import Evidence, Question, Statement
from safecoll._checks.detectors.slow import Shares, Slowness, Timing
from safecoll._checks.exchange import messages
from safecoll._checks.exchange.messages import Inquiry, Verdict
from safecoll._checks.monitor import timing
from safecoll._checks.monitor.check import Check, Tick, answers_in
from safecoll._checks.monitor.monitor import Monitor
from safecoll._checks.monitor.sampler import Sampler, Slice
from safecoll._core.settings import settings
from safecoll._faults.report import MAX_DESCRIBED_RANKS, Report

# In windows. A slow network looks like uneven work until it is looked into.
_LONGEST_QUIET_IF_ALL_WAIT = 16
_PLAIN = Question()
_AFTER_A_CLOSE_LOOK = Question(number=1)

_chance = random.Random()


class _Warned(NamedTuple):
    """The latest warning, which every rank has heard."""

    suspects: tuple[int, ...]
    author: int
    at: float
    # The seconds until it may be repeated.
    interval: float
    has_ended: bool = False


@dataclass
class _Reason:
    """One for which this rank may open an inquiry, and ever less often if nothing comes of it."""

    holds: bool = False
    quiet_until: float = 0.0
    pause: float = 0.0

    def note(self, holds: bool) -> None:
        self.holds = holds
        if not holds:
            self.pause = 0.0
            self.quiet_until = 0.0

    def is_due(self, now: float) -> bool:
        return self.holds and now >= self.quiet_until

    def put_off(self, now: float, shortest: float, longest: float) -> None:
        self.pause = max(min(2 * self.pause, longest), shortest)
        self.quiet_until = now + self.pause


class SlowCheck(Check):
    """It owns the sampler, which runs for as long as `slow_after` is set."""

    gives_way = True

    def __init__(self, monitor: Monitor) -> None:
        super().__init__(monitor)
        self.sampler: Sampler | None = None
        self._now = 0.0
        self._forget()

    def _forget(self) -> None:
        self._waits_a_lot = _Reason()
        self._holds_up_a_peer = _Reason()
        self._seen: Slice | None = None
        self._warned: _Warned | None = None
        self._next_comparison = 0.0
        self._has_posted = False
        # No rank asks before the first. The second is when this one has to.
        self._quiet_until = 0.0
        self._asks_at = math.inf
        # The panel, if this rank is to ask it again after its close look.
        self._closely_watched: tuple[int, ...] | None = None

    @override
    def close(self) -> None:
        if self.sampler:
            self.sampler.stop()
        self.sampler = None

    @override
    def start_afresh(self) -> None:
        self._forget()

    # Suspecting

    @override
    def look(self, tick: Tick) -> None:
        self._now = tick.now
        self._follow_the_setting()
        sampler = self.sampler
        self.monitor.activity.waiting_share = sampler.waiting_share if sampler else None
        slices = sampler.slices.copy() if sampler else None
        if not slices or slices[-1] is self._seen:
            return
        self._seen = slices[-1]
        own = timing.shares_of(slices)
        self._waits_a_lot.note(own is not None and slow.is_lasting(own.waiting))
        if tick.now >= self._next_comparison:
            self._next_comparison = tick.now + self.monitor.pace.slow_rank_seconds * _jitter()
            self._post(own if self._waits_a_lot.holds else None)
            self._holds_up_a_peer.note(own is not None and self._leads_a_peer(own, slices))

    def _follow_the_setting(self) -> None:
        window = self.sampler.window if self.sampler else math.inf
        if window == settings.slow_after or self.monitor.is_leaving:
            return
        self.close()
        self._forget()
        if settings.finds_slow_ranks and self.monitor.channel.size > 1:
            self.sampler = Sampler(self.monitor, settings.slow_after)
            self.sampler.start()

    def _post(self, own: Shares | None) -> None:
        key = f"waiting/{self.monitor.rank}"
        if own:
            self.monitor.channel.put(key, own)
        elif self._has_posted:
            self.monitor.channel.delete(key)
        self._has_posted = own is not None

    def _leads_a_peer(self, own: Shares, slices: Sequence[Slice]) -> bool:
        """A slow rank finds itself so, however large the job is."""
        peers = [rank for rank in self._some_peers(slices, 2) if rank != self.monitor.rank]
        theirs = self.monitor.channel.get(Shares, f"waiting/{peers[0]}") if peers else None
        return theirs is not None and slow.is_lasting(slow.leads_of(own, theirs))

    def _some_peers(self, slices: Sequence[Slice], count: int) -> list[int]:
        """So many at random from each group of alike ranks, those of the largest first."""
        groups = timing.groups_of_alike_ranks(self.monitor, slices).values()
        members = sorted((each.members for each in groups), key=len, reverse=True)
        return [rank for each in members for rank in _chance.sample(each, min(count, len(each)))]

    @override
    def suspect(self, now: float) -> Inquiry | None:
        sampler = self.sampler
        has_reason = self._waits_a_lot.is_due(now) or self._holds_up_a_peer.is_due(now)
        is_due = now >= self._asks_at or (has_reason and now >= self._quiet_until)
        if not (sampler and is_due) or self.monitor.is_leaving:
            return None
        is_close = sampler.is_always_close or self._closely_watched is not None
        question = _AFTER_A_CLOSE_LOOK if is_close else _PLAIN
        panel = self._new_panel(sampler) if self._closely_watched is None else self._closely_watched
        return Inquiry(self.monitor.rank, self.monitor.everyone, question=question, panel=panel)

    def _new_panel(self, sampler: Sampler) -> tuple[int, ...]:
        monitor = self.monitor
        if monitor.channel.size <= MAX_DESCRIBED_RANKS:
            return ()
        named = self._warned.suspects if self._warned else ()
        near = [monitor.rank, *named, *monitor.channel.board.peers][: MAX_DESCRIBED_RANKS // 3]
        peers = self._some_peers(sampler.slices.copy(), MAX_DESCRIBED_RANKS // 2)
        return tuple(dict.fromkeys(near + peers))[:MAX_DESCRIBED_RANKS]

    # Answering and judging

    @override
    def statement(self, inquiry: Inquiry, now: float) -> Statement:
        sampler = self.sampler
        answer = None
        if sampler and inquiry.is_asked(self.monitor.rank):
            is_close = inquiry.question == _AFTER_A_CLOSE_LOOK
            samples = sampler.close_samples.copy() if is_close else ()
            answer = timing.timing_of(self.monitor, sampler.slices.copy(), samples)
        return self.monitor.status.of_answer(messages.encode(answer).decode() if answer else "")

    @override
    def judge(self, inquiry: Inquiry, evidence: Evidence) -> Verdict:
        rank = self.monitor.rank
        if self.sampler is None:
            return Verdict(rank)
        answers = answers_in(evidence, Timing)
        teams = slow.teams_of(answers)
        is_close = inquiry.question == _AFTER_A_CLOSE_LOOK
        found = _worst(map(slow.find_slow_ranks, teams))
        ending = self._ending(teams, is_close) if found is None else None
        if ending:
            return Verdict(rank, ending)
        if not is_close:
            is_wanted = self._is_news(found) if found else any(map(slow.may_be_uneven, teams))
            return Verdict(rank, wants_a_close_look=is_wanted)
        found = found or _worst(map(slow.find_unevenness, teams))
        if not (found and self._is_news(found)):
            return Verdict(rank)
        window = self.sampler.window
        report = slow_report.of_slowness(found, answers, evidence, window, self.monitor.everyone)
        return Verdict(rank, report)

    def _ending(self, teams: Sequence[dict[int, Timing]], is_close: bool) -> Report | None:
        warned = self._warned
        if warned is None or warned.has_ended:
            return None
        if warned.suspects:
            has_ended = any(slow.has_caught_up(team, warned.suspects) for team in teams)
        else:
            has_ended = bool(teams) and all(slow.has_evened_out(team, is_close) for team in teams)
        if not has_ended:
            return None
        return slow_report.of_its_end(warned.suspects, self.monitor.everyone)

    def _is_news(self, found: Slowness) -> bool:
        warned = self._warned
        if warned is None:
            return True
        is_the_same = _is_about(warned, found.suspects)
        return self._now - warned.at >= (warned.interval if is_the_same else settings.slow_after)

    # Going on

    @override
    def conclude(self, now: float, inquiry: Inquiry, verdict: Verdict) -> None:
        super().conclude(now, inquiry, verdict)
        sampler = self.sampler
        self._closely_watched = None
        self._asks_at = math.inf
        if sampler is None:
            return
        if verdict.wants_a_close_look:
            self._look_closely(now, inquiry, sampler)
            return
        if verdict.report:
            self._remember(now, verdict.report, verdict.author, sampler.window)
        self._plan(now, sampler)

    def _look_closely(self, now: float, inquiry: Inquiry, sampler: Sampler) -> None:
        if inquiry.is_asked(self.monitor.rank):
            sampler.look_closely()
        done_at = now + sampler.close_look_seconds
        self._quiet_until = done_at + sampler.window
        if inquiry.opener == self.monitor.rank:
            self._asks_at = done_at
            self._closely_watched = inquiry.panel

    def _remember(self, now: float, report: Report, author: int, window: float) -> None:
        before = self._warned
        if report.kind == "slow_rank":
            last = before.interval if before and _is_about(before, report.suspects) else window
            interval = min(2 * last, times.LONGEST_SLOW_QUIET)
            self._warned = _Warned(report.suspects, author, now, interval)
        elif before:
            self._warned = before._replace(has_ended=True)

    def _plan(self, now: float, sampler: Sampler) -> None:
        shortest = max(sampler.slice_seconds, self.monitor.pace.slow_rank_seconds)
        warned = self._warned
        if warned and not warned.has_ended:
            self._quiet_until = now + max(sampler.window / 2, shortest)
            if self.monitor.rank == (*warned.suspects, warned.author)[0]:
                self._asks_at = self._quiet_until
        else:
            self._quiet_until = now + shortest
        self._waits_a_lot.put_off(now, shortest, _LONGEST_QUIET_IF_ALL_WAIT * sampler.window)
        self._holds_up_a_peer.put_off(now, shortest, sampler.window)


def _is_about(warned: _Warned, suspects: Sequence[int]) -> bool:
    return warned.suspects == suspects or not set(warned.suspects).isdisjoint(suspects)


def _worst(findings: Iterable[Slowness | None]) -> Slowness | None:
    return max(filter(None, findings), key=lambda each: each.share, default=None)


def _jitter() -> float:
    """It spreads the requests of a large job."""
    return _chance.uniform(0.5, 1.5)
