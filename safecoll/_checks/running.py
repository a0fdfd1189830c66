"""The checks while they run: each group's observer, shared memory, and the watchdog's thread."""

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
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from safecoll._checks import kernel, times
from safecoll._checks.exchange import rounds, tcp
from safecoll._checks.exchange.channel import Channel
from safecoll._checks.exchange.store import JobStore, within
from safecoll._checks.observer import GroupObserver
from safecoll._checks.precheck import Precheck
from safecoll._checks.record import blocking, fingerprint
from safecoll._checks.record.call_log import CallLog, GroupTraits
from safecoll._checks.record.events import Receipt
from safecoll._checks.record.shared_table import SharedTable
from safecoll._checks.start_up import restart
from safecoll._checks.watchdog import shutdown
from safecoll._checks.watchdog.inbox import How, Leaving, Refusal
from safecoll._checks.watchdog.loop import Watchdog
from safecoll._checks.watchdog.waits import progress_of
from safecoll._core.buffers import pending
from safecoll._core.observer import Turn
from safecoll._core.settings import settings
from safecoll._core.signals import Postponed, is_interruption
from safecoll._faults import delivery, exiting, site, stacks, stop
from safecoll._faults.alarm import Alarm
from safecoll._faults.logs import Warnings
from safecoll._faults.text import cut
from safecoll._faults.threads import OwnThread
from safecoll._torch import devices, features, groups, nccl, observing, stores
from safecoll._torch.changes import Changes

if TYPE_CHECKING:
    from safecoll._torch.accelerators import Accelerator
if TYPE_CHECKING or features.RAW_CUDA.is_there:
    from safecoll._checks.record.progress import Progress


