"""Helpers that keep control flow the same on all ranks."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import torch

from safecoll._checks.report import name_ranks
from safecoll._dropin.call import Group
from safecoll._dropin.elsewhere import is_outsider
from safecoll._errors import log
from safecoll._functional import turns
from safecoll._functional.agreement import exchange
from safecoll._functional.primitives import run
from safecoll._functional.team import Team, team_of

_T = TypeVar("_T")
_HAS_ITEM, _ENDED, _FAILED = range(3)


def any_rank(flag: object, *, group: Group = None) -> bool:
    """Whether `flag` is true on any rank. Every rank gets the same answer."""
    return _vote("any_rank", flag, "MAX", group)


def all_ranks(flag: object, *, group: Group = None) -> bool:
    """Whether `flag` is true on all ranks. Every rank gets the same answer."""
    return _vote("all_ranks", flag, "MIN", group)


def _vote(call: str, flag: object, op: str, group: Group) -> bool:
    if is_outsider(call, group):
        return bool(flag)
    own = torch.tensor([bool(flag)], device="cpu")
    return bool(run("all_reduce", own, team_of(call, group), op, 0))


def in_lockstep(iterable: Iterable[_T], *, group: Group = None) -> Iterable[_T]:
    """Iterate until the first rank runs out, at one small collective per item.

    It can be iterated once per epoch, as `iterable` can. It logs once that items were dropped.
    """
    return _Lockstep(iterable, group)


class _Lockstep(Generic[_T]):
    def __init__(self, iterable: Iterable[_T], group: Group) -> None:
        self._iterable, self._group, self._has_logged = iterable, group, False

    def __iter__(self) -> Iterator[_T]:
        if is_outsider("in_lockstep", self._group):
            yield from self._iterable
            return
        team, iterator, count = team_of("in_lockstep", self._group), None, 0
        while True:
            held: list[_T] = []
            try:
                iterator = iter(self._iterable) if iterator is None else iterator
                with contextlib.suppress(StopIteration):
                    held.append(next(iterator))
            except Exception:
                exchange([_FAILED], team)
                raise
            states = [state for [state] in exchange([_HAS_ITEM if held else _ENDED], team)]
            if any(states):
                self._end(states, team, count)
                return
            count += 1
            yield held.pop()

    def _end(self, states: list[int], team: Team, count: int) -> None:
        def ranks_in(wanted: int) -> str:
            return name_ranks(
                [r for r, s in zip(team.members(), states, strict=True) if s == wanted]
            )

        if _FAILED in states:
            raise RuntimeError(f"in_lockstep: the iterable raised on {ranks_in(_FAILED)}.")
        if _HAS_ITEM in states and team.rank == 0 and not self._has_logged:
            self._has_logged = True
            log.warning(
                "safecoll: %s ran out after %d batches; the rest were dropped on %s.",
                *(ranks_in(_ENDED), count, ranks_in(_HAS_ITEM)),
            )


def run_on_main(fn: Callable[..., _T], /, *args: Any, per_node: bool = False, **kwargs: Any) -> _T:
    """Call `fn(*args, **kwargs)` on rank 0, and return its result on every rank.

    With `per_node`, each node's first rank calls it for that node. The others wait for as long as
    it takes. If it raises, every rank does. `fn` must not call collectives, and the result must
    pickle. Inside `run_on_main` or `main_first`, this is a plain call.
    """
    if not callable(fn):
        raise TypeError(
            f"run_on_main: fn is of type {type(fn).__name__}. Pass the function itself."
        )
    meeting = turns.meet("run_on_main", per_node)
    if meeting is None:
        return fn(*args, **kwargs)
    saved = io.BytesIO()
    with meeting.turn(meeting.mains) as is_ours:
        if is_ours:
            result = fn(*args, **kwargs)
            torch.save(result, saved)
    shared = meeting.share(saved.getvalue())
    if is_ours:
        return result
    loaded: _T = torch.load(io.BytesIO(shared), map_location=_on_own_device, weights_only=False)
    return loaded


def _on_own_device(storage: Any, location: str) -> Any:
    """Loading onto the main rank's GPU would create a context there."""
    return storage.cuda() if location.startswith("cuda") else None


@contextlib.contextmanager
def main_first(*, per_node: bool = False) -> Iterator[None]:
    """Run the block on rank 0, or on each node's first rank, and then on all the others.

    All ranks leave together, however long that takes. If the block raises on any, every rank does.
    The block must not call collectives. Inside another such block, it has no effect.
    """
    meeting = turns.meet("main_first", per_node)
    if meeting is None:
        yield
        return
    others = [rank for rank in range(meeting.team.size) if rank not in meeting.mains]
    for ranks in (meeting.mains, others):
        with meeting.turn(ranks) as is_ours:
            if is_ours:
                yield
