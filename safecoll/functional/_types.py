"""For type checkers: a result has the structure of its input, with a tensor for each number."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Concatenate, ParamSpec, Protocol, TypeAlias, TypeVar, cast, overload

from torch import Tensor

_P = ParamSpec("_P")
_K = TypeVar("_K")
_T = TypeVar("_T")

# To a type checker, an int and a float are complex too.
Value: TypeAlias = Tensor | complex


class KeepsStructure(Protocol[_P]):
    """A collective on `data`. Numbers that are nested more deeply keep their declared type."""

    @overload
    def __call__(self, data: Value, *args: _P.args, **kwargs: _P.kwargs) -> Tensor: ...  # type: ignore[overload-overlap, unused-ignore]
    @overload
    def __call__(
        self, data: Mapping[_K, Value], *args: _P.args, **kwargs: _P.kwargs
    ) -> dict[_K, Tensor]: ...  # type: ignore[overload-overlap, unused-ignore]
    @overload
    def __call__(
        self, data: list[float] | list[int], *args: _P.args, **kwargs: _P.kwargs
    ) -> list[Tensor]: ...  # type: ignore[overload-overlap, unused-ignore]
    @overload
    def __call__(self, data: _T, *args: _P.args, **kwargs: _P.kwargs) -> _T: ...


def keeps_structure(function: Callable[Concatenate[Any, _P], Any]) -> KeepsStructure[_P]:
    return cast("KeepsStructure[_P]", function)
