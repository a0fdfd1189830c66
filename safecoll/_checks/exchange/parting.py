"""Inside a trainer all ranks are on one line of the user's, so this finds where they differ."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from safecoll._faults.text import section


class Frame(NamedTuple):
    """One line of a stack."""

    text: str
    is_in_a_package: bool
    source: str = ""


def of(stacks: Mapping[int, tuple[Frame, ...]], suspects: Sequence[int]) -> list[str]:
    """The lines for a report. There are none if the stacks part in the user's own code."""
    others = [stack for rank, stack in stacks.items() if rank not in suspects]
    for usual, _ in collections.Counter(others or stacks.values()).most_common(1):
        odd = next((stacks[rank] for rank in suspects if stacks.get(rank, usual) != usual), ())
        for depth, (ours, theirs) in enumerate(zip(odd, usual, strict=False)):
            if ours.text == theirs.text:
                continue
            if not (ours.is_in_a_package or theirs.is_in_a_package):
                break
            rows = {
                rank: tuple(filter(None, (stack[depth].text, stack[depth].source)))
                for rank, stack in stacks.items()
                if stack[:depth] == usual[:depth] and len(stack) > depth
            }
            return section("Their stacks part at:", rows)
    return []
