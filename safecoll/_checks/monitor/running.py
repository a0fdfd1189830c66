"""The checks while they run: each group's ledger, the board, and the watchdog's thread."""

from __future__ import annotations

import _thread
import collections
import contextlib
import functools
import math
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from safecoll import _exit
from safecoll._checks.monitor import delivery, farewell, policy, rounds
from safecoll._checks.monitor.channel import Channel
from safecoll._checks.monitor.farewell import How
from safecoll._checks.monitor.store import REQUEST_SECONDS, JobStore, within
from safecoll._checks.monitor.watchdog import Watchdog
from safecoll._checks.record import fingerprint, kernel, threads
from safecoll._checks.record.board import Board
from safecoll._checks.record.ledger import Ledger
from safecoll._checks.record.progress import Progress
from safecoll._config import STRICT_LEVELS, settings
from safecoll._errors import Postponed, Warnings
from safecoll._torch import c10d, devices, groups, hooks, nccl, stores

_TICK_SECONDS = 0.2
_BUSY_TICK_SECONDS = 0.05
_STARTING_SECONDS = 30.0
_CLOSING_SECONDS = 5.0


class Session:
    def __init__(
        self,
        group: Any,
        is_new: bool,
        ledger_of: kernel.LedgerOf,
        stop: Callable[[weakref.ref[Session]], None],
    ) -> None:
        """`is_new` says that no call has been made yet. `stop` is for a group that has gone."""
        self.group, self._warnings = weakref.ref(group), Warnings()
        board, store = Board(group.rank()), stores.default_store()
        self._seat, first_inquiry = within(_STARTING_SECONDS, rounds.join, store, board.rank)
        try:
            board.share(settings.shm_dir, self._seat.job)
        except (OSError, ValueError) as error:
            self._warn_of_shared_memory(error)
        connect = stores.connector(store, REQUEST_SECONDS)
        job_store = JobStore(connect, self._seat.prefix, stores.is_served_by_rank_0(store))
        self.channel = Channel(group.size(), board, job_store, self._warnings)
        self.watchdog = Watchdog(self.channel, first_inquiry, self._follow_restart)
        self._stop = stop
        self._by_group: dict[tuple[int, str], Ledger | None] = {}
        self._by_backend: dict[tuple[int, str], Ledger] = {}
        self._uses: collections.Counter[str] = collections.Counter()
        self._ledger_lock, self._seat_lock = threading.RLock(), threading.RLock()
        self._follows_until, self._deadline = math.inf, math.inf
        self._used = weakref.WeakSet([] if is_new else groups.that_may_have_been_used())
        self._new_groups: Ledger | None = None
        self._tracer: Any = None
        self._ending: tuple[How, BaseException | None] = "unchecked", None
        self._thread = threading.Thread(target=self._run, name="safecoll-watchdog", daemon=True)
        self._undos: list[Callable[[], object]] = []
        try:
            self.follow_settings()
            kernel.install(ledger_of)
            self._undos.append(hooks.follow())
            self._undos.append(groups.follow_new_groups(self._note_new_group))
            self._undos.append(nccl.follow_aborts(self._note_abort))
            finalizer = weakref.finalize(group, stop, weakref.ref(self))
            finalizer.atexit = False
            self._undos.append(finalizer.detach)
            self._thread.start()
        except BaseException:
            self.close("unchecked")  # Peers have seen this rank join, and would wait for its calls.
            raise

    def ledger_of(self, group: Any, device_type: str) -> Ledger | None:
        try:
            return self._by_group[id(group), device_type]
        except KeyError:
            with self._ledger_lock:
                return self._open_ledger(group, device_type)

    def _open_ledger(self, group: Any, device_type: str) -> Ledger | None:
        ranks = groups.group_ranks(group)
        if ranks is None:  # Not registered, or not yet: its members are unknown.
            return None
        ledger, backend = None, groups.backend_name(group, device_type)
        is_real = device_type in groups.device_types(group) and backend != "fake"
        if is_real and not groups.is_resizable(group):
            # Each backend of a group has its own order of calls.
            ledger = self._by_backend.get((id(group), backend))
            members = sorted(ranks, key=ranks.__getitem__)
            ledger = ledger or self._new_ledger(group, device_type, backend, members)
        self._by_group[id(group), device_type] = ledger
        weakref.finalize(group, _forget, weakref.ref(self), id(group)).atexit = False
        return ledger

    def _new_ledger(self, group: Any, device_type: str, backend: str, members: list[int]) -> Ledger:
        identity = f"{group.group_name}/{backend}/{members}"
        use = self._uses[identity] + 1  # A destroyed group's name can be used again.
        device = None if backend == "gloo" else devices.accelerator(device_type)
        waits = self.watchdog.waits
        is_marked = device and "nccl" in backend and device_type == "cuda" and len(members) > 1
        if device and is_marked and not waits.progress:
            waits.progress = Progress(device)
        ledger = Ledger(
            f"{identity}/{use}",
            groups.group_title(group),
            members,
            self.channel.board,
            self.watchdog,
            functools.partial(_abort, weakref.ref(group), device_type),
            device,
            waits.progress if is_marked else None,
        )
        ledger.was_used_unchecked = group in self._used
        ledger.has_one_queue = nccl.has_one_queue(group, backend)
        if is_marked:
            ledger.unfinished_calls.append(functools.partial(_unfinished, weakref.ref(group)))
        ledger.tells_lists_apart = nccl.list_form(backend) == "broadcasts"
        self._apply_settings_to(ledger, backend)
        # The lock lets in a signal handler, whose call may have made one.
        if (found := self._by_backend.setdefault((id(group), backend), ledger)) is not ledger:
            return found
        self._uses[identity] = use
        return self._adopted(ledger)

    def _adopted(self, ledger: Ledger) -> Ledger:
        try:
            ledger.share()
        except OSError as error:
            self._warn_of_shared_memory(error)
        self.watchdog.adopt(ledger)
        return ledger

    def _note_new_group(self, ranks: Sequence[int]) -> None:
        """Torch names groups by their order, so the calls of `new_group` have a ledger too."""
        if self._deadline < math.inf or (world := self.group()) is None:
            return
        with self._ledger_lock:
            if not self._new_groups:
                members, board = range(self.channel.size), self.channel.board
                ledger = Ledger("new_group", "the job", members, board, self.watchdog, bool)
                ledger.has_optional_calls = True
                self._apply_settings_to(ledger, "")
                self._new_groups = self._adopted(ledger)
        found = fingerprint.of_new_group(ranks, groups.backend_name(world, "cpu"))
        try:
            self._new_groups.record(found, None, [0])
        except Postponed as interruption:
            raise interruption.error from None

    def _note_abort(self, owner: object) -> None:
        if policy.is_aborting():
            return
        for group in groups.served_by(owner, "cuda"):
            if ledger := self._by_group.get((id(group), "cuda")):
                ledger.note_abort()

    def _warn_of_shared_memory(self, error: Exception) -> None:
        message = (
            f"shared memory in {settings.shm_dir} cannot be used, so some mismatches are found "
            "only after their data has moved. Set SAFECOLL_SHM_DIR, or SAFECOLL_CHECKS=strict."
        )
        self._warnings.once("shm", message, error)

    def follow_settings(self) -> None:
        examiners = self.watchdog.examiners
        with self._ledger_lock:
            if settings.replicas_every and "replicas" not in examiners:
                from safecoll._checks.monitor.drift import Drift

                examiners["replicas"] = Drift(self.watchdog)
            if settings.traces_nans and "nans" not in examiners:
                from safecoll._checks.monitor.outbreaks import Outbreaks

                examiners["nans"] = outbreaks = Outbreaks(self.watchdog)
                self._tracer = outbreaks.tracer.look
            for (_, backend), ledger in list(self._by_backend.items()):
                self._apply_settings_to(ledger, backend)
            if self._new_groups:
                self._apply_settings_to(self._new_groups, "")

    def _apply_settings_to(self, ledger: Ledger, backend: str) -> None:
        is_chosen = settings.nccl != "auto" and "nccl" in backend
        ledger.note_nccl_setting(settings.nccl == "direct" if is_chosen else None)
        ledger.tracer = self._tracer if settings.traces_nans else None
        ledger.is_strict = settings.checks in STRICT_LEVELS

    def forget(self, group_id: int) -> None:
        for key in [key for key in list(self._by_group) if key[0] == group_id]:
            self._by_group.pop(key, None)
        for key in [key for key in list(self._by_backend) if key[0] == group_id]:
            if ledger := self._by_backend.pop(key, None):
                self.watchdog.retire(ledger)

    def check_last_calls(self, group: Any) -> None:
        """Those of a group that is about to be destroyed."""
        ledgers = [each for (key, _), each in self._by_backend.copy().items() if key == id(group)]
        self.watchdog.gatekeeper.check_last_calls(ledgers)

    def settle(self, *, is_exiting: bool) -> None:
        for stopping in self.watchdog.verdicts.stops:
            stopping.settle(is_exiting=is_exiting)

    def close(self, how: How) -> None:
        uncaught = _exit.uncaught_error() if how == "exited" else None
        self._ending = how, sys.exc_info()[1] or uncaught or threads.handled_by(None)
        is_watched = self._thread.is_alive() and threading.current_thread() is not self._thread
        try:
            if is_watched and how != "unchecked" and not threads.first_of(self._ending[1]):
                self.watchdog.gatekeeper.check_last_calls(self.watchdog.ledgers)
                self.watchdog.gatekeeper.wait_for_all_to_check()
        finally:
            self._shut_down(how)

    def _shut_down(self, how: How) -> None:
        kernel.uninstall()
        while self._undos:
            self._undos.pop()()
        self._deadline = time.monotonic() + _CLOSING_SECONDS
        self.watchdog.wake.set()
        if self._thread.ident is None:
            self._run()
        elif threading.current_thread() is not self._thread:
            self._thread.join(_CLOSING_SECONDS + 1)
        self.watchdog.stop()
        for examiner in self.watchdog.examiners.values():
            examiner.close()
        self.channel.store.close()
        self.channel.board.close()
        for ledger in self.watchdog.ledgers:
            ledger.withdraw()
        self._ending = how, None  # The error keeps its frames alive.
        delivery.finish()
        self.settle(is_exiting=how == "exited")

    def _follow_restart(self) -> None:
        """Only while the job starts: later, a new round is another job's."""
        channel, now = self.channel, time.monotonic()
        channel.board.refresh()
        if now > self._follows_until or not channel.spans_hosts:
            return
        if any(each.count >= 2 and each is not self._new_groups for each in self.watchdog.ledgers):
            self._follows_until = min(self._follows_until, now + 3)
        with self._seat_lock:
            add = functools.partial(channel.store.request, "add")
            if seat := rounds.later_seat(self._seat, channel.board.rank, add):
                self._seat, channel.store.prefix = seat, seat.prefix
                channel.store.put(f"joined/{channel.board.rank}", b"1")
                channel.board.move_to(seat.job)
                self.watchdog.start_afresh()

    def _run(self) -> None:
        watchdog = self.watchdog
        while self._deadline == math.inf:
            self._step()
            watchdog.wake.wait(_BUSY_TICK_SECONDS if watchdog.is_busy else _TICK_SECONDS)
            watchdog.wake.clear()
            if self.group() is not c10d.GroupMember.WORLD and self._deadline == math.inf:
                # Torch's function has destroyed it. The last check point needs this thread.
                with contextlib.suppress(RuntimeError):  # Python is shutting down.
                    _thread.start_new_thread(self._stop, (weakref.ref(self),))

        with contextlib.suppress(Exception):  # The job is over, and has no use for a warning.
            farewell.take_leave(watchdog, *self._ending, self._deadline)

    def _step(self) -> None:
        try:
            self.watchdog.step(time.monotonic())
        except Exception as error:
            self.watchdog.warn_of_junk(error)


def _abort(reference: weakref.ref[Any], device_type: str) -> None:
    if (group := reference()) is not None:
        groups.abort_backend(group, device_type)


def _unfinished(reference: weakref.ref[Any]) -> set[int]:
    group = reference()
    return set() if group is None else nccl.unfinished_collectives(group)


def _forget(reference: weakref.ref[Session], group_id: int) -> None:
    if session := reference():
        session.forget(group_id)
