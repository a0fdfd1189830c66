"""Runs the self-test's cases in child processes, so that a crash or a hang is only a result."""

from __future__ import annotations

import contextlib
import itertools
import json
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch

import safecoll
from safecoll._checks.record import folder
from safecoll._cli.hazards import HAZARDS, Rank
from safecoll._communicator import communicator_of
from safecoll._config import settings
from safecoll._torch import groups, torch_dist

PATIENCE = timedelta(minutes=5)
_START_SECONDS = 120.0
# Plain torch is expected to hang. safecoll gets time to be right on a busy machine.
_CASE_SECONDS = {"torch": 3.0, "safecoll": 60.0}
_PATH = "path"
_DEADLINE = "deadline"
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
    def __init__(self, job: Job, store: Any) -> None:
        self.job, self._store = job, store
        self._rounds = itertools.count()
        # By backend: the path that each rank's safecoll took, and why.
        self.paths: dict[str, list[str]] = {}
        # A fork server imports torch once and never touches CUDA, so a new team starts at once.
        can_fork = "forkserver" in multiprocessing.get_all_start_methods()
        self._context: Any = multiprocessing.get_context("forkserver" if can_fork else "spawn")
        if can_fork:
            self._context.set_forkserver_preload([__name__])

    def exchange(self, own: dict[int, Any]) -> list[Any]:
        """Every rank's value, given those of the ranks supervised here."""
        prefix = f"exchange/{next(self._rounds)}"
        for rank, value in own.items():
            self._store.set(f"{prefix}/{rank}", json.dumps(value))
        return [json.loads(self._store.get(f"{prefix}/{rank}")) for rank in range(self.job.size)]

    def outcomes(self, backend: str, library: str) -> list[list[Any]]:
        """For each hazard, what each rank saw: a list of numbers, or a word for what went wrong."""
        found: list[list[Any]] = []
        while len(found) < len(HAZARDS):
            with self._team(backend, library) as team:
                if library == "safecoll" and not found:
                    self.paths[backend] = self._ask(team, _PATH, _CASE_SECONDS[library])
                for index in range(len(found), len(HAZARDS)):
                    found.append(self._ask(team, index, _CASE_SECONDS[library]))
                    if HAZARDS[index].is_corrupting or any(isinstance(v, str) for v in found[-1]):
                        break
        return found

    def outcome_of_a_lone_call(self) -> tuple[str, float]:
        """What becomes of rank 0 when no peer joins its direct call, and after how many seconds."""
        with self._team("nccl", "safecoll") as team:
            self._ask(team, _PATH, _CASE_SECONDS["safecoll"])
            start = time.monotonic()
            return self._ask(team, _DEADLINE, TIMEOUT_SECONDS + 15)[0], time.monotonic() - start

    @contextlib.contextmanager
    def _team(self, backend: str, library: str) -> Iterator[dict[int, Any]]:
        team, prefix = {}, f"team/{next(self._rounds)}"
        try:
            for rank in self.job.local_ranks:
                ours, theirs = self._context.Pipe()
                arguments = (self.job, rank, prefix, backend, library, theirs)
                process = self._context.Process(target=_child, args=arguments, daemon=True)
                process.start()
                theirs.close()
                team[rank] = process, ours
            for rank, state in enumerate(self._collect(team, _START_SECONDS)):
                if state != _READY:
                    raise CannotStart(f"rank {rank}: {state}")
            yield team
        finally:
            for process, _ in team.values():
                process.kill()
                process.join()
            folder.sweep(settings.shm_dir)

    def _ask(self, team: dict[int, Any], question: int | str, seconds: float) -> list[Any]:
        for _, pipe in team.values():
            with contextlib.suppress(ConnectionError):  # A crash shows when collecting.
                pipe.send(question)
        return self._collect(team, seconds)

    def _collect(self, team: dict[int, Any], seconds: float) -> list[Any]:
        deadline, own = time.monotonic() + seconds, {}
        for rank, (process, pipe) in team.items():
            try:
                own[rank] = (
                    pipe.recv() if pipe.poll(max(deadline - time.monotonic(), 0)) else "hang"
                )
            except (EOFError, ConnectionError):
                process.join()
                code = process.exitcode
                own[rank] = f"crash ({signal.Signals(-code).name if code < 0 else code})"
        return self.exchange(own)


def _child(job: Job, rank: int, prefix: str, backend: str, library: str, pipe: Any) -> None:
    _keep_crashes_quiet()
    torch.set_num_threads(1)
    os.environ.update({name: value.format(rank=rank) for name, value in job.environment.items()})
    safecoll.unpatch()  # Under `safecoll run`, plain torch must still be plain.
    if settings.checks == "off":
        safecoll.configure(checks="on")
    dist: Any = safecoll if library == "safecoll" else torch_dist
    try:
        device = torch.device("cpu")
        if backend == "nccl":
            device = torch.device("cuda", job.local_ranks[rank] % torch.cuda.device_count())
            torch.cuda.set_device(device)
        store = torch_dist.PrefixStore(prefix, job.connect())
        bound = {"device_id": device} if backend == "nccl" else {}
        dist.init_process_group(backend, store=store, rank=rank, world_size=job.size, **bound)
        torch_dist.all_reduce(torch.zeros(1, device=device))
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {error}")
        return
    pipe.send(_READY)
    while True:
        question, own = pipe.recv(), Rank(dist, rank, job.size, device)
        try:
            if question == _PATH:
                pipe.send(_path_of_a_call(device))
            elif question == _DEADLINE:
                pipe.send(_call_alone(rank, device))
            else:
                pipe.send(HAZARDS[question].run(own).flatten().tolist())
        except Exception as error:
            pipe.send(type(error).__name__)


def _path_of_a_call(device: torch.device) -> str:
    for _ in range(2):  # The first may only start the self-check.
        safecoll.all_reduce(value := torch.zeros(1, device=device))
        value.item()
    if reason := communicator_of(groups.default_group(), device.type).transport.detour:
        return f"through torch, because {reason}"
    reason = (
        "nothing is lost by that" if settings.nccl == "auto" else 'the setting nccl is "direct"'
    )
    return f"{DIRECT}, because {reason}"


def _call_alone(rank: int, device: torch.device) -> str:
    if rank == 0:
        groups.set_timeout(groups.default_group(), timedelta(seconds=TIMEOUT_SECONDS))
        safecoll.all_reduce(value := torch.zeros(1, device=device))
        value.item()
    return "return"


def _keep_crashes_quiet() -> None:
    silence = os.open(os.devnull, os.O_WRONLY)
    os.dup2(silence, 1)
    os.dup2(silence, 2)
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
