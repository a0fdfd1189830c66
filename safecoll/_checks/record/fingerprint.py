"""What ranks must agree on in one call.

A fingerprint describes the call as it is sent, whichever entry point made it. What a correct
program may vary (the call site, the thread, `async_op`) is left out.
"""

import functools
import hashlib
import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safecoll._core.buffers.reductions import real_dtype
from safecoll._core.buffers.specs import TensorSpec
from safecoll._core.observer import Description
from safecoll._faults.text import cut
from safecoll._torch import operations as ops
from safecoll._torch.operations import Step
from safecoll._torch.sharding import Unit

_MAX_BYTES = 256
_MAX_TEXT = 48
_MAX_SPELLINGS = 4096
_ONLY_MOVING = ("broadcast", "all_gather", "gather", "scatter", "all_to_all")
WITH_A_LIST_FORM = ("all_gather", "reduce_scatter")
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_spellings: dict[str, str] = {}

Sizes = tuple[int, ...]


class Fingerprint(NamedTuple):
    """One call, in the terms in which ranks compare it."""

    # These must be equal.
    call: str
    dtype: str | None = None
    root: int | None = None
    uneven: str | None = None
    # These are compared where both ranks know them. The call log sets the first, from the setting.
    nccl_is_direct: bool | None = None
    numel: int | None = None
    shape: Sizes | None = None
    op: str | None = None
    name: str | None = None
    # The elements that an all_to_all sends to, and expects from, each group rank.
    sends: Sizes | None = None
    receives: Sizes | None = None
    # What stands in for `op` on the wire. None where a call is seen only as it is sent.
    sent_op: str | None = None
    # The elements in a row of an all_to_all, in which its caller gave the splits.
    row: int = 1
    # A p2p call's, whose peer is its `root`. It is left out where one event serves every tag.
    tag: int = 0
    # A new group's: the first and last rank and the step of each run.
    members: Sizes | None = None
    # Whether a call is given a list with a tensor for each rank. None where both forms can meet.
    is_list: bool | None = None
    # The module that FSDP makes it for, and its place in the model.
    module: str | None = None
    module_number: int | None = None

    @property
    def is_p2p(self) -> bool:
        return self.call in ("send", "recv")

    @property
    def itemsize(self) -> int:
        """The bytes of one element as it is sent."""
        return int(getattr(torch, (self.dtype or "uint8").rpartition(">")[2]).itemsize)

    @property
    def nbytes(self) -> int:
        return (self.numel or 0) * self.itemsize

    def __str__(self) -> str:
        words = [self.call]
        if self.is_p2p:
            peer = "any rank" if self.root is None else f"rank {self.root}"
            words.append(f"{'to' if self.call == 'send' else 'from'} {peer}")
        if self.call == "new_group":
            return f"new_group of {self.name}"
        if self.dtype:
            sizes = (self.numel,) if self.shape is None else self.shape
            listed = self.uneven or ",".join(str(size) for size in sizes if size is not None)
            words.append(f"{self.dtype}[{listed}]" if listed or self.shape == () else self.dtype)
        if self.is_list:
            words.append("(list)")
        if self.module:
            words.append(f"of {self.module}")
        if self.op:
            words.append(self.op)
        if self.root is not None and not self.is_p2p:
            words.append(f"root {self.root}")
        if self.tag:
            words.append(f"tag {self.tag}")
        if self.name is not None:
            words.append(repr(self.name))
        if self.sends and self.receives and self.numel is None:
            sent, received = (_brief(each, self.row) for each in (self.sends, self.receives))
            words.append(f"sends [{sent}] receives [{received}]")
            if self.row > 1:
                words.append(f"rows of {self.row}")
        if self.nccl_is_direct and not self.is_p2p:
            words.append("(nccl=direct)")
        return " ".join(words)


def difference(ours: Fingerprint, rank: int, theirs: Fingerprint, peer: int) -> str | None:
    """The field in which two group ranks disagree, if they do."""
    if ours.is_p2p:
        return _p2p_difference(ours, theirs)
    if ours.call == "new_group":
        if _groups_collide(ours, rank, theirs, peer):
            return "members"
        return None
    field = _difference(ours, rank, theirs, peer)
    # A compiled graph shows only what it sends, such as a sum in float32 for a mean of float16.
    if field in ("dtype", "op") and (ours.sent_op is None) != (theirs.sent_op is None):
        return _difference(_on_the_wire(ours), rank, _on_the_wire(theirs), peer) and field
    return field


