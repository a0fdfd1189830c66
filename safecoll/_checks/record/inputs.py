"""Checksums of what DDP's models are given, at the steps at which replicas are compared."""

from __future__ import annotations

import weakref
import zlib
from typing import Any

import torch
from torch import Tensor

from safecoll._checks.record.reading import Reading, can_be_read
from safecoll._torch import features, pytree


class Inputs:
    """Only the training thread uses it."""

    def __init__(self) -> None:
        # A model's next input is wanted unless it is in here. None stands for an unknown one.
        self._latest: weakref.WeakKeyDictionary[Any, Reading | None] = weakref.WeakKeyDictionary()

    def is_wanted(self, ddp: Any) -> bool:
        return ddp not in self._latest and torch.is_grad_enabled()

    def note(self, ddp: Any, arguments: object) -> None:
        self._latest[ddp] = None
        if not features.NESTED_DATA.is_there:
            return
        leaves = pytree.tree_flatten(arguments)[0]
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        others = [leaf for leaf in leaves if not isinstance(leaf, Tensor)]
        # Ranks may differ in what any other object holds.
        is_plain = all(each is None or isinstance(each, (int, float, str)) for each in others)
        if tensors and is_plain and all(map(can_be_read, tensors)):
            from safecoll._core.buffers import checksum

            device = max((each.device for each in tensors), key=lambda each: each.type == "cuda")
            total = checksum.combined(checksum.of_each(tensors, device))
            self._latest[ddp] = Reading(total.view(1) + zlib.crc32(ascii(others).encode()))

    def take(self, ddp: Any) -> Reading | None:
        reading = self._latest.get(ddp)
        self._latest[ddp] = None
        return reading

    def want(self, ddp: Any) -> None:
        self._latest.pop(ddp, None)
