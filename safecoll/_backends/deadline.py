"""The timeout of direct calls, which torch's watchdog does not see.

The caller queues a mark behind each call. One thread reads the marks and asks NCCL for errors. It
makes no CUDA call, so it cannot spoil a graph's capture.
"""

from __future__ import annotations

import functools
import os
import threading
import time
import weakref
from collections.abc import Callable
from ctypes import c_uint32
from typing import Any

from safecoll import _exit
from safecoll._backends import libnccl
from safecoll._backends.kill_timer import KillTimer
from safecoll._backends.standby import MAX_STREAMS, Slot
from safecoll._checks.detectors import overdue
from safecoll._checks.detectors.evidence import Witness
from safecoll._checks.detectors.report import Report, as_users_see_it
from safecoll._checks.monitor import delivery, policy, session
from safecoll._checks.record import marks
from safecoll._checks.record.alarm import Alarm
from safecoll._checks.record.ledger import Ledger
from safecoll._errors import Warnings
from safecoll._torch import devices, groups, nccl
from safecoll._torch.operations import BARRIER

TICK_SECONDS = 0.2
RING = 4096
# After a longer gap between two looks the process may have been suspended, and its peers with it.
# A call then gets that long again to finish.
_LONGEST_GAP_SECONDS = 2.0
_LEAVING_SECONDS = 1.0
# The checks get this long to find which rank an NCCL error is due to.
_ASKING_SECONDS = 6.0


class Track:
    """The direct calls on one stream. Marks on two streams may land in either order."""

    def __init__(self, communicator: int, stream: int, slot: Slot) -> None:
        self.communicator, self.slot = communicator, slot
        self.word = c_uint32.from_buffer(slot)
        self.write_mark, self.count = marks.writer(stream, self.word), 0
        # A ring of each call's operation and its ledger's number. A GPU queues fewer than fit.
        self.calls = [(BARRIER, 0)] * RING
        # When the oldest unfinished one was first seen to be that, and its number.
        self.waiting: tuple[float, int] = 0.0, 0
        # Calls up to the number were promised at least these seconds.
        self.promises: list[tuple[int, float]] = []
        # The call that has been given more time after a gap, and until when.
        self.reprieve: tuple[int, float] = 0, 0.0

    def oldest(self) -> tuple[int, str, int] | None:
        """The first unfinished call, with its number here."""
        landed = marks.landed(self.word, count := self.count)
        operation, number = self.calls[(landed + 1) % RING]
        return (landed + 1, operation.kind, number) if landed < count else None


