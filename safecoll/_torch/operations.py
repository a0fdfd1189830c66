"""What can be sent, under the names that torch's functions, groups and dispatcher have for it."""

from __future__ import annotations

import functools
import inspect
import linecache
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from safecoll._torch import VERSION, ReduceOp, c10d

# Whether torch's functions have `group_src` and its like.
NAMES_GROUP_RANKS = VERSION >= (2, 6)
# Torch renamed these functions.
RENAMED = {
    "all_gather_into_tensor": "all_gather_single",
    "reduce_scatter_tensor": "reduce_scatter_single",
}


def current_name(function: str) -> str:
    if hasattr(c10d, "all_gather_single"):
        return RENAMED.get(function, function)
    return function


@dataclass(frozen=True, eq=False)
class Operation:
    """One thing that a group can send."""

    kind: str  # What a report calls it.
    function: str  # Of torch.distributed.
    method: str = ""  # Of a process group and of its backends.
    options: str | None = None  # "Allreduce" for `AllreduceOptions`.
    # From the method's arguments to the function's.
    arguments: Callable[..., tuple[Any, ...]] = lambda *buffers: buffers
    root: str | None = None  # The function's keyword for a root or a peer.
    operator: str | None = None  # Of the dispatcher, where a call may enter it directly.


@dataclass(slots=True, eq=False)
class Step:
    """One launch of an operation. Most calls have one step."""

    operation: Operation
    # The leading arguments of the operation's method.
    buffers: tuple[Any, ...]
    op: Any = None
    # The group rank of a root or a peer.
    root: int | None = None
    # What an observer knows the call by.
    call_id: Any = None

    @property
    def tag(self) -> int:
        """The tag of a send or a receive."""
        tag: int = self.buffers[-1]
        return tag


def _only(tensors: list[Any], *_: int) -> tuple[Any, ...]:
    return (tensors[0],)


def _both(outputs: list[Any], inputs: list[Any]) -> tuple[Any, ...]:
    return outputs[0] if outputs else None, inputs[0] if inputs else None


def _swapped(outputs: list[Any], inputs: list[Any]) -> tuple[Any, ...]:
    return _both(inputs, outputs)


_ALL_GATHER, _REDUCE_SCATTER = map(current_name, RENAMED)
# fmt: off
ALL_REDUCE = Operation("all_reduce", "all_reduce", "allreduce", "Allreduce", _only, operator="allreduce_")
# Its arguments are a target and a source. Only libnccl has it; other transports copy first.
ALL_REDUCE_INTO = Operation("all_reduce", "all_reduce", "allreduce")
ALL_REDUCE_MANY = Operation("all_reduce", "all_reduce_coalesced", "allreduce_coalesced", "AllreduceCoalesced")
REDUCE = Operation("reduce", "reduce", "reduce", "Reduce", _only, "dst", "reduce_")
BROADCAST = Operation("broadcast", "broadcast", "broadcast", "Broadcast", _only, "src", "broadcast_")
ALL_GATHER = Operation("all_gather", "all_gather", "allgather", "Allgather", _both, operator="allgather_")
ALL_GATHER_FLAT = Operation("all_gather", _ALL_GATHER, "_allgather_base", "Allgather", operator="_allgather_base_")
ALL_GATHER_MANY = Operation("all_gather", "all_gather_coalesced", "allgather_coalesced", "Allgather")
GATHER = Operation("gather", "gather", "gather", "Gather", _swapped, "dst", "gather_")
GATHER_FLAT = Operation("gather", "gather_single", root="dst")
SCATTER = Operation("scatter", "scatter", "scatter", "Scatter", _both, "src", "scatter_")
REDUCE_SCATTER = Operation("reduce_scatter", "reduce_scatter", "reduce_scatter", "ReduceScatter", _both, operator="reduce_scatter_")
REDUCE_SCATTER_FLAT = Operation("reduce_scatter", _REDUCE_SCATTER, "_reduce_scatter_base", "ReduceScatter", operator="_reduce_scatter_base_")
ALL_TO_ALL = Operation("all_to_all", "all_to_all", "alltoall", "AllToAll")
ALL_TO_ALL_FLAT = Operation("all_to_all", "all_to_all_single", "alltoall_base", "AllToAll")
BARRIER = Operation("barrier", "barrier", "barrier", None, lambda options: (), operator="barrier")  # Its one argument is its options.
# The last argument of a p2p call is its tag.
SEND = Operation("send", "send", "send", None, _only, "dst", "send")
RECV = Operation("recv", "recv", "recv", None, _only, "src", "recv_")
RECV_ANY = Operation("recv", "recv", "", None, _only)
BATCH = Operation("batch", "batch_isend_irecv")
# fmt: on
P2P = (SEND, RECV, RECV_ANY, BATCH)
WITH_LISTS = (ALL_GATHER, REDUCE_SCATTER)
# What `_coalescing_manager` defers.
COALESCIBLE = (ALL_REDUCE, ALL_REDUCE_INTO, ALL_GATHER_FLAT, REDUCE_SCATTER_FLAT)


def new_options(kind: str, async_op: bool, op: str | None = None, root: int | None = None) -> Any:
    built = getattr(c10d, kind + "Options")()
    if hasattr(built, "asyncOp"):
        built.asyncOp = async_op
    if op is not None:
        built.reduceOp = getattr(ReduceOp, op)
    if root is not None:
        built.rootRank = root
    return built


def root_keyword(group: Any, name: str, group_rank: int) -> dict[str, int]:
    """How to name a group rank to one of torch's functions."""
    if NAMES_GROUP_RANKS:
        return {f"group_{name}": group_rank}
    return {name: c10d.get_global_rank(group, group_rank)}


@functools.cache
def parameters_of(function: str) -> frozenset[str]:
    return frozenset(inspect.signature(getattr(c10d, function)).parameters)


def accepts(function: str, keyword: str) -> bool:
    if keyword in parameters_of(function):
        return True
    return inspect.getfullargspec(inspect.unwrap(getattr(c10d, function))).varkw is not None


@functools.cache
def offers_torch_function(function: str) -> bool:
    return "handle_torch_function" in inspect.unwrap(getattr(c10d, function)).__code__.co_names


def works_left_by(error: BaseException) -> list[Any]:
    """What one of torch's functions had sent when an exception ended it: one work or none.

    Older ones keep no name for the work. Their wait is over by then, which None stands for.
    """
    for frame, line in traceback.walk_tb(error.__traceback__):
        if frame.f_globals is vars(c10d):
            work = frame.f_locals.get("work")
            if work or ".wait(" in linecache.getline(c10d.__file__, line):
                return [work]
    return []
