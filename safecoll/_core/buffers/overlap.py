"""Exact tests for shared memory, from strides alone.

Comparing address ranges is not enough: the columns of a matrix interleave without overlapping.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import gcd
from typing import NamedTuple

from torch import Tensor

from safecoll._torch.tensors import address_of

# A stride in bytes, and the largest index along it.
_Axis = tuple[int, int]


class Region(NamedTuple):
    """The bytes of a view: `start` plus every combination of steps along `axes`."""

    start: int
    end: int
    axes: tuple[_Axis, ...]


def region_of(tensor: Tensor) -> Region | None:
    """Return the bytes that a tensor occupies, or None if it has none that can be addressed."""
    start = address_of(tensor)
    if start is None or not tensor.numel():
        return None
    width = tensor.element_size()
    sizes = zip(tensor.stride(), tensor.shape, strict=True)
    axes = ((1, width - 1), *((stride * width, size - 1) for stride, size in sizes if size > 1))
    return Region(start, start + _reach(axes) + 1, axes)


def overlap(first: Region | None, second: Region | None) -> bool:
    if first is None or second is None or first.end <= second.start or second.end <= first.start:
        return False
    # Walk forwards from the first's start and backwards from the second's last byte: do they meet?
    return _is_reachable(second.end - 1 - first.start, first.axes + second.axes)


def overlaps_itself(region: Region | None) -> bool:
    if region is None:
        return False
    axes = sorted(axis for axis in region.axes if axis[1])
    for count, (stride, last) in enumerate(axes):
        reach = _reach(axes[:count])
        if stride > reach:
            continue
        # Can one or more steps along this axis be undone by steps, either way, on smaller ones?
        both_ways = [(smaller, 2 * steps) for smaller, steps in axes[:count]]
        if _is_reachable(reach - stride, [(stride, last - 1), *both_ways]):
            return True
    return False


def overlapping_pair(regions: Sequence[Region | None]) -> tuple[int, int] | None:
    """The indices of two regions that share a byte, if any do."""
    ordered = sorted((region, index) for index, region in enumerate(regions) if region)
    if len(ordered) < 2 or _tile_without_overlap([region for region, _ in ordered]):
        return None
    earlier: list[tuple[Region, int]] = []
    for region, index in ordered:
        earlier = [entry for entry in earlier if entry[0].end > region.start]
        for other, other_index in earlier:
            if overlap(other, region):
                return min(index, other_index), max(index, other_index)
        earlier.append((region, index))
    return None


def _tile_without_overlap(regions: list[Region]) -> bool:
    """Whether equal, evenly spaced views are apart. They are one view with an extra axis."""
    first = regions[0]
    step = regions[1].start - first.start
    return all(
        region.axes == first.axes and region.start == first.start + index * step
        for index, region in enumerate(regions)
    ) and not overlaps_itself(first._replace(axes=(*first.axes, (step, len(regions) - 1))))


def _reach(axes: Iterable[_Axis]) -> int:
    return sum(stride * last for stride, last in axes)


def _is_reachable(distance: int, axes: Iterable[_Axis]) -> bool:
    """Whether some choice of indices along `axes` adds up to exactly `distance`."""
    merged: list[_Axis] = []
    for stride, last in sorted(axis for axis in axes if axis[0] and axis[1]):
        smaller, steps = merged[-1] if merged else (0, 0)
        if smaller and stride % smaller == 0 and stride <= smaller * (steps + 1):
            merged[-1] = (smaller, steps + last * (stride // smaller))
        else:
            merged.append((stride, last))
    return _search(distance, merged)


def _search(distance: int, axes: list[_Axis]) -> bool:
    if not axes:
        return distance == 0
    if distance % gcd(*(stride for stride, _ in axes)):
        return False
    *smaller, (stride, last) = axes
    fewest = max(0, -((_reach(smaller) - distance) // stride))
    most = min(last, distance // stride)
    return any(_search(distance - steps * stride, smaller) for steps in range(fewest, most + 1))
