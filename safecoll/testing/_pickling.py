"""Pickles by value the functions and classes that another process could not import."""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import enum
import functools
import importlib
import importlib.util
import io
import marshal
import operator
import pickle
import secrets
import sys
import types
import unittest
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

_FUNCTION_FIELDS = ("__defaults__", "__kwdefaults__", "__doc__", "__qualname__", "__module__")
_SET_BY_PYTHON = ("__dict__", "__weakref__", "_abc_impl", "_backward_cls")
_MARKERS = ("MISSING", "_FIELD", "_FIELD_CLASSVAR", "_FIELD_INITVAR", "_HAS_DEFAULT_FACTORY")

# A class has one name in all processes, so that an instance comes back as one of the original.
_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_names: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_unfilled: weakref.WeakSet[type] = weakref.WeakSet()


def dumps(value: object) -> bytes:
    try:
        data = io.BytesIO()
        _Pickler(data, tries_globals=False).dump(value)
    except Exception:
        try:
            data = io.BytesIO()
            _Pickler(data, tries_globals=True).dump(value)
        except Exception as error:
            raise TypeError(
                f"this cannot be sent to or from a rank: {error}. Make such objects inside the "
                "function, and return plain values."
            ) from error
    return data.getvalue()


def _can_send(value: object) -> bool:
    try:
        _Pickler(io.BytesIO(), tries_globals=False).dump(value)
    except Exception:
        return False
    return True


class _Unsent:
    """Stands for a fixture such as `capsys`, which is harmless until the test's body uses it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return _Unsent, (self._name,)

    def __getattr__(self, _: str) -> NoReturn:
        raise TypeError(
            f"{self._name} does not pickle, so ranks cannot use it. Use it outside the body."
        )


def sendable(name: str, value: Any) -> Any:
    """A test's argument. Of a `TestCase`, what its set-up stored is sent."""
    if not isinstance(value, unittest.TestCase):
        with contextlib.suppress(TypeError):
            if dumps(value):
                return value
            return None
        return _Unsent(name)
    own = vars(unittest.TestCase())
    copy = object.__new__(type(value))
    shared = {
        k: v
        for k, v in vars(type(value)).items()
        if not (k.startswith("_") or hasattr(v, "__get__"))
    }
    stored = {
        k: sendable(f"self.{k}", v)
        for k, v in (shared | vars(value)).items()
        if k not in own and not hasattr(unittest.TestCase, k)
    }
    vars(copy).update(own | stored)
    return copy


def portrait_of(error: BaseException) -> tuple[type, str, str, dict[str, Any]]:
    """Return an error's class or a stand-in, its name, its text, and its attributes that pickle."""
    kind = type(error)
    is_pytests = any(base.__name__ == "OutcomeException" for base in kind.__mro__)
    stand_in = kind
    if is_pytests:
        stand_in = AssertionError
    elif not _can_send(kind):
        stand_in = RuntimeError
    attributes = {
        k: v
        for k, v in vars(error).items()
        if k in ("report", "calls", "number", "ranks") and _can_send(v)
    }
    return stand_in, kind.__name__, str(error), attributes


