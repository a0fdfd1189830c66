"""What watchdogs tell each other. It is JSON, and is checked against these types on arrival."""

from __future__ import annotations

import functools
import json
import types
import typing
from typing import Any, Literal, NamedTuple, TypeVar

from safecoll._checks.detectors.evidence import Call, Departure, Dispute, Need, Question
from safecoll._checks.detectors.report import Report
from safecoll._checks.record.events import Ranges, Route
from safecoll._checks.record.fingerprint import Fingerprint

_M = TypeVar("_M")


class Window(NamedTuple):
    """A ledger's latest calls, as indices into the distinct ones."""

    last: int
    calls: list[Call]
    order: list[int]


class Arrival(NamedTuple):
    """Under "strict", one rank's call before it is sent."""

    number: int
    group_rank: int
    fingerprint: Fingerprint


class Halves(NamedTuple):
    """A ledger's latest transfers: the route, the number, the tag, and an index into `calls`."""

    calls: list[Call]
    halves: list[tuple[Route, int, int, int]]


class Half(NamedTuple):
    """Under "strict", a send or a receive before it is posted."""

    tag_of_route: int
    number: int
    tag: int
    call: Call


class Totals(NamedTuple):
    """For each recent sample of a replica: the step, how many were excused, and the checksum."""

    steps: list[tuple[int, int, int]]


class Inquiry(NamedTuple):
    """Into a dispute, a loss, a stall or a question. Without members it tells who is `gone`."""

    opener: int
    members: Ranges
    dispute: Dispute | None = None
    is_into_a_loss: bool = False
    # A rank, and its call that lost a connection.
    broken: tuple[int, Need] | None = None
    gone: tuple[Departure, ...] = ()
    # Without this, a stall is reported only if it is fatal.
    may_warn: bool = False
    question: Question | None = None


class Verdict(NamedTuple):
    author: int
    report: Report | None
    # The seconds until a deadlock will have lasted long enough, or a loss may be looked into.
    again_in: float | None = None


def encode(message: object) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode()


def decode(kind: type[_M], text: bytes) -> _M:
    """Raises ValueError unless `text` is an encoded `kind`."""
    message: _M = _convert(kind, json.loads(text))
    return message


@functools.cache
def _fields(kind: type) -> list[Any]:
    return list(typing.get_type_hints(kind).values())


def _convert(kind: Any, data: Any) -> Any:
    if type(data) is kind or (kind, type(data)) == (float, int):
        return data
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if data is None else _convert(parts[0], data)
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
            return tuple(values) if origin else kind(*values)
    raise ValueError(f"{data!r:.100} is not a {kind}")
