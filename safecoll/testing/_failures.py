"""Turns what became of the ranks into one error."""

from __future__ import annotations

import os
import signal
import sys
import unittest
from collections.abc import Sequence

from safecoll._faults.errors import with_message
from safecoll._torch.owners import owner_of
from safecoll.testing._habits import diff_of
from safecoll.testing._team import RankResult

_OURS = os.path.dirname(__file__) + os.sep
_PYTEST_OUTCOMES = {"Skipped": "skip", "XFailed": "xfail"}


def raise_the_first(outcomes: Sequence[RankResult], timeout: float) -> None:
    __tracebackhide__ = True
    failures = [each for each in outcomes if each.kind in ("raised", "crashed")]
    stacks = [_stack(each) for each in outcomes if each.kind == "hung"]
    if not failures:
        if stacks:
            done = [
                f"rank {each.rank} has returned." for each in outcomes if each.kind == "returned"
            ]
            raise TimeoutError(
                "\n".join([f"the ranks timed out after {timeout:g} s.", *done, *stacks])
            )
        return
    first = min(failures, key=lambda each: (each.is_consequence, _is_a_skip(each), each.time))
    if first.kind == "crashed":
        raise RuntimeError(
            f"rank {first.rank} {ending_of(first.value)}.\n{_frames(first.text)}".rstrip()
        )
    kind, name, message, attributes = first.value
    if name in _PYTEST_OUTCOMES:
        pytest = sys.modules.get("pytest")
        if pytest:
            getattr(pytest, _PYTEST_OUTCOMES[name])(message)
    if issubclass(kind, unittest.SkipTest):
        raise unittest.SkipTest(message)
    lines = [f"rank {first.rank} failed first:", first.text.rstrip(), *diff_of(first.comparison)]
    error = with_message(kind, "\n".join([*lines, *stacks]))
    vars(error).update(attributes)
    raise error


def ending_of(status: int) -> str:
    if status < 0:
        return f"was ended by {signal.Signals(-status).name}"
    return f"exited with status {status}"


def _is_a_skip(outcome: RankResult) -> bool:
    return outcome.kind == "raised" and outcome.value[1] in ("Skipped", "SkipTest")


def _stack(outcome: RankResult) -> str:
    return (
        f"rank {outcome.rank} is at:\n{_frames(outcome.text) or '  no line, as it does not answer'}"
    )


def _frames(dump: str) -> str:
    """Read the program's threads from faulthandler's dump, each with its innermost line last."""
    shown = []
    for thread in reversed(dump.split("\n\n")):
        lines = [line for line in thread.splitlines() if line.startswith("  File")]
        own = [line for line in lines if f"{os.sep}threading.py" not in line]
        files = [line.split('"')[1] for line in own]
        if set(map(owner_of, files)) - {"safecoll", "python"}:  # It runs code of the test.
            harness = next((at for at, line in enumerate(own) if _OURS in line), None)
            shown.append("\n".join(reversed(own[:harness])))
    return "\n  and on another thread:\n".join(shown)