def _p2p_difference(ours: Fingerprint, theirs: Fingerprint) -> str | None:
    """Compare a send with its receive. Shapes may differ, and one side may be uint8."""
    sizes = [each.nbytes for each in (ours, theirs)]
    if ours.dtype != theirs.dtype and "uint8" not in (ours.dtype, theirs.dtype) and any(sizes):
        return "dtype"
    if sizes[0] == sizes[1]:
        return None
    return "numel"


def _groups_collide(ours: Fingerprint, rank: int, theirs: Fingerprint, peer: int) -> bool:
    """Torch does not care what a rank passes that no member of the group waits for."""
    if ours.name == theirs.name:
        return False
    is_in = _is_member(rank, ours), _is_member(peer, theirs)
    if (is_in[0] and _is_member(peer, ours)) or (is_in[1] and _is_member(rank, theirs)):
        return True
    # Gloo's two groups would meet under the same keys of the store.
    return all(is_in) and ours.op == "gloo" and 1 not in (ours.numel, theirs.numel)


def _is_member(rank: int, call: Fingerprint) -> bool:
    return any(rank in run for run in runs_of(call))


def runs_of(call: Fingerprint) -> list[range]:
    """A new group's ranks."""
    flat = call.members or ()
    return [range(flat[at], flat[at + 1] + 1, flat[at + 2]) for at in range(0, len(flat), 3)]


def _on_the_wire(call: Fingerprint) -> Fingerprint:
    dtype = call.dtype and call.dtype.rpartition(">")[2]
    return call._replace(dtype=dtype, op=call.op and (call.sent_op or call.op))


def _difference(ours: Fingerprint, rank: int, theirs: Fingerprint, peer: int) -> str | None:
    if ours.call != theirs.call:
        return "call"
    # Ranks may name one module differently, or have other modules before it, but hardly both.
    is_elsewhere = _are_known_to_differ(ours.module_number, theirs.module_number)
    if is_elsewhere and ours.module != theirs.module:
        return "module"
    only_moves = ours.call in _ONLY_MOVING
    is_as_bytes = ours.dtype != theirs.dtype
    if is_as_bytes and not (only_moves and "uint8" in (ours.dtype, theirs.dtype)):
        return "dtype"
    if ours.root != theirs.root:
        return "root"
    # Uneven sizes are spelled in elements, so against bytes only their sum can be compared.
    if ours.uneven != theirs.uneven and not (is_as_bytes and ours.uneven and theirs.uneven):
        return "uneven"
    if _are_known_to_differ(ours.nccl_is_direct, theirs.nccl_is_direct):
        return "nccl_is_direct"
    if _are_known_to_differ(_bytes_in(ours), _bytes_in(theirs)):
        return "numel"
    for field in ("op", "name", "is_list"):
        if _are_known_to_differ(getattr(ours, field), getattr(theirs, field)):
            return field
    # A flat tensor may meet any shape: flattening first is a common and correct habit.
    shapes = [[size for size in each.shape or () if size != 1] for each in (ours, theirs)]
    if ours.numel and not only_moves and min(map(len, shapes)) > 1 and shapes[0] != shapes[1]:
        return "shape"
    if splits_pair_up(ours, rank, theirs, peer):
        return None
    return "sends"


def _are_known_to_differ(ours: object, theirs: object) -> bool:
    return ours is not None and theirs is not None and ours != theirs


def _bytes_in(call: Fingerprint) -> int | None:
    if call.numel is None:
        return None
    return call.nbytes


def splits_pair_up(ours: Fingerprint, rank: int, theirs: Fingerprint, peer: int) -> bool:
    """Whether each of two ranks expects what the other sends, or either's splits are unknown."""
    if not (ours.sends and ours.receives and theirs.sends and theirs.receives):
        return True
    own = ours.itemsize
    other = theirs.itemsize
    is_expected = ours.sends[peer] * own == theirs.receives[rank] * other
    return is_expected and ours.receives[peer] * own == theirs.sends[rank] * other


# Building


def of_tensor(
    call: str, tensor: Tensor, op: str | None = None, root: int | None = None
) -> Fingerprint:
    """Return the fingerprint of a call in which each rank gives or gets one such tensor."""
    return _of_shapes(call, tensor.dtype, (tensor.shape,), op, root)


