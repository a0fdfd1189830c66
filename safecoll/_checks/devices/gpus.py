"""Which GPUs this process uses."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterable
from typing import NamedTuple

from safecoll._checks import times
from safecoll._checks.record import snapshot
from safecoll._torch import devices


class RankGpus(NamedTuple):
    """The GPUs on which one rank has a CUDA context."""

    host: str = ""
    # By UUID, its index in that process.
    indices: dict[str, int] = {}  # noqa: RUF012
    # The keys of its NCCL groups.
    groups: tuple[str, ...] = ()
    # Whether it has told NCCL that ranks may share a GPU.
    shares_on_purpose: bool = False


class GpusInUse:
    """The GPUs on which this process has a context, as the program's threads last saw them.

    The watchdog does not ask CUDA itself, since that can wait for the driver's lock with the GIL.
    """

    def __init__(self) -> None:
        self.indices: dict[str, int] = {}
        self._looked_at = -math.inf

    def update(self) -> None:
        now = time.monotonic()
        if now - self._looked_at >= times.SHORTEST_PERIOD or not self.indices:
            self._looked_at = now
            self.indices = devices.gpus_in_use()


def own(indices: dict[str, int], groups: Iterable[str]) -> RankGpus:
    is_allowed = os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE", "0").strip() != "0"
    has_a_host_of_its_own = "NCCL_HOSTID" in os.environ
    on_purpose = is_allowed or has_a_host_of_its_own
    return RankGpus(snapshot.host(), indices, tuple(groups), on_purpose)