class Deadline:
    """That of one group. It also keeps calls and polls out of a communicator that is ending."""

    def __init__(self, group: Any) -> None:
        self._group, self._title = weakref.ref(group), groups.group_title(group)
        self._backend = groups.backend_of(group, "cuda")
        self._members = list(groups.group_ranks(group) or range(group.size()))
        self._index = group.rank()
        self._timeout = groups.group_timeout(group, "cuda").total_seconds()
        self._extension = nccl.early_extensions.pop(group, 0.0)
        self._seconds_after_an_error = nccl.seconds_left_after_an_error(
            groups.backend_name(group, "cuda")
        )
        self._extended_at: dict[Track, int] = {}
        self._lock, self._looked_at = threading.RLock(), time.monotonic()
        # Once a call has failed: the report, and when it ends the process if it stays unfinished.
        self._failure: tuple[Report, float] | None = None
        self._asked_at: float | None = None
        self.tracks: dict[tuple[int, int], Track] = {}
        self.alarm = Alarm(self._abort, devices.accelerator("cuda"))
        # A caller sets `is_entered` and then reads `is_closed`; `close` does the reverse.
        self.is_entered = self.is_closed = self.is_lit = False
        self._kill_timer: KillTimer | None = None
        weakref.finalize(group, self.close).atexit = False
        _watch(self)

    @property
    def timeout(self) -> float:
        return self._timeout + self._extension

    def add_track(self, communicator: int, stream: int) -> None:
        """Raises OSError, saying why, if it cannot be watched. Not during a graph's capture."""
        with self._lock:
            if len(self.tracks) >= MAX_STREAMS:
                raise OSError(f"the group is used on more than {MAX_STREAMS} streams")
            self._kill_timer = self._kill_timer or KillTimer(
                f"safecoll: ending this process, because a direct NCCL call on {self._title} is "
                "unfinished after the group's timeout, and Python is blocked: a thread holds the "
                "GIL, or the process is exiting. It may be waiting for a peer.",
                nccl.may_end_the_process(),
            )
            slot = self._kill_timer.page.slots[len(self.tracks)]
            self.tracks.setdefault((communicator, stream), Track(communicator, stream, slot))

    def light(self) -> None:
        """The caller must, because the GIL may never reach the thread again."""
        with self._lock:
            promised = [s for track in list(self.tracks.values()) for _, s in track.promises]
            if self._kill_timer:
                self._kill_timer.start(max([self.timeout, *promised]))
            self.is_lit = True

    def serves(self, owner: object) -> bool:
        return owner is self._backend or owner is self._group()

    def unfinished(self) -> set[int]:
        """The ledger's numbers of the oldest ones."""
        return {call[2] for track in list(self.tracks.values()) if (call := track.oldest())}

    def close(self) -> None:
        """The communicator is about to be aborted or destroyed. Its marks are still read."""
        with self._lock:
            self.is_closed, self._backend = True, None
        until = time.monotonic() + _LEAVING_SECONDS  # A call may be blocked until the abort.
        while self.is_entered and time.monotonic() < until:
            time.sleep(0.001)

    def change_timeout(self, seconds: float, is_extension: bool) -> None:
        """As in torch, an extension lasts until a later call has finished."""
        with self._lock:
            tracks = list(self.tracks.values())
            for track in tracks:
                track.promises += [(track.count, self.timeout)] if track.oldest() else []
            if is_extension:
                self._extension += seconds
                self._extended_at = {track: track.count for track in tracks}
            else:
                self._timeout = seconds
            if self.is_lit:
                self.light()

    def step(self, now: float) -> bool:
        """Whether there may be more to watch."""
        with self._lock:
            if self.is_lit:
                self.is_lit = False  # First, so that a call which is missed below lights it again.
                try:
                    self._look(now)
                finally:
                    if any(track.oldest() for track in list(self.tracks.values())):
                        self.light()
                    elif self._kill_timer:
                        self._kill_timer.cancel()
            self._looked_at = now
            if not self.is_closed or self.is_lit or self.is_entered:
                return True
            if self._kill_timer:
                self._kill_timer.discard()
            self._kill_timer = None
            self.tracks.clear()
            return False

    def _look(self, now: float) -> None:
        found = [(track, track.oldest()) for track in list(self.tracks.values())]
        landed = {track: call[0] - 1 if call else track.count for track, call in found}
        if self._extension and any(n > self._extended_at.get(t, 0) for t, n in landed.items()):
            self.change_timeout(-self._extension, is_extension=True)
        for track, call in found:
            track.promises = [each for each in track.promises if each[0] > landed[track]]
            if call is None:
                track.slot.since = 0
                continue
            if track.waiting[1] != call[0]:
                track.waiting = now, call[0]
                track.slot.seen, track.slot.since = landed[track], now
            elif now - self._looked_at > _LONGEST_GAP_SECONDS and track.reprieve[0] != call[0]:
                track.reprieve = call[0], now + _LONGEST_GAP_SECONDS
            if now >= track.reprieve[1]:
                self._judge(track, call, now)

    def _judge(self, track: Track, call: tuple[int, str, int], now: float) -> None:
        if self._failure:
            report, ending_at = self._failure
            is_told = self.alarm.was_raised.is_set() or self.alarm.was_aborted
            if now >= ending_at and not is_told and nccl.may_end_the_process():
                policy.end_process(report)
            return
        timeout = max([self.timeout, *(promised for _, promised in track.promises)])
        due_at = track.waiting[0] + timeout
        group, error = self._group(), self._error(track.communicator)
        if not (error or now >= due_at) or track.oldest() != call or self.alarm.was_aborted:
            return
        ledger = None if group is None else session.ledger_of(group, "cuda")
        if error and ledger and self._is_being_explained(ledger):
            return
        unfinished, peers = self._evidence(ledger, *call[1:])
        checks = session.current
        own = checks.watchdog.testimony.witness(ledger) if checks else Witness()
        report = self._fail(ledger, overdue.report(unfinished, own, peers, timeout, error))
        ending_at = max(due_at, now) + policy.GRACE_SECONDS
        if error:
            ending_at = min(ending_at, now + self._seconds_after_an_error)
        self._failure = report, ending_at

    def _is_being_explained(self, ledger: Ledger) -> bool:
        if ledger.error or not session.current:
            return False
        watchdog = session.current.watchdog
        if self._asked_at is None:
            self._asked_at = time.monotonic()
            watchdog.suspect_a_loss(ledger, ledger.ranges)
        is_open = ledger in watchdog.losses.broken or watchdog.verdicts.loss_of(ledger.ranges, {})
        return bool(is_open) and time.monotonic() - self._asked_at < _ASKING_SECONDS

    def _error(self, communicator: int) -> str | None:
        if self.is_closed:
            return None
        if nccl.has_failed(self._backend):
            return "torch has found an NCCL error or a timeout in its group"
        return libnccl.load().async_error(communicator)

    def _evidence(
        self, ledger: Ledger | None, name: str, number: int
    ) -> tuple[overdue.Unfinished, dict[int, str]]:
        found = overdue.Unfinished(self._title, self._members, self._members[self._index], name)
        event = ledger.event_at(number) if ledger else None
        if not (ledger and event and event.fingerprint.call == name):
            return found, {}
        call = str(as_users_see_it(event.fingerprint, self._members))
        found = found._replace(call=call, site=str(event.site), number=number)
        return found, ledger.peers_at(number)

    def _fail(self, ledger: Ledger | None, report: Report) -> Report:
        """Returns the report that stops the group, which may be an earlier one."""
        self.alarm = ledger or self.alarm
        if error := self.alarm.error:
            report = report._replace(text=str(error))
        else:
            delivery.hand_over(report)
            policy.Stop([self.alarm], report, self.alarm.was_raised).start()
        self.is_closed = True
        return report

    def _abort(self) -> None:
        if (group := self._group()) is not None:
            groups.abort_backend(group, "cuda")


