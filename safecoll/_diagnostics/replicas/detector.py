"""Replicas whose checksums differ after the same step."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from safecoll._faults.ranges import to_ranges
from safecoll._faults.report import EVERY_GROUP, Report
from safecoll._faults.text import REMEDY_FOR_DIVERGENCE, differing_names, minority_of, name_ranks


class Checksums(NamedTuple):
    """One rank's checksums after the step in question."""

    total: int
    # Each parameter's. In a large group, a rank that has seen no difference leaves them out.
    parts: tuple[int, ...] = ()
    # The line of the step, and the last step that agreed. They are unknown for a rank that is gone.
    site: str | None = None
    last_agreed: int = 0


def detect(
    title: str, names: Sequence[str], step: int, answers: Mapping[int, Checksums], is_fatal: bool
) -> Report | None:
    totals = {rank: answer.total for rank, answer in answers.items()}
    if len(set(totals.values())) < 2:
        return None
    parts = {answer.total: answer.parts for answer in answers.values() if answer.parts}
    known = {rank: parts[total] for rank, total in totals.items() if total in parts}
    rows = [
        (name, name_ranks(minority_of({rank: each[index] for rank, each in known.items()})))
        for index, name in enumerate(names)
        if len({each[index] for each in parts.values()}) > 1
    ]
    present = [answer for answer in answers.values() if answer.site is not None]
    agreed = min(answer.last_agreed for answer in present)
    [(site, _)] = collections.Counter(answer.site for answer in present).most_common(1)
    lines = [
        f"replicas differ after optimizer step {step}, on {title} ({name_ranks(answers)})",
        *differing_names(rows, len(rows), len(names)),
        f"The step: {site}",
        f"Last agreed: step {agreed}" if agreed else "Last agreed: none",
        REMEDY_FOR_DIVERGENCE,
    ]
    if not is_fatal:
        lines.append(
            "This is only a warning. To stop the job when this happens, set replicas_every=100."
        )
    return Report(
        kind="divergence",
        text="\n".join(lines),
        ranks=to_ranges(sorted(answers)),
        suspects=minority_of(totals),
        is_fatal=is_fatal,
        keys=(EVERY_GROUP,) if is_fatal else (),
    )
