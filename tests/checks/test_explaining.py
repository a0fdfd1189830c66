"""Causes that the records prove, and the line that matters."""

import concurrent.futures
import contextlib
import functools
import json
import os
import re
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
from torch import nn, ones

import safecoll as dist
from safecoll._checks import session
from safecoll._checks.status import Count, RankStatus
from safecoll._cli import status as command
from tests import job, ranks
from tests.checks.test_acting import status
from tests.checks.test_causes import report_of, skips_a_backward
from tests.checks.torch_parts import fully_shard
from tests.ranks import eventually, on_ranks, record_log
from tests.replicas.test_assertions import NEEDS_CPU_FSDP


def listening(join, **options):
    reports = []
    dist.configure(on_report=reports.append)
    join(**options)
    return reports


class Branches(nn.ModuleDict):
    def __init__(self, *names):
        super().__init__({name: nn.Linear(4, 4) for name in names})

    def forward(self, x, *names):
        for name in names:
            x = self[name](x)
        return x.sum()


def sharded(*names):
    model, mesh = Branches(*names), dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for part in model.values():
        fully_shard(part, mesh=mesh)
    return fully_shard(model, mesh=mesh)


@on_ranks(2, 3)
def test_an_unused_parameter_is_named(rank, join):
    def program(odd):
        model = nn.parallel.DistributedDataParallel(Branches("frozen", "trunk", "head"))
        for step in range(4):
            model(ones(4), *["frozen", "trunk", "head"][: 3 - (odd and step == 2)]).backward()
            dist.all_reduce(ones(1))

    join()
    report = report_of(program, rank == 1)
    assert report["suspects"] == [1] and report["cause"].endswith("to head.weight, head.bias.")
    assert "find_unused_parameters=True" in report["text"]


@NEEDS_CPU_FSDP
@pytest.mark.parametrize("hosts", [1, 2])
@on_ranks(2)
def test_fsdp_modules_of_one_size(rank, join, hosts):
    join(hosts=hosts)
    model = sharded("vision", "speech")
    report = report_of(lambda odd: model(ones(4), "speech" if odd else "vision"), rank)
    assert re.search(r"rank 0 .* of vision .*\n  rank 1 .* of speech", report["text"])


@NEEDS_CPU_FSDP
@on_ranks(2)
def test_one_fsdp_module_may_have_another_name_on_each_rank(rank, join):
    reports, names = listening(join), ["shared", f"part{rank}"]
    model = sharded(*names)
    for _ in range(2):
        model(ones(4), *names, "shared").backward()
    dist.barrier()
    assert not reports


@on_ranks(2)
def test_two_threads_on_one_group(rank, join):
    def save():
        with contextlib.suppress(RuntimeError):
            dist.barrier()

    def program(odd):
        dist.all_reduce(ones(1))
        if odd:
            (thread := threading.Thread(target=save)).start()
            thread.join()
        dist.all_reduce(ones(1))

    join()
    assert report_of(program, rank)["cause"].startswith("two threads share this group")


@pytest.mark.parametrize("everywhere", [False, True])
@on_ranks(3)
def test_a_program_that_runs_on_one_other_thread_gets_its_true_cause(rank, join, everywhere):
    join()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        run = functools.partial(report_of, skips_a_backward, rank == 1)
        report = pool.submit(run).result() if everywhere or rank == 1 else run()
    assert "two threads" not in (report["cause"] or "") and report["suspects"] == [1]
    assert not everywhere or report["cause"] == "rank 1 skipped a backward pass."


TRAINER = """
import functools, torch, safecoll as dist

def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)
    return wrapper

def send(tensor):
    logged(dist.all_reduce)(tensor)

def fit(steps):
    for _ in range(steps):
        send(torch.ones(8))
    send(torch.ones(1))
"""


