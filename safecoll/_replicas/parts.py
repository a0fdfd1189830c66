"""Any value, as a list of tensors and plain values that does not depend on the order of keys."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import numbers
import os
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safecoll._torch import ddp, replicas
from safecoll._torch.tensors import owns_plain_memory
from safecoll.functional import _keys

_PLAIN = (type(None), bool, str, bytes, bytearray, range, torch.dtype, torch.device)


class Part(NamedTuple):
    """One tensor or plain value."""

    path: str
    # A plain value, or a tensor's dtype and shape. If it is refused, why.
    form: str
    tensor: Tensor | None = None
    # A DTensor's own groups, along which it is compared.
    groups: list[Any] | None = None
    is_refused: bool = False


def of(value: object) -> list[Part]:
    return sorted(_walk("", value, ()), key=lambda part: part.path)


def _walk(path: str, value: Any, above: tuple[int, ...]) -> Iterator[Part]:
    try:
        if id(value) in above:
            raise TypeError("holds itself")
        if isinstance(value, Tensor) or hasattr(value, "__array_interface__"):
            yield _of_tensor(path, value)
        elif (text := _text_of(value)) is not None:
            yield Part(path, text)
        else:
            children = _children(value)
            _keys.require_matchable("", [*children])
            for step, child in children.items():
                yield from _walk(path + step, child, (*above, id(value)))
            yield from [] if children else [Part(path, "an empty container")]
    except (TypeError, ValueError, RuntimeError) as error:
        yield Part(path, str(error).removeprefix(": ").partition("\n")[0], is_refused=True)


def _text_of(value: Any) -> str | None:
    if isinstance(value, (enum.Enum, type)):
        return _keys.text_of(value)
    if isinstance(value, (set, frozenset)):
        _keys.require_matchable("", [text := _keys.text_of(frozenset(value))])
        return text
    if isinstance(value, os.PathLike):
        return repr(os.fspath(value))
    if isinstance(value, (*_PLAIN, numbers.Number)):
        return repr(value)
    return None


def _children(value: Any) -> dict[str, Any]:
    if isinstance(value, torch.nn.Module):
        return {f".{name}": each for name, each in ddp.parameters_of(value).items()}
    if isinstance(value, Mapping):
        steps = [f"[{_keys.text_of(key)}]" for key in value]
        _keys.require_matchable("", steps)
        return dict(zip(steps, value.values(), strict=True))
    if isinstance(value, (list, tuple)):
        return {f"[{index}]": each for index, each in enumerate(value)}
    if dataclasses.is_dataclass(value):
        return {f".{f.name}": getattr(value, f.name, None) for f in dataclasses.fields(value)}
    if isinstance(value, (argparse.Namespace, types.SimpleNamespace)):
        return {f".{name}": each for name, each in vars(value).items()}
    if callable(getattr(value, "state_dict", None)):  # An optimizer, a scheduler or a scaler.
        return _children(value.state_dict())
    raise TypeError(f"is of type {type(value).__name__}")


def _of_tensor(path: str, value: Any) -> Part:
    if not isinstance(value, Tensor):
        value = torch.from_numpy(value.__array__().copy())
    form = f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    groups = None
    if replicas.is_a_flat_shard(value):
        raise TypeError("is a shard of FullyShardedDataParallel; pass a full state dict")
    if replicas.is_dtensor(value):
        form += f" placed as {value.placements}"
        groups = replicas.replicating_groups(value)
        value = replicas.local_part(value)
    if value.is_quantized:
        value = value.dequantize()
    elif value.layout is not torch.strided and not value.is_nested:
        value = value.detach().to_dense()
    if not owns_plain_memory(value):
        raise TypeError(
            f"is a {'meta' if value.is_meta else type(value).__name__} tensor with no plain memory"
        )
    return Part(path, form, value.detach().as_subclass(Tensor), groups)
