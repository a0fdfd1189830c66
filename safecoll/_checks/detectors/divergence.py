"""Replicas whose checksums differ after the same step."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence

from safecoll._checks.detectors.evidence import EVERY_GROUP, Answer
from safecoll._checks.detectors.report import Report, minority_of, name_ranks
from safecoll._checks.record.events import to_ranges

MAX_NAMES = 10
REMEDY = (
    "Try: look for an update on only some ranks, or from values that are not reduced; and call "
    "the DDP wrapper, not its module."
)


def detect(
    title: str, names: Sequence[str], step: int, answers: Mapping[int, Answer]
) -> Report | None:
    """An answer's numbers are the last step that agreed, the whole's checksum, and each part's."""
    totals = {rank: answer.numbers[1] for rank, answer in answers.items()}
    if len(set(totals.values())) < 2:
        return None
    parts = {totals[rank]: each.numbers[2:] for rank, each in answers.items() if each.numbers[2:]}
    told = {rank: parts[total] for rank, total in totals.items() if total in parts}
    rows = {
        index: name_ranks(minority_of({rank: each[index] for rank, each in told.items()}))
        for index in range(len(names))
        if len({each[index] for each in parts.values()}) > 1
    }
    agreed = min(answer.numbers[0] for answer in answers.values() if answer.texts)
    sites = collections.Counter(text for answer in answers.values() for text in answer.texts)
    lines = [
        f"replicas differ after optimizer step {step}, on {title} ({name_ranks(answers)})",
        *listed([(names[index], ranks) for index, ranks in rows.items()], len(rows), len(names)),
        f"The step: {sites.most_common(1)[0][0]}",
        f"Last agreed: step {agreed}" if agreed else "Last agreed: none",
        REMEDY,
    ]
    ranks = to_ranges(sorted(answers))
    return Report("divergence", "\n".join(lines), ranks, minority_of(totals), (EVERY_GROUP,))


def listed(rows: Sequence[tuple[str, str]], count: int, total: int) -> list[str]:
    """Names, each with what is wrong with it. `count` of the `total` differ."""
    shown = [
        (name if len(name) <= 80 else f"...{name[-77:]}", text) for name, text in rows[:MAX_NAMES]
    ]
    width = max((len(name) for name, _ in shown), default=0)
    more = [f"  and more: {count} of {total} differ"] * (max(count, len(rows)) > len(shown))
    return [*(f"  {name.ljust(width)}  {text}" for name, text in shown), *more]
