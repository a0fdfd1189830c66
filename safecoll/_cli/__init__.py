"""The `safecoll` command."""

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from typing import Any, cast

import torch.distributed

import safecoll
from safecoll._cli.run import run
from safecoll._core.settings import PARSERS, SWITCH, require_compatible, settings

_HELP = {
    "checks": "on (the default), warn to only log faults, strict, debug, or off",
    "stall_after": "the seconds that a rank may wait before a warning says for whom; default 60",
    "slow_after": "name a rank that has slowed the job down for so many seconds; default off",
    "shm_dir": "the folder in which the ranks of one host share memory; default /dev/shm",
    "sync_device": "whether a barrier waits for all streams of the GPU; default on",
    "nccl": "whether calls go straight to libnccl: auto (the default), direct, or torch for never",
    "fail_after": "the seconds that a rank may wait before the job fails; default off",
    "on_report": "a function to call with each report, as module:function",
    "replicas_every": "compare replicated parameters every so many steps, or auto; default off",
    "trace_nans": "name the rank that first brings a NaN into a reduction; needs no value",
    "audit": "name each line that plain torch would get wrong; needs no value",
    "report_dir": "a folder in which to save each report as JSON",
}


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
        description="Runs the command with torch.distributed patched in every Python process "
        "under it. Each flag sets a variable: --stall-after sets SAFECOLL_STALL_AFTER.",
    )
    for name in PARSERS:
        running.add_argument(_flag(name), metavar="VALUE", help=_HELP[name])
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
    """A switch such as `--audit` needs no value, and must not take the command for one."""
    words = [*arguments, ""]
    at = 1
    while words[0] == "run" and words[at].startswith("--") and words[at] != "--":
        if words[at] in ("--trace-nans", "--audit") and words[at + 1].strip().lower() not in SWITCH:
            words[at] += "=on"
        at = min(at + 1 + ("=" not in words[at]), len(words) - 1)
    return words[:-1]


def _flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")
