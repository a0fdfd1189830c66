"""Calls in which every rank sends something different to every other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from safecoll._core.buffers.specs import is_safe_pair, spec_of
from safecoll._core.collectives.arguments import byte_size, entries
from safecoll._core.collectives.call import Call, Group, MaybeWork, traced
from safecoll._core.collectives.general import general_route
from safecoll._core.communicator import Communicator, for_safe
from safecoll._core.observer import Description
from safecoll._faults.errors import ArgumentTypeError
from safecoll._torch.compiler import is_compiling
from safecoll._torch.operations import ALL_TO_ALL, ALL_TO_ALL_FLAT, Step


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: Group = None,
    async_op: bool = False,
    **kwargs: Any,
) -> MaybeWork:
    """Split `input` along dimension 0, send part r to rank r, and join what arrives in `output`.

    Args:
        output, input: the destination and the input.
        output_split_sizes, input_split_sizes: the rows from and to each rank; by default equal.
        group: by default all ranks.
        async_op: return a `Work` at once, in place of waiting.

    Raises:
        TypeError, ValueError: for a bad argument, before anything is sent.
        MismatchError, LostRankError: if the ranks disagree, or one is gone.

    Examples:
        >>> dist.all_to_all_single(torch.empty(3), torch.ones(2 * rank + 2), [1, 2], [rank + 1] * 2)
    """
    if is_compiling():
        args = output, input, output_split_sizes, input_split_sizes, group, async_op
        return traced(all_to_all_single, "output", args, kwargs)
    spec = spec_of(input)
    fast = for_safe(group, spec)
    if fast and not kwargs and is_safe_pair(output, input, spec):
        own_rows = _own_rows(fast, input, input_split_sizes)
        if own_rows is not None and own_rows == _own_rows(fast, output, output_split_sizes):
            given = output_split_sizes or [], input_split_sizes or []
            step = Step(ALL_TO_ALL_FLAT, (output, input, *given))
            return fast.send(step, _described(output, input, *given), async_op)

    arguments = {
        "input": input,
        "output": output,
        "output_split_sizes": output_split_sizes,
        "input_split_sizes": input_split_sizes,
    }
    return general_route(
        "all_to_all_single", _all_to_all_single, group, async_op, kwargs, **arguments
    )


def _all_to_all_single(
    call: Call, input: Tensor, output: Tensor, output_split_sizes: Any, input_split_sizes: Any
) -> MaybeWork:
    call.tensor("input", input)
    call.tensor("output", output)
    splits = _both_splits(call, output, input, output_split_sizes, input_split_sizes)
    stage = call.writes({"output": output})
    staged = stage.written(output, "output"), stage.read(input, "input")
    step = Step(ALL_TO_ALL_FLAT, (*staged, *splits))
    return call.send([step], _described(output, input, *splits))


def _described(
    output: Tensor, input: Tensor, received: Sequence[int], sent: Sequence[int]
) -> Description:
    return Description(
        ALL_TO_ALL_FLAT, [input], outputs=[output], output_splits=received, input_splits=sent
    )


def _both_splits(
    call: Call, output: Tensor, input: Tensor, output_splits: Any, input_splits: Any
) -> list[list[int]]:
    received, kept = _splits(call, "output", output, output_splits)
    sent, sent_to_self = _splits(call, "input", input, input_splits)
    if kept != sent_to_self:
        call.refuse(
            f"this rank's own part is {sent_to_self} bytes of input, but {kept} bytes of "
            "output. Make the shapes and split sizes agree."
        )
    return [received, sent]


def _own_rows(fast: Communicator, tensor: Tensor, splits: Any) -> int | None:
    """The rows in this rank's own part; None if the split sizes need a closer look."""
    rows = tensor.shape[0]
    if splits is None:
        if rows % fast.size:
            return None
        return rows // fast.size
    if type(splits) is not list or len(splits) != fast.size or set(map(type, splits)) != {int}:
        return None
    if min(splits) >= 0 and sum(splits) == rows:
        return int(splits[fast.rank])
    return None


def _splits(call: Call, name: str, tensor: Tensor, given: Any) -> tuple[list[int], int]:
    """The checked split sizes, and the bytes in this rank's own part."""
    argument = f"{name}_split_sizes"
    size = call.size
    if not tensor.dim():
        call.refuse(f"{name} has no dimension to split. Pass {name}.view(1).")
    rows = tensor.shape[0]
    if given is not None and not hasattr(given, "__len__"):
        call.refuse(f"{argument} is {given!r}. Pass a list of ints.", ArgumentTypeError)
    if given is None or not len(given):
        if rows % size:
            call.refuse(
                f"{name} has {rows} rows, which do not divide among {size} ranks. Pass {argument}."
            )
        return [], byte_size(tensor) // size
    splits = [call.integer(f"{argument}[{rank}]", split) for rank, split in enumerate(given)]
    call.one_per_rank(argument, splits)
    if min(splits) < 0 or sum(splits) != rows:
        call.refuse(f"{argument} is {splits}. Pass sizes that add up to {name}'s {rows} rows.")
    return splits, byte_size(tensor) // max(rows, 1) * splits[call.rank]


def all_to_all(
    output_tensor_list: Sequence[Tensor],
    input_tensor_list: Sequence[Tensor],
    group: Group = None,
    async_op: bool = False,
    **kwargs: Any,
) -> MaybeWork:
    """Send input r to rank r, and write what rank r sends to output r. Sizes may differ.

    Args:
        output_tensor_list: a destination for each rank.
        input_tensor_list: an input for each rank.
        group: by default all ranks.
        async_op: return a `Work` at once, in place of waiting.

    Raises:
        TypeError, ValueError: for a bad argument, before anything is sent.
        MismatchError, LostRankError: if the ranks disagree, or one is gone.

    Examples:
        >>> dist.all_to_all(list(torch.empty(2, 3)), list(torch.ones(2, 3)))
    """
    if is_compiling():
        args = output_tensor_list, input_tensor_list, group, async_op
        return traced(all_to_all, "output_tensor_list", args, kwargs)
    arguments = {"input_tensor_list": input_tensor_list, "output_tensor_list": output_tensor_list}
    return general_route("all_to_all", _all_to_all, group, async_op, kwargs, **arguments)


def _all_to_all(
    call: Call, input_tensor_list: Sequence[Tensor], output_tensor_list: Sequence[Tensor]
) -> MaybeWork:
    lists = {"input_tensor_list": input_tensor_list, "output_tensor_list": output_tensor_list}
    for name, tensors in lists.items():
        call.tensors(name, tensors, exact=True)
        call.one_per_rank(name, tensors)
    inputs, outputs = (entries(name, tensors) for name, tensors in lists.items())
    call.same_size(*list(outputs.items())[call.rank], *list(inputs.items())[call.rank])
    steps = call.backend.all_to_all(call.writes(outputs), outputs, inputs)
    description = Description(ALL_TO_ALL, input_tensor_list, outputs=output_tensor_list)
    return call.send(steps, description)
