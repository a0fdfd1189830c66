"""Nested data as a sorted list of tensors, and those tensors as one flat buffer per dtype."""

from __future__ import annotations

import copy
import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from safecoll._torch import features, pytree
from safecoll.functional import _keys
from safecoll.functional._agreement import Leaf

Rebuild = Callable[[Sequence[Any]], Any]
_NUMBERS: list[tuple[Any, torch.dtype]] = [
    (bool, torch.bool),
    (numbers.Integral, torch.int64),
    (numbers.Real, torch.float64),
    (numbers.Complex, torch.complex128),
]


def flatten(call: str, data: Any, ranks: int) -> tuple[list[Leaf], Rebuild]:
    """The leaves in an order that ignores the order of keys, and the way back."""
    features.NESTED_DATA.require()
    found, rebuild_in_order = _walk(data)
    if ranks > 1:
        _keys.require_matchable(call, [path for path, _ in found])
    leaves = [_leaf(call, path, value) for path, value in found]
    order = sorted(range(len(leaves)), key=lambda index: leaves[index].path)

    def rebuild(values: Sequence[Any]) -> Any:
        by_index = dict(zip(order, values, strict=True))
        return rebuild_in_order(by_index[index] for index in range(len(order)))

    return [leaves[index] for index in order], rebuild


def has_a_tensor(data: Any) -> bool:
    return any(
        isinstance(value, Tensor) or (_is_a_dataclass(value) and has_a_tensor(_fields_of(value)))
        for value in pytree.tree_leaves(data)
    )


def _is_a_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, (type, Tensor))


def _fields_of(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _walk(data: Any) -> tuple[list[tuple[str, Any]], Callable[[Iterator[Any]], Any]]:
    """Yield each value with its path. None is part of the structure, and so are dataclasses."""
    values, structure = pytree.tree_flatten(data)
    if type(data) is dict and structure.num_nodes == len(data) + 1 == len(values) + 1:
        paths = [f"[{_keys.text_of(key)}]" for key in data]  # A flat dict needs no second walk.
    else:
        steps = [path for path, _ in pytree.tree_flatten_with_path(data)[0]]
        paths = list(map(text_of_path, steps))
    found: list[tuple[str, Any]] = []
    builders: list[Callable[[Iterator[Any]], Any]] = []
    for path, value in zip(paths, values, strict=True):
        if value is None:
            builders.append(lambda _: None)
        elif not _is_a_dataclass(value):
            found.append((path, value))
            builders.append(next)
        else:
            fields = {name: _walk(each) for name, each in _fields_of(value).items()}
            found += [
                (f"{path}.{k}{rest}", v) for k, (inner, _) in fields.items() for rest, v in inner
            ]
            builders.append(functools.partial(_with_fields, value, fields))
    return found, lambda new: pytree.tree_unflatten([build(new) for build in builders], structure)


def _with_fields(original: Any, fields: dict[str, Any], new: Iterator[Any]) -> Any:
    """Copy a dataclass without `__init__`, whose checks may refuse a tensor or run twice."""
    result = copy.copy(original)
    for name, (_, rebuild) in fields.items():
        object.__setattr__(result, name, rebuild(new))
    return result


def text_of_path(path: Sequence[Any]) -> str:
    return "".join(map(_step_text, path))


def _step_text(step: Any) -> str:
    if isinstance(step, pytree.MappingKey):
        return f"[{_keys.text_of(step.key)}]"
    return str(step)


def _leaf(call: str, path: str, value: Any) -> Leaf:
    if isinstance(value, Tensor):
        check_dense(call, path, value)
        return Leaf(path, value)
    for kind, dtype in _NUMBERS:
        if isinstance(value, kind):
            return Leaf(path, torch.tensor(value, dtype=dtype, device="cpu"), is_number=True)
    raise TypeError(
        f"{call}: data{path} is of type {type(value).__name__}. Pass tensors or numbers, alone or "
        "in dicts, lists, tuples and dataclasses."
    )


def check_dense(call: str, path: str, tensor: Tensor) -> None:
    if tensor.layout != torch.strided:
        raise TypeError(f"{call}: data{path} is sparse. Pass data{path}.to_dense().")


def by_bucket(
    tensors: Sequence[Tensor], send: Callable[[list[Tensor], list[int]], Sequence[Tensor]]
) -> list[Tensor]:
    """Call `send(tensors, their indices)` once per dtype, and put its results back in order."""
    buckets: dict[torch.dtype, list[int]] = {}
    for index, tensor in enumerate(tensors):
        buckets.setdefault(tensor.dtype, []).append(index)
    results = {}
    for indices in buckets.values():
        # Which device a rank keeps a value on must not change what is sent.
        homes = [tensors[index].device for index in indices]
        device = next((home for home in homes if home.type != "cpu"), homes[0])
        bucket = [_on(device, tensors[index]) for index in indices]
        for index, home, result in zip(indices, homes, send(bucket, indices), strict=True):
            is_bystander = result.requires_grad and not tensors[index].requires_grad
            results[index] = _on(home, result.detach() if is_bystander else result)
    return [results[index] for index in range(len(tensors))]


def _on(device: torch.device, tensor: Tensor) -> Tensor:
    if tensor.device == device:
        return tensor
    return tensor.to(device)


def joined(tensors: list[Tensor]) -> Tensor:
    if not any(tensor.dim() for tensor in tensors):
        return torch.stack(tensors)
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def pieces(flat: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Cut the last dimension of `flat` into these shapes. The dimensions before it stay."""
    if flat.dim() == 1 and not (flat.requires_grad or any(shapes)):
        return list(flat.unbind())  # Metrics are mostly scalars, and this is one call for them all.
    sizes = [torch.Size(shape).numel() for shape in shapes]
    # One node for all, whose backward pass is linear. Autograd forbids changing its views in place.
    split: Any = torch.split_with_sizes
    if flat.requires_grad:
        split = torch.split_with_sizes_copy
    parts = split(flat.narrow(-1, 0, sum(sizes)), sizes, -1)
    pairs = zip(parts, shapes, strict=True)
    return [part.reshape((*flat.shape[:-1], *shape)).contiguous() for part, shape in pairs]
