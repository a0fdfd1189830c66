"""The names of torch.distributed that safecoll replaces."""

from safecoll._core.collectives.all_to_all import all_to_all, all_to_all_single
from safecoll._core.collectives.barrier import barrier
from safecoll._core.collectives.gather import (
    _all_gather_base,
    all_gather,
    all_gather_coalesced,
    all_gather_into_tensor,
    all_gather_single,
    gather,
    gather_into_tensor,
    gather_single,
)
from safecoll._core.collectives.p2p import P2POp, batch_isend_irecv, irecv, isend, recv, send
from safecoll._core.collectives.reduce import all_reduce, all_reduce_coalesced, reduce
from safecoll._core.collectives.reduce_scatter import (
    _reduce_scatter_base,
    reduce_scatter,
    reduce_scatter_single,
    reduce_scatter_tensor,
)
from safecoll._core.collectives.scatter import broadcast, scatter
from safecoll._lifecycle import destroy_process_group, init_device_mesh, init_process_group
from safecoll._torch import torch_dist
from safecoll._torch.compiler import allow_compiling_directly, run_uncompiled_after_graph_break

__all__ = [
    "P2POp",
    "_all_gather_base",
    "_reduce_scatter_base",
    "all_gather",
    "all_gather_coalesced",
    "all_gather_into_tensor",
    "all_gather_single",
    "all_reduce",
    "all_reduce_coalesced",
    "all_to_all",
    "all_to_all_single",
    "barrier",
    "batch_isend_irecv",
    "broadcast",
    "destroy_process_group",
    "gather",
    "gather_into_tensor",
    "gather_single",
    "init_device_mesh",
    "init_process_group",
    "irecv",
    "isend",
    "recv",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_single",
    "reduce_scatter_tensor",
    "scatter",
    "send",
]

SAFE_CALLS = {name: globals()[name] for name in __all__ if hasattr(torch_dist, name)}

for _call in SAFE_CALLS.values():
    if not isinstance(_call, type):
        run_uncompiled_after_graph_break(_call)
        allow_compiling_directly(_call)
