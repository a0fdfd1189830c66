"""How processes that are starting a job find each other in its store, and what they then report.

The store may be left from before a restart, so nothing in it counts unless it is new. A process
registers by overwriting two keys, and whoever overwrites those in turn is starting with it. It
learns who else is there from an inquiry, which only living processes answer.
"""

import math
import os
from collections.abc import Callable

from safecoll._checks import devices, times
from safecoll._checks.exchange.channel import Channel
from safecoll._checks.exchange.evidence import Inquiry, Question, Verdict
from safecoll._checks.exchange.inquiries import Inquiries
from safecoll._checks.exchange.store import JobStore
from safecoll._checks.record import summary
from safecoll._checks.record.shared_table import SharedTable
from safecoll._checks.start_up import arguments, detector
from safecoll._checks.start_up.detector import Process
from safecoll._core.settings import settings
from safecoll._faults import delivery
from safecoll._faults.logs import Warnings
from safecoll._faults.report import Report
from safecoll._torch.devices import gpus_in_use

# The topics of its inquiries. The report of `_KEEP` is logged only if torch's own error follows.
_COMPARE, _WARN, _KEEP, _STATUS = "compare", "warn", "keep", "status"
# The store requests that a whole job may make in a second, and those of one look.
_REQUESTS_A_SECOND = 4096
_REQUESTS_OF_A_LOOK = 3
_MAX_LOOKUPS = 64


def seconds_between_looks(size: int) -> float:
    return max(times.START_UP_TICK, size * _REQUESTS_OF_A_LOOK / _REQUESTS_A_SECOND)


class _Connection:
    """This process's view of the store, for as long as that answers."""

    def __init__(self, own: Process, store: JobStore) -> None:
        """Register the process in the store."""
        self.channel = Channel(own.size, SharedTable(own.rank), store, Warnings())
        self.inquiries = Inquiries(self.channel, seconds_between_looks(own.size))
        self.current: Inquiry | None = None
        self._own = own
        self._keys = f"rank/{own.rank}", "latest"
        before = self.last_as(own.rank) if own.has_started_before else None
        self.reuses_the_store = before is not None and before.is_an_earlier_start_of(own)
        self.inquiries.skip_the_finished()
        for key in self._keys:
            self.channel.put(key, own)

    def last_as(self, rank: int) -> Process | None:
        """Return the latest process to register with this rank, perhaps long ago."""
        return self.channel.get(Process, f"rank/{rank}")

    def rival(self) -> Process | None:
        """Return a process that has registered since, with this rank or another world size."""
        later = (self.channel.get(Process, key) for key in self._keys)
        return next((each for each in later if each and each.contradicts(self._own)), None)

    def require_the_store(self) -> None:
        """Raise if the store has failed, because all other processes would seem absent."""
        failure = self.channel.store.failure
        if failure:
            raise failure


