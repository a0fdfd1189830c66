"""How a fault stops a rank."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Sequence
from typing import NoReturn

from safecoll._checks.detectors.evidence import EVERY_GROUP
from safecoll._checks.detectors.report import Report
from safecoll._checks.monitor import delivery
from safecoll._checks.record import threads
from safecoll._checks.record.alarm import Alarm
from safecoll._errors import logged_faults
from safecoll._torch import nccl

GRACE_SECONDS = 5.0


class Stop:
    """Frees a rank from groups that cannot go on. It sets their errors; `start` does the rest.

    Aborting Gloo makes every wait raise. Aborting NCCL ends its kernels as if they had succeeded,
    so that waits until the caller is sure to get the error first. A caller that does not come for
    it in time may be blocked on the device, and then the process ends.
    """

    def __init__(
        self, alarms: Sequence[Alarm], report: Report, told: threading.Event, is_asked: bool = False
    ) -> None:
        """`told` is set once the report is raised. `is_asked` says that a caller awaits it."""
        self._report, self._told, error = report, told, report.error()
        for alarm in alarms:
            alarm.was_raised, alarm.error = told, error
        # Read after the errors are set: a caller looks for one after it has cleared the flag.
        self._is_awaited = is_asked or any(alarm.is_attended for alarm in alarms)
        self._is_on_device = any(alarm.device for alarm in alarms)
        # An abort can block, so each has a thread of its own.
        self._aborters = [
            threading.Thread(target=self._abort, args=[alarm], name="safecoll-abort", daemon=True)
            for alarm in alarms
        ]

    def start(self) -> None:
        for thread in (*self._aborters, threading.Thread(target=self._see_to_it, daemon=True)):
            thread.start()
        if not (self._is_awaited or self._told.is_set()):
            delivery.announce(self._report)

    def settle(self, *, is_exiting: bool) -> None:
        """The checks are ending, so the caller will not be told later."""
        is_told = self._told.is_set()
        if self._may_end() and not is_told:
            self._end()
        for aborter in self._aborters:
            if (is_told or self._is_awaited or not self._is_on_device) and aborter.is_alive():
                aborter.join(GRACE_SECONDS)
                if aborter.is_alive() and self._may_end() and is_exiting:
                    self._end()  # Torch's own clean-up would wait for the abort.

    def _may_end(self) -> bool:
        """The user asked for that with `fail_after`, and nothing frees a rank from `new_group`."""
        if self._report.kind == "stall":
            return True
        if EVERY_GROUP in self._report.keys and threads.is_making_a_group():
            return True
        return self._is_on_device and nccl.may_end_the_process()

    def _abort(self, alarm: Alarm) -> None:
        if alarm.device and not self._is_awaited:
            self._told.wait()
        alarm.abort()

    def _see_to_it(self) -> None:
        if not self._told.wait(1):  # On a thread of its own, since a log handler may be stuck.
            threading.Thread(target=delivery.announce, args=[self._report], daemon=True).start()
        if not self._told.wait(GRACE_SECONDS - 1) and self._may_end():
            self._end()

    def _end(self) -> NoReturn:
        try:
            # Not through logging, which may be silenced, or held by the blocked thread.
            text = self._report.text
            reason = "of the report above." if text in logged_faults else text
            os.write(
                2,
                f"safecoll: ending this process with status 1, because {reason}\n".encode(
                    errors="replace"
                ),
            )
            (flusher := threading.Thread(target=sys.stdout.flush, daemon=True)).start()
            flusher.join(1)
            delivery.finish()
        finally:
            os._exit(1)
