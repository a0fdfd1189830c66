"""Processes that call functions on request, and of which nothing outlives their owner."""

from __future__ import annotations

import contextlib
import faulthandler
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from typing_extensions import Self

from safecoll._core.settings import read_environment
from safecoll._faults import stop
from safecoll._torch.compiler import IMPORTED_BY_TRAINING
from safecoll.testing import _habits, _pickling

_IS_POSIX = sys.platform != "win32"
_PRELOADED = ["safecoll.testing", "safecoll._checks.session", IMPORTED_BY_TRAINING]
# After a failure the other ranks get this long to end, or longer if it may be only a consequence.
_MOMENT_SECONDS = 0.2
_CAUSE_SECONDS = 3.0
_lock = threading.Lock()


class RankResult(NamedTuple):
    """What became of one rank's call."""

    rank: int
    kind: Literal["returned", "raised", "crashed", "hung"]
    # The result; the exception's class and attributes; or the exit status.
    value: Any = None
    # The traceback or the stack.
    text: str = ""
    time: float = 0.0
    is_consequence: bool = False
    # The operands of a failed `assert`.
    comparison: bytes = b""


class Team:
    """Processes that each call what they are sent. One thread uses it."""

    def __init__(
        self,
        ranks: Iterable[int],
        environment: Mapping[str, str] | None = None,
        *,
        is_quiet: bool = False,
    ) -> None:
        """Ranks get this process's environment and path. Their output becomes its, unless quiet."""
        self._processes: dict[int, Any] = {}
        self._pipes: dict[int, Any] = {}
        self._shown: dict[Path, int] = {}
        self.folder = tempfile.mkdtemp(prefix="safecoll-test-")
        self._is_quiet = is_quiet
        context: Any = multiprocessing.get_context("forkserver" if _IS_POSIX else "spawn")
        try:
            with _lock, _without_the_main_module():
                if _IS_POSIX:
                    context.set_forkserver_preload([*_PRELOADED, *{"pytest"} & sys.modules.keys()])
                for rank in ranks:
                    own = {k: value.format(rank=rank) for k, value in (environment or {}).items()}
                    variables = {**os.environ, **own}
                    self._pipes[rank], theirs = context.Pipe()
                    process = context.Process(
                        target=_serve, args=(rank, theirs, self.folder, variables)
                    )
                    with theirs:
                        process.start()
                    self._processes[rank] = process
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(
        self, function: Callable[[int], object], seconds: float, *, waits_for_all: bool = False
    ) -> list[RankResult]:
        """Have each rank call `function(rank)`. After a failure the others may be left out."""
        request = _pickling.dumps(function)
        deadline = time.monotonic() + seconds
        for pipe in self._pipes.values():
            with contextlib.suppress(ConnectionError):  # A crash shows below.
                pipe.send_bytes(request)
        outcomes: dict[int, RankResult] = {}
        while len(outcomes) < len(self._pipes) and time.monotonic() < deadline:
            pending = [rank for rank in self._pipes if rank not in outcomes]
            wait(
                [each for r in pending for each in (self._pipes[r], self._processes[r].sentinel)],
                0.1,
            )
            for outcome in filter(None, map(self._outcome_of, pending)):
                outcomes[outcome.rank] = outcome
                if outcome.kind != "returned" and not waits_for_all:
                    more = _CAUSE_SECONDS if outcome.is_consequence else _MOMENT_SECONDS
                    deadline = min(deadline, time.monotonic() + more)
            self._show_output()
        if waits_for_all or all(
            each.kind == "returned" or each.is_consequence for each in outcomes.values()
        ):
            outcomes |= {
                r: RankResult(r, "hung", text=self._stack_of(r))
                for r in self._pipes
                if r not in outcomes
            }
        return [outcomes[rank] for rank in sorted(outcomes)]

    def close(self) -> None:
        try:
            for process in self._processes.values():
                with contextlib.suppress(OSError, AttributeError):  # With what the rank started.
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
            while self._processes:
                self._processes.popitem()[1].join()
            self._show_output(is_last=True)
        finally:
            while self._pipes:
                self._pipes.popitem()[1].close()
            shutil.rmtree(self.folder, ignore_errors=True)

    def _outcome_of(self, rank: int) -> RankResult | None:
        pipe = self._pipes[rank]
        process = self._processes[rank]
        has_ended = not process.is_alive()
        with contextlib.suppress(EOFError, ConnectionError):
            if pipe.poll():
                outcome: RankResult = pickle.loads(pipe.recv_bytes())
                return outcome
        if not has_ended:
            return None
        return RankResult(rank, "crashed", process.exitcode, self._read(rank))

    def _stack_of(self, rank: int) -> str:
        """A signal gets it even from a rank that holds the GIL."""
        text = ""
        deadline = time.monotonic() + 1
        with contextlib.suppress(OSError, AttributeError):
            os.kill(self._processes[rank].pid, signal.SIGUSR1)
            while not (text and text == self._read(rank)) and time.monotonic() < deadline:
                text = self._read(rank)
                time.sleep(0.02)
        return text

    def _read(self, rank: int) -> str:
        path = Path(self.folder, f"{rank}.stack")
        if path.exists():
            return path.read_text(errors="replace")
        return ""

    def _show_output(self, *, is_last: bool = False) -> None:
        for path in [] if self._is_quiet else sorted(Path(self.folder).glob("*.std*")):
            with path.open("rb") as file:
                file.seek(self._shown.get(path, 0))
                new = file.read()
            new = new if is_last else new[: new.rfind(b"\n") + 1]
            self._shown[path] = self._shown.get(path, 0) + len(new)
            for line in new.decode(errors="replace").splitlines():
                if not line.startswith("[Gloo] Rank"):
                    print(f"[rank {path.stem}] {line}", file=getattr(sys, path.suffix[1:]))


