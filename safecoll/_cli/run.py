"""`safecoll run`: becomes the command, with every Python process under it patched."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

_BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")


def run(command: Sequence[str], settings: Mapping[str, object]) -> int:
    inherited = os.environ.get("PYTHONPATH")
    environment = {
        **os.environ,
        "PYTHONPATH": _BOOT + (os.pathsep + inherited if inherited else ""),
        **{f"SAFECOLL_{name.upper()}": str(value) for name, value in settings.items()},
    }
    try:
        if sys.platform == "win32":  # It has no real exec.
            return subprocess.call(command, env=environment)
        # Python ignores these at start-up, and an ignored signal stays ignored across exec.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        print(f"safecoll: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        if isinstance(error, FileNotFoundError):
            return 127
        return 126
