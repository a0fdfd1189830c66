"""The thread that runs the start-up check beside `init_process_group`, and can interrupt that."""

import contextlib
import functools
import hashlib
import itertools
import os
import secrets
import socket
import stat
import threading
import time
from collections.abc import Callable, Container

import torch

from safecoll._checks import status, times
from safecoll._checks.exchange import rounds, tcp
from safecoll._checks.exchange.store import JobStore, within
from safecoll._checks.record import summary
from safecoll._checks.record.shared_table import SharedTable
from safecoll._checks.start_up.arguments import Start
from safecoll._checks.start_up.check import StartUpCheck
from safecoll._checks.start_up.detector import Process
from safecoll._checks.status import RankStatus
from safecoll._core.settings import settings
from safecoll._faults import delivery, site
from safecoll._faults.alarm import Alarm
from safecoll._faults.report import Report
from safecoll._faults.stop import Stop
from safecoll._faults.threads import OwnThread
from safecoll._torch import failures

_INTERNET = socket.AF_INET, socket.AF_INET6

_starts = itertools.count()
_LOADED_AT = time.time()


class StartUpThread:
    """Runs the `StartUpCheck` on a thread of its own. The starting thread calls its methods.

    NCCL can start without meeting anybody, so on a `TCPStore` it goes on until `has_met`. Another
    store is let go at once: a `FileStore` deletes its file only then.
    """

    def __init__(self, start: Start, has_met: Callable[[], bool]) -> None:
        """Start the thread, or raise OSError if the store fails."""
        prefix = f"{rounds.ROOT}start/"
        if start.store is not None:  # Jobs may share a store, each under a prefix of its own.
            prefix += within(times.REQUEST, rounds.id_of, start.store) + "/"
        address = start.address
        connect = tcp.connector(start.store)
        if address:
            connect = functools.partial(tcp.connect_to, address)
        own = _own(start)
        self._address = address
        # Torch has yet to connect, unless it was given a store.
        self._spared = open_sockets() if start.store is None else {}
        self._timeout = start.timeout
        self._serves_the_store = address is not None and start.rank == 0
        self._will_bind = self._serves_the_store and start.store is None
        self._has_a_store = False
        self._has_met = has_met
        open_store = functools.partial(JobStore, connect, prefix, reconnects=False)
        self._check = StartUpCheck(own, address, start.timeout, open_store)
        self._status_file = StatusFile(own, f"{address}{prefix}")
        self._alarm = Alarm(self._interrupt_torch, None)
        self._alarm.is_attended = True
        self._began = time.monotonic()
        self._is_in_torch = True
        self._is_returning = False
        # Whoever holds it decides whether a fault is raised by this start, or only logged.
        self._deciding = threading.Lock()
        self._is_ending = False
        self._wake = threading.Event()
        self._has_registered = threading.Event()
        self._thread = OwnThread("start-up", self._run)
        self._thread.start()

    @property
    def _seconds(self) -> float:
        return time.monotonic() - self._began

    # The starting thread

    def before_connecting(self) -> None:
        """Nothing can interrupt torch's attempts, so under `fail_after` these take their place."""
        if settings.fail_after < self._timeout and not self._serves_the_store:
            while self._thread.is_alive() and not self._has_registered.wait(times.BUSY_TICK):
                pass
            self._alarm.raise_error()

    def after_connecting(self) -> None:
        self._has_a_store = True
        self._wake.set()
        if not self._address:
            self._has_registered.wait(times.REQUEST)

    def after_success(self) -> None:
        self._is_in_torch = False
        self._check.is_through = True
        self._status_file.close()
        if not self._address:
            self.end(times.REQUEST + 2 * self._check.round_seconds)
        with self._deciding:
            self._is_returning = True
        self._alarm.is_attended = False
        self._alarm.raise_error()

    def after_failure(self, error: BaseException) -> None:
        """Explain an error of `init_process_group`, and raise a better one if there is one."""
        self._is_in_torch = False
        check = self._check
        is_torchs = isinstance(error, RuntimeError) and "report" not in vars(error)
        check.has_failed = is_torchs and (self._has_a_store or self._has_registered.is_set())
        self.end(4 * check.round_seconds if is_torchs else 0)
        if not is_torchs:
            return
        self._alarm.raise_error()
        report = check.kept
        # Torch's other errors have nothing to do with who is absent.
        if report and (report.kind == "device" or failures.mentions_a_timeout(error)):
            delivery.hand_over(report)
            delivery.announce(report)

    def end(self, seconds: float = 0) -> None:
        """Stop the thread. An inquiry that is under way gets so many seconds to finish."""
        self._is_ending = True
        self._wake.set()
        if threading.current_thread() is not self._thread:
            self._thread.join(seconds + times.BUSY_TICK)
        self._check.is_through = True
        self._status_file.close()

    # Its own thread

    def _run(self) -> None:
        check = self._check
        is_ours = True
        if self._will_bind:  # If torch finds the port taken, the store there is another job's.
            self._wake.wait(times.START_UP_TICK)
            is_ours = check.is_through or not self._is_ending
        with contextlib.suppress(Exception):  # Not every store has all methods. The job goes on.
            while is_ours and self._step() and not check.fatal:
                self._wake.wait(check.pause)
                self._wake.clear()
        if check.fatal:
            self._stop(check.fatal)
        check.close()
        self._has_registered.set()

    def _step(self) -> bool:
        """Make one step of the check, and return whether to go on."""
        check = self._check
        is_last = self._is_ending or (check.is_through and self._is_of_no_more_use())
        could_reconnect = self._is_in_torch and self._address is not None
        try:
            check.step(self._seconds)
        except OSError:
            return could_reconnect  # Later, a store at that address may be another job's.
        finally:
            if self._is_in_torch:
                self._status_file.update(self._seconds, check)
        self._has_registered.set()
        return not is_last or check.is_busy(self._seconds)

    def _is_of_no_more_use(self) -> bool:
        return self._has_met() or self._seconds > self._timeout

    def _stop(self, report: Report) -> None:
        if self._serves_the_store and not settings.only_warns:
            # The others must read the report before the store goes.
            time.sleep(self._check.period + times.START_UP_TICK)
        with self._deciding:
            if self._is_returning:  # A stray process must not end a job that may be working.
                report = report._replace(is_fatal=False)
            delivery.hand_over(report)
            if report.is_fatal and not settings.only_warns:
                Stop([self._alarm], report, threading.Event()).start()
            else:
                delivery.announce(report)

    def _interrupt_torch(self) -> None:
        while self._address and self._is_in_torch and self._check.fatal:
            break_connections_to(self._address[1], self._spared)
            time.sleep(times.START_UP_TICK)


