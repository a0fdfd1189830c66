"""A long job's memory stays bounded, whatever it sends."""

import os
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as torch_dist

import safecoll as dist
from tests.ranks import eventually, on_ranks


def megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


@on_ranks(2)
def test_dropped_sends_are_freed_behind_a_slow_one(rank, join):
    join()
    if rank:
        for tag in [0, 1, 2] * 20:
            dist.recv(torch.empty(2), 0, tag=tag)
        dist.barrier()
        return dist.recv(torch.empty(1), 0, tag=9)
    dist.isend(torch.ones(1), 1, tag=9)
    sent = []
    for tag in [0, 1, 2] * 20:
        dist.isend(tensor := torch.ones(2), 1, tag=tag)
        sent.append(weakref.ref(tensor))
    del tensor
    eventually(lambda: not any(each() is not None for each in sent))
    dist.barrier()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("hosts", [1, 2])
@on_ranks(2, timeout=200)
def test_any_number_of_shapes_adds_at_most_15_megabytes(rank, join, hosts):
    def call(number):
        shape = number % 200 + 1, number // 200 + 1, 0
        module = torch_dist if number % 5 == 0 else dist
        for _ in range(1 + (number % 3 == 0)):
            module.all_reduce(torch.ones(shape))

    join(hosts=hosts)
    for number in range(10):
        call(number)
    before = megabytes()
    for number in range(30_000):
        call(number)
    assert megabytes() - before < 15
    dist.barrier()
    dist.destroy_process_group()
