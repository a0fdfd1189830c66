"""`checks="debug"` watches async calls."""

import time

import pytest
import torch
from torch import ones

import safecoll as dist
from tests import oracle
from tests.ranks import on_ranks, record_log

TENSORS = {
    "whole": lambda: ones(4),
    "slice": lambda: ones(8)[2:6],
    "strided": lambda: ones(4, 2)[:, 0],
}
CALLS = {
    "all_reduce": lambda tensor, rank: dist.all_reduce(tensor, async_op=True),
    "all_gather": lambda tensor, rank: dist.all_gather([ones(4), ones(4)], tensor, async_op=True),
    "transfer": lambda tensor, rank: (dist.irecv if rank else dist.isend)(tensor, 1 - rank),
}


def start(join):
    dist.configure(checks="debug")
    join()
    return record_log()


@on_ranks(2)
def test_a_write_in_flight_is_an_error(rank, join):
    start(join)
    for make in TENSORS.values():
        for call in CALLS.values():
            for pause in (0, 0.05):
                handle = call(tensor := make(), rank)
                time.sleep(pause)
                tensor.add_(5)
                with pytest.raises(RuntimeError, match=r"test_debug.py:\d+ .* was written while"):
                    handle.wait()


@on_ranks(2)
def test_a_write_just_as_the_backend_finishes_is_an_error(rank, join):
    start(join)
    for attempt in range(2000):
        call = CALLS["all_gather" if attempt % 2 else "all_reduce"]
        handle = call(tensor := TENSORS["slice"](), rank)
        time.sleep(attempt % 31 * 1e-5)
        tensor.add_(5)
        with pytest.raises(RuntimeError, match="was written while"):
            handle.wait()


@on_ranks(2)
def test_results_reach_a_slice_whose_handle_is_not_waited_for(rank, join):
    start(join)

    def arrives(tensor, later_call):
        for _ in range(2000):
            later_call()
            votes = [None, None]
            torch.distributed.all_gather_object(votes, tensor.tolist() == [2] * 4)
            if all(votes):
                return True
        return False

    for later_call in (
        lambda: dist.all_reduce(ones(1)),
        lambda: dist.all_reduce(ones(1), async_op=True).wait(),
    ):
        handle = dist.all_reduce(tensor := TENSORS["slice"](), async_op=True)
        assert arrives(tensor, later_call) and handle.wait()
    dist.all_reduce(tensor := TENSORS["slice"](), async_op=True)
    assert arrives(tensor, lambda: None)


@on_ranks(2)
def test_a_handle_that_is_never_waited_for_gets_one_warning(rank, join):
    lines = start(join)
    for _ in range(3):
        dist.all_reduce(total := ones(2), async_op=True)
        dist.barrier()
        assert total.tolist() == [2, 2]
    assert len(lines) == 1 and "async all_reduce at test_debug.py" in lines[0]
    assert "never waited for" in lines[0]


@on_ranks(2)
def test_correct_programs(rank, join):
    lines, bucket, handles = start(join), torch.zeros(12), []
    for part in (*bucket[:8].split(4), *bucket[8:].view(2, 2).t()):
        part.fill_(rank + 1)
        handles.append(dist.all_reduce(part, async_op=True))
    assert all(handle.wait() for handle in handles) and bucket.tolist() == [3] * 12

    for make in TENSORS.values():
        handle = dist.all_reduce(tensor := make(), async_op=True)
        handle.get_future().then(lambda _, tensor=tensor: tensor.div_(2)).wait()
        assert handle.wait() and tensor.tolist() == [1] * 4
        handle = dist.all_reduce(tensor, async_op=True)
        dist.barrier()
        assert tensor.mul_(2).tolist() == [4] * 4 and handle.wait()
        assert handle.wait() and tensor.zero_() is tensor and handle.wait()

    whole = torch.zeros(4)
    dist.all_gather_into_tensor(whole, whole.chunk(2)[rank].fill_(rank), async_op=True).wait()
    assert whole.tolist() == [0, 0, 1, 1]
    with torch.inference_mode():
        dist.all_reduce(ones(2), async_op=True).wait()
    del handles, handle
    assert not lines


@on_ranks(3)
def test_random_calls_give_the_oracles_values(rank, size, join):
    lines = start(join)
    for call in oracle.CALLS:
        for seed in range(12):
            oracle.assert_case_matches(call, seed, rank, size)
    assert not [line for line in lines if "never waited" in line]
