"""After a mismatch on NCCL, no rank reads the data of an aborted call, and every rank ends."""

import contextlib
import ctypes
import io
import os
import re
import time

import pytest
import torch

import safecoll as dist
from safecoll._checks.monitor import policy
from tests import job
from tests.gpu import gpus
from tests.gpu.gpus import needs_a_gpu, on_gpus, ones, take
from tests.ranks import eventually, record_log

pytestmark = needs_a_gpu


def assert_all_end_with_the_report(body, *arguments, **options):
    statuses, outputs = job.run(
        body, *arguments, join=gpus.join, env=gpus.VISIBLE, seconds=60, **options
    )
    assert statuses == [1] * len(statuses), outputs
    assert all("ranks disagree" in output and "went on" not in output for output in outputs)
    return outputs


def first_rank_does(rank, join, path, action):
    join()
    take(path)
    value = ones(2 + rank)
    time.sleep(0.5 * rank)
    dist.all_reduce(value)
    if action == "read":
        print("went on with", value.tolist())
    elif action == "work":
        time.sleep(30)
        print("went on")
    elif action == "destroy":
        time.sleep(3)
        dist.destroy_process_group()
        print("went on")
    else:
        time.sleep(3)


@pytest.mark.parametrize("action", ["read", "work", "destroy", "exit"])
def test_a_rank_that_came_first_and_makes_no_further_call(action):
    path = "direct" if action == "read" and torch.__version__ >= "2.8" else "torch"
    outputs = assert_all_end_with_the_report(first_rank_does, path, action)
    assert "ending this process" in outputs[0] and "ending this process" not in outputs[1]


def first_call_of_a_group(rank, join):
    join(is_bound=False)
    value = ones(2 + rank)
    time.sleep(0.5 * rank)
    dist.all_reduce(value)
    print("went on with", value.tolist())


def test_a_mismatch_while_nccl_is_still_connecting():
    assert_all_end_with_the_report(first_call_of_a_group)


def one_rank_holds_the_gil(rank, join):
    join()
    take("torch")
    value = ones(2 + (rank == 2))
    time.sleep(0.5 * rank)
    if rank == 0:
        dist.all_reduce(value)
        ctypes.PyDLL(None).alarm(15)  # As torch's watchdog or the launcher would end it.
        torch.save(value, io.BytesIO())
    dist.all_reduce(value)
    print("went on with", value.tolist())


def test_peers_finish_the_report_of_a_rank_that_holds_the_gil():
    statuses, outputs = job.run(
        one_rank_holds_the_gil, ranks=3, join=gpus.join, env=gpus.VISIBLE, seconds=60
    )
    assert statuses[0] not in (0, "hung") and statuses[1:] == [1, 1], outputs
    for output in outputs[1:]:
        assert re.search(
            r"rank 0 +all_reduce float32\[2\] SUM +test_stopping.py:\d+ in one", output
        )
        assert "went on" not in output


@pytest.mark.parametrize("mode", ["0", "2"])
@on_gpus(2)
def test_a_process_that_must_not_be_killed_is_not_aborted_until_it_is_told(rank, join, mode):
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = mode
    policy.GRACE_SECONDS, lines = 1.2, record_log()
    join()
    take("torch")
    value = ones(2 + rank)
    time.sleep(0.3 * rank)
    with contextlib.suppress(dist.MismatchError):
        dist.all_reduce(value)
    if rank == 0:
        assert "ranks disagree" in eventually(lambda: lines)[0]
    time.sleep(2)
    assert rank or not torch.cuda.current_stream().query()
    with pytest.raises(dist.MismatchError):
        dist.barrier()
    torch.cuda.synchronize()
