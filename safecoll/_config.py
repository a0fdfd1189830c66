"""Settings, from `configure()` or `SAFECOLL_*` environment variables."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_SWITCH = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}


@dataclass
class Settings:
    sync_device: bool = True


def _switch(name: str, value: object) -> bool:
    if (word := str(value).lower()) not in _SWITCH:
        raise ValueError(f"{name} is {value!r}; use one of {', '.join(_SWITCH)}.")
    return _SWITCH[word]


_PARSERS: dict[str, Callable[[str, Any], object]] = {"sync_device": _switch}


def _from_environment() -> Settings:
    found = Settings()
    for name, parse in _PARSERS.items():
        variable = "SAFECOLL_" + name.upper()
        if value := os.environ.get(variable):
            setattr(found, name, parse(variable, value))
    return found


settings = _from_environment()


def configure(*, sync_device: bool | None = None) -> None:
    """Change settings for this process. An argument left out keeps its value.

    Args:
        sync_device: False stops every `barrier()` from waiting for the whole device.
    """
    given = {"sync_device": sync_device}
    parsed = {name: _PARSERS[name](name, v) for name, v in given.items() if v is not None}
    vars(settings).update(parsed)
