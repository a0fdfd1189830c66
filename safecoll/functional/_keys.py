"""A text for a dict's key that is the same on two ranks exactly if the keys are equal."""

from __future__ import annotations

import collections
import dataclasses
import enum
import numbers
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

from torch import Tensor

# No other text has this character: repr escapes it.
_UNMATCHABLE = "\0"


def text_of(key: Any) -> str:
    if isinstance(key, (str, bytes)):  # A subclass may print as it likes.
        if isinstance(key, str):
            return str.__repr__(key)
        return bytes.__repr__(key)
    if isinstance(key, numbers.Number):
        return _number_text(key)
    if isinstance(key, tuple):
        return f"({', '.join(map(text_of, key))}{',' * (len(key) == 1)})"
    if isinstance(key, frozenset):
        return f"{{{', '.join(sorted(map(text_of, key)))}}}"
    if isinstance(key, enum.Enum):
        return f"{type(key).__name__}.{key.name or key.value}"
    if isinstance(key, type):  # Its module is `__main__` or `__mp_main__`, as the rank was started.
        return f"class {key.__qualname__}"
    is_by_identity = hash(key) == object.__hash__(key)
    if dataclasses.is_dataclass(key) and not is_by_identity:
        values = (getattr(key, field.name) for field in dataclasses.fields(key) if field.compare)
        return type(key).__name__ + text_of(tuple(values))
    if isinstance(key, Tensor) or " at 0x" in (text := repr(key)):
        return f"{_UNMATCHABLE}<{type(key).__name__}>"
    return text


def _number_text(number: Any) -> str:
    """1, 1.0 and True are one key."""
    if number != number:
        return f"{_UNMATCHABLE}nan"
    if number.imag:
        return f"{_number_text(number.real)}+{_number_text(number.imag)}j"
    real = number.real
    if isinstance(real, numbers.Integral) or (abs(real) != float("inf") and real == int(real)):
        return str(int(real))
    is_float = not isinstance(real, (Decimal, Fraction)) or float(real) == real
    if is_float:
        return repr(float(real))
    return str(Fraction(real))


def require_matchable(call: str, paths: Sequence[str]) -> None:
    remedy = "Use strings, numbers, enums, or tuples of them as keys."
    for path in paths:
        if _UNMATCHABLE in path:
            shown = path.replace(_UNMATCHABLE, "")
            raise TypeError(
                f"{call}: data{shown} has a key that equals none on another rank. {remedy}"
            )
    if len(set(paths)) < len(paths):
        [(path, _)] = collections.Counter(paths).most_common(1)
        raise TypeError(
            f"{call}: two keys of data print as {path}, so ranks cannot tell them apart. {remedy}"
        )
