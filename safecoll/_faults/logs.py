"""Log lines and warnings."""

import contextlib
import logging
import sys
import traceback
import warnings
from collections.abc import Iterator
from types import FrameType

from safecoll._torch.owners import LIBRARY_FOLDERS

log = logging.getLogger("safecoll")
INTERNAL_ERROR = "there is a bug in safecoll's"


def user_line() -> str:
    frame, _ = _user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"


def user_place() -> tuple[str, int]:
    """The file and line number of the innermost caller outside safecoll and torch."""
    frame, _ = _user_frame()
    return frame.f_code.co_filename, frame.f_lineno


def warn_user(message: str) -> None:
    warnings.warn(message, stacklevel=_user_frame()[1])


def _user_frame() -> tuple[FrameType, int]:
    """The innermost frame outside safecoll and torch, and its distance from our caller."""
    frame = sys._getframe(1)
    depth = 1
    while frame.f_back and frame.f_code.co_filename.startswith(LIBRARY_FOLDERS):
        frame = frame.f_back
        depth = depth + 1
    return frame, depth


def say(
    text: str,
    level: int = logging.WARNING,
    label: str = "safecoll",
    kind: str = "",
    report: object = None,
) -> bool:
    """Log it, or print it if the program's logging would drop it. Returns whether it is printed.

    Each `kind` of report has a logger of its own.
    """
    logger = _logger_of(kind)
    is_unwanted = is_silenced(kind, level)
    handlers = [handler for handler in _handlers(logger) if handler.level <= level]
    if is_unwanted or (logger.isEnabledFor(level) and handlers):
        logger.log(level, "%s: %s", label, text, extra={"report": report})
        streams = [getattr(handler, "stream", None) for handler in handlers]
        return not is_unwanted and (sys.stderr in streams or sys.stdout in streams)
    with contextlib.suppress(OSError, ValueError):
        sys.stderr.write(f"{label}: {text}\n")
    return True


def is_silenced(kind: str, level: int = logging.WARNING) -> bool:
    """Whether the user has asked for silence, by a level on one of safecoll's own loggers."""
    return (_logger_of(kind).level or log.level) > level


def _logger_of(kind: str) -> logging.Logger:
    return log.getChild(kind) if kind else log


def _handlers(first: logging.Logger) -> Iterator[logging.Handler]:
    logger: logging.Logger | None = first
    while logger:
        yield from (each for each in logger.handlers if type(each) is not logging.NullHandler)
        logger = logger.parent if logger.propagate else None
    if not first.hasHandlers() and logging.lastResort:
        yield logging.lastResort


class Warnings:
    """Logs one warning for each topic."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def once(self, topic: str, message: str, cause: object = "") -> None:
        if topic not in self._given:
            self._given.add(topic)
            reason = str(cause).partition("\n")[0][:200]
            say(message + (f" ({reason})" if reason else ""))

    def internal_error(self, part: str, error: BaseException) -> None:
        """Report a bug in one part of safecoll, which the job and the other parts outlive."""
        if part not in self._given:
            self._given.add(part)
            lines = "".join(traceback.format_exception(error)).rstrip()
            say(f"{INTERNAL_ERROR} {part}, which may miss faults. The job goes on.\n{lines}")
