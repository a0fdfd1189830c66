"""Direct calls end at their group's timeout or at an NCCL error, and never otherwise."""

import contextlib
import ctypes
import math
import os
import re
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as torch_dist

import safecoll as dist
from safecoll._faults import stop
from safecoll._nccl import deadline, marks, standby
from safecoll._torch import direct, groups
from tests import job
from tests.gpu import gpus
from tests.gpu.gpus import (
    needs_a_gpu,
    needs_the_direct_path,
    needs_the_doubles,
    on_gpus,
    ones,
    take,
    went_through_torch,
)
from tests.nccl.doubles import libnccl
from tests.ranks import eventually, record_log

pytestmark = [needs_a_gpu, needs_the_direct_path]

TIMEOUT = 2


def set_timeout(seconds):
    groups.set_timeout(dist.group.WORLD, timedelta(seconds=seconds))


def start(join, path="auto", seconds=TIMEOUT):
    join()
    take(path)
    torch.cuda.synchronize()
    set_timeout(seconds)


def reduce_directly(tensor):
    assert not went_through_torch(dist.all_reduce, tensor), gpus.why_not_direct()


def tracks():
    return list(deadline.deadline_of(dist.group.WORLD).tracks.values())


def count_from(number):
    [track] = tracks()
    track.log.count = track.log.counter.value = track.latest = track.slot.issued = number


def hold_the_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)


# Jobs that must end


def wait_for_the_end_of(pid):
    with contextlib.suppress(ProcessLookupError):
        while True:
            os.kill(pid, 0)
            time.sleep(0.05)
    os._exit(0)


def rank_1_fails(rank, join, fault, then):
    join()
    dist.broadcast(pid := torch.tensor(os.getpid(), device="cuda"), 0)
    take("direct" if then == "checks off" else "auto")
    if then == "checks off":
        dist.configure(checks="off")
    side = torch.cuda.Stream()
    torch.cuda.synchronize()
    set_timeout(TIMEOUT if fault == "absent" else 600)
    if then == "wrap around":
        count_from(marks.MASK)
    if rank == 1 and fault == "absent":
        wait_for_the_end_of(pid.item())
    if rank == 1:
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)
    value = ones(2)
    print("called at", time.monotonic(), flush=True)
    if then == "barrier":
        dist.barrier()
        print("went on")
    with torch.cuda.stream(side if then == "side stream" else None):
        reduce_directly(value)
        if then.startswith("hold the GIL"):
            time.sleep(0.7 * TIMEOUT * then.endswith("later"))
            hold_the_gil(60)  # As torch.save of the tensor does, in some versions.
        print("went on with", value.tolist())


def output_of_a_stopped_rank(*arguments, least=0):
    statuses, [output, _] = job.run(
        rank_1_fails, *arguments, join=gpus.join, env=gpus.VISIBLE, seconds=120
    )
    assert statuses[0] not in (0, "hung") and "went on" not in output, output
    taken = time.monotonic() - float(re.search(r"called at (\S+)", output)[1])
    assert taken > least, output
    return output


@pytest.mark.parametrize("then", ["read", "side stream", "wrap around", "checks off"])
def test_an_absent_peer_ends_the_job_with_a_report(then):
    output = output_of_a_stopped_rank("absent", then)
    assert f"is unfinished after its timeout of {TIMEOUT} s" in output
    if then != "checks off":
        assert re.search(r"rank 0 +all_reduce float32\[2\] SUM +gpus.py:\d+", output)
        assert re.search(r"rank 1 +has not made the call", output)


def test_an_absent_peer_ends_a_barrier():
    output = output_of_a_stopped_rank("absent", "barrier")
    assert f"is unfinished after its timeout of {TIMEOUT} s" in output
    assert re.search(r"rank 0 +barrier +test_deadline.py:\d+", output)


@pytest.mark.parametrize("then", ["read", "barrier"])
def test_a_dead_peer_ends_the_job_long_before_the_timeout(then):
    """A barrier raises. A host that is blocked on its GPU is ended when torch would end it."""
    left = direct.seconds_left_after_an_error("nccl" if torch.__version__ < "2.15" else "nccl2")
    least = left if then == "read" else 0
    output = output_of_a_stopped_rank("dead", then, least=least)
    assert re.search(r"rank 1\b.*died", output)


