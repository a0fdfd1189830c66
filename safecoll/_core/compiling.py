"""What a safe call does while `torch.compile` traces it. Dynamo runs most of this symbolically.

Where it can, a call becomes one of torch's functional collectives, with the copies and arithmetic
around it as ordinary operators, so Inductor overlaps it and keeps it in its CUDA graphs. Any other
becomes an opaque operator that makes the eager call. Both send what an eager rank sends.
"""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from safecoll._core.buffers import reductions
from safecoll._core.buffers.layout import WIRE_DTYPES
from safecoll._core.communicator import communicator_of
from safecoll._faults.errors import ArgumentTypeError, ArgumentValueError
from safecoll._torch import c10d, coalescing, compiler, groups, pytree, tracing, untyped_torch
from safecoll._torch import operations as ops
from safecoll._torch.compiler import run_eagerly
from safecoll._torch.tensors import StandIn, Touched
from safecoll._torch.tracing import collectives, example_of, hint_of, while_tracing

# The op and dtype to send, what to divide by, and the group's size and name. It has no named
# fields, because Dynamo takes only a plain tuple for a constant.
_Plan = tuple[str | None, torch.dtype, int, int, str]
# By the call's name: its functional form, and its input.
_FUNCTIONAL = {
    "all_reduce": (ops.ALL_REDUCE, "tensor"),
    "all_gather": (ops.ALL_GATHER, "tensor"),
    "all_gather_into_tensor": (ops.ALL_GATHER_FLAT, "input_tensor"),
    "reduce_scatter_tensor": (ops.REDUCE_SCATTER_FLAT, "input"),
    "all_to_all_single": (ops.ALL_TO_ALL_FLAT, "input"),
}

# Each opaque call reads and rewrites this, so the compiler can neither drop nor reorder them.
with torch.inference_mode(False):
    order = torch.zeros(1, dtype=torch.int64, device="cpu")


def trace(
    function: Any, written: str, args: tuple[Any, ...], keywords: dict[str, Any], unknown: Any
) -> Any:
    names = while_tracing(_parameters, function)
    given = {**{names[index]: value for index, value in enumerate(args)}, **keywords}
    group = given.pop("group")
    async_op = given.pop("async_op", False)
    if "op" in given:
        given["op"] = tracing.op_name(given["op"]) or given["op"]
    is_a_group = not isinstance(group, (str, list, tuple))
    if async_op or unknown or not is_a_group or not _is_traceable(list(given.values())):
        return run_eagerly(function, *args, **keywords, **unknown)
    if isinstance(group, int):  # This rank is not a member.
        return None
    group_name = name_of(group)
    refusal = while_tracing(
        _check_arguments, function, group_name, list(given), list(given.values())
    )
    if refusal is not None:
        if not compiler.SKIPS_INNER_FRAMES:
            return run_eagerly(function, *args, **keywords)
        is_of_a_type, message = refusal
        if is_of_a_type:
            raise ArgumentTypeError(message)
        raise ArgumentValueError(message)

    kind = function.__name__
    destinations = _tensors_in(given.get(written))
    plan = None
    if kind in _FUNCTIONAL:
        source = given[_FUNCTIONAL[kind][1]]
        if isinstance(source, Tensor) and _suit_each_other(kind, source, destinations):
            plan = while_tracing(plan_of, kind, source, given.get("op"), group_name)
    if plan is None:
        results, token = opaque(function, next_token(), group_name, written, given)
        finish_opaque_call(token)
    else:
        results = _functional_results(kind, plan, source, destinations, given)
    for destination, result in zip(destinations, results):  # noqa: B905 - older Dynamo lacks it
        _detached(destination).copy_(result)
    return None


def name_of(group: Any) -> str:
    name: str = (c10d.GroupMember.WORLD if group is None else group).group_name
    return name


def _is_traceable(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return all([_is_traceable(entry) for entry in value])  # noqa: C419
    return value is None or isinstance(value, (Tensor, int, float, str))


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple)):
        return [leaf for entry in value for leaf in _leaves(entry)]
    return [value]


def _tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in _leaves(value) if isinstance(leaf, Tensor)]


def _detached(tensor: Tensor) -> Tensor:
    if tensor.requires_grad:
        return tensor.detach()
    return tensor


# Functional collectives


def _suit_each_other(kind: str, source: Tensor, destinations: list[Tensor]) -> bool:
    for destination in destinations:
        is_uneven = kind == "all_gather" and destination.numel() != source.numel()
        if is_uneven or destination.dtype != source.dtype or destination.layout != torch.strided:
            return False
    return len(destinations) > 0


