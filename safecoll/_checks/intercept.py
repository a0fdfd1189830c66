"""Sees every collective below Python, where those of DDP, FSDP2, DTensor and compiled code pass.

A kernel at the BackendSelect key, which every call has, posts the fingerprint and redispatches.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

from safecoll import _compat
from safecoll._checks import fingerprint
from safecoll._checks.fingerprint import Fingerprint, of_list, of_tensor, of_tensors
from safecoll._checks.ledger import Ledger


class _Posted(threading.local):
    by_caller = False


# Set while safecoll issues a call that it has posted itself.
posted = _Posted()

# From an operator's arguments, its reduce op and the group's size. Later torch versions only add
# arguments at the end.
_Describe = Callable[[Any, Any, int], Fingerprint]
_COLLECTIVES: dict[str, _Describe] = {
    "allreduce_": lambda a, op, n: of_tensors("all_reduce", a[0], op),
    "allreduce_coalesced_": lambda a, op, n: of_tensors("all_reduce", a[0], op),
    "reduce_": lambda a, op, n: of_tensor("reduce", a[0][0], op, a[3]),
    "broadcast_": lambda a, op, n: of_tensor("broadcast", a[0][0], None, a[2]),
    "allgather_": lambda a, op, n: of_list("all_gather", a[0][0]),
    "_allgather_base_": lambda a, op, n: of_tensor("all_gather", a[1]),
    "allgather_coalesced_": lambda a, op, n: of_tensors("all_gather", a[1]),
    "allgather_into_tensor_coalesced_": lambda a, op, n: of_tensors("all_gather", a[1]),
    "gather_": lambda a, op, n: of_tensor("gather", a[1][0], None, a[3]),
    "gather_into_tensor_": lambda a, op, n: of_tensor("gather", a[1], None, a[3]),
    "scatter_": lambda a, op, n: of_tensor("scatter", a[0][0], None, a[3]),
    "reduce_scatter_": lambda a, op, n: of_list("reduce_scatter", a[1][0], op),
    "_reduce_scatter_base_": lambda a, op, n: of_tensor("reduce_scatter", a[0], op),
    "reduce_scatter_tensor_coalesced_": lambda a, op, n: of_tensors("reduce_scatter", a[0], op),
    "alltoall_": lambda a, op, n: fingerprint.of_all_to_all_lists(a[0], a[1]),
    "alltoall_base_": lambda a, op, n: fingerprint.of_all_to_all_single(a[0], a[1], a[3], a[4], n),
    "barrier": lambda a, op, n: Fingerprint("barrier"),
}
_TRANSFERS = ("send", "recv_", "recv_any_source_")


def install(ledger_of: Callable[[Any, str], Ledger | None]) -> Callable[[], None]:
    """Register the kernels. Returns the function that removes them."""
    library = torch.library.Library("c10d", "IMPL")
    for name in (*_COLLECTIVES, *_TRANSFERS):
        if operator := _compat.c10d_operator(name):
            library.impl(
                name, _kernel(name, operator, ledger_of), "BackendSelect", with_keyset=True
            )
    return lambda: _compat.destroy_library(library)


def _kernel(
    name: str, operator: _compat.Operator, ledger_of: Callable[[Any, str], Ledger | None]
) -> Callable[..., Any]:
    describe, redispatch = _COLLECTIVES.get(name), operator.redispatch
    group_at = operator.arguments.index("process_group")
    has_op, below = "reduce_op" in operator.arguments, _compat.KEYS_BELOW_BACKEND_SELECT
    seen_ops = _compat.seen_boxed_ops if has_op else None

    def kernel(keys: Any, *args: Any) -> Any:
        if seen_ops is not None:
            seen_ops.setdefault(_compat.boxed_op_name(args[group_at + 1]), args[group_at + 1])
        tensor = None if posted.by_caller else _first(args[:group_at])
        if tensor is None:
            return redispatch(keys & below, *args)
        device_type = "cpu" if tensor.is_cpu else tensor.device.type
        ledger = ledger_of(_compat.unbox_group(args[group_at]), device_type)
        if not ledger:
            return redispatch(keys & below, *args)
        if describe is None:
            ledger.note_transfer(name == "send", None if name == "recv_any_source_" else args[2])
            return redispatch(keys & below, *args)
        op = _compat.boxed_op_name(args[group_at + 1]) if has_op else None
        try:
            found = describe(args, op, len(ledger.members))
        except (IndexError, RuntimeError):  # Malformed, so the backend will say what is wrong.
            return redispatch(keys & below, *args)
        ledger.post(found)
        try:
            return redispatch(keys & below, *args)
        except Exception:
            ledger.void()
            raise

    return kernel


def _first(values: Any) -> torch.Tensor | None:
    """The first tensor in nested lists, some of which may be empty."""
    for value in values:
        tensor = _first(value) if type(value) is list else value
        if tensor is not None:
            return tensor
    return None
