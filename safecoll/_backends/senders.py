"""Ways to call a group without passing the checks' kernel, for calls that have posted already."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from safecoll import _compat
from safecoll._checks.intercept import posted

_OPERATORS = {
    "allreduce": "allreduce_",
    "reduce": "reduce_",
    "broadcast": "broadcast_",
    "allgather": "allgather_",
    "gather": "gather_",
    "scatter": "scatter_",
    _compat.ALL_GATHER_METHOD: "_allgather_base_",
}


def already_posted(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`, and have the kernel let its collectives through."""
    before, posted.by_caller = posted.by_caller, True
    try:
        return function(*args, **kwargs)
    finally:
        posted.by_caller = before


class ThroughDispatcher:
    """The group's own methods. The kernel runs, but does not post again."""

    def __init__(self, group: Any) -> None:
        self._group = weakref.proxy(group)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        group = self._group  # A bound method would keep the group alive.
        return lambda *args, **kwargs: already_posted(getattr(group, method), *args, **kwargs)


class BelowKernel(ThroughDispatcher):
    """Enters the dispatcher just below the kernel, where a group's hooks still run."""

    def __init__(self, group: Any, device_type: str) -> None:
        super().__init__(group)
        boxed, keys = group.boxed(), _compat.device_keys(device_type)
        for method, name in _OPERATORS.items():
            if operator := _compat.c10d_operator(name):
                setattr(self, method, _redispatching(operator, boxed, keys, getattr(self, method)))


def _redispatching(
    operator: _compat.Operator, group: Any, keys: Any, through_dispatcher: Callable[..., Any]
) -> Callable[..., Any]:
    names = operator.arguments
    redispatch, wanted = operator.redispatch, names[names.index("process_group") + 1 :]

    @functools.cache  # The options are cached objects themselves.
    def arguments_from(options: Any) -> tuple[Any, ...]:
        op, root = getattr(options, "reduceOp", None), getattr(options, "rootRank", None)
        values = {
            "reduce_op": op and _compat.boxed_op(op),
            "sparse_indices": None,
            "root_rank": root,
        }
        values |= {"root_tensor": 0, "async_op": options.asyncOp}
        return group, *(values[name] for name in wanted[: wanted.index("async_op") + 1])

    def method(*args: Any) -> Any:
        try:
            rest = arguments_from(args[-1])
        except KeyError:
            return through_dispatcher(*args)
        returned = redispatch(keys, *args[:-1], *rest)
        return _compat.unbox_work(returned[1] if type(returned) is tuple else returned)

    return method
