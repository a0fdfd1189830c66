"""What watchdogs tell each other. It is JSON, and is checked against these types on arrival."""

import functools
import json
import types
import typing
from typing import Any, Literal, TypeVar

_M = TypeVar("_M")
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)


class BadMessage(ValueError):
    """What a peer has published is not the message that was expected there."""


def encode(message: object) -> bytes:
    return _ENCODER.encode(message).encode()


def decode(kind: type[_M], text: bytes) -> _M:
    """Parse a message, and raise `BadMessage` unless `text` is an encoded `kind`."""
    try:
        message: _M = _convert(kind, json.loads(text))
    except (ValueError, RecursionError) as error:
        raise BadMessage(str(error)) from None
    return message


@functools.cache
def _fields(kind: type) -> list[Any]:
    return list(typing.get_type_hints(kind).values())


def _convert(kind: Any, data: Any) -> Any:
    if type(data) is kind or (kind, type(data)) == (float, int):
        return data
    origin = typing.get_origin(kind)
    parts = typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        if data is None:
            return None
        return _convert(parts[0], data)
    if origin is Literal and data in parts:
        return data
    if origin is dict and type(data) is dict:
        return {parts[0](key): _convert(parts[1], value) for key, value in data.items()}
    if type(data) is list:
        if origin is list or parts[1:] == (...,):
            is_plain = set(map(type, data)) <= {parts[0]}
            return origin(data if is_plain else (_convert(parts[0], entry) for entry in data))
        if origin is tuple or hasattr(kind, "_fields"):
            values = [_convert(*pair) for pair in zip(parts or _fields(kind), data, strict=True)]
            if origin:
                return tuple(values)
            return kind(*values)
    raise ValueError(f"{data!r:.100} is not a {kind}")
