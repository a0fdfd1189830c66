"""A sample of tests/differential.py, on NCCL."""

import os

import pytest

from tests.gpu import gpus
from tests.test_differential import assert_agree

pytestmark = [gpus.needs_a_gpu, pytest.mark.skipif(gpus.GPUS < 4, reason="needs four GPUs")]


@pytest.mark.survey
def test_correct_programs_end_as_on_plain_torch(tmp_path):
    assert_agree(
        tmp_path, 8, "nccl", gpus.VISIBLE | {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    )
