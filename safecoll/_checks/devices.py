"""Ranks of an NCCL group on one GPU, and ranks that have also made a context on another's."""

import collections
import itertools
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from safecoll._checks import times
from safecoll._checks.exchange.evidence import Evidence, Inquiry, Snapshot
from safecoll._checks.record import summary
from safecoll._checks.watchdog.check import Check, answers_in, encoded
from safecoll._checks.watchdog.monitor import Monitor, Outcome
from safecoll._faults.ranges import to_ranges
from safecoll._faults.report import Report
from safecoll._faults.text import name_ranks, table

_REMEDY = "Try: call torch.cuda.set_device(local_rank) before anything else uses CUDA."


class RankGpus(NamedTuple):
    """The GPUs on which one rank has a CUDA context."""

    host: str = ""
    # By UUID, its index in that process.
    indices: dict[str, int] = {}  # noqa: RUF012
    # The keys of its NCCL groups.
    groups: tuple[str, ...] = ()
    # Whether it has told NCCL that ranks may share a GPU.
    shares_on_purpose: bool = False


def of_this_process(indices: dict[str, int], groups: Iterable[str]) -> RankGpus:
    is_allowed = os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE", "0").strip() != "0"
    has_a_host_of_its_own = "NCCL_HOSTID" in os.environ
    return RankGpus(summary.host(), indices, tuple(groups), is_allowed or has_a_host_of_its_own)


@dataclass
class _Published:
    published: RankGpus | None = None
    next_look: float = -math.inf
    wanted: Inquiry | None = None


def suspect(monitor: Monitor) -> Inquiry | None:
    """A rank publishes its GPUs when they change, and then reads those of its host's ranks."""
    memory = monitor.memory(_Published)
    is_due = monitor.tick.is_hurried or monitor.now >= memory.next_look
    if not is_due or "device" in monitor.verdicts.warnings:
        return memory.wanted
    memory.next_look = monitor.now + times.SHORTEST_PERIOD
    own = _own(monitor)
    if own and own != memory.published:
        channel = monitor.channel
        memory.published = own
        channel.put(f"gpus/{monitor.rank}", own, to_store=False)
        read = {r: channel.get(RankGpus, f"gpus/{r}", from_store=False) for r in channel.shm.peers}
        known = {rank: each for rank, each in read.items() if each} | {monitor.rank: own}
        hearsay = {rank: encoded(each) for rank, each in known.items()}  # NCCL may end some ranks.
        memory.wanted = Inquiry(hearsay=hearsay) if report_on(known) else None
    return memory.wanted


def _own(monitor: Monitor) -> RankGpus | None:
    progress = monitor.registry.progress
    groups = [each.key for each in monitor.registry.call_logs if each.progress]
    return of_this_process(progress.gpus, groups) if progress and groups else None


def extend(monitor: Monitor, inquiry: Inquiry, snapshot: Snapshot) -> Snapshot:
    return snapshot._replace(answer=encoded(_own(monitor)))


def detect(inquiry: Inquiry, evidence: Evidence) -> Report | None:
    return report_on(answers_in(inquiry, evidence, RankGpus))


def conclude(monitor: Monitor, outcome: Outcome) -> None:
    monitor.memory(_Published).wanted = None


CHECK = Check("devices", suspect, detect, extend, conclude=conclude)


def report_on(gpus: Mapping[int, RankGpus]) -> Report | None:
    gpus = {rank: each for rank, each in sorted(gpus.items()) if not each.shares_on_purpose}
    # By UUID, the ranks that use that GPU and no other.
    owners = collections.defaultdict(list)
    for rank, each in gpus.items():
        if len(each.indices) == 1:
            owners[next(iter(each.indices))].append(rank)
    return _of_sharers(gpus, owners) or _of_visitors(gpus, owners)


def _of_sharers(gpus: Mapping[int, RankGpus], owners: Mapping[str, list[int]]) -> Report | None:
    rows: dict[int, tuple[str]] = {}
    for uuid, ranks in owners.items():
        for pair in itertools.combinations(ranks, 2):
            if set(gpus[pair[0]].groups) & set(gpus[pair[1]].groups):
                rows |= {rank: (_name(gpus[rank], uuid),) for rank in pair}
    if not rows:
        return None
    heading = f"{name_ranks(rows)} of an NCCL group share a GPU, which NCCL refuses"
    return _report([heading, *table(rows), _REMEDY], sorted(rows))


def _of_visitors(gpus: Mapping[int, RankGpus], owners: Mapping[str, list[int]]) -> Report | None:
    rows = {
        rank: (f"{_name(each, uuid)}, which is that of {name_ranks(owners[uuid])}",)
        for rank, each in gpus.items()
        for uuid in each.indices
        if uuid in owners and len(each.indices) > 1
    }
    if not rows:
        return None
    lines = [
        f"{name_ranks(rows)} also made a context on another rank's GPU",
        *table(rows),
        _REMEDY,
        "This is only a warning. It takes that GPU's memory, and a call made there can hang.",
    ]
    return _report(lines, sorted(rows))


def _name(gpus: RankGpus, uuid: str) -> str:
    return f"cuda:{gpus.indices[uuid]} on {gpus.host}"


def _report(lines: list[str], ranks: list[int]) -> Report:
    return Report("device", "\n".join(lines), to_ranges(ranks), tuple(ranks))
