"""This rank's groups, as the checks know them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from safecoll._checks.exchange.channel import Channel
from safecoll._checks.mismatch.comparison import Comparison
from safecoll._checks.record.call_log import CallLog
from safecoll._checks.record.events import Event
from safecoll._checks.record.shared_table import OF_P2P
from safecoll._core.buffers.staging import Stage, StagePlan
from safecoll._faults.alarm import Alarm

if TYPE_CHECKING:
    from safecoll._checks.record.progress import Progress


class Listener:
    """Takes part in this rank's calls, on the threads that make them. By default there is none."""

    def on_call(self, call_log: CallLog, event: Event, async_op: bool, inputs: Any) -> None:
        """A call has been recorded, and is about to be sent. `inputs` may be nested lists."""

    def follows_every_wait(self) -> bool:
        """Whether it wants the next three for each collective on a GPU."""
        return False

    def before_wait(self) -> None:
        """The current stream is about to be made to wait for an async call."""

    def after_wait(self) -> bool:
        """The current stream now waits for a call. Return whether a mark was queued for that."""
        return False

    def on_unseen_wait(self) -> None:
        """The latest call's work goes to the program, whose `wait()` runs no Python."""

    def wants_stages(self) -> bool:
        """Whether it wants the next two for every call. Calls with one `queue` end in order."""
        return False

    def new_stage(
        self, plan: StagePlan, tensors: Sequence[Tensor], async_op: bool, queue: object
    ) -> Stage:
        return Stage(plan)

    def wrap_work(self, work: Any, stage: Stage | None, name: str, queue: object) -> Any:
        return work

    def before_leaving(self) -> None:
        """The checks are about to make their last comparison."""

    def is_up_to_date(self) -> bool:
        """Whether this rank may leave without a finding being missed."""
        return True

    def close(self) -> None:
        """The checks have ended."""


class Registry:
    """The groups that this rank observes.

    All threads share it. The program's add groups, and the watchdog's removes them.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._groups: dict[str, Comparison] = {}
        # The GPU's marks, from the first group that has them.
        self.progress: Progress | None = None

        # Whether one waits in the gate for its peers.
        self.is_holding_a_call = False
        # The error of a wait for other ranks' turn, and of an optimizer's step.
        self.outside_groups = Alarm(bool, None)
        # Whether it may make calls that its peers count and it does not.
        self.has_an_unobserved_group = False
        # By the name of the diagnostic that added it.
        self.listeners: dict[str, Listener] = {}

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
        """The log of the group that has made the latest call."""
        row_key = self._channel.shm.latest_key % OF_P2P
        return next((each for each in self.call_logs if each.row_key == row_key), None)

    def get(self, key: str) -> Comparison | None:
        return self._groups.get(key)

    def add(self, call_log: CallLog) -> None:
        self._groups[call_log.key] = Comparison(call_log, self._channel)

    def retire(self, call_log: CallLog) -> None:
        """Note that a group has been destroyed."""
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