def _own(start: Start) -> Process:
    earlier_starts = next(_starts)
    return Process(
        rank=start.rank,
        size=start.size,
        host=summary.host(),
        pid=os.getpid(),
        device=start.device,
        torch=str(torch.__version__),
        token=secrets.token_hex(8),
        attempt=f"{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{earlier_starts}",
        line=site.of_caller().text().line,
        started_at=time.time(),
        loaded_at=_LOADED_AT,
        has_started_before=earlier_starts > 0,
        may_use_gloo=start.may_use_gloo,
    )


def open_sockets() -> dict[int, int]:
    """Return the descriptor of each socket of this process, by its inode."""
    found = {}
    for name in os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ():
        with contextlib.suppress(OSError):
            status = os.fstat(int(name))
            if stat.S_ISSOCK(status.st_mode):
                found[status.st_ino] = int(name)
    return found


def break_connections_to(port: int, spared: Container[int]) -> None:
    """Whatever waits on such a store then raises. Torch has no way to interrupt it."""
    for inode, descriptor in open_sockets().items():
        if inode not in spared:
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as found:
                if found.family in _INTERNET and found.getpeername()[1] == port:
                    found.shutdown(socket.SHUT_RDWR)


class StatusFile:
    """Keeps a file from which `safecoll status` sees a rank that is still starting.

    The start-up thread updates it. It must be closed before the checks open their own file.
    """

    def __init__(self, own: Process, store: str) -> None:
        self._own = own
        self._job = "starting-" + hashlib.sha256(store.encode(errors="replace")).hexdigest()[:12]
        self._shm = SharedTable(own.rank)
        self._lock = threading.Lock()
        self._is_closed = False

    def update(self, seconds: float, check: StartUpCheck) -> None:
        with self._lock, contextlib.suppress(OSError, ValueError):
            if self._is_closed or seconds < times.STARTING:
                return
            shm = self._shm
            if not shm.folder:
                shm.share(settings.shm_dir, self._job)
            own = self._own
            since = time.time() - seconds
            shm.write_note(summary.new_note(own.size, own.line, "starting", since))
            self._answer(check)

    def _answer(self, check: StartUpCheck) -> None:
        if status.take(self._shm.folder):
            check.wants_status = True
            check.present = None if check.is_connected else []
        if check.wants_status and check.present is not None:
            check.wants_status = False
            seen = {each.rank: _status_of(each) for each in check.present}
            status.answer(self._shm.folder, seen)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._shm.close()


def _status_of(process: Process) -> RankStatus:
    if process.is_through:
        return RankStatus("running", process.host, process.pid)
    return RankStatus("starting", process.host, process.pid, process.seconds, line=process.line)
