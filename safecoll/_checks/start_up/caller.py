"""When a starting rank calls the roll, and what it makes of the answers. It has no clock."""

from __future__ import annotations

import math
import os
from collections.abc import Callable

from safecoll._checks import times
from safecoll._checks.devices import gpus
from safecoll._checks.record import snapshot
from safecoll._checks.start_up import arguments, detector
from safecoll._checks.start_up.detector import Process
from safecoll._checks.start_up.roll import Notice, Purpose, Roll, seconds_between_looks
from safecoll._core.settings import settings
from safecoll._faults import delivery
from safecoll._faults.report import Report
from safecoll._torch import devices

_MAX_LOOKUPS = 64


class StartUpCheck:
    """Decides when a starting rank looks for its peers, and what it then reports.

    One thread calls `step`, with the seconds since the start. Others only set the two flags.
    """

    def __init__(
        self,
        own: Process,
        address: tuple[str, int] | None,
        timeout: float,
        open_roll: Callable[[], Roll],
    ) -> None:
        self.is_through = False
        # Torch has raised, so a report is wanted now.
        self.has_failed = False
        self.period = seconds_between_looks(own.size)
        self.round_seconds = 2 * self.period + times.ROLL_CALL_TICK
        self.roll: Roll | None = None
        self.fatal: Report | None = None
        # The report for torch's error, if that comes.
        self.kept: Report | None = None
        # Who answered this rank's latest call.
        self.present: list[Process] | None = None
        self.wants_status = False
        self._own = own
        self._address = address
        self._open_roll = open_roll
        self._has_reached_the_store = False
        self._has_explained_its_failure = False
        self._rivals: dict[str, Process] = {}
        self._opened: Notice | None = None
        # Until then a call is under way, and this rank opens no other.
        self._busy_until = 0.0
        self._warn_at = settings.patience
        self._keep_at = max(timeout - 3 * self.round_seconds, timeout / 2)

    def is_busy(self, seconds: float) -> bool:
        return self._opened is not None or seconds < self._busy_until or self._owes_an_explanation

    @property
    def _owes_an_explanation(self) -> bool:
        return self.has_failed and not self._has_explained_its_failure

    @property
    def pause(self) -> float:
        """Until the next step."""
        if self.roll is None or self._opened:
            return min(self.period, times.SHORTEST_PERIOD)
        return self.period

    def step(self, seconds: float) -> None:
        """Raises if the store fails, and the next step registers again."""
        own = self._own._replace(is_through=self.is_through, seconds=seconds)
        roll = self.roll
        self.roll = None
        try:
            if roll is None:
                self._opened = None
                roll = self._open_roll()
                self._register(roll)
            self._look(roll, own)
        except OSError as failure:
            self._explain(own, failure)
            raise
        self.roll = roll

    def close(self) -> None:
        """Let go of the store."""
        self.roll = None
        del self._open_roll

    def _register(self, roll: Roll) -> None:
        own = self._own
        before = roll.last_as(own.rank) if own.has_started_before else None
        if (
            before
            and before.token != own.token
            and (before.host, before.pid) == (own.host, own.pid)
        ):
            self._own = own._replace(reuses_the_store=True)
        roll.register()
        self._has_reached_the_store = True

    def _look(self, roll: Roll, own: Process) -> None:
        notice = roll.news()
        if notice and notice.report:
            self._hear(notice.purpose, notice.report, is_author=False)
        elif notice:
            self._answer(roll, notice, own)
            self._busy_until += self.period + times.ROLL_CALL_TICK  # For its report to come.
        if self.fatal or own.seconds < self._busy_until:
            return
        if self._opened:
            self._judge(roll, self._opened, own)
            return
        rival = roll.rival()
        is_new = rival is not None and rival.token not in self._rivals
        purpose = "compare" if is_new else self._purpose(own)
        if purpose:
            self._opened = roll.call(purpose)
        if self._opened:
            self._rivals |= {rival.token: rival} if rival else {}
            self._answer(roll, self._opened, own)

    def _purpose(self, own: Process) -> Purpose | None:
        if self.is_through:
            return None
        is_fatal = own.seconds >= settings.fail_after
        if own.seconds >= self._warn_at or is_fatal:
            return "warn"
        if own.seconds >= self._keep_at or self._owes_an_explanation:
            return "keep"
        if self.wants_status:
            return "status"
        return None

    def _answer(self, roll: Roll, notice: Notice, own: Process) -> None:
        own = own._replace(
            gpus=gpus.own(devices.gpus_in_use(), ["default"] if own.device else []),
            reuses_the_store=self._own.reuses_the_store,
            network=snapshot.network(),
            offers_loopback=own.may_use_gloo and arguments.does_gloo_offer_loopback(),
        )
        roll.answer(notice, own)
        self._busy_until = own.seconds + self.round_seconds
        self._postpone(notice.purpose, own.seconds)

    def _postpone(self, purpose: Purpose, seconds: float) -> None:
        if purpose == "warn":
            self._warn_at = max(self._warn_at, 2 * seconds + settings.patience)
        if purpose == "keep" and seconds >= self._keep_at - self.round_seconds:
            self._keep_at = math.inf

    def _judge(self, roll: Roll, notice: Notice, own: Process) -> None:
        self._opened = None
        answers = self._rivals | {each.token: each for each in roll.answers(notice)}
        # One that is through with an earlier start has yet to come to this one.
        present = [e for e in answers.values() if e.attempt == own.attempt or not e.is_through]
        self.present = present
        report = detector.mismatch_among(own, present)
        if not report and self.has_failed:
            self._has_explained_its_failure = True
            report = detector.shared_gpus_among(present) or detector.failure_among(own, present)
        if not report and notice.purpose in ("warn", "keep") and not self.is_through:
            gone = _gone(roll, own, present)
            report = detector.absence_among(own, present, settings.fail_after, os.environ, gone)
        if report:
            roll.publish(notice._replace(report=report))
            self._hear(notice.purpose, report, is_author=True)
            if (
                self.has_failed
            ):  # The store may end with this rank, and the others have yet to read.
                self._busy_until = own.seconds + self.period

    def _explain(self, own: Process, failure: OSError) -> None:
        purpose = self._purpose(own)
        if self._address and purpose in ("warn", "keep") and not self.has_failed:
            self._postpone(purpose, own.seconds)
            if self._has_reached_the_store:
                report = detector.lost_store(own, self._address, settings.fail_after)
            else:
                arguments = self._address, failure, settings.fail_after, os.environ
                report = detector.unreachable_store(own, *arguments)
            self._hear(purpose, report, is_author=True)

    def _hear(self, purpose: Purpose, report: Report, is_author: bool) -> None:
        self._busy_until = 0.0
        is_of_a_failure = report.kind == "failure"
        self._has_explained_its_failure |= is_of_a_failure
        if report.is_fatal:
            self.fatal = report
        elif purpose == "keep" and not is_of_a_failure:
            self.kept = report
        else:
            delivery.hand_over(report)
            if is_author or is_of_a_failure:  # This rank's own error may follow from that one.
                delivery.announce(report)


def _gone(roll: Roll, own: Process, present: list[Process]) -> list[int]:
    """The ranks that have registered for this start, and no longer answer."""
    silent = sorted(set(range(own.size)) - {each.rank for each in present})
    registered = filter(None, map(roll.last_as, silent[:_MAX_LOOKUPS]))
    # An older record may be from a job that used this store before.
    return [
        e.rank for e in registered if e.attempt == own.attempt and e.started_at >= own.loaded_at
    ]
