"""What DDP and DTensor keep the same across ranks."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from safecoll._torch import find
from safecoll._torch.living import instances_of

_norms = find("torch:_foreach_norm", lambda tensors, order: [t.norm(order) for t in tensors])
_LOCAL_HOOKS = ("post_localSGD_hook", "noop_hook", "PostLocalSGDState")


def is_dtensor(value: object) -> bool:
    """It does not import DTensor, whose module has moved and is slow to load."""
    names = "torch.distributed.tensor", "torch.distributed._tensor"
    kinds = [getattr(sys.modules.get(name), "DTensor", None) for name in names]
    return isinstance(value, tuple(filter(None, kinds)))


def local_part(dtensor: Any) -> tuple[Tensor, list[Any]]:
    """Also returns this rank's group in each replicated dimension of the mesh."""
    mesh = dtensor.device_mesh
    with torch.no_grad():
        local = dtensor.to_local()
    if hasattr(local, "trigger_wait"):
        local = local.trigger_wait()
    dims = [dim for dim, placement in enumerate(dtensor.placements) if placement.is_replicate()]
    is_member = mesh.get_coordinate() is not None
    return local, [mesh.get_group(dim) for dim in dims if is_member and mesh.size(dim) > 1]


def parameters_of(module: nn.Module) -> dict[str, Tensor]:
    """By name, without those that a DDP in it ignores."""
    ignored = {
        id(parameter)
        for ddp in module.modules()
        if isinstance(ddp, DistributedDataParallel)
        for name, parameter in ddp.module.named_parameters(remove_duplicate=False)
        if name in ddp.parameters_to_ignore
    }
    return {name: each for name, each in module.named_parameters() if id(each) not in ignored}


def is_a_flat_shard(tensor: Tensor) -> bool:
    """Such a parameter of the first FSDP does not say over which ranks it is sharded."""
    return hasattr(tensor, "_fsdp_flattened") or type(tensor).__name__ == "FlatParameter"


def live_modules() -> list[nn.Module]:
    """Slow, so no step may pay for it again."""
    return [each for each in instances_of(nn.Module) if _is_built(each)]


def _is_built(module: nn.Module) -> bool:
    try:
        next(nn.Module.children(module), None)
    except AttributeError:
        return False
    return True


def wrappers_in(modules: Sequence[nn.Module]) -> list[DistributedDataParallel]:
    return [m for m in modules if isinstance(m, DistributedDataParallel) and "reducer" in vars(m)]


def may_differ(ddp: Any) -> bool:
    """Whether a step that is taken now may part its replicas on purpose."""
    hooks = [part for pair in getattr(ddp, "_comm_hooks", ()) for part in pair]
    is_local = any(getattr(h, "__name__", type(h).__name__) in _LOCAL_HOOKS for h in hooks)
    is_synced = ddp.require_backward_grad_sync and ddp.require_forward_param_sync
    is_joining = getattr(getattr(ddp, "_join_config", None), "enable", True)
    return is_local or is_joining or not is_synced


def sizes_of(tensors: list[Tensor]) -> Tensor:
    """One number for each, which is finite only if all of its elements are."""
    return torch.stack([size.float() for size in _norms(tensors, 1)])
