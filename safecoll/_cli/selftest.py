"""`safecoll selftest`: the main hazards through plain torch and safecoll, side by side."""

import functools
import math
import os
import tempfile
from typing import Any

import torch

import safecoll
from safecoll._cli.hazards import HAZARDS, SelfTestCase
from safecoll._cli.supervisor import DIRECT, PATIENCE, TIMEOUT_SECONDS, CannotStart, Job, Supervisor
from safecoll._faults.text import aligned, name_ranks
from safecoll._torch import features, nccl, torch_dist
from safecoll.testing._rank import LOOPBACK, SHARED_GPU


def selftest() -> int:
    if torch_dist.is_nccl_available():
        gpus = torch.cuda.device_count()
    else:
        gpus = 0
    if all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        return _in_the_launched_job(gpus)
    with tempfile.TemporaryDirectory() as folder:
        connect = functools.partial(_file_store, os.path.join(folder, "store"))
        job = Job(2, {0: 0, 1: 1}, connect, LOOPBACK | (SHARED_GPU if gpus == 1 else {}))
        return _run(Supervisor(job, connect()), has_gpus=gpus > 0)


def _file_store(path: str) -> Any:
    return torch_dist.FileStore(path, -1)


def _job_store(prefix: str) -> Any:
    host = os.environ["MASTER_ADDR"]
    port = int(os.environ["MASTER_PORT"])
    return torch_dist.PrefixStore(prefix, torch_dist.TCPStore(host, port, timeout=PATIENCE))


def _in_the_launched_job(gpus: int) -> int:
    # Rank 0 serves the store through this, unless the launcher does.
    server, rank, size = next(torch_dist.rendezvous("env://", timeout=PATIENCE))
    prefix = f"safecoll-selftest/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    local_rank = int(os.environ.get("LOCAL_RANK", rank))
    job = Job(size, {rank: local_rank}, functools.partial(_job_store, prefix), {})
    supervisor = Supervisor(job, job.connect())
    status = _run(supervisor, has_gpus=all(supervisor.exchange({rank: local_rank < gpus})))
    # No rank may end the job before the table is out, and the server must outlast its clients.
    supervisor.exchange({rank: None})
    if server.add(f"{prefix}/left", 1) == size:
        server.set(f"{prefix}/empty", "")
    if rank == 0:
        server.wait([f"{prefix}/empty"])
    return status


def _run(supervisor: Supervisor, has_gpus: bool) -> int:
    size = supervisor.job.size
    lines = []
    status = 0
    lines.append(f"safecoll {safecoll.__version__}, torch {torch.__version__}, {size} ranks")
    lines += _lost_features()
    for backend in ["gloo", "nccl"] if has_gpus else ["gloo"]:
        try:
            plain, safe = (supervisor.outcomes(backend, name) for name in ("torch", "safecoll"))
        except CannotStart as error:
            lines += ["", f"{backend}: the ranks could not form a group. {error}"]
            # Two NCCL ranks on one GPU are a trick, which says nothing of safecoll if it fails.
            status |= backend == "gloo" or "NCCL_HOSTID" not in supervisor.job.environment
            continue
        table, is_right = report(backend, plain, safe)
        lines += ["", *table, *_paths(supervisor.paths[backend])]
        status |= not is_right
        can_end = size > 1 and nccl.may_end_the_process()
        if can_end and supervisor.paths[backend][0].startswith(DIRECT):
            line, is_right = _deadline(*supervisor.outcome_of_a_lone_call())
            lines.append(line)
            status |= not is_right
    if not has_gpus:
        lines += ["", "nccl: skipped, as there is no GPU for each rank."]
    if 0 in supervisor.job.local_ranks:
        print("\n".join(lines), flush=True)
    return status


def _lost_features() -> list[str]:
    lost = [f"Off: {each.problem}, so {each.loss}." for each in features.ALL if each.problem]
    return lost or ["This torch has all that safecoll uses."]


def _deadline(outcome: str, seconds: float) -> tuple[str, bool]:
    is_right = outcome == "crash (1)" and seconds >= TIMEOUT_SECONDS
    if is_right:
        ending = "ok, it ended its process"
    else:
        ending = f"WRONG, the outcome was a {outcome}"
    case = f"a direct call with no peer and a timeout of {TIMEOUT_SECONDS} s"
    return f"Deadline of {case}: {ending} after {seconds:.0f} s.", is_right


def _paths(by_rank: list[str]) -> list[str]:
    ranks = {path: [r for r, own in enumerate(by_rank) if own == path] for path in by_rank}
    return [
        f"Path{f' on {name_ranks(taking)}' if len(ranks) > 1 else ''}: {path}."
        for path, taking in ranks.items()
    ]


def report(backend: str, plain: list[list[Any]], safe: list[list[Any]]) -> tuple[list[str], bool]:
    """The lines of one backend's table, and whether safecoll got every case right."""
    rows = [(backend, "right answer", "plain torch", "safecoll")]
    right = [0, 0]
    for hazard, *outcomes in zip(HAZARDS, plain, safe, strict=True):
        wrong = [_wrong_ranks(hazard, outcome) for outcome in outcomes]
        # Show a rank that went wrong: safecoll's if there is one.
        shown = next(iter(wrong[1] + wrong[0]), 0)
        cells = [
            f"{'WRONG' if ranks else 'ok   '} {_cell(outcome[shown])}"
            for ranks, outcome in zip(wrong, outcomes, strict=True)
        ]
        title = hazard.title + (f" (rank {shown})" if shown else "")
        rows.append((title, _cell(hazard.right(shown, len(outcomes[0]))), cells[0], cells[1]))
        right = [count + (not ranks) for count, ranks in zip(right, wrong, strict=True)]
    lines = aligned(rows, is_headed=True)
    total = len(HAZARDS)
    lines.append(f"Right: plain torch {right[0]} of {total}, safecoll {right[1]} of {total}.")
    return lines, right[1] == total


def _wrong_ranks(hazard: SelfTestCase, outcome: list[Any]) -> list[int]:
    """The ranks that went wrong, those that crashed first."""
    size = len(outcome)
    wrong = [rank for rank in range(size) if not _agree(outcome[rank], hazard.right(rank, size))]
    return sorted(wrong, key=lambda rank: not str(outcome[rank]).startswith("crash"))


def _agree(seen: Any, right: Any) -> bool:
    if isinstance(seen, str) or isinstance(right, str):
        return bool(seen == right)
    # The tolerance is for means, which NCCL rounds on each rank. Whole sums differ by far more.
    pairs = zip(seen, right, strict=False)
    return len(seen) == len(right) and all(math.isclose(a, b, rel_tol=2e-3) for a, b in pairs)


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return value
    return " ".join(f"{number:g}" for number in value[:8]) + (" ..." if len(value) > 8 else "")
