"""Warns of a rank that slows the job down, and of uneven work.

Ranks answer from what their samplers have seen. If single calls must be compared too, the verdict
is to look closely for a while, and then they are asked again.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from typing_extensions import override

from safecoll._checks.exchange.evidence import Evidence, Inquiry, Question, Snapshot, Verdict
from safecoll._checks.watchdog.check import Check, answers_in, encoded
from safecoll._checks.watchdog.loop import Watchdog
from safecoll._checks.watchdog.monitor import Monitor, Outcome
from safecoll._checks.watchdog.registry import Listener
from safecoll._core.settings import settings
from safecoll._diagnostics.slow_ranks import detector, reports, timing
from safecoll._diagnostics.slow_ranks.detector import Slowness, Timing
from safecoll._diagnostics.slow_ranks.sampler import Sampler
from safecoll._diagnostics.slow_ranks.schedule import Schedule
from safecoll._diagnostics.slow_ranks.wait_timer import WaitTimer
from safecoll._faults.report import Report

# The warning is repeated after at most so long.
LONGEST_SLOW_QUIET = 86400.0

_PLAIN = Question()
_AFTER_A_CLOSE_LOOK = Question(number=1)


class _Warned(NamedTuple):
    """The latest warning, which every rank has heard."""

    suspects: tuple[int, ...]
    # The rank that asks whether it still holds, and None once it has ended.
    follower: int | None
    at: float
    # The seconds until it may be repeated.
    interval: float


def start(watchdog: Watchdog) -> None:
    timer = WaitTimer(watchdog.monitor.registry)
    own = _SlowRanks(watchdog.monitor, timer)
    check = Check(
        "slow",
        own.suspect,
        own.detect,
        own.extend,
        conclude=own.conclude,
        gives_way_to=("mismatch", "loss"),
    )
    watchdog.add("waits", timer)
    watchdog.add("slow", own, check)


class _SlowRanks(Listener):
    """Looks for slow ranks with a sampler, which runs for as long as `slow_after` is set."""

    def __init__(self, monitor: Monitor, timer: WaitTimer) -> None:
        self.monitor = monitor
        self._timer = timer
        self.sampler: Sampler | None = None
        self._schedule: Schedule | None = None
        self._warned: _Warned | None = None
        # The panel, if this rank is to ask it again after its close look.
        self._closely_watched: tuple[int, ...] | None = None

    @override
    def close(self) -> None:
        if self.sampler:
            self.sampler.stop()
        self.sampler = None
        self._schedule = None
        self._warned = None
        self._closely_watched = None

    def _follow_the_setting(self) -> None:
        window = settings.slow_after if self.monitor.channel.size > 1 else math.inf
        if window == (self.sampler.window if self.sampler else math.inf):
            return
        self.close()
        if window < math.inf:
            self.sampler = Sampler(self.monitor, window, self._timer)
            self._schedule = Schedule(self.monitor, self.sampler)
            self.sampler.start()

    def suspect(self, monitor: Monitor) -> Inquiry | None:
        if monitor.is_leaving:
            return None
        self._follow_the_setting()
        monitor.activity.waiting_share = self.sampler.waiting_share if self.sampler else None
        schedule = self._schedule
        if not (self.sampler and schedule):
            return None
        schedule.look(monitor.now)
        if not schedule.is_due(monitor.now):
            return None
        panel = self._closely_watched
        is_close = self.sampler.is_always_close or panel is not None
        if panel is None:
            panel = schedule.panel(self._warned.suspects if self._warned else ())
        question = _AFTER_A_CLOSE_LOOK if is_close else _PLAIN
        return Inquiry(question=question, panel=panel)

    def extend(self, monitor: Monitor, inquiry: Inquiry, snapshot: Snapshot) -> Snapshot:
        sampler = self.sampler
        if not (sampler and inquiry.is_asked(monitor.rank)):
            return snapshot
        samples = sampler.close_samples.copy() if inquiry.question == _AFTER_A_CLOSE_LOOK else ()
        return snapshot._replace(
            answer=encoded(timing.timing_of(monitor, sampler.slices.copy(), samples))
        )

    def detect(self, inquiry: Inquiry, evidence: Evidence) -> Verdict | Report | None:
        if self.sampler is None:
            return None
        answers = answers_in(inquiry, evidence, Timing)
        teams = detector.teams_of(answers)
        is_close = inquiry.question == _AFTER_A_CLOSE_LOOK
        found = _worst(map(detector.find_slow_ranks, teams))
        ending = self._ending(teams) if found is None else None
        if ending:
            return ending
        if not is_close:
            is_wanted = (
                self._is_worth_a_warning(found)
                if found
                else any(map(detector.may_be_uneven, teams))
            )
            return Verdict(follow_up=_AFTER_A_CLOSE_LOOK if is_wanted else None)
        found = found or _worst(map(detector.find_unevenness, teams))
        if not (found and self._is_worth_a_warning(found)):
            return None
        window = self.sampler.window
        return reports.of_slowness(found, answers, evidence, window, self.monitor.everyone)

    def _ending(self, teams: Sequence[dict[int, Timing]]) -> Report | None:
        warned = self._warned
        if warned is None or warned.follower is None:
            return None
        if warned.suspects:
            has_ended = any(detector.has_caught_up(team, warned.suspects) for team in teams)
        else:
            has_ended = bool(teams) and all(map(detector.has_evened_out, teams))
        if not has_ended:
            return None
        return reports.of_its_end(warned.suspects, self.monitor.everyone)

    def _is_worth_a_warning(self, found: Slowness) -> bool:
        warned = self._warned
        if warned is None:
            return True
        is_the_same = _is_about(warned, found.suspects)
        return self.monitor.now - warned.at >= (
            warned.interval if is_the_same else settings.slow_after
        )

    def conclude(self, monitor: Monitor, outcome: Outcome) -> None:
        now = monitor.now
        inquiry = outcome.inquiry
        verdict = outcome.verdict
        sampler = self.sampler
        schedule = self._schedule
        self._closely_watched = None
        if not (sampler and schedule):
            return
        was_asked = inquiry.is_asked(self.monitor.rank)
        if verdict.follow_up:
            if was_asked:
                sampler.look_closely()
            if inquiry.opener == self.monitor.rank:
                self._closely_watched = inquiry.panel
            schedule.ask_again(now + sampler.close_look_seconds, inquiry.opener, sampler.window)
            return
        if verdict.report:
            self._remember(now, verdict.report, verdict.author, sampler.window)
        schedule.rest(now, was_asked, self._warned.follower if self._warned else None)

    def _remember(self, now: float, report: Report, author: int, window: float) -> None:
        before = self._warned
        if report.kind == "slow_rank":
            last = before.interval if before and _is_about(before, report.suspects) else window
            interval = min(2 * last, LONGEST_SLOW_QUIET)
            follower = min(report.suspects, default=author)
            self._warned = _Warned(report.suspects, follower, now, interval)
        elif before:
            self._warned = before._replace(follower=None)


def _is_about(warned: _Warned, suspects: Sequence[int]) -> bool:
    return warned.suspects == suspects or not set(warned.suspects).isdisjoint(suspects)


def _worst(findings: Iterable[Slowness | None]) -> Slowness | None:
    return max(filter(None, findings), key=lambda each: each.share, default=None)
