"""Torch's originals, its private names, and what differs between its versions."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import os
import weakref
from collections.abc import Callable
from datetime import timedelta
from types import GeneratorType
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from packaging.version import Version
from torch import Tensor
from torch._C._distributed_c10d import ProcessGroup as ProcessGroup
from torch._C._distributed_c10d import ReduceOp as ReduceOp
from torch._C._distributed_c10d import Work as Work
from torch.distributed import distributed_c10d
from torch.utils import _pytree

_F = TypeVar("_F", bound=Callable[..., Any])

TORCH = Version(torch.__version__).release[:3]

# Untyped on purpose: the names and signatures in these depend on the installed torch.
c10d: Any = distributed_c10d
torch_dist: Any = torch.distributed
_C: Any = torch._C
_torch: Any = torch
pytree: Any = _pytree

GLOO_AVERAGES = TORCH >= (2, 8)
GLOO_REDUCE_SCATTER_HONOURS_OP = TORCH >= (2, 10)
NCCL_PREMULTIPLIES_BFLOAT16 = TORCH >= (2, 14, 1)
# Earlier, a group with a CPU backend always ran its barrier there.
BARRIER_FOLLOWS_DEVICE = TORCH >= (2, 8)

DYNAMO_GUARDS_REDUCE_OPS = TORCH >= (2, 13)
GROUPS_HAVE_HOOKS = hasattr(ProcessGroup, "register_pre_hook")

NON_MEMBER: int = c10d.GroupMember.NON_GROUP_MEMBER
NO_TIMEOUT = timedelta(0)

# Torch renamed these functions.
_RENAMED = hasattr(c10d, "all_gather_single")
ALL_GATHER_SINGLE = "all_gather_single" if _RENAMED else "all_gather_into_tensor"
REDUCE_SCATTER_SINGLE = "reduce_scatter_single" if _RENAMED else "reduce_scatter_tensor"
RENAMED = {
    "all_gather_into_tensor": ALL_GATHER_SINGLE,
    "reduce_scatter_tensor": REDUCE_SCATTER_SINGLE,
}
P2P_OP_CHECK = "_check_op"
# The names that groups and backends share on every version.
ALL_GATHER_METHOD = "_allgather_base"
REDUCE_SCATTER_METHOD = "_reduce_scatter_base"
ALL_TO_ALL_METHOD = "alltoall_base"

# Unlike `is_compiling`, this is false in a thread that runs while another one compiles.
is_compiling: Callable[[], bool] = torch.compiler.is_dynamo_compiling
has_torch_function: Callable[[object], bool] = _C._has_torch_function_unary
dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack
# Under `torch.func`, a tensor of the plain type may be a wrapper with no memory of its own.
is_transforming: Callable[[], bool] = _C._are_functorch_transforms_active
profiler: Any = torch.autograd.profiler
# Torch's threaded test harness swaps `c10d._world` for another kind, which takes the slow path.
world: Any = c10d._world if type(c10d._world) is c10d._World else None
coalescing_queues: dict[Any, list[Any]] = c10d._world.pg_coalesce_state


# Process groups


def group_ranks(group: Any) -> dict[int, int] | None:
    """Map global ranks to the group's; None for a group that torch did not register."""
    if group is c10d._world.default_pg:
        return {rank: rank for rank in range(group.size())}
    ranks: dict[int, int] | None = c10d._world.pg_group_ranks.get(group)
    return ranks


def default_group() -> Any:
    return c10d._get_default_group()


def group_named(name: str) -> Any:
    return _C._distributed_c10d._resolve_process_group(name)


def is_group(value: object) -> bool:
    return isinstance(value, (ProcessGroup, _C._distributed_c10d.Backend))


def is_resizable(group: Any) -> bool:
    """Whether the group's size and this rank's place in it can change, as for fault tolerance."""
    return type(group) is not ProcessGroup or any(
        _backend_option(group, served, "enable_reconfigure", False)
        for served in device_types(group)
    )


def device_types(group: Any) -> list[str]:
    """The device types that the group has a backend for; empty if it does not say."""
    return [device.type for device in getattr(group, "_device_types", ())]


def backend_of(group: Any, device_type: str) -> Any:
    """The object that carries the group's tensors of one device type."""
    if device_type in device_types(group):
        return group._get_backend(torch.device(device_type))
    return group


