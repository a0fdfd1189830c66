"""A long wait gets a warning that says for whom, and no error."""

import io
import logging
import logging.config
import os
import queue
import re
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as torch_dist
from torch import ones

import safecoll as dist
from tests.ranks import eventually, on_ranks


def start(join, folder, **options):
    """Join, and return a function that reads the warnings of all ranks."""
    logging.getLogger("safecoll").addHandler(logging.FileHandler(folder / "log"))
    join(**options)
    torch_dist.barrier()
    dist.configure(stall_after=0.6)  # On a busy machine, ranks may start further apart.
    return lambda: re.sub(" +", " ", (folder / "log").read_text())


@pytest.mark.parametrize("hosts", [1, 3])
@on_ranks(3)
def test_a_slow_rank_is_named_with_its_line(rank, join, tmp_path, hosts):
    warnings = start(join, tmp_path, hosts=hosts)
    if rank == 1:
        eventually(warnings)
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


P2P = {
    "recv from": lambda: dist.recv(ones(1), 1),
    "send to": lambda: torch_dist.send(ones(1), 1),
    "recv from ": lambda: torch_dist.irecv(ones(1), 1).wait(),
}


@pytest.mark.parametrize("words", P2P)
@on_ranks(2)
def test_a_blocked_transfer(rank, join, tmp_path, words):
    warnings = start(join, tmp_path)
    if rank:
        eventually(warnings)
        (dist.recv if "send" in words else dist.send)(ones(1), 0)
    else:
        P2P[words]()
    assert (
        f"rank 0 {words.strip()} rank 1 float32[1] on the default group test_stalls.py"
        in warnings()
    )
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


@on_ranks(2)
def test_it_is_repeated_less_and_less_often_and_its_end_is_told(rank, join, tmp_path):
    warnings = start(join, tmp_path)
    time.sleep(5.5 * rank)
    dist.barrier()
    eventually(lambda: "the stall has ended, after" in warnings())
    assert warnings().count("ranks have been waiting") == 3
    assert warnings().count("has ended") == 1


@on_ranks(3)
def test_the_transfer_that_is_waited_for_is_named(rank, join, tmp_path):
    warnings = start(join, tmp_path)
    if rank:
        eventually(warnings)
        dist.send(ones(rank), 0)
    else:
        for handle in [dist.irecv(ones(peer), peer) for peer in (1, 2)]:
            handle.wait()
    assert "recv from rank 1 float32[1]" in warnings() and "rank 2" not in warnings()


@on_ranks(2)
def test_a_background_thread_is_shown_at_its_own_line(rank, join, tmp_path):
    def evaluate():
        dist.barrier(name="après l'époque %s {0} " + "x" * 60)

    warnings = start(join, tmp_path)
    if rank:
        eventually(warnings)
    (thread := threading.Thread(target=evaluate)).start()
    thread.join()
    assert re.search(r"""barrier "après l'époque %s \{0\} x{60}", .* in evaluate\n""", warnings())


@on_ranks(2)
def test_a_rank_that_waits_for_the_main_rank(rank, join, tmp_path):
    warnings = start(join, tmp_path)
    dist.run_on_main(eventually, warnings)
    assert "rank 1 run_on_main, for rank 0 test_stalls.py" in warnings()


@on_ranks(2)
def test_a_rank_that_is_frozen_in_the_call(rank, join, tmp_path):
    warnings = start(join, tmp_path)
    pid = int(dist.functional.broadcast(torch.tensor(os.getpid()), 1))
    if rank:
        threading.Timer(0.3, os.kill, [pid, signal.SIGSTOP]).start()
    else:
        time.sleep(0.6)
        threading.Thread(
            target=lambda: (eventually(warnings), os.kill(pid, signal.SIGCONT))
        ).start()
    dist.all_reduce(ones(1))
    assert re.search(r"rank 1 does not answer \(stopped.*last seen at test_stalls.py", warnings())


@on_ranks(2)
def test_a_rank_whose_loader_is_slow_in_lockstep_is_the_late_one(rank, join, tmp_path):
    warnings, batches = start(join, tmp_path), queue.Queue()
    threading.Timer(1.5 * rank, batches.put, [None]).start()
    assert not list(dist.in_lockstep(iter(batches.get, None)))
    assert "Not arrived:\n rank 1 is at test_stalls.py" in warnings()


SILENCERS = {
    "dictConfig": lambda: logging.config.dictConfig({"version": 1}),
    "disable": lambda: logging.disable(),
    "root level": lambda: logging.basicConfig(level=logging.CRITICAL, force=True),
    "null handler": lambda: logging.basicConfig(handlers=[logging.NullHandler()], force=True),
    "a handler": lambda: logging.basicConfig(force=True),
    "on purpose": lambda: logging.getLogger("safecoll").setLevel(logging.ERROR),
}


@pytest.mark.parametrize("set_up", SILENCERS)
@on_ranks(2)
def test_a_trainers_logging_neither_swallows_nor_doubles_it(rank, join, set_up):
    sys.stderr, reports = io.StringIO(), []
    logging.getLogger().handlers.clear()
    SILENCERS[set_up]()
    join()
    dist.barrier()
    dist.configure(stall_after=0.5, on_report=reports.append)
    if rank:
        eventually(lambda: reports)
    dist.barrier()
    dist.destroy_process_group()  # Rank 1 may have had the report before rank 0 logged it.
    assert sys.stderr.getvalue().count("have been waiting") == (
        rank == 0 and set_up != "on purpose"
    )
