"""Settings, from `configure()` or `SAFECOLL_*` environment variables."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import re
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal, TypeAlias, cast, get_args

from safecoll._faults import saved
from safecoll._faults.logs import say
from safecoll._faults.saved import Callback

Level: TypeAlias = Literal["on", "warn", "strict", "debug", "off"]
NcclPath: TypeAlias = Literal["auto", "torch", "direct"]

SWITCH = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}

STRICT_LEVELS = ("strict", "debug")


@dataclass
class Settings:
    """The settings of this process. Any thread reads them, and `update` changes them."""

    checks: Level = "on"
    stall_after: float = 60.0
    slow_after: float = math.inf
    shm_dir: str = "/dev/shm" if sys.platform == "linux" else tempfile.gettempdir()
    sync_device: bool = True
    nccl: NcclPath = "auto"
    fail_after: float = math.inf
    # A function, or its name as "module:function".
    on_report: Callback | str | None = None
    report_dir: str | None = None
    # 0 for never, and "auto" for steps 1, 2, 4 and so on, with only a warning.
    replicas_every: int | Literal["auto"] = 0
    trace_nans: bool = False
    audit: bool = False
    # Replaced when a setting changes or the checks start or end. What is cached goes with it.
    revision: object = field(default_factory=object)

    @property
    def patience(self) -> float:
        """The seconds after which a wait is looked into."""
        return min(self.stall_after, self.fail_after)

    @property
    def only_warns(self) -> bool:
        return self.checks == "warn"

    @property
    def finds_slow_ranks(self) -> bool:
        return self.slow_after < math.inf

    @property
    def replica_steps(self) -> int | Literal["auto"]:
        """The value of `replicas_every` that is in effect, since the level "debug" turns it on."""
        if self.checks == "debug":
            return self.replicas_every or "auto"
        return self.replicas_every

    @property
    def traces_nans(self) -> bool:
        return self.trace_nans or self.checks == "debug"

    @property
    def wants_diagnostics(self) -> bool:
        return bool(self.replica_steps or self.traces_nans or self.finds_slow_ranks)


def _one_of(choices: Mapping[str, object]) -> Callable[[str, object], object]:
    def parse(name: str, value: object) -> object:
        word = str(value).strip().lower()
        if word not in choices:
            raise ValueError(f"{name} is {value!r}; use one of {', '.join(choices)}.")
        return choices[word]

    return parse


def _seconds(name: str, value: Any) -> float:
    if value is False or (isinstance(value, str) and value.strip().lower() == "off"):
        return math.inf
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if isinstance(value, timedelta):
            seconds = value.total_seconds()
        else:
            seconds = float(value)
        if seconds > 0 and value is not True:
            return seconds
    is_huge = isinstance(value, int) and abs(value) > sys.float_info.max
    shown = "out of range" if is_huge else repr(value)
    raise ValueError(
        f"{name} is {shown}; use a number of seconds above 0, or off or inf for never."
    )


def _steps(name: str, value: object) -> int | str:
    word = str(value).strip().lower()
    if word == "auto":
        return word
    if word in ("off", "false"):
        return 0
    if not (word.isascii() and word.isdigit()):
        raise ValueError(
            f"{name} is {value!r}; use a whole number of steps, auto, or 0 or off for never."
        )
    return int(word)


def _folder(name: str, value: object) -> str:
    if not isinstance(value, (str, os.PathLike)) or not value:
        raise ValueError(f"{name} is {value!r}; use the path of a folder.")
    return os.path.abspath(value)


def _callback(name: str, value: object) -> object:
    if callable(value) or value is False:
        if value is False:
            return None
        return value
    if not (isinstance(value, str) and re.fullmatch(r"[\w.]+:[\w.]+", value.strip())):
        raise ValueError(
            f'{name} is {value!r}; use a function, its name as "module:function", or False.'
        )
    return value.strip()


PARSERS: dict[str, Callable[[str, Any], object]] = {
    "checks": _one_of({level: level for level in get_args(Level)}),
    "stall_after": _seconds,
    "slow_after": _seconds,
    "shm_dir": _folder,
    "sync_device": _one_of(SWITCH),
    "nccl": _one_of({path: path for path in get_args(NcclPath)}),
    "fail_after": _seconds,
    "on_report": _callback,
    "replicas_every": _steps,
    "trace_nans": _one_of(SWITCH),
    "audit": _one_of(SWITCH),
    "report_dir": lambda name, value: None if value is False else _folder(name, value),
}


settings = Settings()


def update(given: Mapping[str, object]) -> None:
    """Change the settings that are not None, or none of them if one is bad."""
    parsed = {name: PARSERS[name](name, v) for name, v in given.items() if v is not None}
    _adopt(dataclasses.replace(settings, **cast("Any", parsed)))


def read_environment() -> None:
    """Go back to what the variables say."""
    parsed: dict[str, Any] = {}
    for name, parse in PARSERS.items():
        variable = "SAFECOLL_" + name.upper()
        value = os.environ.get(variable, "").strip()
        if value:
            parsed[name] = parse(variable, value)
    _adopt(Settings(**parsed))


def _warn_of_unknown_variables() -> None:
    known = ["SAFECOLL_" + name.upper() for name in PARSERS]
    for variable in os.environ:
        if variable.upper().startswith("SAFECOLL_") and variable not in known:
            import difflib

            [nearest] = difflib.get_close_matches(variable.upper(), known, n=1, cutoff=0)
            say(
                f"the variable {variable} is not a setting, and is ignored. Did you mean {nearest}?"
            )


def require_compatible(chosen: Settings) -> None:
    if chosen.only_warns and chosen.fail_after < math.inf:
        raise ValueError(
            f'fail_after is {chosen.fail_after:g}, but checks is "warn", which never stops a job. '
            'Set fail_after to "off", or checks to "on".'
        )


def _adopt(chosen: Settings) -> None:
    require_compatible(chosen)
    vars(settings).update(vars(chosen))
    saved.destinations.callback = chosen.on_report
    saved.destinations.folder = chosen.report_dir


read_environment()
_warn_of_unknown_variables()
