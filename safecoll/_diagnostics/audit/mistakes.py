"""Two mistakes that safecoll cannot repair, since the call does just what it was asked to."""

import ast
import functools
import linecache
from types import FrameType

import torch
from torch import Tensor

from safecoll._core.collectives.call import Call
from safecoll._core.observer import Description
from safecoll._diagnostics.audit.rules import Hazard, is_written
from safecoll._torch import operations as ops
from safecoll._torch.tensors import owns_plain_memory

CUTS_A_GRADIENT = "a gradient is cut"
LOSES_THE_RESULT = "the result is lost"

# Methods that return the tensor itself or a view if they can, and otherwise a copy.
_MAY_COPY = {"contiguous", "reshape", "flatten", "to", "type", "cpu", "cuda"}
_MAY_COPY |= {"float", "double", "half", "bfloat16", "long", "int"}


def mistake_of(call: Call, description: Description, caller: FrameType) -> Hazard | None:
    return _lost_result(call, description, caller) or _cut_gradient(call, description)


def _cut_gradient(call: Call, description: Description) -> Hazard | None:
    # A pipeline sends activations on purpose, and carries their gradients back itself.
    if description.op or description.operation in ops.P2P or not torch.is_grad_enabled():
        return None
    for name, tensor in call.named.items():
        # A parameter is broadcast to initialise it, and a single number is gathered to be logged.
        is_an_activation = tensor.grad_fn is not None and tensor.numel() > 1
        if is_an_activation and not is_written(call, description, tensor):
            return Hazard(
                CUTS_A_GRADIENT,
                f"is given {name}, which needs a gradient, but autograd does not see this call.",
                "If the gradient should flow back, use the call in safecoll.functional. "
                f"Otherwise pass {name}.detach().",
            )
    return None


def _lost_result(call: Call, description: Description, caller: FrameType) -> Hazard | None:
    """Find a result that is written to a temporary copy, such as `x.contiguous()`.

    Only the source tells that from a new tensor whose result is not wanted.
    """
    if call.async_op:  # Its future has the result.
        return None
    written = {n: t for n, t in call.named.items() if is_written(call, description, t)}
    for node in _calls_in(caller.f_code.co_filename):
        is_here = node.lineno <= caller.f_lineno <= (node.end_lineno or 0)
        if not (is_here and ast.unparse(node.func).endswith(call.name)):
            continue
        for name, tensor in written.items():
            argument = _argument_for(node, name)
            original = _original_of(argument, caller) if argument else None
            if argument and original is not None and _are_apart(original, tensor):
                return Hazard(
                    LOSES_THE_RESULT,
                    f"writes to {ast.unparse(argument)}, which is a copy that nothing keeps.",
                    "Pass the tensor itself, or keep the copy in a variable and read that.",
                )
    return None


@functools.lru_cache(maxsize=64)
def _calls_in(file: str) -> list[ast.Call]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # The file has changed since it was imported.
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call)]


def _argument_for(node: ast.Call, name: str) -> ast.expr | None:
    """A call's one destination is its first argument. Lists of destinations are left out."""
    by_name = {keyword.arg: keyword.value for keyword in node.keywords}
    if name in by_name or "[" in name or not node.args:
        return by_name.get(name)
    return node.args[0]


def _original_of(argument: ast.expr, caller: FrameType) -> Tensor | None:
    """The `x` of an argument such as `x[:, 0].contiguous()`, if that is a tensor."""
    match argument:
        case ast.Call(func=ast.Attribute(value=value, attr=method)) if method in _MAY_COPY:
            found = _tensor_or_value_of(value, caller)
            return found if isinstance(found, Tensor) else None
    return None


def _tensor_or_value_of(node: ast.expr, caller: FrameType) -> object:
    """Evaluate names and attributes, and stop at a tensor that is indexed or called."""
    match node:
        case ast.Name(id=name):
            return caller.f_locals.get(name, caller.f_globals.get(name))
        case ast.Attribute(value=value, attr=name):
            return getattr(_tensor_or_value_of(value, caller), name, None)
        case ast.Subscript(value=value) | ast.Call(func=ast.Attribute(value=value)):
            found = _tensor_or_value_of(value, caller)
            return found if isinstance(found, Tensor) else None
    return None


def _are_apart(one: Tensor, other: Tensor) -> bool:
    if not all(each.layout is torch.strided and owns_plain_memory(each) for each in (one, other)):
        return False
    return one.untyped_storage().data_ptr() != other.untyped_storage().data_ptr()
