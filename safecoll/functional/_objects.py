"""Collectives of Python objects. They unpickle what peers send, as torch's do."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any, TypeVar, overload

import torch

from safecoll._core.collectives.call import Group
from safecoll._core.collectives.general import is_non_member
from safecoll._faults import site
from safecoll._faults.errors import with_message
from safecoll._faults.text import name_ranks
from safecoll._torch.compiler import is_compiling, run_eagerly, run_uncompiled_after_graph_break
from safecoll.functional._agreement import exchange, exchange_json
from safecoll.functional._eager import run
from safecoll.functional._group_info import GroupInfo, info_of, own_device

_T = TypeVar("_T")


def all_gather_object(obj: _T, *, group: Group = None) -> list[_T]:
    """A copy of every rank's `obj`. Tensors from a GPU land on this rank's device.

    Args:
        obj: anything that pickles. Use it only among ranks that you trust.
        group: by default all ranks.

    Raises:
        TypeError: on every rank, naming the one on which an object does not pickle or unpickle.

    Examples:
        >>> functional.all_gather_object({"rank": rank})
        [{'rank': 0}, {'rank': 1}]
    """
    return _share("all_gather", obj, "", None, group)


def gather_object(obj: _T, dst: int | None = None, *, group: Group = None) -> list[_T]:
    """As `all_gather_object` on one rank. The others get an empty list.

    Args:
        obj: anything that pickles. Use it only among ranks that you trust.
        dst: a global rank; by default the group's first.
        group: by default all ranks.

    Raises:
        TypeError: on every rank, naming the one on which an object does not pickle or unpickle.
        ValueError: if `dst` is not in the group.

    Examples:
        >>> assert functional.gather_object(rank, 0) == ([0, 1] if rank == 0 else [])
    """
    return _share("gather", obj, "dst", dst, group)


@overload
def broadcast_object(obj: None = None, src: int | None = None, *, group: Group = None) -> Any: ...
@overload
def broadcast_object(obj: _T | None, src: int | None = None, *, group: Group = None) -> _T: ...
def broadcast_object(obj: Any = None, src: int | None = None, *, group: Group = None) -> Any:
    """A copy of one rank's `obj`. Tensors from a GPU land on this rank's device.

    Args:
        obj: anything that pickles; it is ignored on other ranks. Use it only among ranks that you
            trust.
        src: a global rank; by default the group's first.
        group: by default all ranks.

    Raises:
        TypeError: on every rank, naming the one on which the object does not pickle or unpickle.
        ValueError: if `src` is not in the group.

    Examples:
        >>> functional.broadcast_object(f"run-{rank}", 0)
        'run-0'
    """
    return next(iter(_share("broadcast", obj, "src", src, group)), None)


site.name_in_sites(all_gather_object, gather_object, broadcast_object)


def dumps(value: object) -> bytes:
    saved = io.BytesIO()
    torch.save(value, saved)
    return saved.getvalue()


def loads(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location=_on_own_device, weights_only=False)


def _on_own_device(storage: Any, location: str) -> Any:
    """Loading onto the sender's GPU would create a context there."""
    if not location.startswith("cuda"):
        return None
    if torch.cuda.is_available():
        return storage.cuda(own_device(prefers_gpu=True).index)
    return storage


@run_uncompiled_after_graph_break
def _share(kind: str, value: Any, name: str, rank: int | None, group: Group) -> list[Any]:
    if is_compiling():
        return run_eagerly(_share, kind, value, name, rank, group)  # type: ignore[no-any-return]
    call = f"{kind}_object"
    if is_non_member(call, group):
        return []
    info = info_of(call, group)
    root = info.root(call, name, rank)
    data = b""
    problem = None
    try:
        data = dumps(value) if kind != "broadcast" or info.rank == root else b""
    except Exception as error:
        problem = error
    sizes = [size for [size] in exchange([-1 if problem else len(data)], info)]
    _raise_on_all(call, "pickle", problem, [size < 0 for size in sizes], info)

    own = torch.frombuffer(bytearray(data.ljust(max(sizes))), dtype=torch.uint8)
    rows = run(kind, own, info, "SUM", root).view(-1, max(sizes))
    results = []
    try:
        for row, size in zip(rows, [sizes[root]] if kind == "broadcast" else sizes, strict=False):
            room = bytearray(size)
            torch.frombuffer(room, dtype=torch.uint8).copy_(row[:size])
            results.append(loads(bytes(room)))
    except Exception as error:
        problem = error
    failed = [bool(flag) for [flag] in exchange([problem is not None], info)]
    _raise_on_all(call, "unpickle", problem, failed, info)
    return results


def _raise_on_all(
    call: str, verb: str, problem: Exception | None, failed: Sequence[bool], info: GroupInfo
) -> None:
    if any(failed):
        reason = next(filter(None, exchange_json(problem and f"{problem!r:.300}", info)))
        ranks = name_ranks(r for r, has in zip(info.members(), failed, strict=True) if has)
        message = (
            f"{call}: an object does not {verb} on {ranks}: {reason}. Pass plain data, or "
            "instances of classes that every rank can import."
        )
        raise with_message(TypeError, message) from problem