_deadlines: list[Deadline] = []
_by_group: weakref.WeakKeyDictionary[Any, Deadline] = weakref.WeakKeyDictionary()
_lock = threading.RLock()
_warnings = Warnings()


def deadline_of(group: Any) -> Deadline:
    """Raises OSError, saying why, if there can be none."""
    if group not in _by_group:
        _by_group.setdefault(group, Deadline(group))
    return _by_group[group]


def _watch(deadline: Deadline) -> None:
    _listen()
    with _lock:
        if not _deadlines:
            try:
                threading.Thread(target=_run, name="safecoll-deadline", daemon=True).start()
            except RuntimeError as error:  # Python is shutting down.
                raise OSError(str(error)) from None
        _deadlines.append(deadline)


def _run() -> None:
    while True:
        time.sleep(TICK_SECONDS)
        with _lock:
            _step()
            if not _deadlines:
                return


def _step() -> None:
    for deadline in list(_deadlines):
        try:
            if not deadline.step(time.monotonic()):
                _deadlines.remove(deadline)
        except Exception as error:
            _warnings.once("deadline", "a direct call could not be looked after.", repr(error))


@functools.cache
def _listen() -> None:
    def ending(call: Callable[[], Any], owner: object, *_: object) -> Any:
        for deadline in list(_deadlines):
            if deadline.serves(owner):
                deadline.close()
        return call()

    def aborting(owner: object) -> None:
        for deadline in list(_deadlines):
            if deadline.serves(owner) and not policy.is_aborting():
                deadline.alarm.note_abort()

    def timing(is_extension: bool, call: Callable[[], Any], owner: object, timeout: Any) -> Any:
        returned = call()
        for deadline in list(_deadlines):
            if deadline.serves(owner):
                deadline.change_timeout(nccl.seconds_in(timeout), is_extension)
        return returned

    nccl.follow_lives(ending, functools.partial(timing, False), functools.partial(timing, True))
    nccl.follow_aborts(aborting)
    _exit.before_shutdown(_step)  # The thread cannot cancel the timers after that.
    os.register_at_fork(after_in_child=_leave_to_the_parent)


def _leave_to_the_parent() -> None:
    global _lock
    _lock = threading.RLock()
    for deadline in _deadlines:
        deadline._lock, deadline.is_entered = threading.RLock(), False
    _deadlines.clear()
