"""The timeout of direct calls, which torch's watchdog does not see.

The caller queues a mark behind each call. One thread reads the marks and asks NCCL for errors. It
makes no CUDA call, so it cannot spoil a graph's capture.
"""

import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from safecoll._core.observer import observer_of
from safecoll._core.settings import settings
from safecoll._faults import delivery, exiting, stop
from safecoll._faults.alarm import Alarm
from safecoll._faults.logs import Warnings
from safecoll._faults.report import Report
from safecoll._faults.threads import OwnThread
from safecoll._nccl import libnccl, marks, overdue
from safecoll._nccl.kill_timer import KillTimer
from safecoll._nccl.overdue import Account, Explainer
from safecoll._nccl.standby import MAX_STREAMS, Slot
from safecoll._torch import devices, direct, groups, nccl
from safecoll._torch.changes import Changes

TICK_SECONDS = 0.2
# After a longer gap between two looks the process may have been suspended, and its peers with it.
# A call then gets that long again to finish.
_LONGEST_GAP_SECONDS = 2.0
_LEAVING_SECONDS = 1.0


class UnfinishedCall(NamedTuple):
    """A direct call whose mark has not landed."""

    # The number of its mark.
    number: int
    kind: str
    call_id: Any


class _Promise(NamedTuple):
    """The calls up to a number have at least this timeout."""

    up_to: int
    seconds: float


class Track:
    """One group's direct calls on one stream. Marks on two streams may land in either order.

    A caller adds the entry `(track, operation, call_id)` to the log, and sets `latest`. The rest is
    guarded by the `Deadline`.
    """

    def __init__(self, communicator: int, log: marks.MarkLog, slot: Slot) -> None:
        self.communicator = communicator
        self.log = log
        self.slot = slot
        self.latest = slot.issued = log.landed()
        slot.place = log.place
        # The number of the oldest unfinished call, and when it was first seen to be that.
        self.waiting = 0
        self.waiting_since = 0.0
        self.promises: list[_Promise] = []
        # The call that has been given more time after a gap, and until when.
        self.spared = 0
        self.spared_until = 0.0

    def oldest(self) -> UnfinishedCall | None:
        return next(self.calls_between(self.log.landed(), self.latest), None)

    def calls_between(self, after: int, last: int) -> Iterator[UnfinishedCall]:
        for number in range(after + 1, min(last, after + marks.REMEMBERED) + 1):
            owner, *call = self.log.entry_at(number)
            if owner is self:
                operation, call_id = call
                yield UnfinishedCall(number, operation.kind, call_id)


class _Failure(NamedTuple):
    """A failed call's report, and when that ends the process if the call stays unfinished."""

    report: Report
    ends_at: float


