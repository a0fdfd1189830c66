"""A long wait gets one warning that says for whom, and never an error."""

import logging
import os
import re
import signal
import threading
import time

import pytest
import torch
import torch.distributed as torch_dist
from torch import ones

import safecoll as dist
from safecoll._checks.monitor import session
from tests.ranks import eventually, on_ranks


def start(join, folder, **options):
    """Join, and return a function that reads the warnings of all ranks."""
    logging.getLogger("safecoll").addHandler(logging.FileHandler(folder / "log"))
    dist.configure(stall_after=0.6)
    join(**options)
    torch_dist.barrier()
    return lambda: re.sub(" +", " ", (folder / "log").read_text())


@pytest.mark.parametrize("hosts", [1, 3])
@on_ranks(3)
def test_a_slow_rank_is_named_once_with_its_line(rank, join, tmp_path, hosts):
    warnings = start(join, tmp_path, hosts=hosts)
    if rank == 1:
        eventually(warnings)
        time.sleep(2.5)
    (dist if rank else torch_dist).all_reduce(value := ones(4))
    assert value.tolist() == [3] * 4
    assert warnings().count("ranks have been waiting") == 1
    assert re.search(
        r"rank 2 all_reduce float32\[4\] SUM, #2 of the default group, for rank 1 ", warnings()
    )
    assert re.search(r"Not arrived:\n rank 1 is at \w+.py:\d+ in ", warnings())
    dist.barrier()
    dist.destroy_process_group()


@on_ranks(2)
def test_a_rank_that_waits_somewhere_unseen_is_found_by_its_count(rank, join, tmp_path):
    warnings = start(join, tmp_path)
    if rank:
        eventually(warnings)
    handle = dist.all_reduce(ones(1), async_op=True)
    eventually(handle.is_completed)  # As a host waits for its GPU.
    assert re.search(r"rank 0 all_reduce .* for rank 1", warnings())


@on_ranks(2)
def test_idle_and_busy_ranks_get_no_warning(rank, join, tmp_path):
    warnings = start(join, tmp_path)
    for _ in range(30):  # Always in the same receive, but never for long.
        time.sleep(0.05 * rank)
        (torch_dist.send if rank else torch_dist.recv)(ones(1), 1 - rank)
    dist.barrier()
    threading.Timer(2, (unrelated := torch.futures.Future()).set_result, [0]).start()
    torch._C.Future.wait(unrelated)
    dist.barrier()
    assert not warnings()


@on_ranks(2)
def test_ranks_that_wait_in_two_groups(rank, join, tmp_path):
    warnings = start(join, tmp_path)
    groups = [dist.new_group(), dist.new_group()]
    rescue = threading.Thread(target=lambda: (eventually(warnings), dist.barrier(groups[1 - rank])))
    rescue.start()
    dist.barrier(groups[rank])
    rescue.join()
    assert "rank 0 barrier, #1 of group 1, for rank 1" in warnings()
    assert "rank 1 barrier, #1 of group 2, for rank 0" in warnings()
    assert "wait for each other" in warnings()


TRANSFERS = {
    "recv from": lambda: dist.recv(ones(1), 1),
    "send to": lambda: torch_dist.send(ones(1), 1),
    "recv from ": lambda: torch_dist.irecv(ones(1), 1).wait(),
}


@pytest.mark.parametrize("words", TRANSFERS)
@on_ranks(2)
def test_a_blocked_transfer(rank, join, tmp_path, words):
    warnings = start(join, tmp_path)
    if rank:
        eventually(warnings)
        (dist.recv if "send" in words else dist.send)(ones(1), 0)
    else:
        TRANSFERS[words]()
    assert f"rank 0 {words.strip()} rank 1 test_stalls.py" in warnings()
    assert "rank 1 is at" in warnings()


@on_ranks(2)
def test_a_rank_that_refused_its_arguments(rank, join, tmp_path):
    warnings = start(join, tmp_path)
    if rank:
        with pytest.raises(ValueError):
            dist.all_reduce(ones(1).expand(2))
        eventually(warnings)
    dist.all_reduce(ones(2))
    assert "having refused its arguments: all_reduce: tensor is written to" in warnings()


@on_ranks(2)
def test_a_rank_that_does_not_run_safecoll(rank, join, tmp_path):
    warnings = start(join, tmp_path, init=(torch_dist if rank else dist).init_process_group)
    if rank:
        eventually(warnings)
    torch_dist.barrier()
    assert "rank 1 does not run safecoll's checks" in warnings()


@pytest.mark.parametrize(("end", "words"), [("killed", "has died"), ("exit", "has ended")])
@on_ranks(2)
def test_a_rank_that_is_gone(rank, join, tmp_path, end, words):
    if rank and (child := os.fork()):  # The test's own process must live to report.
        os.waitpid(child, 0)
        return
    warnings = start(join, tmp_path)
    if rank:
        if end == "exit":
            session.stop()
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier(async_op=True)  # Gloo would notice the closed connection; NCCL need not.
    assert f"rank 1 {words}" in eventually(warnings)
