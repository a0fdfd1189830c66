"""What the watchdog knows, and gives to each of its checks."""

from __future__ import annotations

from collections.abc import Mapping

from safecoll._checks import times
from safecoll._checks.exchange.channel import Channel
from safecoll._checks.exchange.evidence import Wait
from safecoll._checks.exchange.messages import Verdict
from safecoll._checks.exchange.pace import Pace
from safecoll._checks.watchdog.activity import Activity
from safecoll._checks.watchdog.departures import Departures
from safecoll._checks.watchdog.registry import Registry
from safecoll._checks.watchdog.statements import StatusBuilder
from safecoll._checks.watchdog.verdicts import Verdicts, end_frozen_ranks
from safecoll._checks.watchdog.waits import Waits
from safecoll._core.settings import settings
from safecoll._faults import delivery


class Monitor:
    """The state that all checks share.

    Only the watchdog's thread changes it, apart from `channel` and `registry`, which are shared.

    Other threads may read `pace`, `departures.has_left`, `status.info` and `verdicts`.
    """

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.registry = Registry(channel)
        self.rank = channel.board.rank
        self.everyone = [(0, channel.size - 1)]
        # Whether the rank is comparing its last calls, and saying how it has ended.
        self.is_leaving = False
        self.pace = Pace(channel.size, self.rank)
        self.departures = Departures(channel)
        self.waits = Waits()
        self.activity = Activity()
        self.verdicts = Verdicts(self.rank, self.registry)
        self.status = StatusBuilder(channel, self.waits, self.registry)

    def real_waits(self, waits: Mapping[object, Wait]) -> dict[object, Wait]:
        """Without those that are known to be for nobody."""
        return {identity: wait for identity, wait in waits.items() if self._is_real(wait)}

    def _is_real(self, wait: Wait) -> bool:
        if wait.kind == "call" or (wait.kind == "unseen" and wait.needs):
            return True
        if wait.is_behind or (wait.kind == "device" and self.waits.positions):
            return True
        if not wait.needs or wait.seconds < self.pace.window_seconds + times.COUNT_LAG:
            return False
        group = self.registry.get(wait.needs[0].key)
        return group is not None and group.is_ahead()

    def act_on(self, now: float, verdict: Verdict) -> bool:
        """Deliver its report, and stop what it names. True for a fault that stops nothing here."""
        report = verdict.report
        if report is None:
            return False
        is_news = not self.verdicts.has_heard_of(report)
        if is_news:
            delivery.hand_over(report)
        if not report.is_fatal:
            self.verdicts.warnings[report.kind] = report
            if verdict.author == self.rank:
                delivery.announce(report)
            return False
        for departure in verdict.gone:
            self.departures.confirm(departure)
        has_stopped = is_news and self.verdicts.hold(report, verdict.gone, now)
        if not settings.only_warns:
            end_frozen_ranks(report, self.channel.board)
        return is_news and not has_stopped