def backend_name(group: Any, device_type: str) -> str:
    try:
        return str(backend_of(group, device_type).name()).lower()
    except RuntimeError:  # A group written in Python need not have a name.
        return "custom"


def _backend_option(group: Any, device_type: str, name: str, default: Any) -> Any:
    try:
        return getattr(backend_of(group, device_type).options, name)
    except (AttributeError, RuntimeError, TypeError):  # Not every backend exposes its options.
        return default


def group_timeout(group: Any, device_type: str) -> timedelta:
    timeout: timedelta = _backend_option(group, device_type, "_timeout", c10d.default_pg_timeout)
    return timeout


def has_run_a_collective(group: Any, device_type: str) -> bool:
    return bool(backend_of(group, device_type)._get_sequence_number_for_group())


def needs_torch_wrappers(group: Any) -> bool:
    """Only torch's functions know how to call a group written in Python, or one of torchcomms."""
    return type(group) is not ProcessGroup or getattr(c10d, "_use_torchcomms_enabled", bool)()


def source_rank(work: Any) -> int:
    return int(work._source_rank())


def new_options(kind: str, async_op: bool, op: str | None = None, root: int | None = None) -> Any:
    """Build the options of a group method, such as `AllreduceOptions` for kind "Allreduce"."""
    built = getattr(_C._distributed_c10d, kind + "Options")()
    if hasattr(built, "asyncOp"):
        built.asyncOp = async_op
    if op is not None:
        built.reduceOp = getattr(ReduceOp, op)
    if root is not None:
        built.rootRank = root
    return built


@functools.cache
def parameters_of(function_name: str) -> frozenset[str]:
    return frozenset(inspect.signature(getattr(c10d, function_name)).parameters)


@functools.cache
def offers_torch_function(function_name: str) -> bool:
    code = inspect.unwrap(getattr(c10d, function_name)).__code__
    return "handle_torch_function" in code.co_names


def group_title(group: Any) -> str:
    purpose = getattr(group, "group_desc", "undefined")
    return f"group {group.group_name[:12]}" + ("" if purpose == "undefined" else f" ({purpose})")


def abort_backend(group: Any, device_type: str) -> None:
    """Make every wait on the backend end with an error, so that the process can exit."""
    backend = backend_of(group, device_type)
    if backend_name(group, device_type) != "gloo":
        for method in ("abort", "_abort", "_shutdown"):
            if hasattr(backend, method):
                with contextlib.suppress(RuntimeError):
                    getattr(backend, method)()
                return
        return
    # Gloo has no abort, but a receive that times out closes all connections of its context.
    # There is one context per network device, chosen by the tag.
    contexts = len(_backend_option(group, device_type, "_devices", [None]))
    for tag in range(2**30, 2**30 + contexts):
        for peer in set(range(group.size())) - {group.rank()}:
            with contextlib.suppress(RuntimeError):
                buffer = torch.empty(1, device="cpu")
                backend.recv([buffer], peer, tag).wait(timedelta(milliseconds=1))


# Stores


def default_store() -> Any:
    return c10d._get_default_store()


def bare_store(store: Any) -> Any:
    """The store behind any prefixes."""
    while isinstance(store, torch_dist.PrefixStore):
        store = store.underlying_store
    return store


def store_connector(store: Any) -> Callable[[], Any]:
    """A way to reach the bare store that a blocking `get` by the program cannot hold up."""
    bare = bare_store(store)
    if type(bare) is not torch_dist.TCPStore:
        return lambda: bare
    # Not a reference to the store, which would keep its server up after the group is destroyed.
    address, timeout = (bare.host, bare.port), timedelta(seconds=10)
    return lambda: torch_dist.TCPStore(*address, timeout=timeout, wait_for_workers=False)


# The dispatcher

KEYS_BELOW_BACKEND_SELECT = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
_OP_NAMES = {int(op): name for name, op in c10d.ReduceOp.RedOpType.__members__.items()}
# Torch 2.14 cannot box an op, so there the checks' kernel keeps one of each that passes it.
seen_boxed_ops: dict[str | None, Any] | None = (
    {} if GROUPS_HAVE_HOOKS and not hasattr(ReduceOp, "boxed") else None
)
unbox_group: Callable[[Any], Any] = c10d.ProcessGroup.unbox
unbox_work: Callable[[Any], Any] = c10d.Work.unbox


