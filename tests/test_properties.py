"""Every call on Gloo, with random values, layouts and groups."""

from tests import oracle
from tests.ranks import on_ranks


@oracle.each_of(oracle.CALLS)
@on_ranks(1, 2, 3, 4)
def test_matches_the_oracle(rank, size, call):
    oracle.assert_matches(call, rank, size)
