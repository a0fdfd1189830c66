"""A checksum of a tensor's bits in row-major order. It stays on the device, and never waits for it.

The 64-bit words are laid out in rows, and each row and column is summed. Two changed words differ
in their row or their column, so they cannot cancel. Those few sums are then hashed by position.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from safecoll._torch.tensors import address_of

# Odd, so that a change of every sign shows, and prime, so that no tensor's rows line up with it.
_ROW = 1021
_PIECE_BYTES = 512 * _ROW * 16
_BATCH_WORDS = 2**16
# Odd 64-bit numbers with well mixed bits, which torch takes as signed.
_MIXERS = (-0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15)


def of_each(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """One int64 for each, on `device`. They must be strided."""
    digests: dict[int, Tensor] = {}
    for home in dict.fromkeys(tensor.device for tensor in tensors):
        indices = [index for index, tensor in enumerate(tensors) if tensor.device == home]
        found = torch.cat(list(_digests(tensors[index].detach() for index in indices)))
        found = found.to(device, non_blocking=device.type != "cpu")
        if len(indices) == len(tensors):
            return found
        digests.update(zip(indices, found, strict=True))
    ordered = [digests[index] for index in range(len(tensors))]
    if ordered:
        return torch.stack(ordered)
    return torch.zeros(0, dtype=torch.int64, device=device)


def combined(digests: Tensor) -> Tensor:
    return _mixed(digests, torch.arange(len(digests), device=digests.device)).sum()


def pieces_of(tensor: Tensor) -> Iterator[Tensor]:
    """Yield the elements in order, as flat copies of a few MiB that overwrite each other."""
    length = _PIECE_BYTES // 2 // tensor.element_size()
    room = torch.empty(min(length, tensor.numel()), dtype=tensor.dtype, device=tensor.device)
    for start in range(0, tensor.numel(), length):
        piece = room[: tensor.numel() - start]
        _copy_range(piece, tensor, start)
        yield piece


def _copy_range(target: Tensor, source: Tensor, start: int) -> None:
    if source.dim() <= 1 or source.is_contiguous():
        target.copy_(source.reshape(-1)[start : start + len(target)])
        return
    row = source[0].numel()
    first, skipped = divmod(start, row)
    if skipped:
        _copy_range(target[: row - skipped], source[first], skipped)
        target = target[row - skipped :]
        first = first + 1
    whole = len(target) // row
    if whole:
        rows = source[first : first + whole]
        # The CPU transposes several times faster from a dense copy.
        is_transposed = source.is_cpu and source.stride(0) < source.stride(-1)
        target[: whole * row].view(rows.shape).copy_(rows.clone() if is_transposed else rows)
    if len(target) % row:
        _copy_range(target[whole * row :], source[first + whole], 0)


def _digests(tensors: Iterator[Tensor]) -> Iterator[Tensor]:
    """Hashing takes a dozen kernels, so many tensors share them."""
    batch: list[list[Tensor]] = []
    words = 0
    for tensor in tensors:
        sums = _sums(tensor)
        batch.append(sums)
        words = words + sum(map(len, sums))
        if words >= _BATCH_WORDS:
            yield _hashed(batch)
            batch = []
            words = 0
    if batch:
        yield _hashed(batch)


def _sums(tensor: Tensor) -> list[Tensor]:
    """Return the sums of the columns, the sums of the rows, and the words of a last short row."""
    rows = []
    columns = None
    rest = None
    if not tensor.numel():
        rest = tensor.new_zeros(1, dtype=torch.int64)
    for words, is_reused in _words(tensor):
        whole = len(words) // _ROW
        if whole:
            block = words[: whole * _ROW].view(whole, _ROW)
            rows.append(block.sum(1))
            if columns is None:
                columns = block.sum(0)
            else:
                columns = columns.add_(block.sum(0))
        if len(words) % _ROW:
            if is_reused:
                rest = words[whole * _ROW :].clone()
            else:
                rest = words[whole * _ROW :]
    return [part for part in (columns, *rows, rest) if part is not None]


def _words(tensor: Tensor) -> Iterator[tuple[Tensor, bool]]:
    """Whole rows at a time until the last, and whether their memory is used again."""
    is_plain = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    # A storage from DLPack may start anywhere, and a misaligned load destroys a CUDA context.
    offset = tensor.storage_offset() * tensor.element_size()
    is_aligned = not (offset % 8 or tensor.nbytes % 8 or (address_of(tensor) or 0) % 8)
    if tensor.numel() and is_plain and is_aligned:
        words = _bytes(tensor).view(torch.int64)
        # On the CPU, the second sum then finds its block in the cache.
        blocks = words.split(_PIECE_BYTES // 16) if tensor.is_cpu else [words]
        yield from zip(blocks, itertools.repeat(False))
        return
    for piece in map(_bytes, pieces_of(tensor)):
        if len(piece) % 8:
            piece = torch.cat([piece, piece.new_zeros(-len(piece) % 8)])
        yield piece.view(torch.int64), True


def _bytes(contiguous: Tensor) -> Tensor:
    """A tensor of one element counts as contiguous with any stride."""
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)


def _hashed(batch: list[list[Tensor]]) -> Tensor:
    lengths = [sum(map(len, sums)) for sums in batch]
    words = torch.cat([part for sums in batch for part in sums])
    counting = torch.arange(max(lengths), device=words.device)
    totals = _mixed(words, torch.cat([counting[:length] for length in lengths])).cumsum(0)
    ends = torch.stack([totals[end - 1] for end in itertools.accumulate(lengths)])
    return torch.cat([ends[:1], ends[1:] - ends[:-1]])


def _mixed(words: Tensor, positions: Tensor) -> Tensor:
    """Hash each word with its position. At one position, different words give different results."""
    mixed = (positions + 1).mul_(_MIXERS[0]).add_(words)
    for mixer in _MIXERS[1:]:
        mixed.bitwise_xor_((mixed >> 32).bitwise_and_(2**32 - 1)).mul_(mixer)
    return mixed.bitwise_xor_((mixed >> 32).bitwise_and_(2**32 - 1))
