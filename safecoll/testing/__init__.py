"""Test distributed code on one machine: each rank is a real process in a real group.

Ranks start from a server process that has imported torch and done nothing else. A function reaches
them by value, with its closure, so its changes to variables stay on its rank.
"""

from __future__ import annotations

import functools
import inspect
import math
import sys
import unittest
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar, cast

import torch

from safecoll._patch import is_patched
from safecoll.testing import _habits, _pickling, _rank
from safecoll.testing._failures import raise_the_first
from safecoll.testing._team import Team

__all__ = ["on_ranks", "run"]

_T = TypeVar("_T")
_SIZE = "number_of_ranks"


def run(
    fn: Callable[[], _T],
    ranks: int = 2,
    *,
    timeout: float = 60,
    backend: Literal["gloo", "nccl"] = "gloo",
    patch: bool | None = None,
) -> list[_T]:
    """Call `fn()` on new ranks, under the checks, and return each one's result.

    Args:
        fn: any function, closure or lambda. Give it arguments with `functools.partial`.
        ranks: how many.
        timeout: the seconds that `fn` may take.
        backend: "gloo", or "nccl", with which ranks share GPUs if there are too few.
        patch: whether the ranks patch `torch.distributed`. By default they do if this process has.

    Raises:
        Exception: that of the rank which failed first, with its traceback. It is of the original's
            class, and a `RuntimeError` too.
        RuntimeError: if a rank crashes. It names the signal.
        TimeoutError: with every rank's stack.
        unittest.SkipTest: for "nccl" without a GPU.

    Examples:
        >>> from safecoll.testing import run
        >>> run(lambda: torch.distributed.get_rank(), ranks=3)
        [0, 1, 2]
    """
    __tracebackhide__ = True
    backend = cast(Any, _checked("run", [ranks], timeout, backend, patch))
    if not callable(fn):
        raise TypeError(f"run: fn is of type {type(fn).__name__}. Pass the function itself.")
    if backend == "nccl" and not (
        torch.distributed.is_nccl_available() and torch.cuda.device_count()
    ):
        raise unittest.SkipTest("it needs a GPU and NCCL")
    if patch is None:
        patch = is_patched()
    work = functools.partial(_rank.work_and_leave, _pickling.dumps(fn), _habits.warning_filters())
    with Team(range(ranks)) as team:
        join = functools.partial(_rank.join, ranks, team.folder, backend, timeout, patch)
        raise_the_first(team.call(join, _rank.STARTING_SECONDS), _rank.STARTING_SECONDS)
        outcomes = team.call(work, timeout)
    raise_the_first(outcomes, timeout)
    return [outcome.value for outcome in outcomes]


def on_ranks(
    ranks: int | Iterable[int] = 2,
    *,
    timeout: float = 60,
    backend: Literal["gloo", "nccl"] = "gloo",
    patch: bool | None = None,
) -> Callable[[Callable[..., object]], Callable[..., None]]:
    """Make a test's body `run` on every rank. It works with pytest, unittest, or neither.

    Args:
        ranks: how many; or several such numbers, to run the test with each.
        timeout: the seconds that the body may take.
        backend: as for `run`. With "nccl" the test is skipped without a GPU.
        patch: as for `run`.

    Raises:
        ValueError: for a bad argument. The test itself raises as `run` does.

    Examples:
        >>> from safecoll.testing import on_ranks
        >>> @on_ranks([1, 2], timeout=30)
        ... def test_mean():
        ...     assert dist.functional.all_reduce(3.0, "mean") == 3
        >>> test_mean()
    """
    sizes = list(ranks) if isinstance(ranks, Iterable) else [ranks]
    _checked("on_ranks", sizes, timeout, backend, patch)

    def decorate(body: Callable[..., object]) -> Callable[..., None]:
        signature = inspect.signature(body)

        @functools.wraps(body)
        def test(*args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            for size in [kwargs.pop(_SIZE)] if _SIZE in kwargs else sizes:
                given = signature.bind_partial(*args, **kwargs)
                for name, value in given.arguments.items():
                    given.arguments[name] = _pickling.sendable(name, value)
                call = functools.partial(_rank.discarding, body, *given.args, **given.kwargs)
                run(call, size, timeout=timeout, backend=backend, patch=patch)

        # Pytest cannot parametrise a method of unittest's, so a method tries each size in turn.
        if (
            len(sizes) == 1
            or "self" in signature.parameters
            or not (pytest := sys.modules.get("pytest"))
        ):
            return test
        added = inspect.Parameter(_SIZE, inspect.Parameter.KEYWORD_ONLY)
        parameters = sorted([*signature.parameters.values(), added], key=lambda each: each.kind)
        vars(test)["__signature__"] = signature.replace(parameters=parameters)
        marked: Callable[..., None] = pytest.mark.parametrize(_SIZE, sizes, ids="{}ranks".format)(
            test
        )
        return marked

    return decorate


def _checked(call: str, sizes: list[Any], timeout: Any, backend: object, patch: object) -> str:
    if not sizes or not all(type(size) is int and size > 0 for size in sizes):
        shown = sizes[0] if len(sizes) == 1 else sizes
        raise ValueError(
            f"{call}: ranks is {shown!r}. Pass a number above 0, as in {call}(ranks=2)."
        )
    if not (isinstance(timeout, (int, float)) and 0 < timeout < math.inf):
        raise ValueError(f"{call}: timeout is {timeout!r}. Pass a number of seconds above 0.")
    if not (patch is None or isinstance(patch, bool)):
        raise ValueError(f"{call}: patch is {patch!r}. Pass True, False or None.")
    name = str(backend).strip().lower()
    if name not in ("gloo", "nccl"):
        raise ValueError(f'{call}: backend is {backend!r}. Pass "gloo" or "nccl".')
    return name
