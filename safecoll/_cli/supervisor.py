"""Runs the self-test's cases in child processes, so that a crash or a hang is only a result."""

import contextlib
import functools
import itertools
import json
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch

import safecoll
from safecoll._checks.record import folder
from safecoll._cli.hazards import HAZARDS, Rank
from safecoll._core.communicator import communicator_of
from safecoll._core.settings import settings
from safecoll._torch import groups, torch_dist
from safecoll.testing._team import RankResult, Team

PATIENCE = timedelta(minutes=5)
_START_SECONDS = 120.0
# Plain torch is expected to hang. safecoll gets time to be right on a busy machine.
_CASE_SECONDS = {"torch": 3.0, "safecoll": 60.0}
_READY = "ready"
DIRECT = "direct to libnccl"
TIMEOUT_SECONDS = 2


class CannotStart(Exception):
    """The ranks could not form a group."""


@dataclass(frozen=True)
class Job:
    """The ranks that this process supervises, and how they find all the others."""

    size: int
    local_ranks: dict[int, int]
    connect: Callable[[], Any]
    environment: dict[str, str]


class Supervisor:
    """Starts the self-test's ranks for one process, and collects their results.

    That of one process's ranks. Under torchrun, supervisors share results through a store.
    """

    def __init__(self, job: Job, store: Any) -> None:
        self.job = job
        self._store = store
        self._rounds = itertools.count()
        # By backend: the path that each rank's safecoll took, and why.
        self.paths: dict[str, list[str]] = {}

    def exchange(self, own: dict[int, Any]) -> list[Any]:
        """Every rank's value, given those of the ranks supervised here."""
        prefix = f"exchange/{next(self._rounds)}"
        for rank, value in own.items():
            self._store.set(f"{prefix}/{rank}", json.dumps(value))
        return [json.loads(self._store.get(f"{prefix}/{rank}")) for rank in range(self.job.size)]

    def outcomes(self, backend: str, library: str) -> list[list[Any]]:
        """Return what each rank saw of each hazard: its numbers, or a word for what went wrong."""
        found: list[list[Any]] = []
        seconds = _CASE_SECONDS[library]
        while len(found) < len(HAZARDS):
            with self._team(backend, library) as team:
                if library == "safecoll" and not found:
                    self.paths[backend] = self._ask(team, _path_of_a_call, seconds)
                for index in range(len(found), len(HAZARDS)):
                    found.append(self._ask(team, functools.partial(_try, index), seconds))
                    if HAZARDS[index].is_corrupting or any(isinstance(v, str) for v in found[-1]):
                        break
        return found

    def outcome_of_a_lone_call(self) -> tuple[str, float]:
        """What becomes of rank 0 when no peer joins its direct call, and after how many seconds."""
        with self._team("nccl", "safecoll") as team:
            self._ask(team, _path_of_a_call, _CASE_SECONDS["safecoll"])
            start = time.monotonic()
            return self._ask(team, _call_alone, TIMEOUT_SECONDS + 15)[0], time.monotonic() - start

    @contextlib.contextmanager
    def _team(self, backend: str, library: str) -> Iterator[Team]:
        join = functools.partial(_join, self.job, f"team/{next(self._rounds)}", backend, library)
        try:
            with Team(self.job.local_ranks, self.job.environment, is_quiet=True) as team:
                for rank, state in enumerate(self._ask(team, join, _START_SECONDS)):
                    if state != _READY:
                        raise CannotStart(f"rank {rank}: {state}")
                yield team
        finally:
            folder.sweep(settings.shm_dir)

    def _ask(self, team: Team, question: Callable[[int], object], seconds: float) -> list[Any]:
        outcomes = team.call(question, seconds, waits_for_all=True)
        return self.exchange({outcome.rank: _in_a_word(outcome) for outcome in outcomes})


def _in_a_word(outcome: RankResult) -> Any:
    kind = outcome.kind
    value = outcome.value
    if kind == "crashed":
        return f"crash ({signal.Signals(-value).name if value < 0 else value})"
    if kind == "hung":
        return "hang"
    if kind == "raised":
        return value[1]
    return value


# On a rank

_own: Rank


def _join(job: Job, prefix: str, backend: str, library: str, rank: int) -> str:
    global _own
    safecoll.unpatch()  # Under `safecoll run`, plain torch must still be plain.
    if settings.checks in ("off", "warn"):
        safecoll.configure(checks="on")
    dist: Any = safecoll if library == "safecoll" else torch_dist
    try:
        device = torch.device("cpu")
        if backend == "nccl":
            device = torch.device("cuda", job.local_ranks[rank] % torch.cuda.device_count())
            torch.cuda.set_device(device)
        store = torch_dist.PrefixStore(prefix, job.connect())
        bound = groups.binding_to(device) if backend == "nccl" else {}
        dist.init_process_group(backend, store=store, rank=rank, world_size=job.size, **bound)
        torch_dist.all_reduce(torch.zeros(1, device=device))
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    _own = Rank(dist, rank, job.size, device)
    return _READY


def _try(index: int, rank: int) -> Any:
    try:
        return HAZARDS[index].run(_own).flatten().tolist()
    except ValueError:  # Safecoll's is of a subclass.
        return "ValueError"


def _path_of_a_call(rank: int) -> str:
    device = _own.device
    for _ in range(2):  # The first may only start the self-check.
        value = torch.zeros(1, device=device)
        safecoll.all_reduce(value)
        value.item()
    reason = communicator_of(groups.default_group(), device.type).transport.why_not_direct
    if reason:
        return f"through torch, because {reason}"
    if settings.nccl == "auto":
        reason = "nothing is lost by that"
    else:
        reason = 'the setting nccl is "direct"'
    return f"{DIRECT}, because {reason}"


def _call_alone(rank: int) -> str:
    if rank == 0:
        groups.set_timeout(groups.default_group(), timedelta(seconds=TIMEOUT_SECONDS))
        value = torch.zeros(1, device=_own.device)
        safecoll.all_reduce(value)
        value.item()
    return "return"