class Deadline:
    """The timeout of one group's direct calls. It also keeps them out of a dying communicator.

    Its lock guards it, but for the three flags that a caller reads.
    """

    def __init__(self, group: Any) -> None:
        self._group = weakref.ref(group)
        self._title = groups.group_title(group)
        self._backend = groups.backend_of(group, "cuda")
        self._members = list(groups.group_ranks(group) or range(group.size()))
        self._index = group.rank()
        self._timeout = groups.group_timeout(group, "cuda").total_seconds()
        self._extension = direct.early_extensions.pop(group, 0.0)
        self._seconds_after_an_error = direct.seconds_left_after_an_error(
            groups.backend_name(group, "cuda")
        )
        self._extended_at: dict[Track, int] = {}
        self._lock = threading.RLock()
        self._looked_at = time.monotonic()
        self._failure: _Failure | None = None
        self.tracks: dict[tuple[int, int], Track] = {}
        self.alarm = Alarm(groups.aborter(group, "cuda"), devices.accelerator("cuda"))
        # A caller sets `is_entered` and then reads `is_closed`; `close` does the reverse.
        self.is_entered = self.is_closed = self.is_armed = False
        self._kill_timer: KillTimer | None = None
        weakref.finalize(group, self.close).atexit = False
        _watch(self)

    @property
    def timeout(self) -> float:
        return self._timeout + self._extension

    def add_track(self, communicator: int, stream: int, device: int) -> bool:
        """Watch a stream, or return False until the self-check has passed. Not during a capture.

        Raises OSError, saying why, if the stream cannot be watched.
        """
        with self._lock:
            if len(self.tracks) >= MAX_STREAMS:
                raise OSError(f"the group is used on more than {MAX_STREAMS} streams")
            log = marks.log_of(device, stream)
            if log is None:
                return False
            self._kill_timer = self._kill_timer or KillTimer(
                log.page,
                f"safecoll: ending this process, because a direct NCCL call on {self._title} is "
                "unfinished after the group's timeout, and Python is blocked: a thread holds the "
                "GIL, or the process is exiting. It may be waiting for a peer.",
                nccl.may_end_the_process(),
            )
            page = self._kill_timer.page
            track = Track(communicator, log, page.slots[len(self.tracks)])
            self.tracks.setdefault((communicator, stream), track)
            page.streams = len(self.tracks)
            return True

    def arm(self) -> None:
        """The caller must, because the GIL may never reach the thread again."""
        with self._lock:
            promised = [s for track in list(self.tracks.values()) for _, s in track.promises]
            if self._kill_timer:
                self._kill_timer.start(max([self.timeout, *promised]))
            self.is_armed = True

    def serves(self, owner: object) -> bool:
        return owner is self._backend or owner is self._group()

    def close(self) -> None:
        """The communicator is about to be aborted or destroyed. Its marks are still read."""
        with self._lock:
            self.is_closed = True
            self._backend = None
        until = time.monotonic() + _LEAVING_SECONDS  # A call may be blocked until the abort.
        while self.is_entered and time.monotonic() < until:
            time.sleep(0.001)

    def change_timeout(self, seconds: float, is_extension: bool) -> None:
        """Set or extend the timeout. An extension lasts until a later call has finished."""
        with self._lock:
            tracks = list(self.tracks.values())
            for track in tracks:
                if track.oldest():
                    track.promises.append(_Promise(track.latest, self.timeout))
            if is_extension:
                self._extension += seconds
                self._extended_at = {track: track.log.count for track in tracks}
            else:
                self._timeout = seconds
            if self.is_armed:
                self.arm()

    def step(self, now: float) -> bool:
        """Whether there may be more to watch."""
        with self._lock:
            if self.is_armed:
                self.is_armed = False  # First, so that a call which is missed below arms it again.
                try:
                    self._look(now)
                finally:
                    if any(track.oldest() for track in list(self.tracks.values())):
                        self.arm()
                    elif self._kill_timer:
                        self._kill_timer.cancel()
            self._looked_at = now
            if not self.is_closed or self.is_armed or self.is_entered:
                return True
            if self._kill_timer:
                self._kill_timer.discard()
            self._kill_timer = None
            self.tracks.clear()
            return False

    def _look(self, now: float) -> None:
        oldest = {track: track.oldest() for track in list(self.tracks.values())}
        landed = {track: track.log.landed() for track in oldest}
        if self._extension and any(map(self._has_ended_the_extension, oldest)):
            self.change_timeout(-self._extension, is_extension=True)
        was_suspended = now - self._looked_at > _LONGEST_GAP_SECONDS
        for track, call in oldest.items():
            track.promises = [each for each in track.promises if each.up_to > landed[track]]
            if call is None:
                track.slot.since = 0
                continue
            if track.waiting != call.number:
                track.waiting = call.number
                track.waiting_since = now
                track.slot.seen = landed[track]
                track.slot.since = now
            elif was_suspended and track.spared != call.number:
                track.spared = call.number
                track.spared_until = now + _LONGEST_GAP_SECONDS
            if now < track.spared_until:
                continue
            if self._failure:
                self._end_if_overdue(self._failure, now)
            else:
                self._judge(track, call, now)

    def _has_ended_the_extension(self, track: Track) -> bool:
        """Whether a call that was made since the timeout was extended has finished."""
        extended_at = self._extended_at.get(track, 0)
        finished = min(track.log.landed(), track.latest)
        return any(track.calls_between(max(extended_at, finished - marks.REMEMBERED), finished))

    def _end_if_overdue(self, failure: _Failure, now: float) -> None:
        is_told = self.alarm.was_raised.is_set() or self.alarm.was_aborted
        if now >= failure.ends_at and not is_told and nccl.may_end_the_process():
            stop.end_process(failure.report)

    def _judge(self, track: Track, call: UnfinishedCall, now: float) -> None:
        timeout = max([self.timeout, *(promise.seconds for promise in track.promises)])
        due_at = track.waiting_since + timeout
        error = self._error(track.communicator)
        if not (error or now >= due_at) or track.oldest() != call or self.alarm.was_aborted:
            return
        group = self._group()
        observer = None if group is None else observer_of(group, "cuda")
        account = Account(call.kind)
        if isinstance(observer, Explainer):
            if error and observer.is_explaining_a_failure():
                return
            account = observer.account_of(call.kind, call.call_id)
        if observer:
            self.alarm = observer.alarm
        rank = self._members[self._index]
        report = overdue.report(self._title, self._members, rank, account, error or timeout)
        ends_at = max(due_at, now) + stop.GRACE_SECONDS
        if error:
            ends_at = min(ends_at, now + self._seconds_after_an_error)
        self._failure = _Failure(self._fail(report), ends_at)

    def _error(self, communicator: int) -> str | None:
        if self.is_closed:
            return None
        if direct.has_failed(self._backend):
            return "torch has found an NCCL error or a timeout in its group"
        return libnccl.load().async_error(communicator)

    def _fail(self, report: Report) -> Report:
        """Stop the group, and return the report that does so, which may be an earlier one."""
        error = self.alarm.error
        if error:
            report = report._replace(text=str(error))
        else:
            delivery.hand_over(report)
            stop.Stop([self.alarm], report, self.alarm.was_raised).start()
        self.is_closed = True
        return report


