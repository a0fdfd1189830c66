"""A tensor's memory, beneath autograd and the conj and neg bits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from safecoll._torch import C, features, find, untyped_torch
from safecoll._torch.dispatcher import is_transforming


def _has_an_address(tensor: Tensor) -> bool:
    try:
        return tensor.data_ptr() != 0 or not tensor.numel()
    except RuntimeError:
        return False


_has_storage = find("torch._C:_has_storage", _has_an_address)
_is_functional = find("torch:_is_functional_tensor", lambda tensor: not _has_an_address(tensor))


def owns_plain_memory(tensor: Tensor) -> bool:
    """Whether its memory may be addressed, unlike that of sparse, meta, fake or wrapper tensors."""
    return (
        tensor.layout is torch.strided
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and tensor.device.type not in ("meta", "xla", "lazy")
        and not (tensor.is_quantized or tensor.is_nested or _is_functional(tensor))
        and _has_storage(tensor)
    )


def likeness_to(tensor: Tensor) -> Callable[[Tensor], bool] | None:
    """Return a function that tells in one call if a tensor is like this one, but for its data.

    It also fails under other dispatch keys of the thread, as inside `torch.autocast`. Give it only
    tensors whose `shape` has answered: a nested one aborts the process.
    """
    if not features.TENSOR_GUARDS.works:
        return None
    guards = C._dynamo.guards.TensorGuards(
        tensor, dynamic_dims_sizes=None, dynamic_dims_strides=None
    )
    check: Callable[[Tensor], bool] = guards.check
    hides_autograd = C._dispatch_tls_is_dispatch_key_excluded(C.DispatchKey.AutogradFunctionality)
    if not (tensor.is_inference() or hides_autograd):
        return check
    # Guards are blind to keys that a thread excludes. Whatever hides these hides autograd's.
    bits = tensor.is_inference(), tensor.is_neg(), is_transforming()
    return lambda each: (
        check(each) and (each.is_inference(), each.is_neg(), is_transforming()) == bits
    )


def address_of(tensor: Tensor) -> int | None:
    if type(tensor) is StandIn:
        return tensor.address
    if owns_plain_memory(tensor):
        return tensor.data_ptr()
    return None


def untracked_alias(tensor: Tensor) -> Tensor:
    """Return an alias that any thread may write to without autograd noticing."""
    if not tensor.is_inference():
        return tensor.data
    with torch.inference_mode(False):
        alias = _memory_of(tensor)
        if tensor.is_conj():
            alias = alias.conj()
        if tensor.is_neg():
            features.NEGATED_INFERENCE_TENSORS.require()
            alias = torch._neg_view(alias)
        if type(tensor) is Tensor:
            return alias
        return alias.as_subclass(type(tensor))


def _memory_of(tensor: Tensor) -> Tensor:
    """A plain view of it, with no conj or neg bit."""
    view = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    storage = tensor.untyped_storage()
    untyped_torch.Tensor.set_(view, storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return view


def without_neg_bit(tensor: Tensor) -> Tensor:
    """Return a view of the same memory, which holds the negated values if it had the bit."""
    if not tensor.is_neg():
        return tensor
    with torch.inference_mode(False):
        view = _memory_of(tensor)
        if tensor.is_conj():
            return view.conj()
        return view


class Touched(BaseException):
    """A call went past its checks, and began to work on a stand-in."""


class StandIn(Tensor):
    """The dtype, device and layout of a tensor, on which a call can check its arguments."""

    address: int
    __torch_function__ = find("torch._C:_disabled_torch_function_impl")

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


def backward_hooks_of(tensor: Tensor) -> list[object]:
    return list((getattr(tensor, "_backward_hooks", None) or {}).values())


def version_of(tensor: Tensor) -> int:
    """Return a number that changes with each write in place that autograd could see."""
    if not features.TENSOR_VERSIONS.works:
        return 0
    return int(tensor._version)
