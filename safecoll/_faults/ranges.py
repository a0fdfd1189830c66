"""Sets of ranks that stay small at any size."""

from collections.abc import Iterable

# Global ranks in their order, as the first and last of each run.
Ranges = list[tuple[int, int]]


def to_ranges(ranks: Iterable[int]) -> Ranges:
    ranges: Ranges = []
    for rank in ranks:
        if ranges and ranges[-1][1] == rank - 1:
            first, _ = ranges.pop()
            ranges.append((first, rank))
        else:
            ranges.append((rank, rank))
    return ranges


def from_ranges(ranges: Ranges) -> list[int]:
    return [rank for first, last in ranges for rank in range(first, last + 1)]


def includes(ranges: Ranges, rank: int) -> bool:
    return any(first <= rank <= last for first, last in ranges)
