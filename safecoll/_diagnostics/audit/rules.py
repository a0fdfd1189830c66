"""Works out what plain torch would have done with one call."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from safecoll._core.buffers import reductions
from safecoll._core.buffers.overlap import overlap, region_of
from safecoll._core.collectives.call import Call
from safecoll._core.observer import Description
from safecoll._torch import groups, hazards, nccl
from safecoll._torch import operations as ops

WRONG = "plain torch gives wrong values"
MAY_BE_WRONG = "plain torch can give wrong values"
CHANGES = "plain torch changes an input"
RAISES = "plain torch raises an error"
_WORST_FIRST = RAISES, WRONG, CHANGES, MAY_BE_WRONG
_BITS = "neg", "conj"


class Hazard(NamedTuple):
    outcome: str
    # It follows the description of the call, in one sentence.
    reason: str
    advice: str


def hazard_of(call: Call, description: Description) -> Hazard | None:
    """Return the hazard that plain torch would meet first. A group of one rank has none."""
    if call.size == 1 or "out" in call.named or not call.backend.is_well_known:
        return None
    rules = _of_layouts, _of_dtype, _of_overlap, _of_gloo
    found = [hazard for rule in rules for hazard in rule(call, description)]
    return min(found, key=lambda each: _WORST_FIRST.index(each.outcome), default=None)


def is_written(call: Call, description: Description, tensor: Tensor) -> bool:
    if description.operation is ops.BROADCAST:
        return description.root != call.rank
    return any(tensor is result for result in call.stage.results)


def _repaired(remedy: str) -> str:
    return f"safecoll gave the right result. Without safecoll, {remedy}."


def _backend_of(call: Call) -> str:
    return "Gloo" if call.backend.name == "gloo" else "NCCL"


def _layouts_of(tensor: Tensor) -> Iterator[str]:
    if tensor.is_conj():
        yield "conj"
    if tensor.is_neg():
        yield "neg"
    if tensor.is_contiguous():
        return
    formats = torch.channels_last, torch.channels_last_3d
    by_stride = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    if any(tensor.is_contiguous(memory_format=each) for each in formats):
        yield "channels_last"
    elif tensor.permute(by_stride).is_contiguous():
        yield "permuted"
    else:
        yield "gaps"


def _of_layouts(call: Call, description: Description) -> Iterator[Hazard]:
    for name, tensor in call.named.items():
        writes = is_written(call, description, tensor)
        for layout in _layouts_of(tensor) if tensor.layout is torch.strided else ():
            letter = hazards.outcome_of(call.backend.name, description.operation, layout, writes)
            is_sent_raw = layout in _BITS or not _is_copied_by_torch(call, description, name)
            if letter == "R" or (letter == "W" and is_sent_raw):
                yield _of_layout(_backend_of(call), name, tensor, layout, writes, letter == "R")


def _is_copied_by_torch(call: Call, description: Description, name: str) -> bool:
    is_own_part = name == "tensor" or name.endswith(f"[{call.rank}]")
    is_copied = hazards.copies_the_roots_part(call.backend.name, description.operation)
    return is_copied and is_own_part and description.root == call.rank


def _of_layout(
    backend: str, name: str, tensor: Tensor, layout: str, writes: bool, raises: bool
) -> Hazard:
    is_a_bit = layout in _BITS
    copy = f"{name}.resolve_{layout}()" if is_a_bit else f"{name}.contiguous()"
    advice = _repaired(f"pass {copy}" + (" and copy the result back" if writes else ""))
    given = f"is given {name} as a view with "
    given += f"the {layout} bit." if is_a_bit else f"strides {tensor.stride()}."
    if raises:
        return Hazard(RAISES, f"{given} Torch refuses that on {backend}.", advice)
    if is_a_bit:
        return Hazard(WRONG, f"{given} Torch does not apply that bit to what it sends.", advice)
    if layout == "gaps":
        harm = ", and also writes outside the view" if writes else ""
        return Hazard(WRONG, f"{given} {backend} ignores strides{harm}.", advice)
    condition = "so the result is right only if the other ranks' tensors have the same layout"
    return Hazard(MAY_BE_WRONG, f"{given} {backend} ignores strides, {condition}.", advice)


def _of_dtype(call: Call, description: Description) -> Iterator[Hazard]:
    dtype = description.tensors[0].dtype
    op = description.op
    is_gloo = call.backend.name == "gloo"
    if hazards.refuses(is_gloo, description.operation, dtype, op is not None):
        reason = f"has a dtype that {_backend_of(call)} does not take in this call."
        yield Hazard(RAISES, reason, _repaired("convert the tensors to another dtype"))
    elif is_gloo:
        return
    elif op == "AVG" and reductions.is_integer(dtype) and dtype is not torch.int64:
        reason = "is summed in its own dtype by NCCL, which wraps round if the sum does not fit."
        yield Hazard(MAY_BE_WRONG, reason, _repaired("reduce tensor.long()"))
    elif op == "PREMUL_SUM" and dtype is torch.bfloat16 and not nccl.PREMULTIPLIES_BFLOAT16:
        reason = "gives zeros or an error on this version of torch."
        yield Hazard(MAY_BE_WRONG, reason, _repaired("reduce tensor.float()"))


def _of_overlap(call: Call, description: Description) -> Iterator[Hazard]:
    if description.operation not in (ops.ALL_TO_ALL, ops.ALL_TO_ALL_FLAT, ops.SCATTER):
        return
    in_place = "tensor", f"scatter_list[{call.rank}]"
    for (first, one), (second, other) in itertools.combinations(call.named.items(), 2):
        has_a_destination = any(is_written(call, description, each) for each in (one, other))
        if has_a_destination and (first, second) != in_place:
            if overlap(region_of(one), region_of(other)):
                reason = f"has {first} and {second} in one memory, so a rank may send new data."
                yield Hazard(MAY_BE_WRONG, reason, _repaired("pass a clone of the input"))


def _of_gloo(call: Call, description: Description) -> Iterator[Hazard]:
    if call.backend.name != "gloo":
        return
    operation = description.operation
    if hazards.gloo_lacks(operation):
        remedy = "use the form of this call that takes one tensor"
        yield Hazard(RAISES, "does not exist on Gloo in this torch.", _repaired(remedy))
    if not _are_shapes_gloos(call, description):
        reason = "has shapes that Gloo refuses, in some versions by ending the process."
        remedy = "give every part one shape, and join parts along their first dimension"
        yield Hazard(RAISES, reason, _repaired(remedy))
    if description.op:
        yield from _of_a_reduction_on_gloo(call, description)


def _are_shapes_gloos(call: Call, description: Description) -> bool:
    operation = description.operation
    shapes = [tensor.shape for tensor in call.named.values()]
    if operation in (ops.ALL_GATHER, ops.ALL_TO_ALL, ops.GATHER, ops.SCATTER):
        return len(set(shapes)) == 1 or call.name == "gather_single"
    if operation in (ops.ALL_GATHER_FLAT, ops.REDUCE_SCATTER_FLAT):
        part, whole = shapes
        return bool(part) and whole == (part[0] * call.size, *part[1:])
    return True


def _of_a_reduction_on_gloo(call: Call, description: Description) -> Iterator[Hazard]:
    operation = description.operation
    op = description.op
    tensor = (description.inputs or description.tensors)[0]
    is_a_scatter = operation in (ops.REDUCE_SCATTER, ops.REDUCE_SCATTER_FLAT)
    if is_a_scatter and op != "SUM" and hazards.GLOO_IGNORES_THE_OP_OF_A_SCATTER:
        reason = "is summed by Gloo in this torch, whatever its op is."
        yield Hazard(WRONG, reason, _repaired("use all_reduce and keep this rank's part"))
    elif op == "AVG" and (reductions.is_integer(tensor.dtype) or not groups.GLOO_AVERAGES):
        reason = "asks for a mean that Gloo does not have."
        yield Hazard(RAISES, reason, _repaired("reduce with SUM and divide"))
    if tensor.layout is not torch.strided or not tensor.numel():
        return
    if operation is ops.REDUCE and not is_written(call, description, tensor):
        if not (tensor.is_neg() or tensor.is_conj()):  # Torch would send a copy of those.
            reason = "leaves a partial result in the tensor of each rank that is not dst."
            yield Hazard(CHANGES, reason, _repaired("pass tensor.clone() on those ranks"))
    is_at_risk = op == "AVG" or not groups.GLOO_REDUCES_FLOAT16
    if tensor.dtype is torch.float16 and is_at_risk:
        if tensor.abs().max().item() * call.size > torch.finfo(torch.float16).max:
            reason = "has values so large that Gloo can overflow although the result fits."
            yield Hazard(MAY_BE_WRONG, reason, _repaired("reduce tensor.float()"))
    if tensor.dtype is torch.bool and op == "SUM" and tensor.any():
        reason = "stores the byte 2 for True plus True on Gloo, which is no valid bool."
        yield Hazard(MAY_BE_WRONG, reason, _repaired("reduce with MAX"))