def of_safe(step: Step, spec: TensorSpec) -> Fingerprint:
    """Return the fingerprint of a call whose tensor and op the backend takes as they are."""
    return Fingerprint(
        call=step.operation.kind,
        dtype=_dtype_name(spec.dtype),
        root=step.root,
        numel=spec.shape.numel(),
        shape=tuple(spec.shape),
        op=step.op,
        sent_op=step.op,
        is_list=step.operation in ops.WITH_LISTS or None,
    )


def of_description(call: Description, group_size: int) -> Fingerprint:
    found = _as_made(call, group_size)
    if call.plan is None:
        return found
    is_widened = call.plan.dtype != real_dtype(call.tensors[0].dtype)
    return _as_sent(found, call.plan.op, call.plan.dtype if is_widened else None)


def _as_made(call: Description, group_size: int) -> Fingerprint:
    operation = call.operation
    if not call.tensors:
        return _of_name(operation.kind, call.name)
    if operation in ops.WITH_LISTS:
        return of_list(operation.kind, call.tensors, call.op)
    if operation in (ops.ALL_REDUCE_MANY, ops.ALL_GATHER_MANY):
        return of_tensors(operation.kind, call.tensors, call.op)
    if operation is ops.ALL_TO_ALL:
        return of_all_to_all_lists(call.outputs, call.tensors)
    [tensor] = call.tensors
    if operation is ops.ALL_TO_ALL_FLAT:
        [output] = call.outputs
        splits = call.output_splits, call.input_splits
        return of_all_to_all_single(output, tensor, *splits, group_size)
    return of_tensor(operation.kind, tensor, call.op, call.root)


@functools.lru_cache(maxsize=256)
def _of_name(call: str, name: str | None) -> Fingerprint:
    return Fingerprint(call, name=None if name is None else shortened(name))


def of_tensors(call: str, tensors: Sequence[Tensor], op: str | None = None) -> Fingerprint:
    """Return the fingerprint of a coalesced call, which sends its tensors as one."""
    if len(tensors) == 1:
        return of_tensor(call, tensors[0], op)
    numel = sum(map(_real_numel, tensors))
    return Fingerprint(call, _dtype_name(tensors[0].dtype), numel=numel, op=_comparable(op))


def of_list(call: str, tensors: Sequence[Tensor], op: str | None = None) -> Fingerprint:
    """Return the fingerprint of a call with one tensor per rank. Their sizes may differ."""
    shapes = tuple([tensor.shape for tensor in tensors])
    return _of_shapes(call, tensors[0].dtype, shapes, op, None, is_list=True)


@functools.lru_cache(maxsize=512)
def _of_shapes(
    call: str,
    dtype: torch.dtype,
    shapes: tuple[Sizes, ...],
    op: str | None,
    root: int | None,
    is_list: bool | None = None,
) -> Fingerprint:
    parts = (2,) if dtype.is_complex else ()  # Torch sends the real view.
    shapes = tuple((*shape, *parts) for shape in shapes)
    sizes = [math.prod(shape) for shape in shapes]
    name = _dtype_name(dtype)
    op = _comparable(op)
    if len(set(sizes)) > 1:
        uneven = shortened(",".join(map(str, sizes)))
        return Fingerprint(call, name, root, uneven, numel=sum(sizes), op=op, is_list=is_list)
    shape = shapes[0] if len(set(shapes)) == 1 else None
    return Fingerprint(call, name, root, numel=sizes[0], shape=shape, op=op, is_list=is_list)


@functools.lru_cache(maxsize=256)
def _as_sent(call: Fingerprint, op: str | None, wider: torch.dtype | None) -> Fingerprint:
    """Add how safecoll sends a reduction. A rank that sent the narrow dtype would abort Gloo."""
    dtype = f"{call.dtype}->{_dtype_name(wider)}" if wider else call.dtype
    return call._replace(dtype=dtype, sent_op=op)


def _of_splits(dtype: torch.dtype, sends: Sequence[int], receives: Sequence[int]) -> Fingerprint:
    return Fingerprint("all_to_all", _dtype_name(dtype), sends=(*sends,), receives=(*receives,))


