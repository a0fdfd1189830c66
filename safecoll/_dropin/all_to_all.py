"""Calls in which every rank sends something different to every other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from safecoll._backends.route import Route, fast_route, options
from safecoll._buffers.layout import is_safe_pair
from safecoll._checks.fingerprint import of_all_to_all_lists, of_all_to_all_single
from safecoll._compat import ALL_TO_ALL_METHOD, is_compiling
from safecoll._dropin.arguments import byte_size, entries
from safecoll._dropin.call import Call, Group, MaybeWork
from safecoll._dropin.compiled import traced
from safecoll._dropin.elsewhere import answered_elsewhere


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: Group = None,
    async_op: bool = False,
    **kwargs: Any,
) -> MaybeWork:
    """Split `input` along dimension 0, send part r to rank r, and join what arrives in `output`."""
    if is_compiling():
        splits = {"output_split_sizes": output_split_sizes, "input_split_sizes": input_split_sizes}
        writes, reads = {"output": output}, {"input": input}
        return traced(all_to_all_single, writes, reads, splits, None, group, async_op, kwargs)
    route = None if kwargs else fast_route(group, input)
    if (
        route
        and is_safe_pair(output, input)
        and (own_rows := _own_rows(route, input, input_split_sizes)) is not None
        and own_rows == _own_rows(route, output, output_split_sizes)
    ):
        method = getattr(route.group, ALL_TO_ALL_METHOD)
        splitting = output_split_sizes or [], input_split_sizes or []
        if route.ledger:
            route.ledger.post(of_all_to_all_single(output, input, *splitting, route.size))
        work = method(output, input, *splitting, options("AllToAll", async_op))
        return route.finish(work, async_op)

    if answer := answered_elsewhere("all_to_all_single", locals()):
        return answer.value
    with Call("all_to_all_single", group, async_op, kwargs) as call:
        call.tensor("input", input)
        call.tensor("output", output)
        received, kept = _splits(call, "output", output, output_split_sizes)
        sent, sent_to_self = _splits(call, "input", input, input_split_sizes)
        if kept != sent_to_self:
            call.refuse(
                f"this rank's own part is {sent_to_self} bytes of input, but {kept} bytes of "
                "output. Make the shapes and split sizes agree."
            )
        call.identify(of_all_to_all_single, output, input, received, sent, call.route.size)
        stage = call.writes({"output": output})
        buffers = stage.written(output, "output"), stage.read(input, "input")
        call.collective("all_to_all_single", *buffers, received, sent)
        return call.finish()


def _own_rows(route: Route, tensor: Tensor, splits: Any) -> int | None:
    """The rows in this rank's own part; None if the split sizes need a closer look."""
    rows = tensor.shape[0]
    if splits is None:
        return None if rows % route.size else rows // route.size
    if type(splits) is not list or len(splits) != route.size or set(map(type, splits)) != {int}:
        return None
    return splits[route.rank] if min(splits) >= 0 and sum(splits) == rows else None


def _splits(call: Call, name: str, tensor: Tensor, given: Any) -> tuple[list[int] | None, int]:
    """The checked split sizes, and the bytes in this rank's own part."""
    argument, size = f"{name}_split_sizes", call.route.size
    if not tensor.dim():
        call.refuse(f"{name} has no dimension to split. Pass {name}.view(1).")
    rows = tensor.shape[0]
    if given is not None and not hasattr(given, "__len__"):
        call.refuse(f"{argument} is {given!r}. Pass a list of ints.", TypeError)
    if given is None or not len(given):
        if rows % size:
            call.refuse(
                f"{name} has {rows} rows, which do not divide among {size} ranks. Pass {argument}."
            )
        return None, byte_size(tensor) // size
    splits = [call.integer(f"{argument}[{rank}]", split) for rank, split in enumerate(given)]
    call.one_per_rank(argument, splits)
    if min(splits) < 0 or sum(splits) != rows:
        call.refuse(f"{argument} is {splits}. Pass sizes that add up to {name}'s {rows} rows.")
    return splits, byte_size(tensor) // max(rows, 1) * splits[call.route.rank]


def all_to_all(
    output_tensor_list: Sequence[Tensor],
    input_tensor_list: Sequence[Tensor],
    group: Group = None,
    async_op: bool = False,
    **kwargs: Any,
) -> MaybeWork:
    """Send input r to rank r, and write what rank r sends to output r. Sizes may differ."""
    if is_compiling():
        writes = {"output_tensor_list": output_tensor_list}
        reads = {"input_tensor_list": input_tensor_list}
        return traced(all_to_all, writes, reads, {}, None, group, async_op, kwargs)
    if answer := answered_elsewhere("all_to_all", locals()):
        return answer.value
    with Call("all_to_all", group, async_op, kwargs) as call:
        lists = {"input_tensor_list": input_tensor_list, "output_tensor_list": output_tensor_list}
        for name, tensors in lists.items():
            call.tensors(name, tensors, exact=True)
            call.one_per_rank(name, tensors)
        inputs, outputs = (entries(name, tensors) for name, tensors in lists.items())
        own = call.route.rank
        call.same_size(*list(outputs.items())[own], *list(inputs.items())[own])
        call.identify(of_all_to_all_lists, output_tensor_list, input_tensor_list)
        stage = call.writes(outputs)
        if call.route.backend == "gloo":
            # Gloo's list form takes even sizes only, and no rank can tell whether all are even.
            received, received_sizes = stage.unpacked(output_tensor_list, "output_tensor_list")
            sent, sent_sizes = stage.packed(input_tensor_list, "input_tensor_list")
            call.collective("all_to_all_single", received, sent, received_sizes, sent_sizes)
        else:
            results = [stage.written(tensor, name) for name, tensor in outputs.items()]
            sources = [stage.read(tensor, name) for name, tensor in inputs.items()]
            call.collective("all_to_all", results, sources)
        return call.finish()
