"""The scripts in docs/examples, and the steps of the tutorial, print what the manual says."""

import re
import shlex
import sys

import pytest

from tests.programs import ROOT, TORCHRUN, run

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "docs" / "examples"
OUTPUTS = {
    "strided_tensor": (r"\[\[0, 2\], \[4, 3\], \[4, 5\]\]", r"\[0, 1, 0, 1\].*\[8, 5\]\]"),
    "mean_overwrites_input": ("1.5, and x is now 6.0", "1.5, and x is still 3.0"),
    "garbage_from_all_gather": ("1065353216", "MismatchError"),
    "rank_leaves_early": (r"hangs for 1\d s", r"MismatchError(.|\n)*fixed +the job finishes"),
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_plain_torch_fails_and_safecoll_does_not(name):
    output = run([sys.executable, f"{name}.py"], cwd=EXAMPLES)
    plain, safe = OUTPUTS[name]
    assert re.search(f"(?m)^torch .*{plain}", output), output
    assert re.search(f"(?m)^safecoll  .*{safe}", output), output


def test_an_example_says_that_it_needs_a_gpu():
    assert "needs a GPU" in run([sys.executable, "barrier_ignores_the_gpu.py"], cwd=EXAMPLES)


TUTORIAL = (ROOT / "docs" / "tutorial.md").read_text("utf-8")
STEPS = list(re.finditer(r"```console\n\$ ([^\n]*)\n(.*?)```", TUTORIAL, re.DOTALL))


@pytest.mark.parametrize("step", STEPS, ids=lambda step: step[1])
def test_the_tutorial(step, tmp_path):
    source = (EXAMPLES / "job.py").read_text("utf-8")
    for old, new in re.findall(r"(?m)^-(\w.*)\n\+(.*)", TUTORIAL[: step.start()]):
        source = source.replace(old, new)
    (tmp_path / "job.py").write_text(source)
    programs = {"safecoll": [sys.executable, "-m", "safecoll"], "torchrun": TORCHRUN}
    command = [each for word in shlex.split(step[1]) for each in programs.get(word, [word])]
    output = run(command, cwd=tmp_path, status=int("ranks disagree" in step[2]))
    assert [line for line in step[2].splitlines() if line not in output] == [], output
