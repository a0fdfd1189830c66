"""Warns when a backward pass reaches a tensor of an in-place collective, as torch does."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from safecoll._core.observer import Description
from safecoll._faults.logs import user_place
from safecoll._torch import operations as ops
from safecoll._torch.dispatcher import is_transforming
from safecoll._torch.tensors import backward_hooks_of, owns_plain_memory

# Torch is silent about these. Pipelines receive into a tensor and then run a backward pass.
_NEVER_WARNED_OF = (*ops.P2P, ops.REDUCE, ops.ALL_TO_ALL_FLAT)
# Torch also objects if the input of these needs a gradient, which they cut off.
_WARNED_OF_INPUTS = (
    ops.ALL_GATHER_FLAT,
    ops.REDUCE_SCATTER,
    ops.REDUCE_SCATTER_FLAT,
    ops.ALL_TO_ALL,
)

_warned_lines: set[tuple[str, int]] = set()


def warn_at_backward(name: str, call: Description, destinations: Iterable[Tensor]) -> None:
    """Nothing is said if no backward pass comes, as for a loss that is only logged."""
    if not torch.is_grad_enabled() or call.operation in _NEVER_WARNED_OF:
        return
    tensors = list(destinations)
    if call.operation in _WARNED_OF_INPUTS:
        # A single number is a loss that is gathered to be logged, and has its own backward pass.
        tensors += [each for each in call.inputs or call.tensors if each.numel() > 1]
    tracked = [each for each in tensors if each.requires_grad and owns_plain_memory(each)]
    if not tracked or is_transforming():
        return
    line = user_place()
    for tensor in tracked if line not in _warned_lines else ():
        if not any(isinstance(each, _Warning) for each in backward_hooks_of(tensor)):
            _Warning(name, line, tensor)


class _Warning:
    """A hook on a tensor's gradient. It changes nothing, and removes itself after its first use."""

    __torch_unserializable__ = True  # Saving the tensor drops the hook, and must not warn of that.

    def __init__(self, name: str, line: tuple[str, int], tensor: Any) -> None:
        self._name = name
        self._line = line
        self._handle = tensor.register_hook(self)

    def __call__(self, _gradient: Tensor) -> None:
        self._handle.remove()
        if self._line in _warned_lines:
            return
        _warned_lines.add(self._line)
        message = (
            f"A backward pass has reached a tensor of this {self._name}, but autograd does not see "
            "the call, so no gradient is exchanged between ranks. Use the differentiable calls of "
            "safecoll.functional. If no gradient should be exchanged, call it under no_grad()."
        )
        warnings.warn_explicit(message, UserWarning, *self._line)
