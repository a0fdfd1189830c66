"""What safecoll does by way of torch's private names, and what is lost without them.

A torch that lacks one of a feature's names loses that feature, with one log line. No value changes.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterable
from typing import Any

import torch

from safecoll._torch import VERSION, find

_ABSENT = object()


class Feature:
    """Something that safecoll does by way of torch's private names.

    Its names are looked up when it is first needed. Any thread may ask.
    """

    def __init__(self, loss: str, names: Iterable[str], *, applies: bool = True) -> None:
        """`applies` is false where this build or version of torch has no use for the feature."""
        self.loss = loss
        self.names = tuple(names)
        self._applies = applies
        ALL.append(self)

    @functools.cached_property
    def problem(self) -> str | None:
        """Why it is off, if it should work and does not."""
        for name in self.names if self._applies else ():
            if find(name, _ABSENT) is _ABSENT:
                return f"torch {torch.__version__} has no {name.replace(':', '.')}"
        return None

    @property
    def is_there(self) -> bool:
        return self._applies and self.problem is None

    @functools.cached_property
    def works(self) -> bool:
        """Whether the feature is there, for a caller that needs it now. The first one logs its loss."""
        if self.problem:
            logging.getLogger("safecoll").warning("safecoll: %s, so %s.", self.problem, self.loss)
        return self.is_there

    def require(self) -> None:
        if self.problem:
            raise RuntimeError(f"{self.problem}, so {self.loss}. Upgrade safecoll.")

    def function(self, name: str, fallback: Any) -> Callable[[], Any]:
        """Look up a function that is called too often to ask first. Without it, calls give `fallback`."""

        def stand_in() -> Any:
            if self.works:
                return find(name)()
            return fallback

        found: Callable[[], Any] = find(name) if self.is_there else stand_in
        return found


ALL: list[Feature] = []


def _of(owner: str, attributes: str) -> list[str]:
    separator = "." if ":" in owner else ":"
    return [owner + separator + attribute for attribute in attributes.split()]


_C10D = "torch.distributed.distributed_c10d"
_BINDINGS = "torch._C._distributed_c10d"
_GROUP = f"{_C10D}:ProcessGroup"
_FRAMES = "torch._C:_dynamo.eval_frame"
_HAS_CUDA = torch.backends.cuda.is_built()

# The core

BACKENDS = Feature(
    "a group's backends are known only by name, and every call takes a slower way",
    _of(_GROUP, "_device_types _get_backend"),
)
FAST_PATHS = Feature(
    "every call goes through torch's public function, which is slower",
    _of("torch._C", "_are_functorch_transforms_active _len_torch_dispatch_stack")
    + _of(_GROUP, "_allgather_base _reduce_scatter_base")
    + _of(_C10D, "AllgatherOptions AllreduceOptions AllreduceCoalescedOptions AllToAllOptions")
    + _of(
        _C10D, "BroadcastOptions GatherOptions ReduceOptions ReduceScatterOptions ScatterOptions"
    ),
)
TENSOR_GUARDS = Feature(
    "a safe call takes about a microsecond longer",
    _of("torch._C", "_dynamo.guards.TensorGuards _dispatch_tls_is_dispatch_key_excluded")
    + _of("torch._C", "DispatchKey.AutogradFunctionality"),
)
COALESCING = Feature(
    "the calls in a coalescing block are sent one by one",
    _of(_C10D, "_world.pg_coalesce_state _coalescing_manager") + _of(_GROUP, "_end_coalescing"),
)
CALL_COUNTS = Feature(
    "a group is taken to have been used when that matters",
    _of(_BINDINGS, "Backend._get_sequence_number_for_group"),
)
REGISTERED_WORKS = Feature(
    "`wait_tensor` does not wait for safecoll's async calls",
    _of(_BINDINGS, "_allow_inflight_collective_as_graph_input _register_work")
    + _of(_BINDINGS, "_set_allow_inflight_collective_as_graph_input")
    + _of("torch:ops._c10d_functional", "wait_tensor"),
    applies=VERSION >= (2, 6),
)
NEGATED_INFERENCE_TENSORS = Feature(
    "an inference tensor with the neg bit cannot be written to", ["torch:_neg_view"]
)
NESTED_DATA = Feature(
    "safecoll.functional cannot take nested data or join tensors",
    _of("torch.utils._pytree", "tree_flatten tree_flatten_with_path tree_unflatten MappingKey"),
)

# torch.compile

SKIPPING_FRAMES = Feature(
    "torch.compile may compile safecoll's own code after a graph break, which is slow",
    _of(_FRAMES, "set_code_exec_strategy _FrameAction _FrameExecStrategy")
    if VERSION >= (2, 7)
    else _of(_FRAMES, "skip_code set_eval_frame"),
)
TRACING = Feature(
    "safecoll's calls break the graph of torch.compile",
    _of("torch._dynamo.comptime", "comptime")
    + _of(
        "torch._dynamo.comptime:ComptimeContext",
        "_i_will_not_complain_if_bc_breaks_InstructionTranslator",
    )
    + _of("torch._dynamo.comptime:ComptimeVar", "_i_will_not_complain_if_bc_breaks_VariableTracker")
    + _of("torch._dynamo.variables", "ConstantVariable UserFunctionVariable lists.BaseListVariable")
    + _of("torch._dynamo.guards", "GuardBuilder.ID_MATCH install_guard")
    + _of("torch.distributed._functional_collectives", "traceable_collective_remaps")
    + _of("torch:ops._c10d_functional", "all_reduce all_gather_into_tensor reduce_scatter_tensor")
    + _of("torch:ops._c10d_functional", "all_to_all_single wait_tensor")
    + _of("torch", "_subclasses.FakeTensor Tensor._make_wrapper_subclass UntypedStorage._cdata")
    + _of("torch._C", "_disabled_torch_function_impl")
    + _of(_BINDINGS, "_resolve_process_group")
    + _of("torch.utils._pytree", "tree_flatten tree_unflatten tree_map tree_map_only"),
)

# The patch

PATCHED_BATCHES = Feature(
    "the patch replaces P2POp too, and one made earlier is not an instance of it",
    _of(_C10D, "_check_op"),
)
EARLIER_REFERENCES = Feature(
    "under the patch, a reduction imported before it may break the graph of torch.compile",
    _of("torch.distributed._functional_collectives", "traceable_collective_remaps"),
)

# GPUs

RAW_CUDA = Feature(
    "a barrier is slower, and reports cannot name a late GPU",
    _of("torch._C", "_cuda_getDevice _cuda_getCurrentRawStream _cuda_getCurrentStream")
    + _of("torch._C", "_cuda_isCurrentStreamCapturing _cuda_hasPrimaryContext _cuda_synchronize"),
    applies=_HAS_CUDA,
)
DIRECT_PATH = Feature(
    "NCCL calls go through torch",
    [*RAW_CUDA.names, *CALL_COUNTS.names, f"{_C10D}:_world.pg_map", f"{_GROUP}._has_hooks"],
    applies=_HAS_CUDA,
)

# The checks

CHECKS = Feature(
    "the checks cannot run",
    [*BACKENDS.names, *SKIPPING_FRAMES.names, _BINDINGS, "torch.library:Library._destroy"]
    + _of(_C10D, "_world.pg_map _get_default_store ProcessGroup.unbox Work.unbox")
    + _of("torch._C", "DispatchKey.BackendSelect DispatchKeySet")
    + _of("torch._C", "_dispatch_keyset_full_after _dispatch_key_for_device")
    + _of("torch:ops.c10d.barrier.default", "_schema _handle.redispatch_boxed"),
)
NEW_GROUPS = Feature("the calls of new_group are not compared", _of(_C10D, "_process_group_name"))
WILDCARDS = Feature("a receive from any rank is not compared", _of(_C10D, "Work._source_rank"))
BACKWARD_PASSES = Feature(
    "a report may not name the line of a backward pass", _of("torch._C", "_current_graph_task_id")
)
BACKWARD_WAITS = Feature(
    "a rank that slows DDP's backward pass is not found",
    [*BACKWARD_PASSES.names, "torch.autograd:Variable._execution_engine.queue_callback"],
)
FUNCTIONAL_WAITS = Feature(
    "a GPU's waits for functional collectives are not timed",
    _of("torch:ops._c10d_functional.wait_tensor.default", "_handle.redispatch_boxed"),
    applies=_HAS_CUDA,
)
UNUSED_PARAMETERS = Feature(
    "reports do not name DDP's unused parameters",
    _of(_BINDINGS, "Reducer._check_reducer_finalized"),
)
TENSOR_VERSIONS = Feature(
    'checks="debug" misses writes to a whole tensor, and trace_nans may name no parameter',
    ["torch:Tensor._version"],
)
