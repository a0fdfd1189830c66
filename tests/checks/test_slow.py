"""A rank that slows the job is named with its line, and jobs that only look like that are not."""

import contextlib
import gc
import io
import json
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as torch_dist
from torch.distributed import _functional_collectives as functional_collectives
from torch.nn.parallel import DistributedDataParallel

import safecoll
from benchmarks.slow_ranks import SlowSimulation
from safecoll._checks.status import RankStatus
from safecoll._cli import status
from safecoll._core.settings import settings
from safecoll._diagnostics.slow_ranks import sampler
from safecoll._diagnostics.slow_ranks.occupation import CollectorClock
from tests.ranks import eventually, on_ranks, record_log
from tests.slow_jobs import WINDOW, assert_blames, decode, percent_in, start, steps_for, steps_until

pytestmark = pytest.mark.slow

WORK = 0.04
# As long again makes half of a step.
DELAY = 0.04


def work(seconds=WORK):
    time.sleep(seconds)


class SlowBackward(torch.nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        y.register_hook(lambda _: work(WORK / 4))
        return y


def ddp_step():
    model = DistributedDataParallel(torch.nn.Linear(4, 2))
    return lambda: model(torch.ones(1, 4)).sum().backward()


def overlapping_ddp_step():
    """All of its work is in the backward pass, between four buckets."""
    layers = torch.nn.Sequential(*(SlowBackward(8, 8) for _ in range(4)))
    model = DistributedDataParallel(layers, bucket_cap_mb=1e-5)
    return lambda: model(torch.ones(1, 8)).sum().backward()


def async_step():
    handle = torch_dist.all_reduce(torch.ones(1), async_op=True)
    handle.wait()


def functional_step():
    return functional_collectives.all_reduce(torch.ones(1), "sum", torch_dist.group.WORLD) + 1


STEPS = {
    "ddp": ddp_step,
    "safecoll": lambda: lambda: safecoll.all_reduce(torch.ones(1)),
    "barrier": lambda: safecoll.barrier,
    "async": lambda: async_step,
    "functional": lambda: functional_step,
}


# Faults


@pytest.mark.parametrize(
    ("kind", "hosts"), [("ddp", 3), ("barrier", 3), *((kind, 1) for kind in STEPS)]
)
@on_ranks(3)
def test_a_slow_rank_is_named_with_its_line(rank, join, kind, hosts):
    reports = start(join, hosts=hosts)
    step = STEPS[kind]()
    for _ in steps_until(lambda: reports):
        work()
        decode(DELAY * (rank == 1))
        step()
    assert_blames(reports, [1], 50)
    last, late = re.search(
        r"last at (\d+)% of the calls.*, (\d+) ms late", reports[0]["text"]
    ).groups()
    assert int(last) > 75 and 28 < int(late) < 52
    [entry] = [each for each in reports[0]["ranks"] if each["rank"] == 1]
    assert rank != 1 or f"Rank 1 is pid {os.getpid()} on {entry['host']}." in reports[0]["text"]


@on_ranks(2)
def test_single_calls_are_timed_on_demand_if_samples_are_rare(rank, join):
    sampler.SHORT_WINDOW = 0
    sampler._SAMPLES_IN_A_SLICE = 30
    reports = start(join, hosts=2)
    step = ddp_step()
    for _ in steps_until(lambda: reports):
        work()
        decode(DELAY * rank)
        step()
    assert_blames(reports, [1], 50)
    assert "arrives last at" in reports[0]["text"]


@on_ranks(2)
def test_buckets_that_overlap_count_once(rank, join):
    reports = start(join)
    step = overlapping_ddp_step()
    for _ in steps_until(lambda: reports):
        decode(0.02 * rank)
        step()
    assert_blames(reports, [1], 31)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="FSDP2 needs a GPU before torch 2.6")