class _Pickler(pickle.Pickler):
    """A pickler that sends by value what a rank could not import."""

    def __init__(self, file: io.BytesIO, tries_globals: bool) -> None:
        """With `tries_globals`, a global that does not pickle is imported by the ranks."""
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._tries_globals = tries_globals
        # Functions that share their globals here share them there.
        self._namespaces: dict[int, dict[str, Any]] = {}

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType:
            if _is_local(value) or _is_of_a_test(value):
                return self._function(value)
            return NotImplemented
        if issubclass(kind, type):
            return _class(value)
        if issubclass(kind, types.ModuleType):
            return _module, (value.__name__, vars(value).get("__file__"))
        if kind is types.CellType:  # Empty at first, since it may hold its own function.
            return _new_cell, (), _contents_of(value), None, None, _fill_cell
        if kind is types.CodeType:
            return marshal.loads, (marshal.dumps(value),)
        if kind in (staticmethod, classmethod):
            return kind, (value.__func__,)
        if kind is property:
            return kind, (value.fget, value.fset, value.fdel, value.__doc__)
        if kind is functools.cached_property:
            return _cached_property, (value.func, value.attrname)
        if kind is types.MappingProxyType:
            return _mapping_proxy, (dict(value),)
        if kind is _CACHED and _is_local(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if kind.__module__ == "dataclasses":  # It knows its markers by identity.
            for name in _MARKERS:
                if value is getattr(dataclasses, name, None):
                    return getattr, (dataclasses, name)
        return NotImplemented

    def _function(self, function: types.FunctionType) -> tuple[Any, ...]:
        known = function.__globals__
        about: dict[str, Any] = {
            key: known[key] for key in ("__name__", "__package__", "__file__") if key in known
        }
        namespace = self._namespaces.setdefault(id(known), about)
        names = set(_names_in(function.__code__))
        used = {name: known[name] for name in names & known.keys()}
        if self._tries_globals and known.get("__name__") != "__main__":
            module = known.get("__name__", ""), known.get("__file__")
            used = {
                k: v if type(v) is types.FunctionType or _can_send(v) else _Global(*module, k)
                for k, v in used.items()
            }
        # `import a.b` binds only `a`, and the function may need both.
        packages = tuple(f"{v.__name__}." for v in used.values() if isinstance(v, types.ModuleType))
        inner = [
            m
            for name, m in list(sys.modules.items())
            if name.startswith(packages)
            and name.rpartition(".")[2] in names
            and _is_plain_submodule(name, names)
        ]
        fields = {name: getattr(function, name) for name in _FUNCTION_FIELDS}
        own = {k: v for k, v in vars(function).items() if k != "pytestmark"}
        arguments = function.__code__, namespace, function.__name__, function.__closure__
        return _new_function, arguments, (used, fields | own, inner), None, None, _fill_function


_CACHED = type(functools.cache(id))


class _Global:
    """Stands for a global that a rank is to import."""

    def __init__(self, *place: Any) -> None:
        self._place = place

    def __reduce__(self) -> tuple[Any, ...]:
        return _global, self._place


def _is_plain_submodule(name: str, used: set[str]) -> bool:
    module = sys.modules[name]
    return (
        set(name.split(".")[1:]) <= used
        and type(module) is types.ModuleType
        and module.__name__ == name
        and hasattr(module, "__file__")
    )


def _is_local(value: Any) -> bool:
    found: Any = None if value.__module__ == "__main__" else sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is not value


def _is_of_a_test(function: types.FunctionType) -> bool:
    """Imported anew, it would lose pytest's rewritten assertions."""
    return "@pytest_ar" in function.__globals__


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _class(kind: Any) -> Any:
    module = sys.modules.get(kind.__module__)
    if kind.__module__ == "builtins" or (kind not in _names and not _is_local(kind)):
        is_of_a_test = "@pytest_ar" in getattr(module, "__dict__", ())
        if is_of_a_test:
            return (_global, (kind.__module__, module and module.__file__, kind.__qualname__))
        return NotImplemented
    name = _names.setdefault(kind, secrets.token_hex(8))
    _classes[name] = kind
    body = {
        k: v
        for k, v in vars(kind).items()
        if k not in _SET_BY_PYTHON and not isinstance(v, types.MemberDescriptorType)
    }
    first = {
        key: body.pop(key) for key in ("__module__", "__slots__", "__orig_bases__") if key in body
    }
    if issubclass(kind, enum.Enum):
        first |= {key: member.value for key, member in kind.__members__.items()}
        body = {k: v for k, v in body.items() if k not in first and not k.startswith("_")}
    arguments = name, type(kind), kind.__name__, kind.__bases__, first
    return (
        _new_class,
        arguments,
        body | {"__qualname__": kind.__qualname__},
        None,
        None,
        _fill_class,
    )


def _new_class(
    name: str, metaclass: type, title: str, bases: tuple[type, ...], first: dict[str, Any]
) -> type:
    def fill(namespace: dict[str, Any]) -> None:
        for key, value in first.items():
            namespace[key] = value

    kind = _classes.get(name)
    if kind is None:
        kind = _classes[name] = types.new_class(title, bases, {"metaclass": metaclass}, fill)
        _names[kind] = name
        _unfilled.add(kind)
    return kind


def _fill_class(kind: type, body: dict[str, Any]) -> None:
    if kind in _unfilled:
        _unfilled.discard(kind)
        for name, value in body.items():
            setattr(kind, name, value)


def _new_function(
    code: types.CodeType, namespace: dict[str, Any], name: str, closure: Any
) -> types.FunctionType:
    namespace["__builtins__"] = builtins
    return types.FunctionType(code, namespace, name, None, closure)


def _fill_function(function: types.FunctionType, state: tuple[Any, ...]) -> None:
    function.__globals__.update(state[0])
    for name, value in state[1].items():
        setattr(function, name, value)


def _contents_of(cell: types.CellType) -> list[Any]:
    with contextlib.suppress(ValueError):
        return [cell.cell_contents]
    return []


def _new_cell() -> types.CellType:
    return types.CellType()


def _fill_cell(cell: types.CellType, contents: list[Any]) -> None:
    if contents:
        cell.cell_contents = contents[0]


def _mapping_proxy(mapping: dict[Any, Any]) -> Any:
    return types.MappingProxyType(mapping)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _cached_property(function: Any, name: str) -> Any:
    found = functools.cached_property(function)
    found.attrname = name
    return found


def _module(name: str, file: str | None) -> types.ModuleType:
    """Import a module by its file, which alone finds a test under `--import-mode=importlib`."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        if not (
            file and (spec := importlib.util.spec_from_file_location(name, file)) and spec.loader
        ):
            raise
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _global(module: str, file: str | None, name: str) -> Any:
    return operator.attrgetter(name)(_module(module, file))