class Operator(NamedTuple):
    arguments: list[str]
    redispatch: Callable[..., Any]


@functools.cache
def c10d_operator(name: str) -> Operator | None:
    if not hasattr(operators("c10d"), name):
        return None
    operator = getattr(operators("c10d"), name).default
    names = [argument.name for argument in operator._schema.arguments]
    return Operator(names, operator._handle.redispatch_boxed)


def device_keys(device_type: str) -> Any:
    return _C.DispatchKeySet(getattr(_C.DispatchKey, _C._dispatch_key_for_device(device_type)))


def boxed_op_name(op: Any) -> str | None:
    """None on a torch whose kernels cannot read the op."""
    return _OP_NAMES.get(op.op()) if _can_read_boxed_ops() else None


@functools.cache
def _can_read_boxed_ops() -> bool:
    return bool(_torch.classes.c10d.ReduceOp()._has_method("op"))


def boxed_op(op: Any) -> Any:
    """The op as operators take it. Raises KeyError if `seen_boxed_ops` lacks it so far."""
    return op.boxed() if seen_boxed_ops is None else seen_boxed_ops[op.op.name]


def destroy_library(library: Any) -> None:
    library._destroy()


# _coalescing_manager


def coalescing_queue(group: Any) -> list[Any] | None:
    """The calls queued so far inside `_coalescing_manager`; None outside it."""
    queue: list[Any] | None = c10d._world.pg_coalesce_state.get(group)
    return queue


def end_coalescing_with_its_block(group: Any) -> None:
    """Make the group leave coalescing mode even if an exception ends the `with` block.

    Torch's manager has no `finally`: after an exception it queues every later all_reduce for
    ever. Its generator is the only sign of whether the block is still open. Slow: for errors only.
    """
    state, queue = c10d._world.pg_coalesce_state, coalescing_queue(group)
    code = inspect.unwrap(c10d._coalescing_manager).__code__

    def leave(device: torch.device | None) -> None:
        if state.get(group) is queue:
            del state[group]
            if device:
                group._end_coalescing(device)

    for found in gc.get_objects():
        if type(found) is GeneratorType and found.gi_code is code and found.gi_frame is not None:
            variables = found.gi_frame.f_locals
            if variables.get("op_list") is queue:
                weakref.finalize(found, leave, variables["device"])


# Tensors


def owns_plain_memory(tensor: Tensor) -> bool:
    """False for sparse, meta, fake, lazy and wrapper tensors, whose memory we must not address."""
    return (
        tensor.layout is torch.strided
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and tensor.device.type not in ("meta", "xla", "lazy")
        and not (tensor.is_quantized or tensor.is_nested or _torch._is_functional_tensor(tensor))
        and _C._has_storage(tensor)
    )


def untracked_alias(tensor: Tensor) -> Tensor:
    """The same memory, writable from any thread without autograd noticing, like a raw pointer."""
    if not tensor.is_inference():
        return tensor.data
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        _torch.Tensor.set_(
            alias, tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        )
        _C._set_conj(alias, tensor.is_conj())
        _C._set_neg(alias, tensor.is_neg())
        return alias if type(tensor) is Tensor else alias.as_subclass(type(tensor))


def without_math_bits(tensor: Tensor) -> Tensor:
    """The same memory, without the conj and neg bits."""
    tensor = tensor.conj() if tensor.is_conj() else tensor
    return _torch._neg_view(tensor) if tensor.is_neg() else tensor


# Accelerators


def accelerator_type() -> str | None:
    """The device type that this build of torch accelerates with. Creates no context."""
    if hasattr(torch, "accelerator"):
        try:
            device = _torch.accelerator.current_accelerator()
        except RuntimeError:  # 2.6 raises where later versions return None.
            return None
        return None if device is None or device.type == "cpu" else str(device.type)
    return "cuda" if torch.backends.cuda.is_built() else None


def synchronize(device: torch.device) -> None:
    getattr(torch, "accelerator", torch.cuda).synchronize(device)


