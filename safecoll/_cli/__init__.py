"""The `safecoll` command."""

from __future__ import annotations

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from typing import Any, cast

import torch.distributed

import safecoll
from safecoll._cli.run import run
from safecoll._core.settings import PARSERS, SWITCH, require_compatible, settings


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="safecoll", description=safecoll.__doc__)
    parser.add_argument("--version", action="version", version=safecoll.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser(
        "selftest",
        help="run the main hazards through plain torch and through safecoll",
        description="Starts two ranks, or uses the job's ranks under torchrun. "
        "Exits with 1 if safecoll gets a case wrong.",
    )
    status = commands.add_parser("status", help="show where the ranks of a running job are")
    status.add_argument("--json", action="store_true", help="print it as JSON")
    status.add_argument("--shm-dir", default=settings.shm_dir, help="default: %(default)s")
    running = commands.add_parser(
        "run",
        help="run a command, patching every Python process under it when it imports torch",
        usage="safecoll run [--SETTING VALUE]... COMMAND...",
    )
    for name in PARSERS:
        running.add_argument(_flag(name), metavar="VALUE", help=f"sets SAFECOLL_{name.upper()}")
    running.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND")
    parsed = parser.parse_args(_with_switches(sys.argv[1:] if arguments is None else arguments))
    if parsed.command == "run":
        if parsed.words[:1] == ["--"]:
            command = parsed.words[1:]
        else:
            command = parsed.words
        if not command:
            running.error("give a command, such as: safecoll run torchrun train.py")
        given = {name: text for name in PARSERS if (text := getattr(parsed, name)) is not None}
        try:
            chosen = {name: PARSERS[name](_flag(name), text) for name, text in given.items()}
            require_compatible(dataclasses.replace(settings, **cast("Any", chosen)))
        except ValueError as error:
            running.error(str(error))
        return run(command, chosen)
    if not torch.distributed.is_available():
        parser.exit(1, "safecoll: this build of torch has no torch.distributed.\n")
    if parsed.command == "status":
        from safecoll._cli.status import print_status

        print_status(parsed.shm_dir, as_json=parsed.json)
        return 0

    from safecoll._cli.selftest import selftest

    return selftest()


def _with_switches(arguments: Sequence[str]) -> list[str]:
    """`--trace-nans` needs no value, and must not take the command for one."""
    words = [*arguments, ""]
    at = 1
    while words[0] == "run" and words[at].startswith("--") and words[at] != "--":
        if words[at] == "--trace-nans" and words[at + 1].strip().lower() not in SWITCH:
            words[at] += "=on"
        at = min(at + 1 + ("=" not in words[at]), len(words) - 1)
    return words[:-1]


def _flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")
