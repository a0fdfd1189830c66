"""Lets some ranks work alone while the rest wait."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from safecoll._core.collectives.call import Group
from safecoll._faults import site
from safecoll.functional import _objects

_T = TypeVar("_T")


def run_on_main(fn: Callable[..., _T], /, *args: Any, per_node: bool = False, **kwargs: Any) -> _T:
    """Call `fn(*args, **kwargs)` on rank 0, and return its result on every rank.

    The others wait for as long as it takes. Inside `run_on_main` or `main_first`, it is a plain
    call.

    Args:
        fn: it must not call collectives, and its result must pickle.
        args, kwargs: for `fn`.
        per_node: give each node a main rank of its own, its first.

    Raises:
        Exception: on every rank, if the work raises on one. It is of the original's class.
        LostRankError: if a working rank dies.

    Examples:
        >>> assert dist.run_on_main(dist.get_rank) == 0
    """
    if not callable(fn):
        raise TypeError(
            f"run_on_main: fn is of type {type(fn).__name__}. Pass the function itself."
        )
    from safecoll._coordination.meeting import meet

    meeting = meet("run_on_main", per_node, None)
    if meeting is None:
        return fn(*args, **kwargs)
    saved = b""
    with meeting.turn(meeting.mains) as is_ours:
        if is_ours:
            result = fn(*args, **kwargs)
            saved = _objects.dumps(result)
    shared = meeting.share(saved)
    if is_ours:
        return result
    return cast("_T", _objects.loads(shared))


@contextlib.contextmanager
def main_first(*, per_node: bool = False, group: Group = None) -> Iterator[None]:
    """Run the block on the group's first rank, and then on all the others.

    All ranks leave together, however long that takes. The block must not call collectives. Inside
    another such block, it has no effect.

    Args:
        per_node: give each node a main rank of its own, its first.
        group: by default all ranks.

    Raises:
        Exception: on every rank, if the work raises on one. It is of the original's class.
        LostRankError: if a working rank dies.

    Examples:
        >>> with dist.main_first():
        ...     data = list(range(9))  # The main rank fills a cache, and the others read it.
    """
    from safecoll._coordination.meeting import meet

    meeting = meet("main_first", per_node, group)
    if meeting is None:
        yield
        return
    others = [rank for rank in range(meeting.info.size) if rank not in meeting.mains]
    for ranks in (meeting.mains, others):
        with meeting.turn(ranks) as is_ours:
            if is_ours:
                yield


site.name_in_sites(run_on_main, main_first)
