"""What this rank does about the reports that reach it."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from safecoll._checks.detectors import lost
from safecoll._checks.detectors.evidence import EVERY_GROUP, TURN, Departure, Need, Wait
from safecoll._checks.detectors.report import Report
from safecoll._checks.monitor import delivery
from safecoll._checks.monitor.policy import Stop
from safecoll._checks.record import snapshot
from safecoll._checks.record.alarm import Alarm
from safecoll._checks.record.board import Board
from safecoll._checks.record.events import Ranges, includes
from safecoll._checks.record.ledger import Ledger
from safecoll._errors import raise_report

# Gloo raises by itself when a peer's connection closes, and the caller then gets the report.
_RAISING_SECONDS = 0.5


class Held(NamedTuple):
    report: Report
    told: threading.Event
    since: float

    def raise_error(self) -> None:
        self.told.set()
        raise_report(self.report.error())


class Verdicts:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        # That of a wait for other ranks' turn, and of an optimizer's step.
        self.outside_groups = Alarm(bool, None)
        self.stops: list[Stop] = []
        self.concluded_at: float | None = None
        self.latest: Held | None = None
        # By key: what ended the comparing of a group, which this rank may not have used yet.
        self._final: dict[str, Held] = {}
        self._losses: list[Held] = []

    def hold(self, report: Report, now: float) -> Held | None:
        """None if nothing in it is news."""
        held = Held(report, threading.Event(), now)
        if report.kind == "lost_rank":
            self._losses.append(held)
        elif self.has_heard_of(report):
            return None
        else:
            self._final = dict.fromkeys(report.keys, held) | self._final
        self.latest, self.concluded_at = held, time.monotonic()
        return held

    def has_heard_of(self, report: Report) -> bool:
        """Ranks that find one fault at the same moment may each get a report of it."""
        is_final = bool(report.keys) and report.kind != "lost_rank"
        return is_final and all(key in self._final for key in report.keys)

    def final_for(self, key: str) -> Held | None:
        return self._final.get(key) or self._final.get(EVERY_GROUP)

    def stop(
        self, held: Held, ledgers: Sequence[Ledger], askers: Collection[Ledger]
    ) -> Stop | None:
        """Give the error to those that the report names. The result is to be started."""
        keys = set(held.report.keys)
        named = [each for each in ledgers if keys & {each.key, EVERY_GROUP}]
        turn = [self.outside_groups] if keys & {TURN, EVERY_GROUP} else []
        return self.stop_only(held, [*named, *turn], askers)

    def stop_only(
        self, held: Held, alarms: Sequence[Alarm], askers: Collection[Alarm]
    ) -> Stop | None:
        if not (alarms := [alarm for alarm in alarms if not alarm.error]):
            return None
        for ledger in alarms:
            if isinstance(ledger, Ledger):
                ledger.is_compared = False
        is_asked = any(alarm in askers for alarm in alarms)
        took_part = self._took_part(held.report, alarms)
        self.stops.append(Stop(alarms, held.report, held.told, is_asked, took_part))
        return self.stops[-1]

    def _took_part(self, report: Report, alarms: Sequence[Alarm]) -> bool:
        if report.kind == "lost_rank":  # Gloo raises by itself wherever a lost rank is needed.
            return any(alarm.device for alarm in alarms)
        if report.kind != "mismatch":
            return EVERY_GROUP in report.keys or includes(report.ranks, self._rank)
        if any(includes(ranks, self._rank) for ranks, _ in report.calls):
            return True
        counts = [alarm.count for alarm in alarms if isinstance(alarm, Ledger)]
        return report.number is not None and len(counts) == 1 and counts[0] >= report.number

    def loss_of(self, ranks: Ranges, gone: Mapping[int, Departure]) -> Held | None:
        """The report of one of these ranks' end, or of the fault that ended one."""
        ended = [each for rank, each in list(gone.items()) if includes(ranks, rank)]
        for held in self._losses:
            is_direct = any(includes(ranks, each.rank) for each in held.report.gone)
            if is_direct or any(each.after and each.after[0] == held.report.id for each in ended):
                return held
        return None

    def follow_losses(
        self,
        now: float,
        waits: Collection[Wait],
        gone: Mapping[int, Departure],
        ledgers: Mapping[str, Ledger],
        askers: Collection[Ledger],
    ) -> bool:
        """Stop what needs a lost rank, and no more. Returns whether a loss is still unreported."""
        is_unreported = False
        for wait, need in [(each, need) for each in waits for need in each.needs]:
            alarm = self.outside_groups if need.key == TURN else ledgers.get(need.key)
            ranks = [(rank, rank) for rank in lost.lost_to(wait, need, gone)]
            held = self.loss_of(ranks, gone) or self._broken_by(wait, need)
            if not alarm or alarm.error or not (ranks or held):
                continue
            is_unreported |= held is None
            # An abort closes all of a Gloo group's connections, which the others may still use.
            if held and (
                need.is_on_device or need.key == TURN or _is_stuck(wait, now - held.since)
            ):
                if stop := self.stop_only(held, [alarm], askers):
                    stop.start()
            elif held and now - held.since >= _RAISING_SECONDS and not alarm.is_attended:
                self.tell(held)
        return is_unreported

    def tell(self, held: Held) -> None:
        if not held.told.is_set():
            delivery.announce(held.report)

    def _broken_by(self, wait: Wait, need: Need) -> Held | None:
        """A rank may have been lost in the middle of a call that it had made."""
        is_waiting = need.is_collective and (wait.kind != "ahead" or need.is_on_device)
        return next((h for h in self._losses if is_waiting and need.key in h.report.keys), None)


def _is_stuck(wait: Wait, seconds: float) -> bool:
    return wait.kind != "ahead" and min(wait.seconds, seconds) >= _RAISING_SECONDS


def end_frozen_ranks(report: Report, board: Board) -> None:
    """Under `fail_after`, a rank that is stopped or holds the GIL cannot end itself."""
    for rank in report.frozen:
        if (file := board.peers.get(rank)) and file.state == "alive":
            note = snapshot.note_of(file)
            with contextlib.suppress(OSError):
                if snapshot.is_running(note):
                    os.kill(note.pid, signal.SIGKILL)
