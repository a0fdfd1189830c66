"""The checks work without `_diagnostics`, and the core without both. These run on copies."""

import shutil
import sys

import pytest

from tests.programs import ROOT, python, run


def copy_without(folders, tmp_path, checks):
    skipped = shutil.ignore_patterns(*folders, "__pycache__")
    for folder in ("safecoll", "tests", "benchmarks"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=skipped)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    return {"cwd": tmp_path, "env": {"PYTHONPATH": str(tmp_path), "SAFECOLL_CHECKS": checks}}


@pytest.fixture
def copy(tmp_path):
    return copy_without(["_checks", "_diagnostics"], tmp_path, "off")


@pytest.mark.slow
@pytest.mark.survey
def test_the_default_checks(tmp_path):
    copy = copy_without(["_diagnostics"], tmp_path, "on")
    files = [f"tests/checks/test_{name}.py" for name in ("mismatch", "deadlocks", "sites")]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", "-k", "not debug", *files]
    assert " passed" in run(command, timeout=280, **copy)


@pytest.mark.slow
def test_the_hazards_and_the_oracle(copy):
    files = [f"tests/test_{name}.py" for name in ("hazards", "properties", "barrier", "arguments")]
    assert " passed" in run([sys.executable, "-m", "pytest", "-q", *files], timeout=280, **copy)


@pytest.mark.parametrize("checks", ["off", "on"])
def test_the_helpers_work_and_checks_that_are_wanted_are_missed_once(copy, checks):
    copy["env"]["SAFECOLL_CHECKS"] = checks
    output = python(
        """
        import os, torch, safecoll as dist
        from safecoll.testing import run
        assert dist.__file__.startswith(os.getcwd())

        def body():
            with dist.patch():
                torch.distributed.all_reduce((matrix := torch.ones(2, 2))[:, 0])
            dist.assert_same(matrix)
            loss = dist.functional.all_reduce({"loss": 2.0 * dist.get_rank()}, "mean")["loss"]
            return matrix.tolist(), loss.item(), dist.run_on_main(dist.get_rank), dist.any_rank(0)

        assert run(body) == [([[2, 1], [2, 1]], 1, 0, False)] * 2
        """,
        **copy,
    )
    assert ("the checks could not start" in output) == (checks == "on")