@contextlib.contextmanager
def _without_the_main_module() -> Iterator[None]:
    """Otherwise multiprocessing would run the user's script again on every rank."""
    main = sys.modules["__main__"]
    try:
        sys.modules["__main__"] = types.ModuleType("__main__")
        yield
    finally:
        sys.modules["__main__"] = main


def _serve(rank: int, pipe: Any, folder: str, environment: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(environment)
    read_environment()
    torch.set_num_threads(1)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        with open(f"{folder}/{rank}.{name}", "ab") as file:
            os.dup2(file.fileno(), descriptor)
        setattr(sys, name, open(descriptor, "w", 1, "utf-8", "backslashreplace", closefd=False))  # noqa: SIM115
    with open(f"{folder}/{rank}.stack", "w") as stacks:
        faulthandler.enable(stacks)
        if _IS_POSIX:
            import resource

            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            faulthandler.register(signal.SIGUSR1, stacks)
            os.setsid()  # Ctrl-C then reaches the owner alone, which ends the ranks.
            threading.Thread(target=_end_with_the_owner, args=[folder], daemon=True).start()
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                pipe.send_bytes(_answer(rank, pipe.recv_bytes()))
        time.sleep(1)  # The owner has gone, and that thread cleans up.


def _end_with_the_owner(folder: str) -> None:
    owner = multiprocessing.parent_process()
    if owner:
        owner.join()
        shutil.rmtree(folder, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)


def _answer(rank: int, request: bytes) -> bytes:
    try:
        function = pickle.loads(request)
        _habits.note_failed_comparisons()
        return _pickling.dumps(RankResult(rank, "returned", function(rank)))
    except BaseException as error:
        when = time.monotonic()
        step = error.__traceback__
        while step and step.tb_next and step.tb_frame.f_globals.get("__package__") == __package__:
            step = step.tb_next
        text = "".join(traceback.format_exception(type(error), error, step))
        # A mismatch is the fault itself, on whichever rank it is raised.
        is_consequence = stop.is_due_to_a_peer(error) and not hasattr(error, "calls")
        portrait = _pickling.portrait_of(error)
        comparison = _habits.comparison_behind(error)
        failure = RankResult(rank, "raised", portrait, text, when, is_consequence, comparison)
        return _pickling.dumps(failure)
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
