"""The registry of what safecoll has changed in torch, so that each part can undo its changes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, TypeAlias

Part: TypeAlias = Literal[
    "checks", "kernels", "timed waits", "direct path", "deadlines", "deferred copies"
]

_undos: dict[Part, list[Callable[[], object]]] = {}


def note(part: Part, undo: Callable[[], object]) -> None:
    _undos.setdefault(part, []).append(undo)


def are_made(part: Part) -> bool:
    return bool(_undos.get(part))


def undo(*parts: Part) -> None:
    """The latest change goes first."""
    for part in parts:
        while are_made(part):
            _undos[part].pop()()