@pytest.mark.parametrize("then", ["hold the GIL", "hold the GIL later"])
def test_a_stuck_rank_that_holds_the_gil_is_ended_from_outside(then):
    output = output_of_a_stopped_rank("absent", then, least=TIMEOUT)
    assert "a direct NCCL call on the default group is unfinished" in output


@pytest.mark.parametrize("mode", ["0", "2"])
@on_gpus(2)
def test_a_process_that_must_not_be_killed_gets_the_error_in_its_next_call(rank, join, mode):
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = mode
    stop.GRACE_SECONDS, lines = 1.2, record_log()
    start(join, "direct", seconds=1)
    if rank == 0:
        reduce_directly(value := ones(1))
        assert "unfinished after its timeout" in eventually(lambda: lines)[0]
        hold_the_gil(3)
        with pytest.raises(torch_dist.DistBackendError, match="unfinished after its timeout"):
            dist.all_reduce(value)
        torch.cuda.synchronize()


@on_gpus(2)
def test_the_timeout_that_a_group_was_made_with(rank, join):
    start(join, seconds=600)
    seconds = TIMEOUT if gpus.IS_DOUBLE else 20
    group, lines = dist.new_group(timeout=timedelta(seconds=seconds)), record_log()
    dist.all_reduce(ones(1), group=group)
    torch.cuda.synchronize()
    if rank == 0:
        dist.all_reduce(value := ones(1), group=group)
        eventually(lambda: lines, seconds + 5)
        with pytest.raises(torch_dist.DistBackendError, match=f"timeout of {seconds} s"):
            dist.all_reduce(value, group=group)
    dist.all_reduce(total := ones(1))
    assert total.item() == 2


# Jobs that must not


@contextlib.contextmanager
def healthy(join, **options):
    """Any wrong stop comes soon, and ends the process."""
    stop.GRACE_SECONDS, lines = 1.1, record_log()
    start(join, **options)
    yield
    dist.all_reduce(total := ones(1))
    assert total.item() == 2 and not lines


@on_gpus(2)
def test_late_peers_idling_and_holding_the_gil(rank, join):
    with healthy(join, seconds=3):
        for step in range(3):  # Together they are later than the timeout.
            time.sleep(1.5 * (step % 2 == rank))
            reduce_directly(value := ones(1))
            assert value.item() == 2
        hold_the_gil(2)
        reduce_directly(value)
        assert value.item() == 4
        time.sleep(1)
        hold_the_gil(5)  # With no call unfinished, there is no limit.


@pytest.mark.parametrize("block", ["the GIL is held", "the job is suspended"])
@on_gpus(2)
def test_python_may_be_blocked_for_any_time_just_after_a_call(rank, join, block):
    seconds = math.ceil(TIMEOUT + standby.MARGIN_SECONDS + 2)
    with healthy(join):
        pids = " ".join(map(str, dist.functional.all_gather_object(os.getpid())))
        value = ones(1)
        if rank:  # Rank 0's call is unfinished when it is blocked, and ends soon afterwards.
            time.sleep(0.5)
        if rank and block == "the job is suspended":
            os.system(f"kill -STOP {pids}; sleep {seconds}; kill -CONT {pids}")
        reduce_directly(value)
        if block == "the GIL is held":
            hold_the_gil(seconds)
        assert value.item() == 2


@on_gpus(2)
def test_a_timeout_that_was_extended_before_the_first_safecoll_call(rank, join):
    stop.GRACE_SECONDS, lines = 1.1, record_log()
    join()
    torch_dist.all_reduce(value := ones(1))
    torch.cuda.synchronize()
    set_timeout(1)
    torch_dist.distributed_c10d._add_ephemeral_timeout_for_all_pgs(timedelta(seconds=30))
    time.sleep(4 * rank)
    dist.all_reduce(value)
    assert (value.item(), lines) == (4, [])


