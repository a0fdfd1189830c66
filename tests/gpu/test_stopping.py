"""After a mismatch on NCCL, no rank reads the data of an aborted call, and every rank ends."""

import atexit
import contextlib
import ctypes
import io
import os
import re
import signal
import time

import pytest
import torch
import torch.distributed as torch_dist

import safecoll as dist
from safecoll._faults import stop
from tests import job
from tests.gpu import gpus
from tests.gpu.gpus import needs_a_gpu, needs_the_doubles, on_both_paths, on_gpus, ones, take
from tests.nccl.doubles import libnccl
from tests.ranks import eventually, in_a_child, record_log, tcp_store

pytestmark = needs_a_gpu


hold_still = ctypes.CDLL(None).usleep  # To the checks it looks like a wait for the device.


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
    if rank and action == "destroy":  # Torch itself would end a rank whose peer had gone.
        atexit.register(time.sleep, 5)
    dist.all_reduce(value)
    if action == "read":
        print("went on with", value.tolist())
    elif action == "work":
        time.sleep(stop.GRACE_SECONDS + 3)
        print("has saved what the host had")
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
    assert ("ending this process" in outputs[0]) == (action != "destroy")
    assert ("has saved" in outputs[0]) == (action == "work")
    assert "ending this process" not in outputs[1]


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


@pytest.mark.parametrize(
    "setting", ["ASYNC_ERROR_HANDLING=0", "ASYNC_ERROR_HANDLING=2", "RETHROW_CUDA_ERRORS=0"]
)
@on_gpus(2)
def test_a_process_that_must_not_be_killed_is_not_aborted_until_it_is_told(rank, join, setting):
    os.environ.update([f"TORCH_NCCL_{setting}".split("=")])
    stop.GRACE_SECONDS, lines = 1.2, record_log()
    join()
    take("torch")
    value = ones(2 + rank)
    time.sleep(0.3 * rank)
    with contextlib.suppress(dist.MismatchError):
        dist.all_reduce(value)
    if rank == 0:
        assert "ranks disagree" in eventually(lambda: lines)[0]
    for _ in range(2):
        hold_still(1_500_000)
    assert rank or not torch.cuda.current_stream().query()
    with pytest.raises(dist.MismatchError):
        dist.barrier()
    torch.cuda.synchronize()


def has_a_wrong_sum(rank, join):
    join(hosts=2)
    take("torch")
    value = ones(2)
    for step in range(8):  # Both ops are familiar by the last step, and the last call stays queued.
        dist.all_reduce(value, "max" if step in (1, 2) or (rank, step) == (1, 7) else "sum")
    time.sleep(30)
    print("went on")


def test_a_rank_that_may_read_what_a_mismatch_gave_is_ended():
    assert_all_end_with_the_report(has_a_wrong_sum)


@on_gpus(2)
def test_the_error_comes_in_the_next_call_of_any_group(rank, join):
    lines = record_log()
    join()
    take("torch")
    dist.barrier(side := dist.new_group())
    value = ones(2 + rank)
    time.sleep(0.3 * rank)
    with pytest.raises(dist.MismatchError):
        dist.all_reduce(value, group=side)
        eventually(lambda: lines)
        dist.barrier()
    dist.all_reduce(total := ones(1))
    assert total.item() == 2


# A lost peer


def saves_after_a_loss(rank, join, path):
    join()
    take(path)
    value = ones(2)
    if rank:
        raise KeyError("label")
    dist.all_reduce(value)
    hold_still(int(1e6 * (stop.GRACE_SECONDS + 4)))
    print("has saved", flush=True)
    dist.barrier()


@on_both_paths
def test_a_lost_peer_leaves_time_for_a_checkpoint(path):
    statuses, [output, _] = job.run(saves_after_a_loss, path, join=gpus.join, env=gpus.VISIBLE)
    assert statuses == [1, 1], output
    assert re.search(r"(?s)LostRankError: rank 1 raised KeyError.*has saved.*in barrier", output)


@needs_the_doubles
@pytest.mark.parametrize("way", ["torch", "direct", "plain torch", "no call"])
@on_gpus(2)
def test_a_peer_that_dies_with_the_call_queued_and_no_nccl_error(rank, join, way):
    with in_a_child(rank == 1) as is_running:
        if not is_running:
            return
        lines = record_log()
        join()
        libnccl.load().variable("misses_deaths", ctypes.c_int).value = True
        take("direct" if way == "direct" else "torch")
        value = ones(2)
        if way == "no call":  # Its last call has ended, and the survivor works on alone.
            dist.all_reduce(value)
            torch.cuda.synchronize()
        for _ in range(20 if bool(rank) != (way == "no call") else 0):
            gpus.keep_busy()
        if way != "no call":
            (torch_dist if way == "plain torch" else dist).all_reduce(value)
        if rank:
            os.kill(os.getpid(), signal.SIGKILL)
        if way == "no call":
            torch.cuda.synchronize()
            assert not lines
            return
        assert "rank 1 has died" in eventually(lambda: lines)[0]
        with pytest.raises(dist.LostRankError):
            dist.barrier()


def restarts(rank, join, folder):
    store = tcp_store(rank, folder)
    for attempt in range(2):
        join(store=torch_dist.PrefixStore(str(attempt), store))
        gpus.warm_up()
        value = ones(2)
        if attempt == 0:
            if rank == 0:
                dist.all_reduce(value)
                time.sleep(3)
            torch_dist.distributed_c10d._abort_process_group()
    time.sleep(stop.GRACE_SECONDS)
    dist.all_reduce(value)
    assert value.tolist() == [2, 2]


@pytest.mark.skipif(torch.__version__ < "2.6", reason="it cannot abort a group")
def test_a_program_that_aborts_its_groups_and_starts_again_lives_on(tmp_path):
    statuses, outputs = job.run(restarts, str(tmp_path), join=gpus.join, env=gpus.VISIBLE)
    assert statuses == [0, 0], outputs
