"""What a rank is doing at one moment, as its training thread and its GPU's marks show."""

import collections
import contextlib
import functools
import gc
import itertools
import operator
import threading
import time
from typing import Literal, NamedTuple

from safecoll._checks.record import blocking
from safecoll._checks.record.call_log import CallLog
from safecoll._checks.record.events import RecordedCall
from safecoll._checks.record.shared_table import OF_P2P, SharedTable
from safecoll._checks.watchdog.registry import Registry
from safecoll._diagnostics.slow_ranks.gpu_waits import GpuState
from safecoll._diagnostics.slow_ranks.wait_timer import WaitTimer, is_in_wait_tensor
from safecoll._faults import site, stacks
from safecoll._faults.site import Site
from safecoll._faults.stacks import Stack
from safecoll._torch import frames
from safecoll._torch.changes import Changes

# A wait is `meant` if the ranks have different parts by design, or if it is not known to be one.
Doing = Literal["working", "waiting", "meant", "compiling"]
_Host = Literal["running", "loading", "compiling", "call", "device", "turn"]


class Occupation(NamedTuple):
    """What a rank was doing at the moment of one sample."""

    doing: Doing
    # The collective that the rank waits for, or else its latest.
    call: RecordedCall | None = None
    # Whether the thread is blocked by a call or by the GPU.
    is_held: bool = False
    # Whether the GPU is at work that the host has queued earlier.
    is_on_the_gpu: bool = False
    # Where the thread is, unless it is held.
    site: Site | None = None
    is_loading: bool = False


class StackReader:
    """Takes one sample of the training thread's stack and the GPU's marks."""

    def __init__(self, registry: Registry, shm: SharedTable, timer: WaitTimer) -> None:
        self._timer = timer
        self._registry = registry
        self._shm = shm

    def look(self) -> Occupation | None:
        """Take one sample. There is none before the rank's first call."""
        call_log = self._registry.latest
        thread, stack = _training_thread()
        if not (call_log and stack):
            return None
        host = self._host(thread, stack)
        if host == "turn":
            return Occupation("meant")
        if host == "compiling":
            return Occupation("compiling")
        latest = call_log.recorded_call(call_log.count)
        is_on_the_host = not call_log.progress or self._registry.is_holding_a_call
        if host == "call" and is_on_the_host:
            if self._shm.latest_key >= OF_P2P:
                return Occupation("meant", is_held=True)
            return Occupation(self._kind_of_wait(latest), latest, is_held=True)
        found = Occupation("working", latest, is_held=host in ("call", "device"))
        if not found.is_held:
            found = found._replace(site=site.of_stack(stack), is_loading=host == "loading")
        gpu_waits = self._timer.gpu
        if gpu_waits is None:
            return found
        return self._with_the_gpu(found, gpu_waits.state(is_host_in_a_call=host == "call"))

    def _host(self, thread: int, stack: Stack) -> _Host:
        registry = self._registry
        kind, _ = blocking.kind_of(thread, stack)
        codes = [code for code, _ in stack]
        if any(map(frames.is_compiling, codes)):
            return "compiling"
        if kind == "turn":
            return "turn"
        if kind == "device" and registry.progress:
            return "device"
        is_ending = self._timer.is_backward_ending and frames.is_running_a_backward_pass(codes[0])
        is_in_a_call = kind in ("call", "wait") or registry.is_holding_a_call
        if is_in_a_call or is_ending or is_in_wait_tensor(stack):
            return "call"
        if any(map(frames.is_waiting_for_a_worker, codes)):
            return "loading"
        return "running"

    def _with_the_gpu(self, host: Occupation, gpu: GpuState) -> Occupation:
        if gpu.doing == "waiting":
            return host._replace(doing=self._kind_of_wait(gpu.call), call=gpu.call)
        if gpu.doing == "idle" and not host.is_held:
            return host
        if gpu.call:
            return host._replace(doing="meant")
        return host._replace(is_on_the_gpu=True)

    def _kind_of_wait(self, call: RecordedCall | None) -> Doing:
        group = self._registry.get(call.key) if call else None
        if not (call and group) or call.route or _is_a_consumers(call, group.call_log):
            return "meant"
        return "waiting"


def _is_a_consumers(call: RecordedCall, call_log: CallLog) -> bool:
    """Whether the user has this rank wait for data that only other ranks make."""
    if not call.event.site.is_the_users_own:
        return False
    found = call.event.fingerprint
    if found.root == call_log.index:
        return found.call in ("gather", "reduce")
    return found.call in ("broadcast", "scatter")


def _training_thread() -> tuple[int, Stack]:
    """Return the main thread and its stack, unless only another thread makes calls."""
    by_thread = stacks.of_other_threads()
    thread = threading.main_thread().ident or 0
    if thread not in blocking.callers:
        thread = min(blocking.callers.copy() & by_thread.keys(), default=thread)
    return thread, by_thread.get(thread, ())


class CollectorClock:
    """Adds up the time spent in the garbage collector. Any thread may read it.

    Its callback runs no Python. That would run signal handlers, whose exceptions the collector
    drops: a Ctrl-C during a collection would be lost. So the callback is `getattr`, which takes the
    collector's two arguments, and each phase is a property that advances an iterator.
    """

    def __init__(self) -> None:
        clock = iter(time.monotonic, None)
        began = collections.deque([time.monotonic()], maxlen=1)
        self._total = collections.deque([0.0], maxlen=1)
        beginnings = map(operator.itemgetter(0), itertools.repeat(began))
        totals = itertools.accumulate(map(operator.sub, clock, beginnings))
        phases = {
            "start": property(functools.partial(next, map(began.append, clock))),
            "stop": property(functools.partial(next, map(self._total.append, totals))),
        }
        self._callback = functools.partial(getattr, type("Phases", (), phases)())
        gc.callbacks.append(self._callback)
        self._changes = Changes()
        self._changes.note("gc.callbacks", self._remove_the_callback)

    @property
    def seconds(self) -> float:
        return self._total[0]

    def close(self) -> None:
        self._changes.undo()

    def _remove_the_callback(self) -> None:
        with contextlib.suppress(ValueError):  # The program may have cleared them.
            gc.callbacks.remove(self._callback)
