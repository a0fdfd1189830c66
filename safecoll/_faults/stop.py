"""How a fault stops a rank."""

import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Sequence
from typing import NoReturn

from safecoll._faults import delivery, exiting, stacks
from safecoll._faults.alarm import Alarm, settlers, unraised
from safecoll._faults.errors import LostRankError, MismatchError, StallError, logged_faults
from safecoll._faults.report import EVERY_GROUP, Report
from safecoll._faults.threads import OwnThread
from safecoll._torch import failures, frames, nccl

GRACE_SECONDS = 5.0
_TICK_SECONDS = 0.2


class _Aborter(OwnThread):
    """The thread of one abort, which can block."""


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
        self._aborters = [_Aborter("abort", self._abort, alarm) for alarm in alarms]

    def start(self) -> None:
        with contextlib.suppress(RuntimeError):  # Python is shutting down, and the exit sees to it.
            for aborter in self._aborters:
                aborter.start()
            OwnThread("stop", self._follow_up).start()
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
        start = time.monotonic()
        if self._told.wait(1):
            return
        delivery.run_aside(delivery.announce, self._report)  # A log handler may be stuck.
        if not (self._is_on_device or self._has_a_wildcard or EVERY_GROUP in self._report.keys):
            return
        while not self._told.wait(_TICK_SECONDS):
            if time.monotonic() - start >= self._grace_seconds():
                end_process(self._report)

    def _may_end(self) -> bool:
        return self._is_on_device and nccl.may_end_the_process()

    def _grace_seconds(self) -> float:
        """How long the rank has to get the error, before it is ended."""
        report = self._report
        if report.kind == "stall":  # The user asked for it with `fail_after`.
            return GRACE_SECONDS
        if EVERY_GROUP in report.keys and is_making_a_group():  # Nothing frees it.
            return GRACE_SECONDS
        if not self._took_part or report.kind not in ("mismatch", "deadlock"):
            return math.inf
        # A rank that has no wrong result may be saving its work, and so gets longer.
        if self._has_a_wildcard:  # No abort frees it, and Gloo would have ended the process.
            return 2 * GRACE_SECONDS if report.is_held_back else math.inf
        if not self._may_end():
            return math.inf
        has_wrong_data = report.kind == "mismatch" and not report.is_held_back
        return GRACE_SECONDS if has_wrong_data else 2 * GRACE_SECONDS

    def _fail_if_unraised(self) -> None:
        """The process is ending, so it will make no call in which to get the error."""
        if self._told.is_set():
            self.settle(is_exiting=True)
        elif self._is_on_device or not exiting.is_failing():
            delivery.announce(self._report)
            end_process(self._report)


def is_aborting() -> bool:
    """Whether an abort on this thread is a `Stop`'s, and not the program's."""
    return isinstance(threading.current_thread(), _Aborter)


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


def is_making_a_group() -> bool:
    return any(frames.is_making_a_group(code) for code, _ in stacks.of_thread(None))


def is_due_to_a_peer(error: BaseException) -> bool:
    is_reported = isinstance(error, (LostRankError, MismatchError, StallError))
    return is_reported or failures.is_connection_loss(error)