@on_ranks(3)
def test_inside_a_trainer_there_is_no_cause_but_the_place_where_stacks_part(rank, join):
    exec(compile(TRAINER, "/site-packages/coach/loops.py", "exec"), package := {})
    join()
    report = report_of(lambda odd: package["fit"](3 - odd), rank == 1)
    assert report["cause"] is None and report["suspects"] == [1]
    assert "via coach (loops.py:11 in send)" in report["text"]
    parting = " ".join(report["text"].partition("Their stacks part at:")[2].split())
    assert parting.startswith("rank 1 coach (loops.py:16 in fit) ranks 0,2 coach (loops.py:15 in")


def reduce_the_loss():
    dist.all_reduce(ones(1))


def reduce_the_count():
    dist.all_reduce(ones(1))


@pytest.mark.parametrize("hosts", [1, 3])
@on_ranks(3)
def test_alike_calls_in_the_other_order_get_one_warning(rank, join, hosts):
    reports = listening(join, hosts=hosts)
    for step in range(6):
        for call in [reduce_the_loss, reduce_the_count][:: -1 if rank == 1 and step > 2 else 1]:
            call()
    eventually(lambda: reports)
    time.sleep(2.5)
    [report] = reports
    assert (report["kind"], report["suspects"], report["is_fatal"]) == ("swap", [1], False)
    assert re.search(
        r"rank 1 +\S+ in reduce_the_count, then \S+ in reduce_the_loss", report["text"]
    )


@on_ranks(2)
def test_ranks_that_take_turns_or_have_lines_of_their_own_get_none(rank, join):
    reports = listening(join)
    for owner in (0, 1, 0, 1):
        if rank == owner:
            dist.all_reduce(ones(1))
        else:
            dist.all_reduce(torch.zeros(1))
    for _ in range(4):
        (reduce_the_loss if rank else reduce_the_count)()
    time.sleep(2.5)
    assert not reports


def one_is_late(rank, join, uses_ddp):
    join(timeout=timedelta(seconds=4))
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
    dist.barrier()
    time.sleep([0, 2, 9][rank])
    model(ones(1)).sum().backward() if uses_ddp else dist.all_reduce(ones(1))


@pytest.mark.slow
@pytest.mark.parametrize("uses_ddp", [False, True])
def test_torchs_timeout_is_blamed_on_the_late_rank(uses_ddp):
    statuses, outputs = job.run(one_is_late, uses_ddp, ranks=3, seconds=60)
    assert all(statuses) and "Timed out" in outputs[0]
    assert all("rank 2 did not come to a call" in outputs[rank] for rank in (0, 2)), outputs
    assert not re.search(r"LostRankError: rank [01]", "".join(outputs)), outputs


@pytest.mark.parametrize(("timeout", "suspect"), [(4, 1), (600, 0)])
@on_ranks(2)
def test_a_rank_that_dies_as_its_timeout_passes_is_not_the_suspect(rank, join, timeout, suspect):
    """As torch's watchdog kills one on NCCL."""
    dist.configure(stall_after=1)
    with ranks.in_a_child(rank == 0) as is_the_rank:
        if not is_the_rank:
            return
        join()
        dist.barrier()
        call_log = session.observer_of(dist.group.WORLD, "cpu").call_log
        call_log.traits = call_log.traits._replace(timeout=timeout)
        if rank == 0:
            threading.Timer(5, os.kill, [os.getpid(), signal.SIGKILL]).start()
        else:
            eventually(lambda: session.current.watchdog.monitor.departures.known)
        with pytest.raises(dist.LostRankError) as caught:
            dist.all_reduce(ones(1))
        assert caught.value.report["suspects"] == [suspect]


class Files(torch.utils.data.Dataset):
    def __init__(self, until):
        self.until = until

    def __len__(self):
        return 3

    def __getitem__(self, index):
        while index == 2 and not self.until():
            time.sleep(0.05)
        return ones(1)


@on_ranks(2)
def test_a_rank_that_waits_for_a_loader(rank, join, tmp_path):
    def has_a_report():
        return rank == 0 or any("a DataLoader" in p.read_text() for p in tmp_path.glob("*.json"))

    dist.configure(stall_after=2, report_dir=tmp_path)
    reports = listening(join)
    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    for batch in torch.utils.data.DataLoader(Files(has_a_report), **options):
        dist.all_reduce(batch)
    words = r"rank 1 +waits for a DataLoader at test_explaining.py:\d+"
    assert re.search(words, eventually(lambda: reports)[-1]["text"])


