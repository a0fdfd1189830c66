"""Gets a report to people: the log, `on_report` and `report_dir`. None of them can harm the job."""

import collections
import contextlib
import json
import logging
import os
import pkgutil
import secrets
import threading
import time
from collections.abc import Callable

from safecoll._faults.errors import logged_faults
from safecoll._faults.logs import Warnings, say
from safecoll._faults.report import Report
from safecoll._faults.saved import Callback, ReportDict, destinations
from safecoll._faults.threads import OwnThread

_SAVING_SECONDS = 0.5
_FINISHING_SECONDS = 2.0
_MAX_THREADS = 16

_announced: collections.deque[str] = collections.deque(maxlen=64)
_threads: list[threading.Thread] = []
_warnings = Warnings()


def announce(report: Report) -> None:
    """Log it, at most once."""
    if report.id not in _announced:
        _announced.append(report.id)
        level = logging.ERROR if report.is_fatal else logging.WARNING
        is_printed = say(report.text, level, report.label, report.kind, report.as_dict())
        if is_printed and report.is_fatal:
            logged_faults.add(report.text)


def hand_over(report: Report) -> None:
    """To the callback and the folder. It gives the file a moment, since the job may end at once."""
    if destinations.callback:
        run_aside(_call, destinations.callback, report.as_dict())
    if destinations.folder:
        saving = run_aside(_save, destinations.folder, report.as_dict())
        if saving:
            saving.join(_SAVING_SECONDS)


def finish() -> None:
    """The process may be about to end."""
    deadline = time.monotonic() + _FINISHING_SECONDS
    while _threads:
        _threads.pop().join(max(deadline - time.monotonic(), 0))


def run_aside(work: Callable[..., object], *args: object) -> threading.Thread | None:
    """Run it on a thread of its own, which `finish` waits for."""
    _threads[:] = [thread for thread in _threads if thread.is_alive()]
    if work is _call and len(_threads) >= _MAX_THREADS:
        _warnings.once("hung", "on_report does not return, so it misses reports.")
        return None
    thread = OwnThread("report", work, *args)
    try:
        thread.start()
    except RuntimeError:  # Python is shutting down, and a file is worth more than that wait.
        if work is not _call:
            work(*args)
        return None
    _threads.append(thread)
    return thread


def _call(callback: Callback | str, report: ReportDict) -> None:
    try:
        if isinstance(callback, str):
            function = pkgutil.resolve_name(callback)
        else:
            function = callback
        function(report)
    except BaseException as error:
        _warnings.once("on_report", "on_report failed, and the job goes on.", repr(error))


def _save(folder: str, report: ReportDict) -> None:
    """Every rank gives it the same name, so ranks that share the folder leave one file."""
    path = os.path.join(folder, f"{report['id']}-{report['kind']}.json")
    draft = os.path.join(folder, f".{secrets.token_hex(8)}.tmp")
    try:
        if not os.path.exists(path):
            os.makedirs(folder, exist_ok=True)
            with open(draft, "w", encoding="ascii") as file:
                json.dump(report, file, indent=1)
            os.replace(draft, path)
    except OSError as error:
        _warnings.once(f"report_dir {folder}", f"reports cannot be saved in {folder}.", error)
        with contextlib.suppress(OSError):
            os.unlink(draft)