_deadlines: list[Deadline] = []
_by_group: weakref.WeakKeyDictionary[Any, Deadline] = weakref.WeakKeyDictionary()
_lock = threading.RLock()
_warnings = Warnings()
_changes = Changes()


def deadline_of(group: Any) -> Deadline:
    """Return the group's deadline, or raise OSError, saying why it can have none."""
    with _lock:
        if group not in _by_group:
            _by_group[group] = Deadline(group)
        return _by_group[group]


def unfinished_on(group: Any) -> set[tuple[int, int]]:
    """Something that tells apart the oldest unfinished direct call of each of its streams."""
    deadline = _by_group.get(group)
    tracks = list(deadline.tracks.values()) if deadline else []
    oldest = {track: track.oldest() for track in tracks}
    return {(id(track), call.number) for track, call in oldest.items() if call}


def _watch(deadline: Deadline) -> None:
    with _lock:
        if not _deadlines:
            try:
                OwnThread("deadline", _run).start()
            except RuntimeError as error:  # Python is shutting down.
                raise OSError(str(error)) from None
            _listen()
        _deadlines.append(deadline)


def _run() -> None:
    while True:
        time.sleep(TICK_SECONDS)
        with _lock:
            _step()
            if not _deadlines:
                _changes.undo()
                return


def _step() -> None:
    if settings.nccl == "torch":
        for group, deadline in list(_by_group.items()):
            if not (deadline.is_armed or deadline.is_entered):
                _by_group.pop(group).close()
    for deadline in list(_deadlines):
        try:
            if not deadline.step(time.monotonic()):
                _deadlines.remove(deadline)
        except Exception as error:
            _warnings.once(
                "deadline", "the timeout of a direct NCCL call could not be checked.", repr(error)
            )


def _listen() -> None:
    def ending(call: Callable[[], Any], owner: object, *_: object) -> Any:
        for deadline in list(_deadlines):
            if deadline.serves(owner):
                deadline.close()
        return call()

    def aborting(owner: object) -> None:
        for deadline in list(_deadlines):
            if deadline.serves(owner) and not stop.is_aborting():
                deadline.alarm.note_abort()

    def timing(
        is_extension: bool, call: Callable[[], Any], owner: object, timeout: Any, *_: object
    ) -> Any:
        returned = call()
        for deadline in list(_deadlines):
            if deadline.serves(owner):
                deadline.change_timeout(direct.seconds_in(timeout), is_extension)
        return returned

    new_timeout = functools.partial(timing, False)
    direct.follow_lives(_changes, ending, new_timeout, functools.partial(timing, True))
    nccl.follow_aborts(_changes, aborting)
    exiting.before_shutdown(_step)  # The thread cannot cancel the timers after that.


def _leave_to_the_parent() -> None:
    global _lock
    _lock = threading.RLock()
    for deadline in _deadlines:
        deadline._lock = threading.RLock()
        deadline.is_entered = False
    _deadlines.clear()


os.register_at_fork(after_in_child=_leave_to_the_parent)
