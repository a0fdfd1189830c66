"""Tells the kernel that a thread's next call on a group is safecoll's own."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from safecoll._checks.record.fingerprint import Fingerprint


@dataclass(slots=True)
class Announcement:
    """A call that safecoll is about to send through the dispatcher on this thread."""

    group: Any
    # What the kernel is to record, if the call gets that far. None if it has been recorded.
    fingerprint: Fingerprint | None
    # The call's work, once the kernel has sent it.
    sent: Iterable[Any] = ()


class _PendingAnnouncement(threading.local):
    """The calling thread's pending announcement."""

    announcement: Announcement | None = None


_thread = _PendingAnnouncement()


def around(
    group: Any, call: Fingerprint | None, works: list[Any], launch: Callable[[], object]
) -> None:
    """Run `launch` as an announced call. If an exception hides its work, add that to `works`.

    It is not a context manager, whose `__exit__` a signal could cut short.
    """
    own = Announcement(group, call)
    before = _thread.announcement
    count = len(works)
    try:
        _thread.announcement = own
        launch()
    finally:
        _thread.announcement = before
        if len(works) == count:
            works += own.sent


def take(group: Any) -> Announcement | None:
    """Return this thread's announcement for the group. A signal handler's call has none."""
    found = _thread.announcement
    if found is None or found.group is not group:
        return None
    _thread.announcement = None
    return found
