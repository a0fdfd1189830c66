"""What a test expects of its process, carried to the ranks: warning filters and pytest's diffs."""

from __future__ import annotations

import contextlib
import pickle
import sys
import traceback
import warnings
from types import CodeType
from typing import Any, NamedTuple

from safecoll.testing import _pickling

_PYTEST_ASSERTIONS = "_pytest.assertion.util"

# An entry of `warnings.filters`, with the name of its category.
Filter = tuple[str, Any, str, Any, int]


def warning_filters() -> list[Filter]:
    entries: Any = warnings.filters
    return [
        (action, message, _name_of(category), module, line)
        for action, message, categories, module, line in entries
        for category in (categories if isinstance(categories, tuple) else [categories])
    ]


def use_warning_filters(filters: list[Filter]) -> None:
    warnings.resetwarnings()
    entries: Any = warnings.filters
    for action, message, name, module, line in filters:
        entries.append((action, message, _CategoryByName(name, (Warning,), {}), module, line))


def _name_of(category: type) -> str:
    return f"{category.__module__}.{category.__qualname__}"


class _CategoryByName(type):
    """Stands for a category of warning, whose package a rank may have no other cause to import."""

    def __subclasscheck__(cls, other: type) -> bool:
        return cls.__name__ in map(_name_of, other.__mro__)


class _Operands(NamedTuple):
    """The operands of an `assert` that has failed."""

    place: tuple[CodeType, int]
    operator: str
    left: object
    right: object


_failed: list[_Operands] = []


def note_failed_comparisons() -> None:
    """Have a rank keep the operands of a failed `assert`, for pytest in the test's process."""

    def note(operator: str, left: object, right: object) -> None:
        asserting = sys._getframe(2)
        _failed[:] = [_Operands((asserting.f_code, asserting.f_lineno), operator, left, right)]

    assertions = sys.modules.get(_PYTEST_ASSERTIONS)
    if assertions:
        vars(assertions)["_reprcompare"] = note


def comparison_behind(error: BaseException) -> bytes:
    """Return the pickled operands behind a rank's error, if it has any that pickle."""
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    if _failed and _failed[0].place == (frame.f_code, line):
        with contextlib.suppress(TypeError):
            return _pickling.dumps(_failed[0][1:])
    return b""


def diff_of(comparison: bytes) -> list[str]:
    """Return the lines that pytest shows under a failed comparison."""
    explain = getattr(sys.modules.get(_PYTEST_ASSERTIONS), "_reprcompare", None)
    if not (comparison and explain):
        return []
    explanation = explain(*pickle.loads(comparison)) or ""
    _, *lines = explanation.replace("%%", "%").split("\n~")
    return [f"  {line}" for line in lines]
