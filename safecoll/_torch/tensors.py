"""A tensor's memory, beneath autograd and the conj and neg bits."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from safecoll._torch import C, untyped_torch


def owns_plain_memory(tensor: Tensor) -> bool:
    """False for sparse, meta, fake, lazy and wrapper tensors, whose memory we must not address."""
    return (
        tensor.layout is torch.strided
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and tensor.device.type not in ("meta", "xla", "lazy")
        and not (tensor.is_quantized or tensor.is_nested or torch._is_functional_tensor(tensor))
        and C._has_storage(tensor)
    )


def address_of(tensor: Tensor) -> int | None:
    if type(tensor) is StandIn:
        return tensor.address
    return tensor.data_ptr() if owns_plain_memory(tensor) else None


def untracked_alias(tensor: Tensor) -> Tensor:
    """The same memory, writable from any thread without autograd noticing, like a raw pointer."""
    if not tensor.is_inference():
        return tensor.data
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        untyped_torch.Tensor.set_(
            alias, tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        )
        C._set_conj(alias, tensor.is_conj())
        C._set_neg(alias, tensor.is_neg())
        return alias if type(tensor) is Tensor else alias.as_subclass(type(tensor))


def without_neg_bit(tensor: Tensor) -> Tensor:
    """The same memory, which holds the negated values if the tensor had the bit."""
    return torch._neg_view(tensor) if tensor.is_neg() else tensor


class Touched(BaseException):
    """A call went past its checks, and began to work on a stand-in."""


class StandIn(Tensor):
    """The dtype, device and layout of a tensor, on which a call can check its arguments."""

    address: int
    __torch_function__ = C._disabled_torch_function_impl

    @classmethod
    def like(cls, tensor: Tensor, shape: list[int], strides: list[int], offset: int) -> StandIn:
        made: StandIn = untyped_torch.Tensor._make_wrapper_subclass(
            cls, shape, strides, dtype=tensor.dtype, device=tensor.device
        )
        made.address = (tensor.untyped_storage()._cdata << 64) + offset * tensor.element_size()
        return made

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> NoReturn:  # type: ignore[override, unused-ignore]
        raise Touched


def version_of(tensor: Tensor) -> int:
    """It changes with each write in place that autograd could see, through any view."""
    return int(tensor._version)
