import pytest

from tests import chaos


@pytest.mark.slow
@pytest.mark.survey
@pytest.mark.parametrize("seed", range(4))
def test_correct_programs_survive(seed):
    counts = chaos.run(seed, seconds=12)
    assert len(counts) == 5 and min(counts.values()) > 0