def _functional_results(
    kind: str, plan: _Plan, source: Tensor, destinations: list[Tensor], given: dict[str, Any]
) -> list[Tensor]:
    _, _, _, size, _ = plan
    first = destinations[0]
    source = in_order(_detached(source))
    splits = None
    if kind == "reduce_scatter_tensor":  # In the shape by which the checks know an eager call.
        source = source.reshape((size * first.shape[0], *first.shape[1:]) if first.dim() else size)
    elif kind == "all_to_all_single":
        rows = list(given["output_split_sizes"] or [first.shape[0] // size] * size)
        splits = rows, list(given["input_split_sizes"] or [source.shape[0] // size] * size)
    result = exchange(kind, plan, source, splits)
    note_functional_call(result)
    if kind == "all_gather":
        parts = list(result.reshape(size, source.numel()).unbind())
    else:
        parts = [result]
    return [parts[index].reshape(each.shape) for index, each in enumerate(destinations)]


def exchange(kind: str, plan: _Plan, tensor: Tensor, splits: Any = None) -> Tensor:
    """Gathers join, and the others split, along dimension 0."""
    op, dtype, divisor, size, group = plan
    if tensor.dtype.is_complex:
        real = torch.view_as_real(tensor.resolve_conj())
    else:
        real = tensor
    wire = (
        real if real.dtype == dtype else real.view(dtype) if op is None else real.to(dtype)
    ).contiguous()
    if kind == "all_reduce":
        sent = collectives.all_reduce(wire, op, group)
    elif kind == "reduce_scatter_tensor":
        sent = collectives.reduce_scatter_tensor(wire, op, size, group)
    elif kind == "all_to_all_single":
        sent = collectives.all_to_all_single(wire, splits[0], splits[1], group)
    else:
        sent = collectives.all_gather_into_tensor(wire if tensor.dim() else wire[None], size, group)
    result: Tensor = collectives.wait_tensor(sent)
    if divisor != 1:
        result = result.div(divisor, rounding_mode=None if dtype.is_floating_point else "trunc")
    if real.dtype != dtype:
        if op is None:
            result = result.view(real.dtype)
        else:
            result = result.to(real.dtype)
    if tensor.dtype.is_complex:
        return torch.view_as_complex(result)
    return result


def in_order(tensor: Tensor) -> Tensor:
    """The input of a functional call, which the compiler cannot now move before an earlier call."""
    follows_functional, follows_opaque = while_tracing(_earlier_calls)
    if follows_functional and not tracing.KEEPS_COLLECTIVES_IN_ORDER:
        return _after_functional_calls(_operators.after, tensor)
    if follows_opaque:
        tensor = _operators.after_on_host([order], tensor)
    return tensor


def _after_functional_calls(operator: Any, tensor: Tensor) -> Tensor:
    copy: Tensor = operator([], tensor)
    while_tracing(_tie_to_functional_calls, copy)
    return copy


def note_functional_call(result: Tensor) -> None:
    while_tracing(_mark, result.detach(), "functional")


# The opaque operator


def opaque(
    function: Any, token: Tensor, group_name: str, written: str, given: dict[str, Any]
) -> tuple[list[Tensor], Tensor]:
    """What the eager call leaves in its argument `written`, and the next token."""
    values = list(given.values())
    description = while_tracing(_describe, function, group_name, written, list(given), values)
    numbers = [n for n in _leaves(values) if isinstance(n, int) and not isinstance(n, bool)]
    tensors = [tensor.detach() for tensor in _tensors_in(values)]
    results = _operators.call(description, token, tensors, numbers)
    return results[1:], results[0]


def next_token() -> Tensor:
    """Return the token of an opaque call, which keeps it after the functional calls before it."""
    if while_tracing(_earlier_calls)[0]:
        return _after_functional_calls(_operators.after_on_host, order)
    return order


def finish_opaque_call(token: Tensor) -> None:
    order.copy_(token)
    while_tracing(_mark, token, "opaque")


_functions: dict[str, Callable[..., Any]] = {}
_parsed = functools.cache(json.loads)


def _fill(outline: Any, tensors: Iterator[Tensor], numbers: Iterator[int]) -> Any:
    if isinstance(outline, list):
        return [_fill(entry, tensors, numbers) for entry in outline]
    if isinstance(outline, dict):
        return next(tensors)
    if type(outline) is int:
        return next(numbers)
    return outline


def _prepare(
    description: str, tensors: list[Tensor], numbers: list[int]
) -> tuple[Any, list[Tensor]]:
    """The call's arguments, with copies in the place of its destinations; and those copies."""
    _, _, written, outline = _parsed(description)
    remaining = iter(tensors), iter(numbers)
    arguments = {name: _fill(value, *remaining) for name, value in outline.items()}
    if written in arguments:
        fresh = functools.partial(Tensor.clone, memory_format=torch.contiguous_format)
        arguments[written] = pytree.tree_map_only(Tensor, fresh, arguments[written])
    return arguments, _tensors_in(arguments.get(written))


def _call(description: str, token: Tensor, tensors: Any, numbers: Any) -> list[Tensor]:
    name, group_name, *_ = _parsed(description)
    arguments, results = _prepare(description, tensors, numbers)
    _functions[name](**arguments, group=groups.group_named(group_name))
    return [token.clone(), *results]


def _fake_call(description: str, token: Tensor, tensors: Any, numbers: Any) -> list[Tensor]:
    return [token.clone(), *_prepare(description, tensors, numbers)[1]]


def _copy(_: object, tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _define(schema: str, real: Any, fake: Any, tags: Any = tracing.UNSAFE_IN_CUDA_GRAPHS) -> None:
    name = _library.define(schema, tags=tags)
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"safecoll::{name}", fake, lib=_library)


def _gradient_of_copy(ctx: Any, gradient: Tensor) -> tuple[Any, Tensor]:
    return [None] * ctx.count, gradient


def _remember(ctx: Any, inputs: tuple[Any, Tensor], output: Tensor) -> None:
    ctx.count = len(inputs[0])


_library = torch.library.Library("safecoll", "FRAGMENT")
_define(
    "call(str description, Tensor token, Tensor[] tensors, SymInt[] numbers) -> Tensor[]",
    _call,
    _fake_call,
)
# Each copies a tensor, and so ties what follows to earlier results. The first is for the token.
_define("after_on_host(Tensor[] earlier, Tensor tensor) -> Tensor", _copy, _copy)
_define("after(Tensor[] earlier, Tensor tensor) -> Tensor", _copy, _copy, ())
for _name in ("safecoll::after_on_host", "safecoll::after"):
    torch.library.register_autograd(_name, _gradient_of_copy, setup_context=_remember, lib=_library)
_operators = untyped_torch.ops.safecoll


# These really run, once, while Dynamo traces.


def _parameters(_: Graph, function: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def _check_arguments(
    _: Graph, function: Any, group_name: str, names: list[str], values: list[Any]
) -> tuple[bool, str] | None:
    """Let the eager call check stand-ins. If it refuses: whether for a type, and its message."""
    leaves, structure = pytree.tree_flatten(values)
    stand_ins = [_stand_in(example_of(leaf)) for leaf in leaves]
    is_unknown = any(
        s is None and leaf is not None for s, leaf in zip(stand_ins, leaves, strict=True)
    )
    if is_unknown or coalescing.queues or not _tensors_in(stand_ins):
        return None
    arguments = dict(zip(names, pytree.tree_unflatten(stand_ins, structure), strict=True))
    try:
        function(**arguments, group=groups.group_named(group_name))
    except Touched:
        pass
    except (TypeError, ValueError) as refusal:
        return isinstance(refusal, TypeError), str(refusal)
    return None


def _stand_in(value: Any) -> Any:
    """Return a stand-in for a value, or None for a subclass or a size that depends on data."""
    if not isinstance(value, Tensor):
        return hint_of(value)
    if not tracing.is_plain_fake(value):
        return None
    shape, strides = (
        [hint_of(number) for number in each] for each in (value.shape, value.stride())
    )
    offset = hint_of(value.storage_offset())
    if None in (*shape, *strides, offset):
        return None
    return StandIn.like(value, shape, strides, offset)


def plan_of(_: Graph, kind: str, node: Node, op: str | None, group_name: str) -> _Plan | None:
    """Plan a functional collective, or return None if only the eager call can send it."""
    tensor = example_of(node)
    group = groups.group_named(group_name)
    backend = communicator_of(group, tensor.device.type).backend
    dtype = tensor.dtype
    sent_op = None
    wire = reductions.real_dtype(dtype)
    divides = False
    if op is not None:
        try:
            sent_op, wire, divides = backend.plan(kind, reductions.op_name(kind, op), dtype)
        except ValueError:
            return None
    elif wire not in WIRE_DTYPES and dtype.itemsize == 1:
        wire = torch.uint8
    if wire is torch.bool and kind != "all_reduce":  # Inductor would send it as int64.
        return None
    if not (
        backend.is_served and wire in WIRE_DTYPES and backend.traces(_FUNCTIONAL[kind][0], sent_op)
    ):
        return None
    return (
        sent_op and sent_op.lower(),
        wire,
        group.size() if divides else 1,
        group.size(),
        group_name,
    )


def _describe(
    _: Graph, function: Any, group_name: str, written: str, names: list[str], values: list[Any]
) -> str:
    """JSON, with {} for each tensor and 0 for each number."""

    def placeholder(leaf: Any) -> Any:
        value = example_of(leaf)
        if isinstance(value, Tensor):
            return {}
        if type(value) in (int, torch.SymInt):
            return 0
        return value

    _functions[name := f"{function.__module__}.{function.__name__}"] = function
    outline = dict(zip(names, pytree.tree_map(placeholder, values), strict=True))
    return json.dumps([name, group_name, written, outline])


def _mark(_: Graph, node: Node, kind: str) -> None:
    node.meta["safecoll"] = kind


def _functional_calls(graph: Graph) -> tuple[list[Node], bool]:
    """Return the functional calls since the latest opaque call, and whether there is one."""
    found: list[Node] = []
    for node in reversed(graph.nodes):
        if node.meta.get("safecoll") == "opaque":
            return found, True
        if "safecoll" in node.meta:
            found.append(node)
    return found, False


def _earlier_calls(graph: Graph) -> tuple[bool, bool]:
    functional, follows_opaque = _functional_calls(graph)
    return bool(functional), follows_opaque


def _tie_to_functional_calls(graph: Graph, after: Node) -> None:
    after.update_arg(0, _functional_calls(graph)[0])
