"""The one registry of what safecoll has changed in torch, and the way to undo each change."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from safecoll._torch import c10d, c10d_bindings
from safecoll._torch.owners import owner_of

# The id of the code that the patch has put in torch. Empty without the patch.
patched: set[int] = set()

# Given the call itself, to make once, and then its object and arguments. Returns the call's result.
Listener = Callable[..., Any]

_GROUP_CLASSES = {kind for kind in vars(c10d_bindings or c10d).values() if isinstance(kind, type)}
_ABSENT = object()


class _Change(NamedTuple):
    feature: Changes
    name: str
    undo: Callable[[], object]


_registry: list[_Change] = []


def names_of_all() -> set[str]:
    return {change.name for change in _registry.copy()}


class Changes:
    """The changes that one feature has made, which are undone together."""

    def __bool__(self) -> bool:
        return bool(self._own())

    def __contains__(self, name: str) -> bool:
        return any(change.name == name for change in self._own())

    def note(self, name: str, undo: Callable[[], object]) -> None:
        """Register a change that the caller has made itself."""
        _registry.append(_Change(self, name, undo))

    def replace(self, namespace: dict[Any, Any], key: Any, ours: object) -> None:
        """Set an entry. If someone else replaces it later, theirs is kept."""
        before = namespace.get(key, _ABSENT)

        def undo() -> None:
            if namespace.get(key) is not ours:
                return
            if before is _ABSENT:
                del namespace[key]
            else:
                namespace[key] = before

        self.note(getattr(key, "__name__", key), undo)
        namespace[key] = ours

    def listen(self, listeners: Mapping[str, Listener]) -> None:
        """Wrap the methods of these names, in every class of group or backend that has them."""
        for owner in _GROUP_CLASSES:
            for name in listeners.keys() & vars(owner).keys():
                method = _WrappedMethod(owner, name, listeners[name])
                self.note(name, method.remove)
                setattr(owner, name, method)

    def undo(self) -> None:
        for change in reversed(self._own()):
            try:
                _registry.remove(change)
            except ValueError:  # Another thread is undoing it.
                continue
            change.undo()

    def _own(self) -> list[_Change]:
        return [change for change in _registry.copy() if change.feature is self]


# Those that the direct path makes ahead of its first call. `_lifecycle.py` undoes them.
for_the_direct_path = Changes()


class _WrappedMethod:
    """A method in its class, behind a listener."""

    def __init__(self, owner: type, name: str, listener: Listener) -> None:
        self.original = vars(owner)[name]
        self._owner = owner
        self._name = name
        self._listener = listener

    def __get__(self, instance: Any, owner: type) -> Any:
        bound = self.original.__get__(instance, owner)
        if owner not in _GROUP_CLASSES:
            return bound  # For a Python subclass, C++ would take ours for an override, and recurse.

        def method(*args: Any, **kwargs: Any) -> Any:
            given = [*([] if instance is None else [instance]), *args, *kwargs.values()]
            return self._listener(lambda: bound(*args, **kwargs), *given)

        return method

    def remove(self) -> None:
        outer = vars(self._owner)[self._name]
        if outer is self:
            setattr(self._owner, self._name, self.original)
        while isinstance(outer, _WrappedMethod):  # Another listener may have come since.
            if outer.original is self:
                outer.original = self.original
            outer = outer.original


def is_through_the_patch() -> bool:
    """Whether the call in progress was made by torch, or under one of torch's names."""
    entry = sys._getframe(1)
    while entry.f_back and owner_of(entry.f_back.f_code.co_filename) == "safecoll":
        entry = entry.f_back
    if id(entry.f_code) in patched:
        return True
    return entry.f_back is not None and owner_of(entry.f_back.f_code.co_filename) == "torch"
