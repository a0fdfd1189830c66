"""The states of a rank's watchdog and of its part in an inquiry, and the moves between them."""

from __future__ import annotations

import enum
from typing import TypeVar

_S = TypeVar("_S", bound=enum.Enum)


class RankState(enum.Enum):
    """Where a rank's watchdog is in its life."""

    # It does not use the store yet.
    STARTING = enum.auto()
    RUNNING = enum.auto()
    # It compares its last calls, and says how the rank has ended.
    LEAVING = enum.auto()
    ENDED = enum.auto()


class InquiryState(enum.Enum):
    """How far this rank has got in the current inquiry."""

    NONE = enum.auto()
    # It owes a statement.
    JOINED = enum.auto()
    # It waits for the verdict, and may speak again.
    STATED = enum.auto()


_MOVES: dict[enum.Enum, set[enum.Enum]] = {
    # A watchdog that was stuck when the checks ended has no time to leave.
    RankState.STARTING: {RankState.RUNNING, RankState.LEAVING, RankState.ENDED},
    RankState.RUNNING: {RankState.LEAVING, RankState.ENDED},
    RankState.LEAVING: {RankState.ENDED},
    RankState.ENDED: set(),
    InquiryState.NONE: {InquiryState.JOINED},
    InquiryState.JOINED: {InquiryState.STATED, InquiryState.NONE},
    InquiryState.STATED: {InquiryState.STATED, InquiryState.NONE},
}


def moved(before: _S, after: _S) -> _S:
    if after not in _MOVES[before]:
        raise RuntimeError(f"there is no move from {before} to {after}")
    return after
