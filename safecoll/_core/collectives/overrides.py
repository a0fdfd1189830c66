"""Calls that safecoll does not make: on a rank outside the group, or taken over by a handler."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from safecoll._core.patched import patched
from safecoll._faults.logs import warn_user
from safecoll._torch import c10d, groups, operations, torch_dist
from safecoll._torch.tensors import owns_plain_memory


class Answer(NamedTuple):
    """What the call is to return, which may be None."""

    value: Any


def is_non_member(call: str, group: Any) -> bool:
    """Whether this rank is not in the group, in which case it is warned, as in torch."""
    if not (isinstance(group, int) and group == groups.NON_MEMBER):
        return False
    rank = c10d.get_rank() if c10d.is_initialized() else -1
    warn_user(f"Running {call} on global rank {rank} which does not belong to the given group.")
    return True


def overridden(call: str, arguments: Mapping[str, Any]) -> Answer | None:
    """`arguments` are the `locals()` of the call, under the names of torch's parameters."""
    if is_non_member(call, arguments["group"]):
        return Answer(-1 if call == "recv" else None)
    if not patched:
        return None
    return _offer_to_handlers(operations.current_name(call), arguments)


def _offer_to_handlers(call: str, arguments: Mapping[str, Any]) -> Answer | None:
    """A `__torch_function__` handler must see the function that `torch.distributed` names.

    Unpatched, that is torch's, which the staged call reaches. Patched, it is the safe one.
    """
    tensors = [
        tensor
        for name in operations.parameters_of(call)
        for value in [arguments.get(name)]
        for tensor in (value if isinstance(value, (list, tuple)) else [value])
        if isinstance(tensor, Tensor)
    ]
    if not (has_torch_function(tensors) and operations.offers_torch_function(call)):
        return None
    if not all(map(owns_plain_memory, tensors)):  # Torch's tracers know only its own.
        return None
    # As torch does: required arguments by position, and the others by keyword.
    args = []
    kwargs = dict(arguments["kwargs"])
    for name, parameter in inspect.signature(getattr(c10d, call)).parameters.items():
        if parameter.default is parameter.empty:
            args.append(arguments[name])
        elif name in arguments:
            kwargs[name] = arguments[name]
    if arguments.get("out") is not None:
        kwargs["out"] = arguments["out"]
    return Answer(handle_torch_function(getattr(torch_dist, call), tensors, *args, **kwargs))
