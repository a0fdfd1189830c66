"""Torch's private names that only the checks use, to see every group and every call."""

from __future__ import annotations

import functools
import json
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from safecoll._torch import VERSION, C, c10d, c10d_bindings, features, groups, stores, untyped_torch
from safecoll._torch.changes import Changes
from safecoll._torch.groups import (
    _configured_backends,
    all_groups,
    backend_name,
    default_group,
    device_types,
    group_ranks,
    has_run_a_collective,
)
from safecoll._torch.nccl import ONE_DEVICE_BACKENDS

unbox_group: Callable[[Any], Any] = getattr(c10d.ProcessGroup, "unbox", id)


def is_fake(group: Any) -> bool:
    """Whether torch's `fake` backend serves it. Before torch 2.8 that has no name of its own."""
    return "fake" in (*_configured_backends(group).values(), backend_name(group, "cpu"))


def members_in_this_job(group: Any) -> list[int] | None:
    """The global ranks in their order in the group, or None if any process is of another job.

    Trainers make such groups with an inference engine, on a store that is not the job's. The
    "global ranks" that they register for it are made up.
    """
    ranks = group_ranks(group) or {}
    members = sorted(ranks, key=ranks.__getitem__)
    world = default_group()
    if len(members) != group.size() or max(members) >= world.size():
        return None
    if members[group.rank()] != world.rank():
        return None
    own, jobs = (c10d._world.pg_map[each][1] for each in (group, world))
    if not stores.are_the_same(own, jobs):
        return None
    return members


def that_may_have_been_used() -> list[Any]:
    """Return the groups that may have had a send or a receive. Only Gloo's count of calls tells."""

    def is_unused(group: Any) -> bool:
        is_gloo = {backend_name(group, each) for each in device_types(group)} == {"gloo"}
        return is_gloo and not has_run_a_collective(group, device_types(group)[0])

    return [group for group in all_groups() if not is_unused(group)]


def sender_of(work: Any) -> int:
    """The group rank from which a finished receive came."""
    return int(work._source_rank())


def follow_new_groups(changes: Changes, on_new: Callable[[Sequence[int]], None]) -> None:
    """Pass on the ranks of each group that is named by its place in the order of all."""
    if not features.NEW_GROUPS.works:
        return
    original = c10d._process_group_name

    def naming(ranks: Sequence[int], use_hashed_name: bool, *args: Any, **kwargs: Any) -> Any:
        if ranks and not use_hashed_name:
            on_new([int(rank) for rank in ranks])  # They may be NumPy's.
        return original(ranks, use_hashed_name, *args, **kwargs)

    changes.replace(vars(c10d), "_process_group_name", naming)


def has_one_queue(group: Any, backend_name: str) -> bool:
    """Whether unbatched p2p calls share the group's communicator. If not, each pair has one."""
    is_eager = VERSION >= (2, 8) and getattr(group, "bound_device_id", None) is not None
    return backend_name == "nccl2" or (backend_name == "nccl" and is_eager)


def unfinished_collectives(group: Any) -> set[int]:
    """The flight recorder's numbers of those on the group. It lags by up to a second."""
    name = groups.backend_name(group, "cuda")
    try:
        if name in ONE_DEVICE_BACKENDS:
            dump = c10d_bindings._dump_fr_trace_json(True, True, name)
        else:
            dump = c10d_bindings._dump_nccl_trace_json(True, True)
    except (AttributeError, TypeError, RuntimeError):
        return set()
    return {
        entry["record_id"]
        for entry in json.loads(dump).get("entries", ())
        if entry["process_group"][0] == group.group_name and not entry["is_p2p"]
    }


# The threads inside `_time_estimator`, whose calls NCCL only simulates.
estimating: set[int] = set()


def follow_estimates(changes: Changes) -> None:
    """Keep `estimating` up to date."""

    def note(change: Callable[[int], None], call: Callable[[], Any], *_: object) -> Any:
        returned = call()
        change(threading.get_ident())
        return returned

    start, end = (functools.partial(note, each) for each in (estimating.add, estimating.discard))
    changes.listen({"_start_time_estimate": start, "_end_time_estimate": end})


def below_wait_tensor() -> Callable[..., Any]:
    """Runs the functional collectives' wait, with the keys that it is given."""
    operator = untyped_torch.ops._c10d_functional.wait_tensor.default
    redispatch: Callable[..., Any] = operator._handle.redispatch_boxed
    return redispatch


def library_of_functional_collectives() -> torch.library.Library:
    return torch.library.Library("_c10d_functional", "IMPL")


def keys_below_backend_select() -> Any:
    return C._dispatch_keyset_full_after(C.DispatchKey.BackendSelect)


def destroy_library(library: Any) -> None:
    library._destroy()
