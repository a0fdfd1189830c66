"""The pieces of a report's text. Each stays short at any size."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence

from safecoll._faults.ranges import to_ranges

MAX_NAMES = 10
REMEDY_FOR_DIVERGENCE = (
    "Try: look for an update on only some ranks, or from values that are not reduced; and call "
    "the DDP wrapper, not its module."
)
_MAX_ROWS = 8
_MAX_RANGES = 6
_MAX_NAME_LENGTH = 80


def name_ranks(ranks: Iterable[int]) -> str:
    ordered = sorted(ranks)
    if len(ordered) == 1:
        return f"rank {ordered[0]}"
    ranges = to_ranges(ordered)
    shown = ",".join(_range_text(first, last) for first, last in ranges[:_MAX_RANGES])
    if len(ranges) > _MAX_RANGES:
        shown += f",... ({len(ordered)} ranks)"
    return f"ranks {shown}"


def _range_text(first: int, last: int) -> str:
    if first == last:
        return str(first)
    return f"{first}-{last}"


def minority_of(values: Mapping[int, Hashable]) -> tuple[int, ...]:
    """The ranks without the commonest value, or all of them if no one value is that."""
    (usual, count), *others = Counter(values.values()).most_common(2)
    is_clear = bool(others) and others[0][1] < count
    return tuple(sorted(rank for rank, value in values.items() if value != usual or not is_clear))


def table(cells: Mapping[int, tuple[str, ...]], first: Collection[int] = ()) -> list[str]:
    """Ranks that said the same share a row. Those in `first` lead, and then the minority."""
    alike: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for rank in sorted(cells):
        alike[cells[rank]].append(rank)
    leading = set(first)
    rows = sorted(alike.values(), key=lambda ranks: (ranks[0] not in leading, len(ranks), ranks))
    hidden = [rank for ranks in rows[_MAX_ROWS - 1 : -1] for rank in ranks]
    del rows[_MAX_ROWS - 1 : -1]
    lines = aligned([(name_ranks(ranks), *cells[ranks[0]]) for ranks in rows])
    if hidden:
        lines.append(f"and others on {name_ranks(hidden)}")
    return ["  " + line for line in lines]


def aligned(rows: Sequence[Sequence[str]], *, is_headed: bool = False) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    if is_headed:
        rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def section(heading: str, cells: Mapping[int, tuple[str, ...]]) -> list[str]:
    if not cells:
        return []
    return [heading, *table(cells)]


def differing_names(rows: Sequence[tuple[str, str]], count: int, total: int) -> list[str]:
    """Names, each with what is wrong with it. `count` of the `total` differ."""
    lines = aligned([(_ending_of(name), text) for name, text in rows[:MAX_NAMES]])
    if max(count, len(rows)) > len(lines):
        lines.append(f"and more: {count} of {total} differ")
    return ["  " + line for line in lines]


def _ending_of(name: str) -> str:
    if len(name) <= _MAX_NAME_LENGTH:
        return name
    return "..." + name[3 - _MAX_NAME_LENGTH :]


def cut(text: str, length: int) -> str:
    if len(text) <= length:
        return text
    return text[: length - 3] + "..."
