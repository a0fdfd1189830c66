"""Hears calls of the methods of torch's groups and backends, for which torch has no hooks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from safecoll._torch import c10d, c10d_bindings

# Given the call itself, to make once, and then its object and arguments. Returns the call's result.
Listener = Callable[..., Any]
_CLASSES = {kind for kind in vars(c10d_bindings or c10d).values() if isinstance(kind, type)}


class _Heard:
    """A method in its class, behind a listener."""

    def __init__(self, original: Any, listener: Listener) -> None:
        self.original = original
        self._listener = listener

    def __get__(self, instance: Any, owner: type) -> Any:
        bound = self.original.__get__(instance, owner)
        if owner not in _CLASSES:
            return bound  # For a Python subclass, C++ would take ours for an override, and recurse.

        def method(*args: Any, **kwargs: Any) -> Any:
            given = [*([] if instance is None else [instance]), *args, *kwargs.values()]
            return self._listener(lambda: bound(*args, **kwargs), *given)

        return method


def listen(listeners: Mapping[str, Listener]) -> Callable[[], None]:
    """Wrap the methods of these names, in whichever classes have them. Returns what undoes it."""
    wrapped = [
        (owner, name, _Heard(vars(owner)[name], listeners[name]))
        for owner in _CLASSES
        for name in listeners
        if name in vars(owner)
    ]
    for owner, name, heard in wrapped:
        setattr(owner, name, heard)

    def restore() -> None:
        for owner, name, heard in wrapped:
            outer = vars(owner)[name]
            if outer is heard:
                setattr(owner, name, heard.original)
            while isinstance(outer, _Heard):  # Another listener may have come since.
                if outer.original is heard:
                    outer.original = heard.original
                outer = outer.original

    return restore
