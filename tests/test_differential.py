"""A sample of tests/differential.py."""

import json
import sys

import pytest

from tests import programs


def assert_agree(folder, count, backend, env=None):
    command = [sys.executable, "-m", "tests.differential", folder, "--backend", backend]
    output = programs.run([*command, "--programs", count], timeout=280, env=env)
    assert json.dumps({"programs": count, "faults": []}) in output.splitlines(), output


@pytest.mark.slow
@pytest.mark.survey
@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_correct_programs_end_as_on_plain_torch(tmp_path):
    assert_agree(tmp_path, 15, "gloo")
