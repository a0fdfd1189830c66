"""What watchdogs tell each other. It is JSON, and is checked against these types on arrival."""

from __future__ import annotations

import functools
import json
import types
import typing
from typing import Any, Literal, NamedTuple, TypeVar

from safecoll._checks.exchange.evidence import Departure, Dispute, Question
from safecoll._checks.lost_rank.detector import BrokenCall
from safecoll._checks.record.events import PeerCall, Route
from safecoll._checks.record.fingerprint import Fingerprint
from safecoll._faults.ranges import Ranges
from safecoll._faults.report import Report
from safecoll._faults.site import Where

_M = TypeVar("_M")


class PostedTransfer(NamedTuple):
    """A send or a receive in a `Window`."""

    route: Route
    number: int
    tag: int
    # Its index in the window's `calls`.
    call: int


class Window(NamedTuple):
    """A call log's latest collectives and transfers. Each distinct call is spelled out once."""

    last: int
    # The collectives up to number `last`, as indices into `calls`.
    order: list[int]
    # The transfers with other hosts.
    halves: list[PostedTransfer]
    # Encoded fingerprints. Most are only compared with this rank's, and never decoded.
    calls: list[str]
    # For each call, its index in `sites` and the balance of its splits.
    site_of: list[int]
    balances: list[int]
    sites: list[Where]
    # In one that a call posts: by budget, the time until which its rank posts no more.
    rests: dict[str, float]
    # Whether its rank has made its last call.
    is_final: bool
    # Whether it has receives that it publishes only once they have ended, or never.
    has_unseen_receives: bool

    @property
    def start(self) -> int:
        """The number before its first collective."""
        return self.last - len(self.order)

    def call(self, index: int) -> PeerCall:
        return PeerCall(
            decode_fingerprint(self.calls[index].encode()), self.sites[self.site_of[index]]
        )


class Arrival(NamedTuple):
    """Under "strict", one rank's call before it is sent."""

    number: int
    group_rank: int
    fingerprint: Fingerprint


class Half(NamedTuple):
    """Under "strict", a send or a receive before it is posted."""

    tag_of_route: int
    number: int
    tag: int
    call: PeerCall


class Inquiry(NamedTuple):
    """One check's call for statements. Without members it only tells who is `gone`."""

    opener: int
    members: Ranges
    # The name of the check.
    topic: str = ""
    dispute: Dispute | None = None
    broken: BrokenCall | None = None
    gone: tuple[Departure, ...] = ()
    # Without this, a stall is reported only if it is fatal.
    may_warn: bool = False
    question: Question | None = None
    # If it has any, only these members give statements. All read the verdict.
    panel: tuple[int, ...] = ()

    def is_asked(self, rank: int) -> bool:
        return not self.panel or rank in self.panel


class Verdict(NamedTuple):
    """The outcome of an inquiry, which all of its members read."""

    author: int
    report: Report | None = None
    # The seconds until a deadlock will have lasted long enough, or a loss may be looked into.
    again_in: float | None = None
    # The departures that a report of a loss has confirmed.
    gone: tuple[Departure, ...] = ()
    # Whether the panel is to time single calls, and then be asked again.
    wants_a_close_look: bool = False


class BadMessage(ValueError):
    """What a peer has published is not the message that was expected there."""


def encode(message: object) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode()


def decode(kind: type[_M], text: bytes) -> _M:
    """Raises BadMessage unless `text` is an encoded `kind`."""
    try:
        message: _M = _convert(kind, json.loads(text))
    except (ValueError, RecursionError) as error:
        raise BadMessage(str(error)) from None
    return message


@functools.lru_cache(maxsize=256)  # The same few come at every step.
def decode_fingerprint(text: bytes) -> Fingerprint:
    return decode(Fingerprint, text)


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
