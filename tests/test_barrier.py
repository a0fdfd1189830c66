"""The barrier on Gloo. Its NCCL side is in tests/gpu."""

import time

import pytest

import safecoll as dist
from tests.ranks import on_ranks


@pytest.mark.parametrize("async_op", [False, True])
@on_ranks(3)
def test_barrier_holds_every_rank(rank, async_op, tmp_path):
    if rank == 1:
        time.sleep(0.2)
        (tmp_path / "ready").touch()
    if handle := dist.barrier(async_op=async_op):
        handle.wait()
    assert (tmp_path / "ready").exists()
