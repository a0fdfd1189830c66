"""Ranks that need one which is gone are told which and why. The others carry on."""

import faulthandler
import os
import pickle
import re
import signal
import time

import pytest
import torch
import torch.distributed as torch_dist
from torch import ones

import safecoll as dist
from tests import job
from tests.programs import torchrun
from tests.ranks import eventually, in_a_child, on_ranks, record_log


def fail():
    try:
        {}["label"]
    finally:
        dist.destroy_process_group()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


ENDS = {
    "destroys": (dist.destroy_process_group, "has left"),
    "raises": (fail, r"raised KeyError: 'label' at test_lost.py:\d+ in fail"),
    "is killed": (die, "has died|has ended or died"),
}
NEEDS = {
    "all_reduce": lambda peer: dist.all_reduce(ones(2)),
    "async": lambda peer: dist.all_reduce(ones(2, 2)[:, 0], async_op=True).wait(),
    "recv": lambda peer: dist.recv(ones(2), peer),
    "isend": lambda peer: dist.isend(ones(2), peer).wait(),
    "run_on_main": lambda peer: dist.run_on_main(int),
}


def assert_is_told(lost, need, words):
    with pytest.raises(dist.LostRankError, match=f"^rank {lost} ({words})") as caught:
        NEEDS[need](lost)
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, torch_dist.DistBackendError)
    assert (error.report["kind"], error.report["suspects"]) == ("lost_rank", [lost])
    return str(error)


