"""What each version and backend of plain torch does with a tensor that is not safe to send."""

from __future__ import annotations

import torch

from safecoll._torch import VERSION
from safecoll._torch import operations as ops
from safecoll._torch.nccl import ONE_DEVICE_BACKENDS
from safecoll._torch.operations import Operation

LAYOUTS = "gaps", "permuted", "channels_last", "neg", "conj"

# For a tensor that a call only reads, and for one that it writes, each row has a letter for each
# of LAYOUTS: W if torch gives wrong values, R if it raises, and a dot if it is right.
_Table = dict[Operation, tuple[str, str]]

_GLOO: _Table = {
    ops.ALL_REDUCE: (".....", "WWWWR"),
    ops.ALL_REDUCE_MANY: (".....", "...WR"),
    ops.REDUCE: ("WWW..", "WWWWW"),
    ops.BROADCAST: ("WWW.R", "WWWWR"),
    ops.ALL_GATHER: ("....R", "....R"),
    ops.ALL_GATHER_MANY: ("....R", "....R"),
    ops.ALL_GATHER_FLAT: ("....R", "...WR"),
    ops.GATHER: ("....R" if VERSION >= (2, 9) else "WWW.R", "....R"),
    ops.SCATTER: ("WWWWR", "WWWWR"),
    ops.REDUCE_SCATTER: (".WW..", "WWWWW"),
    ops.REDUCE_SCATTER_FLAT: (".WW..", "...WW"),
    ops.ALL_TO_ALL: ("....R", "...WR"),
    ops.ALL_TO_ALL_FLAT: ("RRW.R" if VERSION >= (2, 6) else "WWW.R", "WWWWR"),
    ops.SEND: ("RRR.R", "....."),
    ops.RECV: (".....", "RRRWR"),
}
_NCCL2: _Table = {
    ops.ALL_REDUCE: (".....", "RRWWR"),
    ops.ALL_REDUCE_MANY: (".....", "RRWWR"),
    ops.REDUCE: ("RRW..", "RRWWW"),
    ops.BROADCAST: ("RRW.R", "RRWWR"),
    ops.ALL_GATHER: ("RRW.R", "RRWWR"),
    ops.ALL_GATHER_FLAT: ("RRW.R", "RRWWR"),
    ops.GATHER: ("RRW.R", "RRWWR"),
    ops.SCATTER: ("RRWWR", "RRWWR"),
    ops.REDUCE_SCATTER: ("RRWW.", "RRWWW"),
    ops.REDUCE_SCATTER_FLAT: ("RRW..", "RRWWW"),
    ops.ALL_TO_ALL: ("RRW.R", "RRWWR"),
    ops.ALL_TO_ALL_FLAT: ("RRW.R", "RRWWR"),
    ops.SEND: ("RRW.R", "....."),
    ops.RECV: (".....", "RRWWR"),
}
_NCCL: _Table = _NCCL2 | {
    ops.ALL_GATHER: ("RRW.R", "....R"),
    ops.ALL_REDUCE_MANY: (".....", "RWWWR"),
    ops.GATHER: ("RRW.R" if VERSION >= (2, 9) else "WWW.R", "WWWWR"),
    ops.SCATTER: ("WWWWR", "WWWWR"),
    ops.REDUCE_SCATTER: (".....", "RRWWW"),
    ops.REDUCE_SCATTER_FLAT: ("WWW..", "WWWWW"),
    ops.SEND: ("RWW.R", "....."),
    ops.RECV: (".....", "RWWWR"),
}
_TAKE_COMPLEX_LATER = ops.REDUCE, ops.BROADCAST, ops.REDUCE_SCATTER, ops.REDUCE_SCATTER_FLAT
_UNCARRIED = torch.int16, torch.uint16, torch.uint32, torch.uint64

GLOO_IGNORES_THE_OP_OF_A_SCATTER = VERSION < (2, 9)


def outcome_of(backend: str, operation: Operation, layout: str, is_written: bool) -> str:
    table = (
        _NCCL2 if backend in ONE_DEVICE_BACKENDS else {"gloo": _GLOO, "nccl": _NCCL}.get(backend)
    )
    if table is None or operation not in table:
        return "."
    return table[operation][is_written][LAYOUTS.index(layout)]


def copies_the_roots_part(backend: str, operation: Operation) -> bool:
    """Whether what a root sends to itself goes through `copy_`, which heeds strides."""
    return backend == "nccl" and operation in (ops.GATHER, ops.SCATTER)


def gloo_lacks(operation: Operation) -> bool:
    if operation is ops.REDUCE_SCATTER:
        return VERSION < (2, 8)
    return operation is ops.ALL_TO_ALL and VERSION < (2, 12)


def refuses(is_gloo: bool, operation: Operation, dtype: torch.dtype, is_reduced: bool) -> bool:
    """Whether the backend has no such dtype in this call."""
    is_float8 = dtype.is_floating_point and dtype.itemsize == 1
    if not is_gloo:
        if dtype.is_complex:
            return operation in (ops.GATHER, ops.REDUCE_SCATTER, ops.REDUCE_SCATTER_FLAT)
        return dtype in _UNCARRIED or (is_float8 and is_reduced and VERSION < (2, 8))
    if operation in ops.P2P:
        return False
    if dtype.is_complex:
        return operation is ops.GATHER or (operation in _TAKE_COMPLEX_LATER and VERSION < (2, 9))
    if is_float8:
        return operation is not ops.BROADCAST or VERSION < (2, 15)
    return dtype in _UNCARRIED