def of_all_to_all_lists(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Fingerprint:
    return _of_splits(inputs[0].dtype, [*map(_real_numel, inputs)], [*map(_real_numel, outputs)])


def of_all_to_all_single(
    output: Tensor, input: Tensor, received: Sequence[int], sent: Sequence[int], size: int
) -> Fingerprint:
    def counts(tensor: Tensor, rows: Sequence[int]) -> list[int]:
        rows = rows or [1] * size
        return [_real_numel(tensor) * count // max(sum(rows), 1) for count in rows]

    found = _of_splits(input.dtype, counts(input, sent), counts(output, received))
    found = found._replace(row=max(_real_numel(input) // max(len(input), 1), 1))
    # The split sizes of a large group do not fit in shared memory; an even call has this instead.
    if received or sent:
        return found
    return found._replace(numel=_real_numel(input))


def of_new_group(ranks: Sequence[int], backend: str) -> Fingerprint:
    runs: list[list[int]] = []
    ordered = sorted(ranks)
    for rank in ordered:
        if runs and (runs[-1][0] == runs[-1][1] or rank - runs[-1][1] == runs[-1][2]):
            runs[-1][1:] = rank, rank - runs[-1][1]
        else:
            runs.append([rank, rank, 1])
    name = shortened(str(ordered))
    members = tuple(number for run in runs for number in run)
    found = Fingerprint("new_group", numel=len(ordered), op=backend, name=name)
    if len(runs) <= 6:
        return found._replace(members=members)
    return found


def for_module(call: Fingerprint, unit: Unit) -> Fingerprint:
    name = unit.name
    if len(name) > _MAX_TEXT:
        name = "..." + name[3 - _MAX_TEXT :]
    return call._replace(module=name, module_number=unit.number)


def balance_of(call: Fingerprint, rank: int) -> int:
    """A hash of each split, added by its sender and subtracted by its receiver.

    The balances of a group's ranks add up to 0 if all splits pair up.
    """
    width = call.itemsize
    sent = sum(hash((rank, peer, size * width)) for peer, size in enumerate(call.sends or ()))
    expected = sum(hash((peer, rank, n * width)) for peer, n in enumerate(call.receives or ()))
    return sent - expected


def _real_numel(tensor: Tensor) -> int:
    return tensor.numel() * (2 if tensor.is_complex() else 1)


@functools.cache
def _dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype.to_real() if dtype.is_complex else dtype).removeprefix("torch.")
    return "uint8" if name.startswith("float8") else name  # Torch broadcasts float8 as uint8.


def _comparable(op: str | None) -> str | None:
    return None if op == "PREMUL_SUM" else op  # Each rank scales its own input as it likes.


def _brief(sizes: Sizes, row: int) -> str:
    return ",".join(str(size // row) for size in sizes[:8]) + (",..." if len(sizes) > 8 else "")


def shortened(text: str) -> str:
    """Text that fits in a fingerprint, and still differs where the whole did."""
    if len(json.dumps(text)) <= _MAX_TEXT:
        return text
    start = "".join(letter if letter.isalnum() or letter in ",_-" else " " for letter in text[:28])
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]
    short = f"{start.encode('ascii', 'replace').decode()}...{digest}"
    if len(_spellings) < _MAX_SPELLINGS:
        _spellings[short] = cut(text, 203)
    return short


def spelled_out(call: Fingerprint) -> Fingerprint:
    """Return the call with its whole name in place of a shortened one, if this process gave it."""
    return call._replace(name=_spellings.get(call.name or "", call.name))


# Plain data


def encode(fingerprint: Fingerprint) -> bytes:
    return _to_json(fingerprint).encode()


def abridged(encoded: bytes) -> bytes:
    """What fits in shared memory. The rest is left out, and so not compared there."""
    if len(encoded) <= _MAX_BYTES:
        return encoded
    without_splits = decode(encoded)._replace(sends=None, receives=None)
    shorter = encode(without_splits)
    if len(shorter) <= _MAX_BYTES:
        return shorter
    return encode(without_splits._replace(shape=None))


@functools.lru_cache(maxsize=256)
def decode(encoded: bytes) -> Fingerprint:
    fields: list[Any] = [tuple(f) if isinstance(f, list) else f for f in json.loads(encoded)]
    return Fingerprint(*fields)


def as_users_see_it(call: Fingerprint, members: Sequence[int]) -> Fingerprint:
    """Return the call with its root as a global rank."""
    if call.root is None or not 0 <= call.root < len(members):
        return call
    return call._replace(root=members[call.root])
