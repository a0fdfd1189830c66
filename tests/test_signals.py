"""A signal handler that raises during a wait leaves the call sent, finished and counted."""

import gc
import os
import signal
import time

import pytest
import torch
import torch.distributed as torch_dist
from torch import ones, zeros

import safecoll as dist
from safecoll._core.buffers.gloo_p2p import _background
from tests import interruptions, programs
from tests.interruptions import Subclass
from tests.ranks import eventually, on_ranks, record_log

# Each leaves 2 in the first column of rank 0's matrix of ones. `side` is 1 on its peer.
CALLS = {
    "safe": lambda m, side: dist.all_reduce(m.t()[0]),
    "staged": lambda m, side: dist.all_reduce(m.t().contiguous().t()[:, 0], out=m[:, 0]),
    "divided": lambda m, side: dist.all_reduce(m[:, 0].fill_(1 + 2 * side), "avg"),
    "several steps": lambda m, side: dist.reduce_scatter(m[:, 0], [ones(2).half(), ones(2).half()]),
    "subclass": lambda m, side: dist.all_reduce(m.as_subclass(Subclass)[:, 0]),
    "async": lambda m, side: dist.all_reduce(m[:, 0], async_op=True).wait(),
    "recv": lambda m, side: dist.send(m[0] * 2, 0) if side else dist.recv(m[:, 0], 1),
    "subclass recv": lambda m, side: (
        dist.send(m[0] * 2, 0) if side else dist.recv(m.as_subclass(Subclass)[:, 0], 1)
    ),
    "irecv": lambda m, side: dist.send(m[0] * 2, 0) if side else dist.irecv(m[:, 0], 1).wait(),
    "barrier": lambda m, side: (m[:, 0].fill_(2), dist.barrier()),
    "torch's": lambda m, side: (m[:, 0].fill_(2), torch_dist.all_reduce(ones(3))),
}


def raising_soon(error, seconds=0.05):
    def handler(*_):
        raise error

    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, seconds)


@pytest.mark.parametrize("checks", ["on", "off"])
@pytest.mark.parametrize("kind", [TimeoutError, RuntimeError, KeyboardInterrupt])
@on_ranks(2)
def test_every_kind_of_call(rank, join, kind, checks):
    lines = record_log()
    dist.configure(checks=checks)
    join()
    pid = int(dist.functional.broadcast(os.getpid(), 0))
    for name, call in CALLS.items():
        call(ones(2, 2).half(), rank)  # The first is slow, and the signal must come in the wait.
        matrix = ones(2, 2).half()
        dist.barrier()
        if rank:
            time.sleep(0.2)
            os.kill(pid, signal.SIGALRM)
            call(matrix, 1)
            continue
        raising_soon(error := kind("mine"), seconds=0)
        with pytest.raises(kind) as caught:
            call(matrix, 0)
        assert caught.value is error, name
        assert matrix.tolist() == [[2, 1], [2, 1]], name
    assert not lines
    if checks == "on":
        with pytest.raises(dist.MismatchError):
            dist.all_reduce(ones(2), "max" if rank else "sum")


@on_ranks(2)
def test_a_handle_can_be_waited_on_again(rank, join):
    join()
    value = ones(2) * rank
    if rank:
        time.sleep(0.3)
        return dist.send(value, 0)
    handle = dist.irecv(value, 1)
    raising_soon(TimeoutError())
    with pytest.raises(TimeoutError):
        handle.wait()
    assert handle.wait() and value.tolist() == [1, 1]


@on_ranks(1)
def test_a_call_is_counted_exactly_if_it_was_sent_wherever_the_signal_falls(join):
    from safecoll._checks import session

    def handler(*_):
        if is_armed:
            raise KeyboardInterrupt

    join()
    tensor, backend = zeros(2), dist.group.WORLD._get_backend(torch.device("cpu"))
    dist.all_reduce(tensor)
    call_log, interrupted = session.observer_of(dist.group.WORLD, "cpu").call_log, 0
    unsent = backend._get_sequence_number_for_group() - call_log.count
    signal.signal(signal.SIGALRM, handler)
    for step in range(4000):
        try:
            is_armed = True
            signal.setitimer(signal.ITIMER_REAL, (1 + step % 80) * 1e-6)
            (dist if step % 2 else torch_dist).all_reduce(tensor)
            is_armed = False
        except KeyboardInterrupt:
            is_armed, interrupted = False, interrupted + 1
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert backend._get_sequence_number_for_group() - call_log.count == unsent
    assert interrupted > 100


@on_ranks(2)
def test_a_handler_may_make_calls_of_its_own(rank, join):
    join()
    own = [dist.new_group([0]), dist.new_group([1])][rank]
    handled = []
    signal.signal(signal.SIGALRM, lambda *_: handled.append(dist.all_reduce(ones(1), group=own)))
    signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
    for _ in range(3000):
        dist.all_reduce(ones(1), group=own)
    signal.setitimer(signal.ITIMER_REAL, 0)
    assert handled


@pytest.mark.slow
@on_ranks(2, timeout=120)
def test_a_call_is_finished_exactly_if_it_is_counted_at_every_place(rank, join):
    join()
    interruptions.assert_each_is_finished_exactly_if_counted(rank, "cpu")
    gc.collect()
    eventually(lambda: not _background._open)


class FailsOnce(torch_dist.Work):
    has_failed = False

    def wait(self, *_):
        if not self.has_failed:
            self.has_failed = True
            raise RuntimeError("the link is down")
        return True


class WrittenInPython(torch_dist.ProcessGroup):
    def allreduce(self, tensors, options):
        return FailsOnce()

    def getBackendName(self):
        return "python"


@on_ranks(2)
def test_the_error_of_a_group_written_in_python_is_no_signal(join):
    make = lambda store, rank, size, timeout: WrittenInPython(rank, size)  # noqa: E731
    torch_dist.Backend.register_backend("python", make, devices=["cpu"])
    join("python")
    tensor = ones(2)
    with pytest.raises(RuntimeError, match="the link is down"):
        dist.all_reduce(tensor, "avg")
    assert tensor.tolist() == [1, 1]


def forgets_its_arguments(number, frame):
    del number, frame
    raise TimeoutError


def takes_itself_out(*arguments):
    signal.signal(arguments[0], signal.SIG_IGN)
    raise TimeoutError


@pytest.mark.parametrize("start", ["safecoll", "torch.distributed"])
def test_no_call_imports_a_module_that_a_handlers_call_could_find_half_done(start):
    programs.python(
        f"""
        import datetime, sys, torch, safecoll
        {start}.init_process_group("gloo", store=safecoll.HashStore(), rank=0, world_size=1)
        before = set(sys.modules)
        safecoll.all_reduce(torch.ones(2, 2).t(), async_op=True).wait()
        safecoll.barrier(timeout=datetime.timedelta(seconds=9))
        assert not [name for name in sys.modules.keys() - before if name.startswith("safecoll")]
        """
    )


@pytest.mark.parametrize("handler", [forgets_its_arguments, takes_itself_out])
@on_ranks(2)
def test_a_handler_is_known_for_one_however_it_is_written(rank, join, handler):
    join()
    dist.barrier()
    matrix = ones(2, 2)
    if rank:
        time.sleep(0.5)
        return dist.all_reduce(matrix[:, 0])
    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    with pytest.raises(TimeoutError):
        dist.all_reduce(matrix[:, 0])
    assert matrix.tolist() == [[2, 1], [2, 1]]
