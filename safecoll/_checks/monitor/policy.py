"""What is done about a report: a warning is logged, and a fault stops its group."""

from __future__ import annotations

import os
import sys
import threading
from typing import NoReturn

from safecoll._checks.detectors.report import FAULTS, Report
from safecoll._checks.record.alarm import Alarm
from safecoll._errors import log
from safecoll._torch import nccl

GRACE_SECONDS = 5.0


def announce(report: Report) -> None:
    if report.kind in FAULTS:
        log.error("%s: %s", FAULTS[report.kind], report.text)
    else:
        log.warning("safecoll: %s", report.text)


class Stop:
    """Frees a rank from a group that cannot go on. Its alarm has the error already.

    Aborting Gloo makes every wait raise. Aborting NCCL ends its kernels as if they had succeeded,
    so that waits until the caller is sure to get the error first. A caller that does not come for
    it in time may be blocked on the device, and then the process ends.
    """

    def __init__(self, alarm: Alarm, report: Report, is_awaited: bool) -> None:
        """`is_awaited` says that a caller is about to raise the error, so it need not be logged."""
        self._alarm, self._report = alarm, report
        self._may_end = bool(alarm.device) and nccl.may_end_the_process()
        self._is_aborting = not alarm.device or is_awaited
        # An abort can block, so it has a thread of its own.
        self._aborter = threading.Thread(target=self._abort, name="safecoll-abort", daemon=True)
        self._is_logged = not is_awaited

    def start(self) -> None:
        self._aborter.start()
        threading.Thread(target=self._see_that_it_is_told, daemon=True).start()
        if self._is_logged:
            announce(self._report)

    def settle(self, *, is_exiting: bool) -> None:
        """The checks are ending, so the caller will not be told later."""
        is_told = self._alarm.was_raised.is_set()
        if self._may_end and not is_told:
            self._end()
        if (is_told or self._is_aborting) and self._aborter.is_alive():
            self._aborter.join(GRACE_SECONDS)
            if self._aborter.is_alive() and self._may_end and is_exiting:
                self._end()  # Torch's own clean-up would wait for the abort.

    def _abort(self) -> None:
        if not self._is_aborting:
            self._alarm.was_raised.wait()
        self._alarm.abort()

    def _see_that_it_is_told(self) -> None:
        if not (self._alarm.was_raised.wait(1) or self._is_logged):
            announce(self._report)
        if not self._alarm.was_raised.wait(GRACE_SECONDS - 1) and self._may_end:
            self._end()

    def _end(self) -> NoReturn:
        try:
            # Not through logging, which may be silenced, or held by the blocked thread.
            text = f"safecoll: ending this process with status 1, because {self._alarm.error}\n"
            os.write(2, text.encode(errors="replace"))
            (flusher := threading.Thread(target=sys.stdout.flush, daemon=True)).start()
            flusher.join(1)
        finally:
            os._exit(1)