@on_ranks(2)
def test_a_frozen_rank_on_another_host_has_its_pid_and_is_not_called_correct(rank, join):
    dist.configure(stall_after=1)
    reports = listening(join, hosts=2)
    pid = dist.functional.all_gather_object(os.getpid())[1]
    if rank:
        os.kill(pid, signal.SIGSTOP)
    handle = dist.all_reduce(ones(1), async_op=True)
    if not rank:
        try:
            text = eventually(lambda: reports)[0]["text"]
        finally:
            os.kill(pid, signal.SIGCONT)
        assert f"Rank 1 is pid {pid} on" in text and "on purpose" not in text
    handle.wait()


def rank_0_dies_with_the_store(rank, join, folder):
    dist.configure(report_dir=folder)
    join(hosts=3)
    for _ in range(5):
        time.sleep(0.5)
        dist.all_reduce(ones(1))
    if rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(ones(1))


@pytest.mark.slow
def test_the_survivors_of_rank_0_save_one_report_with_its_pid(tmp_path):
    _, outputs = job.run(rank_0_dies_with_the_store, str(tmp_path), ranks=3)
    assert all("LostRankError" in output for output in outputs[1:])
    [saved] = [json.loads(path.read_text()) for path in tmp_path.iterdir()]
    assert saved["suspects"] == [0] and saved["ranks"][0]["pid"]


@on_ranks(2)
def test_a_long_exception_is_cut_with_an_ellipsis(rank, join):
    def program(odd):
        try:
            if odd:
                raise ValueError("x" * 500)
            dist.all_reduce(ones(1))
        finally:
            dist.barrier()

    join()
    assert re.search(r"x\.\.\. at test_explaining", report_of(program, rank)["cause"])


@pytest.mark.slow
@on_ranks(3)
def test_status_shows_the_ranks_of_other_hosts(rank, join, tmp_path):
    (own := tmp_path / f"host{rank}").mkdir()
    join(hosts=3, shm_dir=own)
    dist.barrier()
    if rank == 0:
        [found] = json.loads(status(own, "--json"))["jobs"]
        (tmp_path / "seen").touch()
        rows = [(each["rank"], each["state"], each["behind"]) for each in found["ranks"]]
        assert rows == [(0, "running", 1), (2, "running", 1), (1, "waiting", 0)]
        assert all(each["host"] and each["seconds"] > 0 and each["line"] for each in found["ranks"])
    elif rank == 2:
        eventually((tmp_path / "seen").exists, 50)
    dist.barrier()


def test_status_folds_a_thousand_ranks_and_puts_the_laggard_first():
    def seen(rank):
        counts = {1: Count(7 - (rank == 500), [(0, 999)])}
        state = "running" if rank == 500 else "waiting"
        return RankStatus(state, f"node{rank // 8}", rank + 1, 3.0, 7, counts, line="train.py:9")

    ranks = command.ranks_of({rank: seen(rank) for rank in range(1000)})
    _, _, *rows = command.text_of({"job": "j", "world_size": 1000, "ranks": ranks}).splitlines()
    assert [row.split()[:4] for row in rows] == [
        ["500", "node62", "501", "running"],
        ["0-499,501-999", "125", "hosts", "-"],
    ]


def spin(seconds):
    for _ in range(int(seconds / 0.3)):
        time.sleep(0.15)
        time.sleep(0.15)


@pytest.mark.parametrize("case", ["still", "one moves", "never steady"])
@on_ranks(2)
def test_a_job_that_has_gone_quiet(rank, join, case):
    lines, reports = record_log(), listening(join)
    for _ in range(1 if case == "never steady" else 8):
        dist.barrier()
        time.sleep(0.25)
    dist.configure(stall_after=0.3)
    (spin if case == "one moves" and rank else time.sleep)(7)
    assert [report["kind"] for report in reports] == ["idle"] * (case == "still")
    assert all(
        re.search(r"no call for \d s.*\n  ranks 0-1 +is at test_expl", each) for each in lines
    )
