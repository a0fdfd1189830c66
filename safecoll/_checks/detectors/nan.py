"""The reduction into which a NaN or an infinity first came, and the ranks that brought it."""

from __future__ import annotations

from collections.abc import Mapping

from safecoll._checks.detectors.evidence import Answer
from safecoll._checks.detectors.report import Report, name_ranks, table
from safecoll._checks.record.events import to_ranges

_MAX_NAMES = 6


def detect(answers: Mapping[int, Answer]) -> Report | None:
    """An answer is of a rank's first such input.

    Its numbers are the call's and the time in µs. Its texts are the group's key and title, the
    call, its line, and parameters.
    """
    if not answers:
        return None
    # Within a group the numbers give the order, and between groups only the clocks can.
    firsts: dict[str, Answer] = {}
    for answer in sorted(answers.values(), key=lambda answer: answer.numbers):
        firsts.setdefault(answer.texts[0], answer)
    (number, _), (key, title, *_) = min(firsts.values(), key=lambda answer: answer.numbers[1])
    origins = {
        r: a.texts for r, a in answers.items() if (a.texts[0], a.numbers[0]) == (key, number)
    }
    names = list(dict.fromkeys(name for texts in origins.values() for name in texts[4:]))
    more = f", and {len(names) - _MAX_NAMES} more" * (len(names) > _MAX_NAMES)
    lines = [
        f"{name_ranks(origins)} brought a NaN or an infinity into collective #{number} of {title}",
        *table({rank: texts[2:4] for rank, texts in origins.items()}),
        *[f"Gradients that are not finite there: {', '.join(names[:_MAX_NAMES])}{more}"]
        * bool(names),
        "This is only a warning. A gradient scaler overflows on purpose.",
    ]
    return Report("nan", "\n".join(lines), to_ranges(sorted(answers)), tuple(sorted(origins)))