class Session:
    """The checks as a `JobObserver`. The program's threads use it, and its locks guard it."""

    def __init__(
        self,
        group: Any,
        is_new: bool,
        observer_of: kernel.ObserverOf,
        on_gone: Callable[[weakref.ref[Session]], None],
    ) -> None:
        """`is_new` says that no call has been made yet. `on_gone` is for a group that has gone."""
        self.group = weakref.ref(group)
        self._warnings = Warnings()
        shm = SharedTable(group.rank())
        # Torch's own `destroy_process_group` would otherwise close it before the last comparison.
        store = self._store = stores.default_store()
        job, first_inquiry = within(times.JOINING_THE_STORE, rounds.join, store, shm.rank)
        try:
            shm.share(settings.shm_dir, job.job)
        except (OSError, ValueError) as error:
            self._warn_of_shared_memory(error)
        connect = tcp.connector(store)
        job_store = JobStore(connect, job.prefix, stores.is_served_by_rank_0(store))
        self.channel = Channel(group.size(), shm, job_store, self._warnings, job)
        self.watchdog = Watchdog(self.channel, first_inquiry, self._follow_restart)
        self.registry = self.watchdog.monitor.registry
        self.alarm: Alarm = self.registry.outside_groups
        self._precheck = Precheck(self.watchdog, self._follow_restart)
        self._on_gone = on_gone
        self._changes = Changes()
        # By the id of a group, and a device type or the name of a backend.
        self._by_device: dict[tuple[int, str], GroupObserver | None] = {}
        self._by_backend: dict[tuple[int, str], GroupObserver] = {}
        self._of_new_groups: GroupObserver | None = None
        self._uses: collections.Counter[str] = collections.Counter()
        self._used = weakref.WeakSet([] if is_new else observing.that_may_have_been_used())
        self._groups_lock = threading.RLock()
        self._restart_lock = threading.RLock()
        self._follows_until = math.inf
        self._is_closing = False
        self._thread = OwnThread("watchdog", self._run)
        try:
            kernel.install(observer_of)
            observing.follow_new_groups(self._changes, self._note_new_group)
            nccl.follow_aborts(self._changes, self._note_abort)
            finalizer = weakref.finalize(group, on_gone, weakref.ref(self))
            finalizer.atexit = False
            self._changes.note("the default group's finalizer", finalizer.detach)
            self._thread.start()
        except BaseException:
            self.close("unchecked")  # Peers have seen this rank join, and would wait for its calls.
            raise

    def _warn_of_shared_memory(self, error: Exception) -> None:
        message = (
            f"shared memory in {settings.shm_dir} cannot be used, so some mismatches are found "
            "only after their data has moved. Set SAFECOLL_SHM_DIR, or SAFECOLL_CHECKS=strict."
        )
        self._warnings.once("shm", message, error)

    def follow_settings(self) -> None:
        with self._groups_lock:
            for (_, backend), observer in list(self._by_backend.items()):
                _note_nccl_setting(observer.call_log, backend)

    # Groups

    def observer_of(self, group: Any, device_type: str) -> GroupObserver | None:
        """Return the group's observer, if it can have one. Only a signal handler raises."""
        try:
            return self._by_device[id(group), device_type]
        except KeyError:
            pass
        with self._groups_lock:
            # Torch has replaced the default group, or has yet to register this one's ranks.
            if self.group() is not groups.default_group_or_none() or not groups.group_ranks(group):
                return None
            observer = None
            try:
                observer = self._find_observer(group, device_type)
            except Exception as error:
                if is_interruption(error):
                    raise
                self.registry.has_an_unobserved_group = True
                self._warnings.internal_error("set-up for a process group", error)
            self._by_device[id(group), device_type] = observer
            weakref.finalize(group, _forget, weakref.ref(self), id(group)).atexit = False
            return observer

    def _find_observer(self, group: Any, device_type: str) -> GroupObserver | None:
        if device_type not in groups.device_types(group) or not can_be_observed(group):
            return None
        members = observing.members_in_this_job(group)
        if members is None:
            return None
        backend = groups.backend_name(group, device_type)  # Each has its own order of calls.
        observer = self._by_backend.get((id(group), backend))
        return observer or self._new_observer(group, device_type, backend, members)

    def _new_observer(
        self, group: Any, device_type: str, backend: str, members: list[int]
    ) -> GroupObserver:
        identity = f"{group.group_name}/{backend}/{members}"
        use = self._uses[identity] + 1  # A destroyed group's name can be used again.
        device = None if backend == "gloo" else devices.accelerator(device_type)
        abort = groups.aborter(group, device_type)
        title = groups.group_title(group)
        traits = GroupTraits(
            timeout=groups.group_timeout(group, device_type).total_seconds(),
            was_used_unchecked=group in self._used,
            has_one_queue=observing.has_one_queue(group, backend),
            tells_lists_apart=nccl.list_form(backend) == "broadcasts",
        )
        if device and "nccl" in backend and device_type == "cuda" and len(members) > 1:
            unfinished = functools.partial(_unfinished, weakref.ref(group))
            traits = traits._replace(
                progress=self._progress_on(device), unfinished_calls=unfinished
            )
        shm = self.channel.shm
        call_log = CallLog(f"{identity}/{use}", title, members, shm, abort, device, traits)
        _note_nccl_setting(call_log, backend)
        observer = GroupObserver(call_log, self._precheck)
        # The lock lets in a signal handler, whose call may have made one.
        found = self._by_backend.setdefault((id(group), backend), observer)
        if found is observer:
            self._uses[identity] = use
            self._adopt(call_log)
        return found

    def _progress_on(self, device: Accelerator) -> Progress | None:
        if self.registry.progress is None and features.RAW_CUDA.works:
            self.registry.progress = Progress(device)
        return self.registry.progress

    def _adopt(self, call_log: CallLog) -> None:
        try:
            call_log.share()
        except OSError as error:
            self._warn_of_shared_memory(error)
        self._precheck.adopt(call_log)

    def _note_new_group(self, ranks: Sequence[int]) -> None:
        """Torch names groups by their order, so the calls of `new_group` have a call log too."""
        world = self.group()
        if self._is_closing or world is None or world is not groups.default_group_or_none():
            return
        with self._groups_lock:
            if not self._of_new_groups:
                members = range(self.channel.size)
                traits = GroupTraits(has_optional_calls=True)
                shm = self.channel.shm
                call_log = CallLog("new_group", "the job", members, shm, bool, traits=traits)
                self._of_new_groups = GroupObserver(call_log, self._precheck)
                self._adopt(call_log)
        found = fingerprint.of_new_group(ranks, groups.backend_name(world, "cpu"))
        try:
            self._of_new_groups.record(found, Receipt())
        except Postponed as interruption:
            raise interruption.error from None

    def _note_abort(self, owner: object) -> None:
        if stop.is_aborting():
            return
        for group in groups.served_by(owner, "cuda"):
            pending.forget_group(id(group))
            observer = self._by_device.get((id(group), "cuda"))
            if observer:
                observer.alarm.note_abort()

    def before_destroying(self, group: Any) -> None:
        if not settings.only_warns:
            known = self._by_backend.copy().items()
            call_logs = [each.call_log for (key, _), each in known if key == id(group)]
            self._precheck.check_before_destroying(call_logs)

    def forget(self, group_id: int) -> None:
        pending.forget_group(group_id)
        for key in list(self._by_device):
            if key[0] == group_id:
                self._by_device.pop(key, None)
        for key, observer in list(self._by_backend.items()):
            if key[0] == group_id:
                self._by_backend.pop(key, None)
                self.registry.retire(observer.call_log)

    # The rank as a whole

    def refused(self, error: BaseException) -> None:
        text = f"{error} ({site.of_caller()})".replace("\n", " ")
        self.watchdog.inbox.post(Refusal(cut(text, 300), progress_of(self.registry.call_logs)))

    def waiting_for(self, turn: Turn) -> AbstractContextManager[None]:
        return blocking.waiting_for(turn)

    def latest_unraised(self) -> RuntimeError | None:
        fault = self.watchdog.monitor.verdicts.latest
        if fault is None or fault.told.is_set() or settings.only_warns:
            return None
        return fault.report.error()

    def _follow_restart(self) -> None:
        """Move to a later name of the job, if a restart has opened one.

        That is done only while the job starts. Afterwards a later name belongs to another job.
        """
        channel = self.channel
        now = time.monotonic()
        channel.shm.refresh()
        if now > self._follows_until or not channel.spans_hosts:
            return
        if any(
            each.count >= 2 and not each.traits.has_optional_calls
            for each in self.registry.call_logs
        ):
            self._follows_until = min(self._follows_until, now + times.FOLLOWING_A_RESTART)
        with self._restart_lock:
            add = functools.partial(channel.store.request, "add")
            later = rounds.later_registration(channel.job, channel.shm.rank, add)
            if later:
                channel.move_to(later)
                self._precheck.start_afresh()

    def close(self, how: How) -> None:
        uncaught = exiting.uncaught_error() if how == "exited" else None
        error = sys.exc_info()[1] or uncaught or stacks.exception_of_the_main_thread()
        is_watched = self._thread.is_alive() and threading.current_thread() is not self._thread
        try:
            if is_watched and how != "unchecked" and not blocking.first_of(error):
                for name, listener in self.registry.listeners.items():
                    self.watchdog.safely(name, listener.before_leaving)
                self._precheck.check_at_the_end()
        finally:
            self._shut_down(Leaving(how, error, time.monotonic() + times.SHUTDOWN))

    def _shut_down(self, leaving: Leaving) -> None:
        kernel.uninstall()
        self._changes.undo()
        self._is_closing = True
        self.watchdog.inbox.post(leaving)
        if self._thread.ident is None:
            self._run()
        elif threading.current_thread() is not self._thread:
            self._thread.join(times.SHUTDOWN + 1)
        self.watchdog.inbox.close()
        listeners = self.registry.listeners.values()
        self.registry.listeners = {}
        for listener in listeners:
            listener.close()
        if leaving.how != "exited":
            address = stores.address_of(self._store)
            restart.note_the_end(self.channel.store, address, self.channel.shm.rank)
        self.channel.store.close()
        self._store = None
        self.channel.shm.close()
        for call_log in self.registry.call_logs:
            call_log.withdraw()
        delivery.finish()
        for stopping in self.watchdog.monitor.verdicts.stops:
            stopping.settle(is_exiting=leaving.how == "exited")

    def _run(self) -> None:
        """The watchdog's thread."""
        watchdog = self.watchdog
        while not (watchdog.leaving or watchdog.inbox.is_closed):
            try:
                watchdog.wait_for_messages()
                if not watchdog.leaving:
                    watchdog.step(time.monotonic())
            except Exception as error:
                self.channel.warn_of(error, "watchdog")
            if self.group() is not groups.default_group_or_none() and not self._is_closing:
                # Torch's function has destroyed it. The last comparison needs this thread.
                with contextlib.suppress(RuntimeError):  # Python is shutting down.
                    _thread.start_new_thread(self._on_gone, (weakref.ref(self),))
        if watchdog.leaving:
            try:
                shutdown.shut_down(watchdog, watchdog.leaving)
            except Exception as error:
                self.channel.warn_of(error, "watchdog")
        watchdog.end()


def can_be_observed(group: Any) -> bool:
    """Whether the group's ranks are a fixed set of real processes."""
    return not (groups.is_resizable(group) or observing.is_fake(group))


def _note_nccl_setting(call_log: CallLog, backend: str) -> None:
    is_chosen = settings.nccl != "auto" and "nccl" in backend
    call_log.note_nccl_setting(settings.nccl == "direct" if is_chosen else None)


def _unfinished(reference: weakref.ref[Any]) -> set[object]:
    from safecoll._nccl import deadline

    group = reference()
    if group is None:
        return set()
    return {*observing.unfinished_collectives(group), *deadline.unfinished_on(group)}


def _forget(reference: weakref.ref[Session], group_id: int) -> None:
    session = reference()
    if session:
        session.forget(group_id)
