"""Ranks of an NCCL group on one GPU, and ranks that have also made a context on another's."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Mapping

from safecoll._checks.devices.gpus import RankGpus
from safecoll._faults.ranges import to_ranges
from safecoll._faults.report import Report
from safecoll._faults.text import name_ranks, table

_REMEDY = "Try: call torch.cuda.set_device(local_rank) before anything else uses CUDA."


def detect(gpus: Mapping[int, RankGpus]) -> Report | None:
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