@on_ranks(2, timeout=120)
def test_under_fsdp(rank, join):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    reports = start(join)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    for module in (model[1], model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    for _ in steps_until(lambda: reports):
        work(2 * WORK)
        decode(2 * DELAY * (rank == 0))
        model(torch.ones(1, 4)).sum().backward()
    assert_blames(reports, [0], 47)


@on_ranks(4)
def test_the_partner_of_a_slow_rank_is_not_blamed(rank, join):
    reports = start(join, hosts=2)
    rows = [safecoll.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    columns = [safecoll.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    for _ in steps_until(lambda: reports):
        decode(DELAY * (rank == 3))
        safecoll.all_reduce(torch.ones(1), group=rows[rank // 2])
        work()
        safecoll.all_reduce(torch.ones(1), group=columns[rank % 2])
    assert_blames(reports, [3], 50)


@on_ranks(4)
def test_a_stage_is_compared_with_its_replicas(rank, join):
    reports = start(join)
    replicas = [safecoll.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    for _ in steps_until(lambda: reports):
        if rank % 2:
            safecoll.recv(torch.ones(1), rank - 1)
            work()
            safecoll.send(torch.ones(1), rank - 1)
        else:
            decode(DELAY * (rank == 2))
            safecoll.send(torch.ones(1), rank + 1)
            safecoll.recv(torch.ones(1), rank + 1)
        safecoll.all_reduce(torch.ones(1), group=replicas[rank % 2])
    assert_blames(reports, [2], 45)


class Samples(torch.utils.data.Dataset):
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        decode(self.seconds)
        return index


@on_ranks(2)
def test_a_slow_data_loader(rank, join):
    reports = start(join)
    batches = iter(torch.utils.data.DataLoader(Samples((WORK + DELAY) * rank), num_workers=1))
    for _ in steps_until(lambda: reports):
        next(batches)
        work()
        safecoll.all_reduce(torch.ones(1))
    assert_blames(reports, [1], 50, "waiting for a DataLoader at test_slow.py:")


@on_ranks(2)
def test_the_garbage_collector(rank, join):
    reports = start(join)
    kept = [[] for _ in range(600_000 * rank)]
    spent = 0.0
    began = time.monotonic()
    for _ in steps_until(lambda: reports):
        work(WORK / 2)
        spent -= time.monotonic()
        gc.collect()
        spent += time.monotonic()
        safecoll.all_reduce(torch.ones(1))
    share = torch.tensor(spent / (time.monotonic() - began) if kept else 0.0)
    torch_dist.all_reduce(share)
    assert_blames(reports, [1], 100 * share.item(), "in the garbage collector")


@on_ranks(4)
def test_a_whole_host(rank, join):
    reports = start(join, hosts=2)
    for _ in steps_until(lambda: reports):
        work()
        decode(DELAY * (rank >= 2))
        safecoll.all_reduce(torch.ones(1))
    assert_blames(reports, [2, 3], 50)
    assert re.match(r"the whole host \S+, with ranks 2-3, has slowed", reports[0]["text"])


@on_ranks(2)
def test_a_job_that_trains_on_a_thread(rank, join):
    def train():
        for _ in steps_until(lambda: reports):
            work()
            decode(DELAY * rank)
            safecoll.all_reduce(torch.ones(1))

    reports = start(join)
    thread = threading.Thread(target=train)
    thread.start()
    thread.join()
    assert_blames(reports, [1], 50)


@on_ranks(3)
def test_uneven_work_blames_nobody_and_ends(rank, size, join):
    reports = start(join)
    late = random.Random(0)
    for _ in steps_until(lambda: reports):
        work(WORK / 2)
        decode(0.06 * (late.randrange(size) == rank))
        safecoll.all_reduce(torch.ones(1))
    assert [(each["kind"], each["suspects"]) for each in reports] == [("slow_rank", [])]
    assert reports[0]["text"].startswith("uneven work") and 34 <= percent_in(reports[0]) <= 66
    for _ in steps_until(lambda: reports[-1]["kind"] == "slow_rank_ended"):
        work()
        safecoll.all_reduce(torch.ones(1))
    assert reports[-1]["text"] == "the slowdown has ended: the work is even again"


@on_ranks(2)
def test_collections_at_different_steps_are_named_as_uneven_work(rank, join):
    reports = start(join)
    kept = [[] for _ in range(600_000)]
    for step in steps_until(lambda: reports):
        work(WORK / 2)
        if step % 2 == rank:
            gc.collect()
        safecoll.all_reduce(torch.ones(1))
    assert kept and not reports[0]["suspects"]
    assert "of its time in the garbage collector.\nTry: gc.disable()" in reports[0]["text"]


@on_ranks(2)
def test_it_says_when_it_has_ended(rank, join):
    reports = start(join)
    safecoll.configure(fail_after=20)  # It is no error under that either.
    for _ in steps_until(lambda: reports):
        work()
        decode(DELAY * rank)
        safecoll.all_reduce(torch.ones(1))
    for _ in steps_until(lambda: reports[-1]["kind"] == "slow_rank_ended"):
        work()
        safecoll.all_reduce(torch.ones(1))
    assert reports[-1]["text"] == "the slowdown has ended: rank 1 keeps up again"
    assert not reports[-1]["is_fatal"] and not reports[-1]["suspects"]


@on_ranks(2, timeout=120)
def test_status_shows_who_waits_long_before_a_warning(rank, join, tmp_path):
    shm_dir = tmp_path / str(rank)
    shm_dir.mkdir()
    safecoll.configure(slow_after=300)
    join(hosts=2, shm_dir=shm_dir)
    command = [sys.executable, "-m", "safecoll", "status", "--json", "--shm-dir", shm_dir]
    asking = []
    for step in steps_until(lambda: asking and asking[0].poll() is not None, seconds=90):
        work()
        decode(DELAY * rank)
        safecoll.all_reduce(torch.ones(1))
        if step == 100:
            asking.append(subprocess.Popen(command, stdout=subprocess.PIPE))
    [job] = json.loads(asking[0].communicate()[0])["jobs"]
    shares = {each["rank"]: each["waiting_share"] for each in job["ranks"]}
    assert 0.25 < shares[0] < 0.75 and shares[1] < 0.2


def test_status_gives_a_rank_that_waits_less_a_row_of_its_own():
    shares = [0.28, 0.3, 0.02, 0.31]
    seen = {rank: RankStatus("running", waiting_share=share) for rank, share in enumerate(shares)}
    job = {"job": "a", "world_size": 4, "ranks": status.ranks_of(seen)}
    heading, *rows = status.text_of(job).splitlines()[1:]
    column = heading.index("waiting")
    shown = {row.split()[0]: row[column:].split()[0] for row in rows}
    assert shown == {"0-1,3": "28-31%", "2": "2%"}


@on_ranks(1, timeout=120)
def test_a_large_job_is_warned_at_growing_intervals(join):
    lines = record_log()
    simulation = SlowSimulation(80, slow={77: 0.3})
    minutes = []
    while simulation.now < 85 * 60:
        simulation.tick()
        minutes += [simulation.now / 60] * (len(lines) - len(minutes))
    assert all("rank 77 has slowed the job by 30% over the last 5 min" in line for line in lines)
    gaps = [after - before for before, after in zip([0, *minutes], minutes, strict=False)]
    assert len(gaps) == 4 and 5 < gaps[0] < 10
    assert all(0 <= gap - due < 4 for gap, due in zip(gaps[1:], (10, 20, 40), strict=True))


@on_ranks(1, timeout=120)
def test_a_slow_rank_finds_itself_among_more_than_a_panel_holds(join):
    lines = record_log()
    simulation = SlowSimulation(512, slow={300: 0.3})
    while not lines:
        simulation.tick()
        assert simulation.now < 2 * 300
    assert "rank 300 has slowed" in lines[0] and simulation.most_statements <= 64


@on_ranks(1, timeout=120)
def test_a_slow_network_is_looked_into_ever_less_and_hides_no_slow_rank(join):
    lines = record_log()
    simulation = SlowSimulation(96, slow={}, transfer=0.3)
    while simulation.now < 3600:
        simulation.tick()
    assert not lines and 1 <= simulation.close_looks <= 8
    simulation.slow = {90: 0.2}
    while simulation.now < 3600 + 2 * 300:
        simulation.tick()
    assert len(lines) == 1 and "rank 90 has slowed the job by 20%" in lines[0]


# Correct programs


def warming_up(rank, step):
    if step < 15:
        decode(2 * DELAY * rank)


def one_checkpoint(rank, step):
    if step == 30 and rank == 0:
        decode(2 * WINDOW)


def one_uneven_evaluation(rank, step):
    for _ in range(20 if step == 40 else 0):
        decode(0.06 * rank)
        safecoll.all_reduce(torch.ones(2))


def on_main(rank, step):
    safecoll.run_on_main(decode, DELAY)


def main_first(rank, step):
    with safecoll.main_first():
        decode(DELAY)


def a_pipeline(rank, step):
    if rank == 0:
        safecoll.send(torch.ones(1), 1)
    else:
        safecoll.recv(torch.ones(1), 0)
        decode(DELAY)


def a_producer(rank, step):
    decode(DELAY * (rank == 0))
    safecoll.broadcast(torch.ones(4), 0)


def an_overlapped_call(rank, step):
    decode(DELAY * rank)
    handle = safecoll.all_reduce(torch.ones(2), async_op=True)
    decode(DELAY * (1.25 - rank))
    handle.wait()


def compiling(rank, step):
    def backend(graph, inputs):
        decode(2 * DELAY)
        return graph

    if rank:
        torch.compiler.reset()
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))


def compiling_in_turns(rank, step):
    compiling(step % 2 == rank, step)


def a_slow_network(rank, step):
    safecoll.all_reduce(torch.empty(2**22, dtype=torch.int32))


def a_small_lead(rank, step):
    decode(WORK / 20 * rank)


@pytest.mark.parametrize(
    "habit",
    [
        warming_up,
        one_checkpoint,
        one_uneven_evaluation,
        on_main,
        main_first,
        a_pipeline,
        a_producer,
        an_overlapped_call,
        compiling,
        compiling_in_turns,
        a_slow_network,
        a_small_lead,
    ],
)
@on_ranks(2, timeout=120)
def test_no_warning(rank, join, habit):
    if habit in (compiling, compiling_in_turns):
        compiling(1, 0)
    lines = record_log()
    reports = start(join)
    for step in steps_for(4 if habit is one_checkpoint else 2.5):
        work()
        habit(rank, step)
        safecoll.all_reduce(torch.ones(1))
    assert not reports and not lines


@on_ranks(2)
def test_a_small_lead_is_not_multiplied_by_ddps_buckets(rank, join):
    reports = start(join)
    step = overlapping_ddp_step()
    for _ in steps_for(2.5):
        decode(0.002 * rank)
        step()
    assert not reports


_SUSPENDER = """
import os, signal, sys, time
for _ in range(6):
    for number, seconds in ((signal.SIGSTOP, 0.5), (signal.SIGCONT, 0.4)):
        for pid in sys.argv[1:]:
            os.kill(int(pid), number)
        time.sleep(seconds)
"""


@on_ranks(2)
def test_a_job_that_is_suspended(rank, size, join):
    reports = start(join)
    pids = [None] * size
    torch_dist.all_gather_object(pids, str(os.getpid()))
    with contextlib.ExitStack() as stack:
        if rank == 0:
            stack.enter_context(subprocess.Popen([sys.executable, "-c", _SUSPENDER, *pids]))
        for _ in steps_for(3.5):
            work()
            safecoll.all_reduce(torch.ones(1))
    assert not reports


# Its cost


def is_sampling():
    return "safecoll-sampler" in [thread.name for thread in threading.enumerate()]


@on_ranks(2)
def test_off_leaves_no_thread_and_no_callback(join):
    callbacks = gc.callbacks.copy()
    random_state = random.getstate()
    safecoll.configure(slow_after=" OFF ")
    join()
    safecoll.barrier()
    time.sleep(0.5)
    assert not is_sampling() and gc.callbacks == callbacks
    for ending in (lambda: safecoll.configure(slow_after="off"), safecoll.destroy_process_group):
        safecoll.configure(slow_after=1)
        eventually(lambda: is_sampling() and gc.callbacks != callbacks)
        safecoll.barrier()
        ending()
        eventually(lambda: not is_sampling() and gc.callbacks == callbacks)
    assert random.getstate() == random_state


@pytest.mark.parametrize("value", [0, -1, "soon", True, float("nan")])
def test_a_bad_setting_is_refused(value):
    with pytest.raises(ValueError, match=r"slow_after is .*; use a number of seconds above 0"):
        safecoll.configure(slow_after=value)
    assert not settings.finds_slow_ranks


@on_ranks(1)
def test_a_signal_during_a_collection_is_not_lost(join):
    kept = [[] for _ in range(2_000_000)]
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    gc.callbacks.clear()
    clock = CollectorClock()
    began = time.monotonic()
    with contextlib.redirect_stderr(io.StringIO()) as ignored, pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.002)
        gc.collect()
        time.sleep(1)
    assert kept and not ignored.getvalue()
    assert 0.002 < clock.seconds <= time.monotonic() - began
