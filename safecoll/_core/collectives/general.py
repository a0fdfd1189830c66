"""The general route of a collective, for every call whose arguments are not plainly safe."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from safecoll._core.collectives.call import Call
from safecoll._faults.logs import warn_user
from safecoll._torch import c10d, groups, operations, torch_dist
from safecoll._torch.changes import patched
from safecoll._torch.tensors import owns_plain_memory


def general_route(
    name: str,
    send: Callable[..., Any],
    group: Any,
    async_op: bool,
    keywords: Mapping[str, Any],
    **arguments: Any,
) -> Any:
    """Return `send(call, **arguments)`, unless torch would not have made the call either.

    `arguments` have the names of torch's parameters, and the first of them decides the device.
    `keywords` are those that safecoll does not know, and passes on to torch.
    """
    if is_non_member(name, group):
        return -1 if name == "recv" else None
    if patched:
        function = operations.current_name(name)
        tensors = _tensors_with_a_handler(function, arguments)
        if tensors:
            given = {"group": group, "async_op": async_op, **arguments}
            return _call_the_handler(function, tensors, given, keywords)
    with Call(name, group, async_op, keywords, next(iter(arguments.values()))) as call:
        return send(call, **arguments)


def is_non_member(name: str, group: Any) -> bool:
    """Whether this rank is not in the group, in which case it is warned, as in torch."""
    if not (isinstance(group, int) and group == groups.NON_MEMBER):
        return False
    rank = c10d.get_rank() if c10d.is_initialized() else -1
    warn_user(f"Running {name} on global rank {rank} which does not belong to the given group.")
    return True


def _tensors_with_a_handler(function: str, arguments: Mapping[str, Any]) -> list[Tensor]:
    """Return the call's tensors if a `__torch_function__` handler is to take it over.

    A handler must see the function that `torch.distributed` names. Under the patch that is
    safecoll's. Otherwise it is torch's, which the call reaches later.
    """
    tensors = [
        tensor
        for name in operations.parameters_of(function)
        for value in [arguments.get(name)]
        for tensor in (value if isinstance(value, (list, tuple)) else [value])
        if isinstance(tensor, Tensor)
    ]
    has_a_handler = has_torch_function(tensors) and operations.offers_torch_function(function)
    # Torch's tracers, whose tensors have no memory, know only torch's own functions.
    if has_a_handler and all(map(owns_plain_memory, tensors)):
        return tensors
    return []


def _call_the_handler(
    function: str, tensors: list[Tensor], given: Mapping[str, Any], keywords: Mapping[str, Any]
) -> Any:
    """Pass required arguments by position and the others by keyword, as torch does."""
    args = []
    kwargs = dict(keywords)
    for name, parameter in inspect.signature(getattr(c10d, function)).parameters.items():
        if parameter.default is parameter.empty:
            args.append(given[name])
        elif name in given:
            kwargs[name] = given[name]
    if given.get("out") is not None:
        kwargs["out"] = given["out"]
    return handle_torch_function(getattr(torch_dist, function), tensors, *args, **kwargs)
