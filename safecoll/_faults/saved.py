"""The report as users get it. This is a stored format, to which later ones may only add."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias, TypedDict

FORMAT = 1


class RankDict(TypedDict):
    """What a report knows of one rank. The newest call and the innermost line come last."""

    rank: int
    host: str | None
    pid: int | None
    state: str
    last_calls: list[str]
    stack: list[str]


class ReportDict(TypedDict):
    """What `error.report` holds, `on_report` is given and `report_dir` saves."""

    format: int
    id: str
    kind: str
    is_fatal: bool
    suspects: list[int]
    cause: str | None
    text: str
    ranks: list[RankDict]


Callback: TypeAlias = Callable[[ReportDict], object]


@dataclass
class Destinations:
    """Where reports go beside the log. The settings `on_report` and `report_dir` fill it."""

    callback: Callback | str | None = None
    folder: str | None = None


destinations = Destinations()
