"""Takes a program's calls through the gate, and turns what that finds into their errors."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Protocol

from safecoll._checks.monitor import leads
from safecoll._checks.monitor.answers import Finding, shortest_pause
from safecoll._checks.monitor.channel import Channel
from safecoll._checks.monitor.comparison import Comparison
from safecoll._checks.monitor.gate import Gate
from safecoll._checks.monitor.pace import Pace
from safecoll._checks.record.alarm import untold
from safecoll._checks.record.events import Conflict, Event, Issued
from safecoll._checks.record.ledger import Ledger
from safecoll._errors import Postponed, is_interruption


class Overseer(Protocol):
    """What the gatekeeper needs of the watchdog."""

    channel: Channel
    pace: Pace
    last: Ledger | None

    def group_of(self, ledger: Ledger) -> Comparison | None: ...

    def live_groups(self) -> list[Comparison]: ...

    def dispute(self, ledger: Ledger, conflict: Conflict, is_asking: bool = True) -> None: ...

    def warn_of_junk(self, error: Exception) -> None: ...


class Gatekeeper:
    """It runs on the program's threads. The watchdog settles the disputes that it opens."""

    def __init__(self, watchdog: Overseer, gate: Gate) -> None:
        self.gate, self._watchdog, self._channel = gate, watchdog, watchdog.channel

    def compare_strictly(self, ledger: Ledger, number: int, event: Event) -> None:
        if ledger.is_compared and (group := self._watchdog.group_of(ledger)):
            group.strict.compare(number, event)

    def pair_strictly(self, ledger: Ledger, transfer: Issued) -> None:
        if group := self._watchdog.group_of(ledger):
            group.strict.pair(transfer)

    def check_new_call(self, ledger: Ledger, transfer: Issued | None, may_wait: bool) -> None:
        if group := self._watchdog.group_of(ledger):
            self._hold(ledger, lambda: self.gate.check_new_call(group, transfer, may_wait))

    def announce_wildcards(self, ledger: Ledger) -> None:
        if self._channel.spans_hosts and (group := self._watchdog.group_of(ledger)):
            self.gate.announce(group)

    def check_barrier(self, ledger: Ledger, is_new: bool) -> None:
        groups = self._watchdog.live_groups()
        for group in groups:
            if group.ledger.transfers:
                group.ledger.pair_wildcards()
        if own := self._watchdog.group_of(ledger):
            self._hold(ledger, lambda: self.gate.check_barrier(own, groups, is_new))

    def is_ahead_of_a_peer(self, barrier: Ledger, may_wait: bool) -> bool:
        ledgers = [group.ledger for group in self._watchdog.live_groups()]
        return leads.is_ahead_of_a_peer(barrier, ledgers, self._channel.board, may_wait)

    def check_last_calls(self, ledgers: Sequence[Ledger]) -> None:
        """What it finds is left for `raise_untold`."""
        watchdog = self._watchdog
        groups = [group for group in watchdog.live_groups() if group.ledger in ledgers]
        for ledger in ledgers:
            for conflict in ledger.conflicts_of_wildcards():
                watchdog.dispute(ledger, conflict, is_asking=False)
        if finding := self._finding_of(lambda: self.gate.check_last_calls(groups)):
            watchdog.dispute(*finding, is_asking=False)

    def wait_for_all_to_check(self) -> None:
        """A fault shows only between some ranks. They get a moment to find it before this goes."""
        if not (self._channel.spans_hosts and self._watchdog.last):
            return
        store, size = self._channel.store, self._channel.size
        deadline = time.monotonic() + self._watchdog.pace.answer_seconds
        pause = max(0.001, shortest_pause(size))
        checked = store.request("add", f"{store.prefix}checked", 1)
        while checked and checked < size and not untold:
            if time.monotonic() + pause > deadline:
                return
            time.sleep(pause)
            pause, checked = 1.5 * pause, store.request("add", f"{store.prefix}checked", 0)

    def _hold(self, calling: Ledger, check: Callable[[], Finding | None]) -> None:
        try:
            finding = self._finding_of(check)
        except BaseException as error:
            raise Postponed(error) from None
        if finding:
            ledger, conflict = finding
            is_latest = ledger is calling and (conflict.transfer or conflict.number == ledger.count)
            self._watchdog.dispute(ledger, conflict._replace(is_held_back=bool(is_latest)))
            ledger.raise_error()

    def _finding_of(self, check: Callable[[], Finding | None]) -> Finding | None:
        """Only a signal handler's error gets through."""
        try:
            return check()
        except Exception as error:
            if is_interruption(error):
                raise
            self._watchdog.warn_of_junk(error)
            return None
