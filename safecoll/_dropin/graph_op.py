"""The operator that stands for a safe call in a compiled graph."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from safecoll import _compat
from safecoll._backends.direct import through_torch

# Every call reads and rewrites this tensor, so the compiler can neither drop nor reorder calls.
with torch.inference_mode(False):
    order = torch.zeros(1, dtype=torch.int64, device="cpu")

# Their destination is an input as well, on some ranks or all.
_IN_PLACE = ("all_reduce", "all_reduce_coalesced", "reduce", "broadcast")


def _fresh(tensors: list[Tensor]) -> list[Tensor]:
    return [torch.empty_like(tensor, memory_format=torch.contiguous_format) for tensor in tensors]


@through_torch
def _call(
    description: str, token: Tensor, outputs: list[Tensor], inputs: list[Tensor], numbers: list[int]
) -> list[Tensor]:
    function, group_name, op, writes, reads, integers, label = description.split("|", 6)
    results = _fresh(outputs)
    if function in _IN_PLACE and not inputs:
        for result, output in zip(results, outputs, strict=True):
            result.copy_(output)
    arguments: dict[str, Any] = {"op": op} if op else {}
    if label:
        arguments["name"] = label[1:]
    for outline, leaves in ((writes, results), (reads, inputs), (integers, numbers)):
        remaining = iter(leaves)
        arguments |= {name: _fill(shape, remaining) for name, shape in json.loads(outline).items()}
    group = _compat.group_named(group_name) if group_name else None
    getattr(sys.modules["safecoll"], function)(**arguments, group=group)
    return [token.clone(), *results]


def _fill(outline: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(outline, list):
        return [_fill(entry, leaves) for entry in outline]
    return None if outline is None else next(leaves)


_library = torch.library.Library("safecoll", "FRAGMENT")
_library.define(
    "call(str description, Tensor token, Tensor[] outputs, Tensor[] inputs, SymInt[] numbers)"
    " -> Tensor[]"
)
_library.impl("call", _call, "CompositeExplicitAutograd")
torch.library.register_fake(
    "safecoll::call", lambda _, token, outputs, *rest: _fresh([token, *outputs]), lib=_library
)
call = _compat.operators("safecoll").call
