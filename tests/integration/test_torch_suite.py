import json
import sys
from pathlib import Path

import pytest

from tests.programs import run

SUITE = [sys.executable, Path(__file__).with_name("torch_suite.py"), "."]


def outcomes(command):
    output = run(command, timeout=600)
    return json.loads(output.rpartition("\noutcomes:")[2].splitlines()[0])


@pytest.mark.timeout(1300)
def test_torchs_own_tests_pass_under_the_patch_wherever_they_pass_without_it():
    passed = [name for name, outcome in outcomes(SUITE).items() if outcome == "passed"]
    patched = outcomes([sys.executable, "-m", "safecoll", "run", *SUITE])
    assert {"test_all_reduce_sum", "test_barrier", "test_send_recv", "test_gather"} < set(passed)
    assert {name: patched[name] for name in passed if patched[name] != "passed"} == {}
