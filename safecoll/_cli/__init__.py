"""The `safecoll` command."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

import torch.distributed

import safecoll
from safecoll._cli.run import run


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
    running = commands.add_parser(
        "run",
        help="run a command, patching every Python process under it when it imports torch",
        usage="safecoll run [--checks LEVEL] COMMAND...",
    )
    running.add_argument(
        "--checks",
        type=lambda text: text.strip().lower(),
        choices=["on", "strict", "off"],
        help="default: on",
    )
    running.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND")
    parsed = parser.parse_args(arguments)
    if parsed.command == "run":
        command = parsed.words[1:] if parsed.words[:1] == ["--"] else parsed.words
        if not command:
            running.error("give a command, such as: safecoll run torchrun train.py")
        return run(command, parsed.checks)
    if not torch.distributed.is_available():
        parser.exit(1, "safecoll: this build of torch has no torch.distributed.\n")

    from safecoll._cli.selftest import selftest

    return selftest()