@on_gpus(2)
def test_a_long_queue_that_keeps_moving(rank, join):
    with healthy(join):
        for value in [ones(1) for _ in range(8)]:
            time.sleep(0.6 * rank)
            reduce_directly(value)
        assert value.item() == 2


@on_gpus(2)
def test_several_streams_and_a_count_that_wraps_around(rank, join):
    with healthy(join):
        count_from(marks.MASK - 2)
        for stream in [torch.cuda.Stream(), None, torch.cuda.Stream()] * 4:
            with torch.cuda.stream(stream):
                reduce_directly(ones(1))
        time.sleep(TIMEOUT + 2)
        assert len(tracks()) == 3 and not any(track.oldest() for track in tracks())


@on_gpus(2)
def test_a_thread_that_has_never_used_cuda(rank, join):
    with healthy(join):
        value, results = ones(1), []
        work = lambda: results.append(went_through_torch(dist.all_reduce, value))  # noqa: E731
        (thread := threading.Thread(target=work)).start()
        thread.join()
        time.sleep(TIMEOUT + 2)
        assert (results, value.item()) == ([False], 2)


@on_gpus(2)
def test_a_forked_child_has_no_deadline(rank, join):
    with healthy(join):
        time.sleep(0.5 * rank)
        reduce_directly(ones(1))
        if not (child := os.fork()):
            hold_the_gil(TIMEOUT + 2)
            os._exit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


@on_gpus(2)
def test_a_capture_while_an_earlier_call_is_watched(rank, join):
    with healthy(join, path="direct"):
        value, graph = ones(1), torch.cuda.CUDAGraph()
        reduce_directly(value)
        with torch.cuda.graph(graph):
            reduce_directly(value)
            time.sleep(0.5)
        time.sleep(TIMEOUT + 2)  # A captured call is not an unfinished one.
        graph.replay()
        assert value.item() == 4


@pytest.mark.parametrize("change", ["raised", "lowered", "extended"])
@on_gpus(2)
def test_a_call_keeps_the_longest_timeout_that_it_was_promised(rank, join, change):
    backend = lambda: groups.backend_of(dist.group.WORLD, "cuda")  # noqa: E731
    with healthy(join, seconds=30 if change == "lowered" else 1):
        if change == "extended":
            torch_dist.distributed_c10d._add_ephemeral_timeout_for_all_pgs(timedelta(seconds=30))
        time.sleep(4 * rank)
        reduce_directly(value := ones(1))
        if change != "extended":
            set_timeout(1 if change == "lowered" else 30)
        assert value.item() == 2
        own = deadline.deadline_of(dist.group.WORLD)
        if change != "extended" or hasattr(backend(), "_add_ephemeral_timeout"):
            eventually(lambda: own.timeout == (30 if change == "raised" else 1))
        set_timeout(30)


# Communicators that end


@needs_the_doubles
@pytest.mark.parametrize("ending", ["abort", "destroy", "torch's destroy", "torch's abort"])
@on_gpus(1)
def test_no_call_or_poll_enters_a_communicator_that_is_ending(join, ending):
    def keep_calling():
        with contextlib.suppress(RuntimeError, ValueError):
            while True:
                calls.append(dist.all_reduce(value, group=group))

    def refuse(*_):
        raise RuntimeError("what torch does with such a call is its own affair")

    start(join, "direct", seconds=30)
    group, value, calls = dist.new_group(), ones(1), []
    dist.all_reduce(value, group=group)
    gpus.transport(group)._through_torch.launch = refuse
    (thread := threading.Thread(target=keep_calling, daemon=True)).start()
    eventually(lambda: len(calls) > 100)
    entered = libnccl.load().variable("uses_after_free")
    own = deadline.deadline_of(group)
    {
        "abort": groups.aborter(group, "cuda"),
        "destroy": lambda: dist.destroy_process_group(group),
        "torch's destroy": lambda: torch_dist.destroy_process_group(group),
        "torch's abort": lambda: torch_dist.distributed_c10d._abort_process_group(group),
    }[ending]()
    thread.join(10)
    time.sleep(2 * deadline.TICK_SECONDS)
    assert own.is_closed and not thread.is_alive() and entered.value == 0
