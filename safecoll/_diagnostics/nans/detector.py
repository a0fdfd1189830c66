"""The reduction into which a NaN or an infinity first came, and the ranks that brought it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from safecoll._faults.ranges import to_ranges
from safecoll._faults.report import Report
from safecoll._faults.text import name_ranks, table

_MAX_NAMES = 6


class FirstNan(NamedTuple):
    """A rank's first input that was not finite."""

    number: int
    time: float
    # The group's.
    key: str
    title: str
    call: str
    site: str
    parameters: tuple[str, ...]


def detect(answers: Mapping[int, FirstNan]) -> Report | None:
    if not answers:
        return None
    # Within a group the numbers give the order, and between groups only the clocks can.
    by_group: dict[str, FirstNan] = {}
    for answer in sorted(answers.values()):
        by_group.setdefault(answer.key, answer)
    first = min(by_group.values(), key=lambda answer: answer.time)
    origins = {
        rank: answer
        for rank, answer in answers.items()
        if answer.key == first.key and answer.number == first.number
    }
    where = f"collective #{first.number} of {first.title}"
    lines = [
        f"{name_ranks(origins)} brought a NaN or an infinity into {where}",
        *table({rank: (answer.call, answer.site) for rank, answer in origins.items()}),
    ]
    names = list(dict.fromkeys(name for each in origins.values() for name in each.parameters))
    if len(names) > _MAX_NAMES:
        names[_MAX_NAMES:] = [f"and {len(names) - _MAX_NAMES} more"]
    if names:
        lines.append(f"Gradients that are not finite there: {', '.join(names)}")
    lines.append("This is only a warning. A gradient scaler overflows on purpose.")
    return Report("nan", "\n".join(lines), to_ranges(sorted(answers)), tuple(sorted(origins)))