@pytest.mark.parametrize(
    ("end", "need"),
    [*((end, "all_reduce") for end in ENDS), *(("is killed", n) for n in [*NEEDS][1:])],
)
@on_ranks(4)
def test_on_one_host(rank, join, end, need):
    with in_a_child(rank == 2) as is_running:
        if is_running:
            join()
            dist.barrier(name="last")
            if rank == 2:
                time.sleep(0.2)
                return ENDS[end][0]()
            text = assert_is_told(2, need, ENDS[end][1])
            assert re.search(r"Its last call: barrier 'last' .*test_lost.py:\d+ in test_on", text)
            assert_is_told(2, "all_reduce", ENDS[end][1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("end", "lost", "hosts"),
    [
        ("raises", 3, 2),
        ("is killed", 3, 2),
        ("is killed", 3, 4),
        ("raises", 0, 4),
        ("is killed", 0, 4),
    ],
)
@on_ranks(4)
def test_across_hosts_also_if_it_served_the_store(rank, join, tmp_path, end, lost, hosts):
    with in_a_child(rank == lost) as is_running:
        if is_running:
            join(hosts=hosts)
            dist.barrier()
            dist.barrier()
            if rank == lost:
                time.sleep(0.2)
                return ENDS[end][0]()
            assert_is_told(lost, "all_reduce", ENDS[end][1])
            time.sleep(1.5 * (rank == 0))  # It serves the store.


@pytest.mark.slow
@pytest.mark.parametrize("hosts", [2, 4])
@on_ranks(4)
def test_a_rank_that_gloo_aborts_is_not_blamed_for_what_it_was_sent(rank, join, hosts):
    with in_a_child(rank == 1) as is_running:
        if is_running:
            faulthandler.disable()
            join(hosts=hosts)
            dist.barrier()
            dist.barrier()
            part, parts = ones(8 if rank == 3 else 4), list(ones(4, 4)) if rank == 1 else None
            with pytest.raises(dist.MismatchError, match=r"gather float32\[8\]") as caught:
                dist.gather(part, parts, 1)
                dist.barrier()
            assert caught.value.report["suspects"] == [3]
            time.sleep(1.5 * (rank == 0))  # It serves the store.


@pytest.mark.parametrize("end", ENDS)
@on_ranks(3)
def test_ranks_that_do_not_need_it_carry_on(rank, join, end):
    with in_a_child(rank == 2) as is_running:
        if is_running:
            lines = record_log()
            join()
            pair = dist.new_group([0, 1])
            dist.barrier()
            if rank == 2:
                time.sleep(0.2)
                return ENDS[end][0]()
            never = dist.irecv(ones(1), 2, tag=7)  # As a listener for a message to stop.
            for _ in range(12):
                time.sleep(0.1 * rank)
                dist.all_reduce(total := ones(1), group=pair)
                assert total == 2
            assert not lines and never


@on_ranks(2)
def test_a_rank_that_only_switches_its_checks_off_is_not_lost(rank, join):
    lines = record_log()
    join()
    dist.barrier()
    if rank:
        dist.configure(checks="off")
        time.sleep(1.5)
    dist.all_reduce(total := ones(1))
    assert (total, lines) == (2, [])


@on_ranks(2)
def test_a_rank_whose_file_loses_its_lock_is_not_dead(rank, join, tmp_path):
    lines = record_log()
    join(shm_dir=tmp_path)
    dist.barrier()
    if rank:
        next(tmp_path.glob("safecoll-*/1.table")).open().close()
        time.sleep(1.5)
    dist.all_reduce(total := ones(1))
    assert (total, lines) == (2, [])


@on_ranks(2)
def test_a_caught_error_of_torchs_comes_with_the_report(rank, join):
    lines = record_log()
    join()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    if rank:
        return dist.destroy_process_group()
    with pytest.raises(RuntimeError, match="peer"):
        model(ones(2)).sum().backward()
    [line] = eventually(lambda: lines)
    assert re.search(r"(?s)^safecoll.LostRankError: rank 1 has left.*inside Tensor.backward", line)


def pass_it_down(rank, join):
    join()
    dist.barrier()
    if rank == 0:
        raise ValueError("no data")
    torch_dist.recv(ones(1), rank - 1) if rank == 2 else dist.recv(ones(1), rank - 1)


@pytest.mark.slow
def test_every_rank_of_a_pipeline_prints_the_first_cause_once():
    statuses, outputs = job.run(pass_it_down, ranks=4)
    assert statuses == [1] * 4
    for output in outputs[1:]:
        assert len(re.findall("rank 0 raised ValueError: no data at test_lost.py", output)) == 1


GOODBYE = """
    import atexit, multiprocessing, os, threading, time, torch

    def meet():
        time.sleep({seconds} * rank)
        dist.all_reduce(total := torch.ones(1))
        print(f"met {{total.item()}}", flush=True)

    def work():
        os.makedirs(shm := "{folder}/" + str(rank % {hosts}), exist_ok=True)
        dist.configure(shm_dir=shm)
        dist.init_process_group("gloo")
        dist.barrier()
        dist.barrier()
        if rank == 0:
            meet()
        elif "{how}" != "handler":
            threading.Thread(target=meet).start()

    rank = int(os.environ["RANK"])
    if rank and "{how}" == "handler":
        atexit.register(meet)  # Before safecoll is imported, so that it runs after all of ours.
    import safecoll as dist

    if "{how}" == "thread of a child":
        (child := multiprocessing.get_context("fork").Process(target=work)).start()
        child.join()
        raise SystemExit(child.exitcode)
    work()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "hosts"), [("handler", 1), ("handler", 2), ("thread of a child", 2)]
)
def test_a_rank_that_still_communicates_while_it_exits_is_not_lost(tmp_path, how, hosts):
    output = torchrun(GOODBYE.format(seconds=12, folder=tmp_path, how=how, hosts=hosts))
    assert output.count("met 2.0") == 2 and "safecoll" not in output


def fail_with(rank, join, text):
    join()
    dist.barrier()
    if rank == 1:
        raise RuntimeError(text)
    dist.barrier()


@pytest.mark.parametrize(
    "text", ["download failed: Connection reset by peer", "DataLoader timed out after 5 seconds"]
)
def test_a_ranks_own_error_may_mention_a_connection_or_a_timeout(text):
    _, outputs = job.run(fail_with, text)
    assert f"LostRankError: rank 1 raised RuntimeError: {text}" in outputs[0], outputs
