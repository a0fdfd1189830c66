"""This rank's groups, as the checks know them."""

from __future__ import annotations

from safecoll._checks.devices.gpus import GpusInUse
from safecoll._checks.exchange.channel import Channel
from safecoll._checks.mismatch.comparison import Comparison
from safecoll._checks.record.board import OF_TRANSFERS
from safecoll._checks.record.call_log import CallLog
from safecoll._checks.record.extensions import InputListener, Stager, WaitListener
from safecoll._checks.record.progress import Progress
from safecoll._faults.alarm import Alarm


class Registry:
    """The groups that this rank observes.

    All threads share it. The program's add groups, and the watchdog's removes them.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._groups: dict[str, Comparison] = {}
        # The GPU's marks, from the first group that has them.
        self.progress: Progress | None = None

        self.gpus = GpusInUse()

        # Whether one waits in the gate for its peers.
        self.is_holding_a_call = False
        # The error of a wait for other ranks' turn, and of an optimizer's step.
        self.outside_groups = Alarm(bool, None)
        # Whether it may make calls that its peers count and it does not.
        self.has_an_unobserved_group = False
        # Optional checks fill these.
        self.input_listener: InputListener | None = None
        self.wait_listener: WaitListener | None = None
        self.stager: Stager | None = None

    @property
    def groups(self) -> list[Comparison]:
        return list(self._groups.values())

    @property
    def live_groups(self) -> list[Comparison]:
        return [group for group in self.groups if not group.is_retired]

    @property
    def call_logs(self) -> list[CallLog]:
        return [group.call_log for group in self.groups]

    @property
    def latest(self) -> CallLog | None:
        """That of the latest call."""
        lane_key = self._channel.board.latest_key % OF_TRANSFERS
        return next((each for each in self.call_logs if each.lane_key == lane_key), None)

    def get(self, key: str) -> Comparison | None:
        return self._groups.get(key)

    def add(self, call_log: CallLog) -> None:
        self._groups[call_log.key] = Comparison(call_log, self._channel)

    def retire(self, call_log: CallLog) -> None:
        """Its group has been destroyed."""
        call_log.withdraw()
        group = self.get(call_log.key)
        if group:
            group.is_retired = True

    def remove(self, key: str) -> None:
        self._groups.pop(key).erase()

    def start_afresh(self) -> None:
        """The channel now leads to other peers."""
        for group in self.live_groups:
            self.add(group.call_log)
