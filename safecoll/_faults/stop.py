"""How a fault stops a rank."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Sequence
from typing import NoReturn

from safecoll._faults import delivery, exiting, threads
from safecoll._faults.alarm import Alarm, settlers, unraised
from safecoll._faults.errors import logged_faults
from safecoll._faults.report import EVERY_GROUP, Report
from safecoll._torch import nccl

GRACE_SECONDS = 5.0
_TICK_SECONDS = 0.2
_ABORTER = "safecoll-abort"


class Stop:
    """Frees a rank from groups that cannot go on. It sets their errors; `start` does the rest.

    Aborting Gloo makes every wait raise. Aborting NCCL ends its kernels as if they had succeeded,
    so that waits until the caller is sure to get the error first. Ending the process takes away the
    program's `except` and its last checkpoint, so that is the last resort.
    """

    def __init__(
        self, alarms: Sequence[Alarm], report: Report, told: threading.Event, took_part: bool = True
    ) -> None:
        """`told` is set once the report is raised."""
        self._report = report
        self._told = told
        error = report.error()
        for alarm in alarms:
            alarm.was_raised = told
            alarm.error = error
        if any(alarm.was_aborted for alarm in alarms):
            told.set()
        # Read after the errors are set: a caller looks for one after it has cleared the flag.
        self._is_awaited = any(alarm.is_awaited for alarm in alarms)
        self._is_on_device = any(alarm.device for alarm in alarms)
        self._took_part = took_part
        self._has_a_wildcard = any(alarm.outlasts_an_abort() for alarm in alarms)
        if took_part:
            unraised.append(alarms[0])
            settlers.append(self.settle)
            exiting.at_the_end(self._fail_if_unraised)
        # An abort can block, so each has a thread of its own.
        self._aborters = [
            threading.Thread(target=self._abort, args=[alarm], name=_ABORTER, daemon=True)
            for alarm in alarms
        ]

    def start(self) -> None:
        with contextlib.suppress(RuntimeError):  # Python is shutting down, and the exit sees to it.
            for aborter in self._aborters:
                aborter.start()
            threading.Thread(target=self._follow_up, name="safecoll-stop", daemon=True).start()
        if not (self._is_awaited or self._told.is_set()):
            delivery.announce(self._report)

    def settle(self, *, is_exiting: bool = False) -> None:
        """Let the aborts end before torch takes the groups apart."""
        if self._told.is_set() or self._is_awaited or not self._is_on_device:
            for aborter in filter(threading.Thread.is_alive, self._aborters):
                aborter.join(GRACE_SECONDS)
                if aborter.is_alive() and is_exiting and self._may_end():
                    end_process(self._report)  # Torch's own clean-up would wait for the abort.

    def _abort(self, alarm: Alarm) -> None:
        if alarm.device and not self._is_awaited:
            self._told.wait()
        if not alarm.was_aborted:
            alarm.abort()

    def _follow_up(self) -> None:
        """Log the report if nobody raises it, and end the process if nothing else can help."""
        start = since = time.monotonic()
        if self._told.wait(1):
            return
        delivery.run_aside(delivery.announce, self._report)  # A log handler may be stuck.
        if not (self._is_on_device or self._has_a_wildcard or EVERY_GROUP in self._report.keys):
            return
        places = threads.places_of_callers()
        while not self._told.wait(_TICK_SECONDS):
            now = time.monotonic()
            current = threads.places_of_callers()
            places &= current
            if not places:
                places = current
                since = now
            if now - start >= GRACE_SECONDS and self._must_end(now - since >= GRACE_SECONDS):
                end_process(self._report)

    def _may_end(self) -> bool:
        return self._is_on_device and nccl.may_end_the_process()

    def _must_end(self, is_blocked: bool) -> bool:
        report = self._report
        if report.kind == "stall":  # The user asked for it with `fail_after`.
            return True
        if EVERY_GROUP in report.keys and threads.is_making_a_group():  # Nothing frees it.
            return True
        if self._has_a_wildcard and self._took_part:
            # Nothing frees it either, and Gloo would have aborted the process.
            return is_blocked and report.kind == "mismatch" and report.is_held_back
        if not (self._took_part and self._may_end()):
            return False
        has_wrong_data = report.kind == "mismatch" and not report.is_held_back
        return has_wrong_data or (is_blocked and report.kind in ("mismatch", "deadlock"))

    def _fail_if_unraised(self) -> None:
        """The process is ending, so it will make no call in which to get the error."""
        if self._told.is_set():
            self.settle(is_exiting=True)
        elif self._is_on_device or not exiting.is_failing():
            delivery.announce(self._report)
            end_process(self._report)


def is_aborting() -> bool:
    """Whether an abort on this thread is a `Stop`'s, and not the program's."""
    return threading.current_thread().name == _ABORTER


def end_process(report: Report) -> NoReturn:
    try:
        # Not through logging, which may be silenced, or held by the blocked thread.
        if report.text in logged_faults:
            reason = "of the report above."
        else:
            reason = report.text
        message = f"safecoll: ending this process with status 1, because {reason}\n"
        os.write(2, message.encode(errors="replace"))
        delivery.run_aside(sys.stdout.flush)
        delivery.finish()
    finally:
        os._exit(1)
