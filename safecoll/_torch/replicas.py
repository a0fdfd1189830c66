"""What DDP and DTensor keep the same across ranks."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from safecoll._torch import find, instances_of

_norms = find("torch:_foreach_norm", lambda tensors, order: [t.norm(order) for t in tensors])
_LOCAL_HOOKS = ("post_localSGD_hook", "noop_hook", "PostLocalSGDState")


def is_dtensor(value: object) -> bool:
    """Whether it is a DTensor. That module has moved and is slow to load, so it is not imported."""
    names = "torch.distributed.tensor", "torch.distributed._tensor"
    kinds = [getattr(sys.modules.get(name), "DTensor", None) for name in names]
    return isinstance(value, tuple(filter(None, kinds)))


def local_part(dtensor: Any) -> Tensor:
    with torch.no_grad():
        local: Tensor = dtensor.to_local()
    if hasattr(local, "trigger_wait"):
        local = local.trigger_wait()
    return local


def replicating_groups(dtensor: Any) -> list[Any]:
    """This rank's group in each replicated dimension of the mesh."""
    mesh = dtensor.device_mesh
    dims = [dim for dim, placement in enumerate(dtensor.placements) if placement.is_replicate()]
    is_member = mesh.get_coordinate() is not None
    return [mesh.get_group(dim) for dim in dims if is_member and mesh.size(dim) > 1]


def is_a_flat_shard(tensor: Tensor) -> bool:
    """Such a parameter of the first FSDP does not say over which ranks it is sharded."""
    return hasattr(tensor, "_fsdp_flattened") or type(tensor).__name__ == "FlatParameter"


def live_modules() -> list[nn.Module]:
    """Find all modules by a search of all objects, which is too slow to repeat at each step."""
    return [each for each in instances_of(nn.Module) if _is_built(each)]


def _is_built(module: nn.Module) -> bool:
    try:
        next(nn.Module.children(module), None)
    except AttributeError:
        return False
    return True


def is_a_wrapper(module: object) -> bool:
    return isinstance(module, DistributedDataParallel) or _is_the_first_fsdp(module)


def _is_the_first_fsdp(module: object) -> bool:
    """Whether it is a `FullyShardedDataParallel`, without the slow import of that class."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
    return isinstance(module, kind)


class FlatShard(NamedTuple):
    """A shard of the first FSDP that `group` replicates."""

    name: str
    tensor: Tensor
    group: Any
    # An optimizer has the shard itself, or else these views of it.
    parameters: Sequence[Tensor]
    wrapper: Any


def replicated_shards_in(modules: Sequence[Any]) -> list[FlatShard]:
    found = []
    for fsdp in filter(_is_the_first_fsdp, modules):
        with contextlib.suppress(AttributeError):  # It has no parameters, or this torch differs.
            flat = fsdp._handle.flat_param
            group = fsdp._inter_node_pg if "HYBRID" in fsdp.sharding_strategy.name else None
            if fsdp.sharding_strategy.name == "NO_SHARD":
                group = fsdp.process_group
            if group is not None:
                name = f"the shard with {type(fsdp.module).__name__}.{flat._fqns[0]}"
                found.append(FlatShard(name, flat, group, flat._params or (), fsdp))
    return found


def skips_reductions(ddp: Any) -> bool:
    """Whether a step that is taken now may part its replicas on purpose."""
    return not (ddp.require_backward_grad_sync and ddp.require_forward_param_sync)


def may_differ(ddp: Any) -> bool:
    """Whether any step may, for the rest of its life."""
    hooks = [part for pair in getattr(ddp, "_comm_hooks", ()) for part in pair]
    is_local = any(getattr(h, "__name__", type(h).__name__) in _LOCAL_HOOKS for h in hooks)
    return is_local or bool(getattr(getattr(ddp, "_join_config", None), "enable", True))


def sizes_of(tensors: list[Tensor]) -> Tensor:
    """One number for each, which is finite only if all of its elements are."""
    return torch.stack([size.float() for size in _norms(tensors, 1)])
