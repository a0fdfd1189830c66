"""`safecoll status`: where this host's ranks are, from their boards. It only reads."""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import time
from typing import Any

from safecoll._checks import times
from safecoll._checks.record import folder, snapshot
from safecoll._checks.record.board import File
from safecoll._checks.record.snapshot import Snapshot
from safecoll._faults.text import aligned


def print_status(shm_dir: str, *, as_json: bool) -> None:
    jobs = running_jobs(shm_dir)
    if as_json:
        print(json.dumps({"jobs": jobs}, indent=1))
    elif not jobs:
        print(f"No job with safecoll's checks is running on this host (looked in {shm_dir}).")
    else:
        print("\n\n".join(map(_text, jobs)))


def running_jobs(shm_dir: str) -> list[dict[str, Any]]:
    jobs = []
    with contextlib.suppress(OSError):
        for name, path in folder.jobs_in(shm_dir).items():
            seen = _read(path)
            if any(state == "alive" for state, _ in seen.values()):
                ranks = [_rank(rank, state, own, seen) for rank, (state, own) in seen.items()]
                ranks.sort(key=lambda r: (-r["behind"], r["state"] == "waiting", r["rank"]))
                size = max(own.note.size for _, own in seen.values())
                jobs.append({"job": name, "world_size": size, "ranks": ranks})
    return jobs


def _read(path: str) -> dict[int, tuple[str, Snapshot]]:
    seen: dict[int, tuple[str, Snapshot]] = {}
    with contextlib.suppress(OSError):
        for name in os.listdir(path):
            rank = name.removesuffix(folder.SUFFIX)
            if rank.isdigit():
                with contextlib.suppress(OSError, ValueError):
                    file = File(os.open(os.path.join(path, name), os.O_RDONLY), mmap.ACCESS_READ)
                    seen[int(rank)] = file.state, snapshot.of(file)
    return seen


def _rank(
    rank: int, state: str, own: Snapshot, seen: dict[int, tuple[str, Snapshot]]
) -> dict[str, Any]:
    note = own.note
    latest = own.latest
    furthest: dict[int, int] = {}
    for _, other in seen.values():
        for key, lane in other.collectives.items():
            if lane.has(rank) or key in own.lanes:
                furthest[key] = max(furthest.get(key, 0), lane.number)
    behind = sum(
        n - (own.lanes[key].number if key in own.lanes else 0) for key, n in furthest.items()
    )
    if state == "alive":
        is_frozen = time.time() - note.time > times.FROZEN
        if is_frozen:
            state = "frozen"
        else:
            state = "waiting" if note.is_waiting else "running"
    return {
        "rank": rank,
        "pid": note.pid,
        "state": state,
        "calls": sum(lane.number for lane in own.lanes.values()),
        "behind": behind,
        "call": f"{latest.call} on {latest.title}" if latest and latest.call else None,
        "call_line": latest.site if latest and latest.call else None,
        "line": note.where,
    }


def _text(job: dict[str, Any]) -> str:
    rows = [["rank", "pid", "state", "calls", "behind", "latest call", "now at"]]
    for rank in job["ranks"]:
        if rank["call"]:
            call = f"{rank['call']}, {rank['call_line']}"
        else:
            call = "none"
        numbers = [str(rank[name]) for name in ("rank", "pid", "state", "calls", "behind")]
        rows.append([*numbers, call, rank["line"] or "unknown"])
    heading = f"job {job['job']}: {len(job['ranks'])} of {job['world_size']} ranks are on this host"
    return "\n  ".join([heading, *aligned(rows)])
