"""`safecoll status`: where the ranks are of each job that has a rank on this host."""

import collections
import contextlib
import json
import mmap
import os
import statistics
from typing import Any

from safecoll._checks import status, times
from safecoll._checks.record import folder, summary
from safecoll._checks.record.shared_table import RankFile
from safecoll._checks.start_up.check import seconds_between_looks
from safecoll._checks.status import Count, RankStatus
from safecoll._faults.ranges import includes
from safecoll._faults.text import aligned, name_ranks

_MAX_ROWS = 20
# Among ranks that are equally far behind, the suspicious come first.
_STATES = ("absent", "unknown", "dead", "frozen", "left", "running", "starting", "waiting")
_NOTABLY_LESS = 0.05
_ALIKE_IN = ("state", "behind", "call", "call_line", "line")
_HEADING = (
    "ranks",
    "host",
    "pid",
    "state",
    "for",
    "calls",
    "behind",
    "waiting",
    "latest call",
    "now at",
)


def print_status(shm_dir: str, *, as_json: bool) -> None:
    jobs = running_jobs(shm_dir)
    if as_json:
        print(json.dumps({"jobs": jobs}, indent=1))
    elif not jobs:
        print(f"No job with safecoll's checks is running on this host (looked in {shm_dir}).")
    else:
        print("\n\n".join(map(text_of, jobs)))


def running_jobs(shm_dir: str) -> list[dict[str, Any]]:
    jobs = []
    with contextlib.suppress(OSError):
        for name, path in folder.jobs_in(shm_dir).items():
            files = _files_in(path)
            if any(file.state == "alive" for file in files.values()):
                size = max(summary.note_of(file).size for file in files.values())
                ranks = ranks_of(_statuses(path, files, size))
                jobs.append({"job": name, "world_size": size, "ranks": ranks})
    return jobs


def _files_in(path: str) -> dict[int, RankFile]:
    files = {}
    with contextlib.suppress(OSError):
        for name in os.listdir(path):
            rank = name.removesuffix(folder.SUFFIX)
            if rank.isdigit():
                with contextlib.suppress(OSError, ValueError):
                    descriptor = os.open(os.path.join(path, name), os.O_RDONLY)
                    files[int(rank)] = RankFile(descriptor, mmap.ACCESS_READ)
    return files


def _statuses(path: str, files: dict[int, RankFile], size: int) -> dict[int, RankStatus]:
    """Ask the job where its ranks are, and read this host's frozen ranks from their files."""
    seconds = times.ASKING_FOR_THE_STATUS + 3 * seconds_between_looks(size)
    told = status.ask(path, seconds)
    local = {rank: status.status_of(file, file.state) for rank, file in files.items()}
    is_starting = any(each.state == "starting" for each in told.values())
    unseen = RankStatus("absent" if is_starting else "unknown")
    # The answers are of one moment, so their counts can be compared.
    return (
        dict.fromkeys(range(size), unseen)
        | local
        | {
            rank: each
            for rank, each in told.items()
            if each.state != "unknown" or rank not in local
        }
    )


def ranks_of(seen: dict[int, RankStatus]) -> list[dict[str, Any]]:
    """The laggards come first."""
    furthest: dict[int, Count] = {}
    for each in seen.values():
        for key, count in each.counts.items():
            furthest[key] = max(furthest.get(key, count), count)
    ranks = []
    for rank, each in seen.items():
        fields = {"rank": rank, **each._asdict(), "behind": _behind(rank, each, furthest)}
        del fields["counts"]
        ranks.append(fields)
    return sorted(ranks, key=lambda r: (-r["behind"], _STATES.index(r["state"]), r["rank"]))


def _behind(rank: int, own: RankStatus, furthest: dict[int, Count]) -> int:
    if own.seconds is None:  # Nothing is known of its calls.
        return 0
    behind = 0
    for key, (number, members) in furthest.items():
        if key in own.counts:
            behind += number - own.counts[key].number
        elif includes(members, rank):
            behind += number
    return behind


def text_of(job: dict[str, Any]) -> str:
    alike = collections.defaultdict(list)
    slow = _waiting_least(job["ranks"])
    for rank in job["ranks"]:
        alike[rank["rank"] in slow, tuple(rank[name] for name in _ALIKE_IN)].append(rank)
    folded = list(alike.values())
    lines = aligned([_HEADING, *map(_row_of, folded[:_MAX_ROWS])])
    rest = [rank["rank"] for ranks in folded[_MAX_ROWS:] for rank in ranks]
    if rest:
        lines.append(f"and {name_ranks(rest)}; see --json")
    return "\n  ".join([f"job {job['job']}: {job['world_size']} ranks", *lines])


def _waiting_least(ranks: list[dict[str, Any]]) -> set[int]:
    """Return the ranks that wait least, which get rows of their own."""
    shares = _shares_of(ranks)
    usual = statistics.median_high(shares.values()) if shares else 0
    return {rank for rank, share in shares.items() if share < usual - _NOTABLY_LESS}


def _shares_of(ranks: list[dict[str, Any]]) -> dict[int, float]:
    shares = {rank["rank"]: rank["waiting_share"] for rank in ranks}
    return {rank: share for rank, share in shares.items() if share is not None}


def _row_of(ranks: list[dict[str, Any]]) -> list[str]:
    first = ranks[0]
    hosts = {rank["host"] for rank in ranks} - {None}
    seconds = [rank["seconds"] for rank in ranks if rank["seconds"] is not None]
    row = dict.fromkeys(_HEADING, "-")
    row["ranks"] = name_ranks(rank["rank"] for rank in ranks).partition(" ")[2]
    row["state"] = first["state"]
    if hosts:
        row["host"] = f"{len(hosts)} hosts" if len(hosts) > 1 else hosts.pop()
    if len(ranks) == 1 and first["pid"]:
        row["pid"] = str(first["pid"])
    if seconds:
        row["for"] = f"{max(seconds):.0f} s"
        row["calls"] = str(max(rank["calls"] for rank in ranks))
        row["behind"] = str(first["behind"])
    percents = sorted(round(100 * share) for share in _shares_of(ranks).values())
    if percents:
        row["waiting"] = "-".join(map(str, sorted({percents[0], percents[-1]}))) + "%"
    if first["call"]:
        row["latest call"] = f"{first['call']}, {first['call_line']}"
    if first["line"]:
        row["now at"] = first["line"]
    return list(row.values())
