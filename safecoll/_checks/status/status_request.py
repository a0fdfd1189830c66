"""How `safecoll status` asks a rank of its host about the whole job: by two files in its folder."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from safecoll._checks import times
from safecoll._checks.exchange import messages
from safecoll._checks.record import folder as folders
from safecoll._checks.record.snapshot import RankStatus

_QUESTION = "status-wanted"
_ANSWER = "status.json"


def ask(folder: str, seconds: float) -> dict[int, RankStatus]:
    """Empty if no rank has answered after so long."""
    began = time.monotonic()
    question = Path(folder, _QUESTION)
    with contextlib.suppress(OSError, ValueError):
        folders.require_private(folder)
        Path(folder, _ANSWER).unlink(missing_ok=True)
        question.touch()
        while not Path(folder, _ANSWER).exists():
            waited = time.monotonic() - began
            is_unheard = waited > times.FROZEN and question.exists()
            if waited > seconds or is_unheard or not os.path.isdir(folder):
                return {}
            time.sleep(times.BUSY_TICK)
        return messages.decode(dict[int, RankStatus], Path(folder, _ANSWER).read_bytes())
    return {}


def take(folder: str | None) -> bool:
    """Whether there is a question. Only one rank gets it."""
    with contextlib.suppress(OSError):
        if folder:
            os.unlink(os.path.join(folder, _QUESTION))
            return True
    return False


def answer(folder: str | None, seen: dict[int, RankStatus]) -> None:
    with contextlib.suppress(OSError):
        if folder:
            folders.require_private(folder)
            draft = Path(folder, f"{_ANSWER}.{os.getpid()}")
            draft.write_bytes(messages.encode(seen))
            draft.replace(Path(folder, _ANSWER))