class StartUpCheck:
    """Decides when a starting rank looks for its peers, and what it then reports.

    One thread calls `step`, with the seconds since the start. Others only set the two flags.
    """

    def __init__(
        self,
        own: Process,
        address: tuple[str, int] | None,
        timeout: float,
        open_store: Callable[[], JobStore],
    ) -> None:
        self.is_through = False
        # Torch has raised, so a report is wanted now.
        self.has_failed = False
        self.period = seconds_between_looks(own.size)
        self.round_seconds = 2 * self.period + times.START_UP_TICK
        self.fatal: Report | None = None
        # The report for torch's error, if that comes.
        self.kept: Report | None = None
        # The processes that answered this rank's latest inquiry.
        self.present: list[Process] | None = None
        self.wants_status = False
        self._own = own
        self._address = address
        self._open_store = open_store
        self._connection: _Connection | None = None
        self._has_reached_the_store = False
        self._reuses_the_store = False
        self._has_explained_its_failure = False
        self._rivals: dict[str, Process] = {}
        # Until then an inquiry is under way, and this rank opens no other.
        self._busy_until = 0.0
        self._warn_at = settings.patience
        self._keep_at = max(timeout - 3 * self.round_seconds, timeout / 2)

    @property
    def is_connected(self) -> bool:
        return self._connection is not None

    def is_busy(self, seconds: float) -> bool:
        is_judging = self._is_own(self._connection.current if self._connection else None)
        return is_judging or seconds < self._busy_until or self._owes_an_explanation

    @property
    def pause(self) -> float:
        """The seconds until the next step."""
        if self._connection is None or self._is_own(self._connection.current):
            return min(self.period, times.SHORTEST_PERIOD)
        return self.period

    def step(self, seconds: float) -> None:
        """Look at the store once. After an OSError, the next step registers again."""
        own = self._own._replace(is_through=self.is_through, seconds=seconds)
        connection = self._connection or _Connection(self._own, self._open_store())
        self._connection = None
        try:
            connection.require_the_store()
            self._has_reached_the_store = True
            self._reuses_the_store |= connection.reuses_the_store
            self._look(connection, own)
            connection.require_the_store()
        except OSError as failure:
            connection.channel.store.close()
            self._explain(own, failure)
            raise
        self._connection = connection

    def close(self) -> None:
        """Let go of the store."""
        self._connection = None
        del self._open_store

    @property
    def _owes_an_explanation(self) -> bool:
        return self.has_failed and not self._has_explained_its_failure

    def _is_own(self, inquiry: Inquiry | None) -> bool:
        """Two processes may have one rank, so the opener is known by its token."""
        return inquiry is not None and inquiry.question.key == self._own.token

    def _look(self, connection: _Connection, own: Process) -> None:
        inquiries = connection.inquiries
        inquiries.erase_finished(own.seconds)
        current = connection.current
        is_free = own.seconds >= self._busy_until
        if current and self._is_own(current):
            if is_free:
                self._judge(connection, current, own)
            return
        verdict = inquiries.verdict() if current else None
        if current and verdict:
            self._end(connection, current, verdict, own)
        if self.fatal:
            return
        rival = connection.rival() if is_free else None
        topic = _COMPARE if rival and rival.token not in self._rivals else self._topic(own)
        wanted = Inquiry(own.rank, topic=topic, question=Question(own.token)) if topic else None
        # One whose opener has died gets no verdict, and lasts until there is a later one.
        joined = inquiries.join_next(wanted if is_free else None, from_store=True)
        if joined:
            connection.current = joined
            self._answer(inquiries, joined, own)
        if rival and self._is_own(joined):
            self._rivals[rival.token] = rival

    def _topic(self, own: Process) -> str | None:
        if self.is_through:
            return None
        if own.seconds >= min(self._warn_at, settings.fail_after):
            return _WARN
        if own.seconds >= self._keep_at or self._owes_an_explanation:
            return _KEEP
        return _STATUS if self.wants_status else None

    def _answer(self, inquiries: Inquiries, inquiry: Inquiry, own: Process) -> None:
        answer = own._replace(
            gpus=devices.of_this_process(gpus_in_use(), ["default"] if own.device else []),
            reuses_the_store=self._reuses_the_store,
            network=summary.network(),
            offers_loopback=own.may_use_gloo and arguments.does_gloo_offer_loopback(),
        )
        inquiries.answer(answer)
        self._busy_until = own.seconds + self.round_seconds
        if not self._is_own(inquiry):  # The verdict takes a little longer to come.
            self._busy_until += self.period + times.START_UP_TICK
        self._postpone(inquiry.topic, own.seconds)

    def _postpone(self, topic: str, seconds: float) -> None:
        if topic == _WARN:
            self._warn_at = max(self._warn_at, 2 * seconds + settings.patience)
        if topic == _KEEP and seconds >= self._keep_at - self.round_seconds:
            self._keep_at = math.inf

    def _judge(self, connection: _Connection, inquiry: Inquiry, own: Process) -> None:
        answers = self._rivals | {
            each.token: each for each in connection.inquiries.answers(Process)
        }
        # One that is through with an earlier start has yet to come to this one.
        present = [e for e in answers.values() if e.attempt == own.attempt or not e.is_through]
        connection.require_the_store()
        self.present = present
        report = detector.mismatch_among(own, present)
        if not report and self.has_failed:
            self._has_explained_its_failure = True
            report = detector.shared_gpus_among(present) or detector.failure_among(own, present)
        if not report and inquiry.topic in (_WARN, _KEEP) and not self.is_through:
            gone = _gone(connection, own, present)
            report = detector.absence_among(own, present, settings.fail_after, os.environ, gone)
        self._end(connection, inquiry, connection.inquiries.decide(Verdict(report)), own)
        if report and self.has_failed:  # The store may end with this rank, before the others read.
            self._busy_until = own.seconds + self.period

    def _end(
        self, connection: _Connection, inquiry: Inquiry, verdict: Verdict, own: Process
    ) -> None:
        connection.current = None
        connection.inquiries.end(own.seconds, verdict)
        self._busy_until = 0.0
        if verdict.report:
            self._deliver(inquiry.topic, verdict.report, is_author=self._is_own(inquiry))

    def _explain(self, own: Process, failure: OSError) -> None:
        topic = self._topic(own)
        if not (self._address and topic in (_WARN, _KEEP)) or self.has_failed:
            return
        self._postpone(topic, own.seconds)
        if self._has_reached_the_store:
            report = detector.lost_store(own, self._address, settings.fail_after)
        else:
            circumstances = self._address, failure, settings.fail_after, os.environ
            report = detector.unreachable_store(own, *circumstances)
        self._busy_until = 0.0
        self._deliver(topic, report, is_author=True)

    def _deliver(self, topic: str, report: Report, is_author: bool) -> None:
        is_of_a_failure = report.kind == "failure"
        self._has_explained_its_failure |= is_of_a_failure
        if report.is_fatal:
            self.fatal = report
        elif topic == _KEEP and not is_of_a_failure:
            self.kept = report
        else:
            delivery.hand_over(report)
            if is_author or is_of_a_failure:  # This rank's own error may follow from that one.
                delivery.announce(report)


def _gone(connection: _Connection, own: Process, present: list[Process]) -> list[int]:
    """Return the ranks that have registered for this start, and no longer answer."""
    silent = sorted(set(range(own.size)) - {each.rank for each in present})
    registered = filter(None, map(connection.last_as, silent[:_MAX_LOOKUPS]))
    # An older record may be from a job that used this store before.
    return [
        e.rank for e in registered if e.attempt == own.attempt and e.started_at >= own.loaded_at
    ]
