"""Runs whole programs, each in its own process group so that a timeout ends all of it."""

import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from safecoll._faults.logs import INTERNAL_ERROR

ROOT = Path(__file__).parent.parent
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"]


def run(command, *, status=0, timeout=120, env=None, cwd=ROOT):
    """The command's output and errors together. `status=None` expects any failure."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            list(map(str, command)),
            stdout=log,
            stderr=log,
            cwd=cwd,
            env=environment | (env or {}),
            start_new_session=True,
        )
        try:
            code = process.wait(timeout)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGTERM)  # torchrun passes this on to its workers.
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
            code = "timed out"
        log.seek(0)
        output = log.read()
    assert code == status or (status is None and code not in (0, "timed out")), f"{code}\n{output}"
    assert INTERNAL_ERROR not in output, output
    return output


def python(source, **options):
    return run([sys.executable, "-c", textwrap.dedent(source)], **options)


def torchrun(source, *launcher_arguments, ranks=2, **options):
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "train.py")).write_text(textwrap.dedent(source))
        return run([*TORCHRUN, f"--nproc-per-node={ranks}", *launcher_arguments, script], **options)
