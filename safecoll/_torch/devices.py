"""Which accelerators this process has. A job on the CPU loads nothing more of them."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import torch

from safecoll._torch import features, untyped_torch

if TYPE_CHECKING:
    from safecoll._torch.accelerators import Accelerator


TORCH_HAS_GPUS = bool(torch.backends.cuda.is_built() or getattr(torch.version, "xpu", None))


@functools.cache
def accelerator(device_type: str) -> Accelerator | None:
    """Return None for the CPU, and for device types that have no streams in this build of torch."""
    if device_type == "cpu" or (device_type == "cuda" and not torch.backends.cuda.is_built()):
        return None
    module = getattr(torch, device_type, None)
    if not (hasattr(module, "current_stream") and hasattr(module, "is_initialized")):
        return None
    from safecoll._torch.accelerators import Accelerator, Cuda

    return Cuda() if device_type == "cuda" and features.RAW_CUDA.works else Accelerator(device_type)


@functools.cache
def default_accelerator() -> Accelerator | None:
    """Return the accelerator of this build of torch, without creating a context."""
    if not hasattr(torch, "accelerator"):
        if torch.backends.cuda.is_built():
            return accelerator("cuda")
        return None
    try:
        device = untyped_torch.accelerator.current_accelerator()
    except RuntimeError:  # 2.6 raises where later versions return None.
        return None
    if device is None:
        return None
    return accelerator(device.type)


def accelerator_in_use() -> Accelerator | None:
    found = default_accelerator()
    return found if found and found.is_in_use() else None


def available_accelerator() -> Accelerator | None:
    """The default one, if this host has such a device."""
    found = default_accelerator()
    return found if found and found.is_available() else None


def gpus_in_use() -> dict[str, int]:
    """Return the index of each GPU that has a context, by UUID, and create none."""
    cuda = accelerator("cuda") if features.RAW_CUDA.is_there else None
    if not (cuda and cuda.is_in_use()):
        return {}
    found = {}
    for index in filter(cuda.has_context, range(cuda.count())):
        properties = torch.cuda.get_device_properties(index)
        # The slices of one card may share its UUID.
        if hasattr(properties, "uuid") and "MIG" not in properties.name:
            found[str(properties.uuid)] = index
    return found
