"""Everything that needs a GPU, on one card or several: python -m tests.gpu.check

It works in parts of under eight minutes, the most telling first, and writes a Markdown report.
It needs torch and pytest, and no network.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

import safecoll
from tests.programs import ROOT

PART_SECONDS = 470
# Most tests start ranks of their own, which takes about ten seconds on a GPU.
TESTS_IN_A_PART = 30
FIRST_FILES = ("cuda_rules", "async", "memory", "auto", "streams", "deadline", "training")
PYTEST = "pytest", "-q", "-p", "no:cacheprovider"


class Part(NamedTuple):
    title: str
    # The arguments of `python -m`.
    command: tuple


def benchmark(name, *arguments):
    return Part(f"benchmarks.{name}", (f"benchmarks.{name}", "--backend", "nccl", *arguments))


def parts_of_tests():
    code, output = run((*PYTEST, "--collect-only", "tests/gpu"))
    if code:
        sys.exit(output)
    tests = [line for line in output.splitlines() if "::" in line]
    file_of = lambda test: Path(test.split("::")[0]).stem.removeprefix("test_")  # noqa: E731
    tests.sort(key=lambda test: [*FIRST_FILES, file_of(test)].index(file_of(test)))
    for start in range(0, len(tests), TESTS_IN_A_PART):
        chosen = tests[start : start + TESTS_IN_A_PART]
        files = ", ".join(dict.fromkeys(map(file_of, chosen)))
        yield Part(f"tests: {files}", (*PYTEST, "--tb=short", "-rf", *chosen))


def all_parts():
    return [
        Part("self-test", ("safecoll", "selftest")),
        benchmark("gpu_questions"),
        benchmark("small_calls", "--ranks", "2"),
        *parts_of_tests(),
        *map(benchmark, ("steps", "large", "compiled", "checks_cost", "replicas")),
    ]


def run(command):
    """Its exit status and output. The status is None if it ran out of time."""
    process = subprocess.Popen(
        [sys.executable, "-m", *command],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    )
    try:
        output, _ = process.communicate(timeout=PART_SECONDS)
        return process.returncode, output
    except subprocess.TimeoutExpired as error:
        return None, (error.output or b"").decode(errors="replace")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # A rank that hangs would keep the GPU.
        process.wait()


def machine():
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    return (
        f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, "
        f"safecoll {safecoll.__version__}, torch {torch.__version__}, CUDA {torch.version.cuda}, "
        f"NCCL {nccl}, Python {sys.version.split()[0]}"
    )


def check(parts, report):
    """Whether all passed. The report is written after each, so an interrupted run leaves one."""
    rows, details, have_passed = [], [], True
    for number, part in parts:
        start = time.monotonic()
        code, output = run(part.command)
        lines = output.splitlines()
        outcome = {0: "passed", None: "TIMED OUT"}.get(code, "FAILED")
        if part.command[0] == "pytest" and code is not None:
            outcome += f": {lines[-1].rpartition(' in ')[0]}"
        rows.append(f"| {number} | {part.title} | {outcome} | {time.monotonic() - start:.0f} s |")
        if kept := [line for line in lines if line.startswith(("|", "FAILED"))]:
            details += ["", *kept]
        heading = [machine(), "", "| Part | What | Outcome | Time |", "|---|---|---|---|"]
        report.write_text("\n".join([*heading, *rows, *details, ""]), encoding="utf-8")
        print(rows[-1] if code == 0 else f"{output}\n{rows[-1]}", flush=True)
        have_passed &= code == 0
    return have_passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", type=int, help="their numbers; by default all")
    parser.add_argument("--list", action="store_true", help="show the parts, and run none")
    parser.add_argument("--report", type=Path, default="gpu-check.md", help="the file to write")
    chosen = parser.parse_args()
    if not (torch.distributed.is_nccl_available() and torch.cuda.device_count()):
        parser.error(f"torch {torch.__version__} finds no GPU, or was built without NCCL")
    parts = dict(enumerate(all_parts(), 1))
    if not set(chosen.parts) <= set(parts):
        parser.error(f"the parts are numbered from 1 to {len(parts)}")
    if chosen.list:
        print(*(f"{number:2} {part.title}" for number, part in parts.items()), sep="\n")
        return 0
    have_passed = check([(each, parts[each]) for each in chosen.parts or parts], chosen.report)
    print(f"\n{chosen.report.read_text(encoding='utf-8')}\nThis report is in {chosen.report}.")
    return 0 if have_passed else 1


if __name__ == "__main__":
    sys.exit(main())