def has_context(device: torch.device) -> bool:
    """Whether this process has used the device. Only CUDA can tell its devices apart."""
    return device.type != "cuda" or bool(_C._cuda_hasPrimaryContext(device.index))


def raw_cuda_getters() -> tuple[Callable[[], int], Callable[[int], int]]:
    return _C._cuda_getDevice, _C._cuda_getCurrentRawStream


# NCCL

NCCL_SHOWS_COMMUNICATOR = TORCH >= (2, 8)
# These backends work on the group's bound device, whatever a barrier's `device_ids` say.
NCCL_ONE_DEVICE_BACKENDS = ("nccl2", "nccl-lazy")
# By the backend's name: how it sends a list all_gather of equal sizes, as seen up to torch 2.16.
_NCCL_LIST_FORMS: dict[str, Literal["flat", "broadcasts"]] = {
    "nccl": "flat",
    "nccl2": "broadcasts",
    "nccl-lazy": "broadcasts",
}
# Each asks for something that only torch's backend does.
_NCCL_BACKEND_SWITCHES = (
    "TORCH_NCCL_BLOCKING_WAIT",
    "NCCL_BLOCKING_WAIT",
    "TORCH_NCCL_NAN_CHECK",
    "TORCH_DIST_NAN_CHECK",
    "ENABLE_INTRA_NODE_COMM",
)


class NcclBackend(NamedTuple):
    # The current device's, or 0 if there is none. After an abort, some backends raise instead.
    communicator: Callable[[], int]
    calls_so_far: Callable[[], int]
    list_form: Literal["flat", "broadcasts"] | None


def nccl_backend(group: Any, device_type: str) -> NcclBackend:
    """Raises OSError, saying why, if calls must not go round the group's backend."""
    backend, name = backend_of(group, device_type), backend_name(group, device_type)
    if not NCCL_SHOWS_COMMUNICATOR:
        raise OSError("torch before 2.8 does not show its communicator")
    if type(backend).__name__ == "_ProcessGroupWrapper":
        raise OSError("TORCH_DISTRIBUTED_DEBUG is DETAIL")
    for variable in _NCCL_BACKEND_SWITCHES:
        if os.environ.get(variable, "").lower() in ("1", "y", "yes", "t", "true"):
            raise OSError(f"{variable} is set")
    if name not in _NCCL_LIST_FORMS or not hasattr(backend, "_comm_ptr"):
        raise OSError(f"this torch's {name} backend does not show its communicator")
    list_form = _NCCL_LIST_FORMS[name] if TORCH < (2, 17) else None
    return NcclBackend(backend._comm_ptr, backend._get_sequence_number_for_group, list_form)


def nccl_version() -> tuple[int, ...]:
    """The version that torch was built with; empty if it has no NCCL."""
    return tuple(_torch.cuda.nccl.version()[:3]) if hasattr(_C, "_nccl_version") else ()


def nccl_averages() -> bool:
    version = nccl_version()
    return not version or version >= (2, 10)


# Compilation


def operators(namespace: str) -> Any:
    return getattr(_torch.ops, namespace)


def traceable_remaps() -> tuple[dict[str, Any], dict[Any, Any]]:
    """The namespace of torch's functional collectives, and what Dynamo swaps for which call."""
    from torch.distributed import _functional_collectives

    namespace = vars(_functional_collectives)
    return namespace, namespace["traceable_collective_remaps"]


def recompile_if_replaced(op: object) -> None:
    """While tracing: older Dynamo guards a reduce op by type, and would run MIN's graph for SUM."""
    from torch._dynamo.comptime import comptime

    comptime(_guard_identity_of_op)


def _guard_identity_of_op(context: Any) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard

    source = context.get_local("op")._i_will_not_complain_if_bc_breaks_VariableTracker().source
    if source is not None:
        install_guard(source.make_guard(GuardBuilder.ID_MATCH))


def never_compiled(function: _F) -> _F:
    """Like `torch.compiler.disable`, but does not import Dynamo until the first call."""
    disabled: _F = _torch._disable_dynamo(function)
    return disabled


def run_uncompiled_after_graph_break(function: Callable[..., Any]) -> None:
    """Stop Dynamo from compiling the function, and what it calls, as frames of their own."""
    frames = _C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
