"""Which GPUs this process uses."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import NamedTuple

from safecoll._checks.record import snapshot
from safecoll._torch import devices


class Gpus(NamedTuple):
    """One rank's."""

    host: str = ""
    # By UUID, its index in that process.
    indices: dict[str, int] = {}  # noqa: RUF012
    # The keys of its NCCL groups.
    groups: tuple[str, ...] = ()
    # Whether it has told NCCL that ranks may share a GPU.
    shares_on_purpose: bool = False


def own(groups: Iterable[str]) -> Gpus:
    is_allowed = os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE", "0").strip() != "0"
    has_a_host_of_its_own = "NCCL_HOSTID" in os.environ
    on_purpose = is_allowed or has_a_host_of_its_own
    return Gpus(snapshot.host(), devices.gpus_in_use(), tuple(groups), on_purpose)
