"""Decisions that all ranks take alike."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

import torch

from safecoll._core.collectives.call import Group
from safecoll._core.collectives.general import is_non_member
from safecoll._faults import site
from safecoll._faults.logs import log
from safecoll._faults.text import name_ranks
from safecoll.functional._agreement import exchange
from safecoll.functional._eager import run
from safecoll.functional._group_info import GroupInfo, info_of

_T = TypeVar("_T")
_HAS_ITEM, _ENDED, _FAILED = range(3)


def any_rank(flag: object, *, group: Group = None) -> bool:
    """Whether `flag` is true on any rank. Every rank gets the same answer.

    Args:
        flag: anything with a truth value.
        group: by default all ranks.

    Raises:
        MismatchError, LostRankError: if a rank makes another call, or is gone.

    Examples:
        >>> assert dist.any_rank(rank == 1)
    """
    return _vote("any_rank", flag, "MAX", group)


def all_ranks(flag: object, *, group: Group = None) -> bool:
    """Whether `flag` is true on all ranks. Every rank gets the same answer.

    Args:
        flag: anything with a truth value.
        group: by default all ranks.

    Raises:
        MismatchError, LostRankError: if a rank makes another call, or is gone.

    Examples:
        >>> assert not dist.all_ranks(rank == 1)
    """
    return _vote("all_ranks", flag, "MIN", group)


site.name_in_sites(any_rank, all_ranks)


def _vote(call: str, flag: object, op: str, group: Group) -> bool:
    if is_non_member(call, group):
        return bool(flag)
    own = torch.tensor([bool(flag)], device="cpu")
    return bool(run("all_reduce", own, info_of(call, group), op, 0))


def in_lockstep(iterable: Iterable[_T], *, group: Group = None) -> Iterable[_T]:
    """Iterate until the first rank runs out, at one small collective per item.

    It can be iterated once per epoch, as `iterable` can. It logs once that items were dropped.

    Args:
        iterable: such as a data loader.
        group: by default all ranks.

    Raises:
        RuntimeError: on the other ranks, if one's iterable raises.

    Examples:
        >>> assert list(dist.in_lockstep(range(2 + rank))) == [0, 1]
    """
    return _Lockstep(iterable, group)


class _Lockstep(Generic[_T]):
    """What `in_lockstep` returns."""

    def __init__(self, iterable: Iterable[_T], group: Group) -> None:
        self._iterable = iterable
        self._group = group
        self._has_logged = False

    def __iter__(self) -> Iterator[_T]:
        if is_non_member("in_lockstep", self._group):
            yield from self._iterable
            return
        info = info_of("in_lockstep", self._group)
        iterator = None
        count = 0
        while True:
            held: list[_T] = []
            try:
                iterator = iter(self._iterable) if iterator is None else iterator
                with contextlib.suppress(StopIteration):
                    held.append(next(iterator))
            except Exception:
                exchange([_FAILED], info)
                raise
            states = [state for [state] in exchange([_HAS_ITEM if held else _ENDED], info)]
            if any(states):
                self._end(states, info, count)
                return
            count += 1
            yield held.pop()

    def _end(self, states: list[int], info: GroupInfo, count: int) -> None:
        def ranks_in(wanted: int) -> str:
            return name_ranks(
                [r for r, s in zip(info.members(), states, strict=True) if s == wanted]
            )

        if _FAILED in states:
            raise RuntimeError(f"in_lockstep: the iterable raised on {ranks_in(_FAILED)}.")
        if _HAS_ITEM in states and info.rank == 0 and not self._has_logged:
            self._has_logged = True
            log.warning(
                "safecoll: %s ran out after %d batches; the rest were dropped on %s.",
                *(ranks_in(_ENDED), count, ranks_in(_HAS_ITEM)),
            )
