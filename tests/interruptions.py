"""Interrupts a call at each place in turn where Python could run a signal handler or a thread."""

import contextlib
import itertools
import math
import sys
import traceback

import torch
import torch.distributed as torch_dist

import safecoll as dist
from safecoll._checks import session
from tests.ranks import eventually, record_log

EVENTS = ("call", "c_return", "return")


class Subclass(torch.Tensor):
    pass


def ones(like, *shape):
    return like.new_ones(shape)


# Each is given two ones and the rank. It leaves twos on rank 0, or else sends twos to rank 1.
# The last cannot take a strided tensor.
CALLS = {
    "all_reduce": lambda t, rank: dist.all_reduce(t),
    "async": lambda t, rank: dist.all_reduce(t, async_op=True),
    "out": lambda t, rank: dist.all_reduce(ones(t, 2), out=t),
    "divided": lambda t, rank: dist.all_reduce(ones(t, 2) + 2 * rank, "avg", out=t),
    "gather": lambda t, rank: dist.gather(ones(t, 1) * 2, None if rank else list(t.split(1))),
    "reduce_scatter": lambda t, rank: dist.reduce_scatter(t, [ones(t, 2), ones(t, 2)]),
    "async reduce_scatter": lambda t, rank: dist.reduce_scatter(
        t, [ones(t, 2), ones(t, 2)], async_op=True
    ),
    "subclass": lambda t, rank: dist.all_reduce(t.as_subclass(Subclass)),
    "recv": lambda t, rank: dist.send(t * 2, 0) if rank else dist.recv(t, 1),
    "irecv": lambda t, rank: dist.send(t * 2, 0) if rank else dist.irecv(t, 1),
    "polled irecv": lambda t, rank: dist.send(t * 2, 0) if rank else dist.irecv(t, 1),
    "send": lambda t, rank: dist.recv(t, 0) if rank else dist.send(t.fill_(2), 1),
    "isend": lambda t, rank: dist.recv(t, 0) if rank else dist.isend(t.fill_(2), 1),
    "barrier": lambda t, rank: (t.fill_(2), dist.barrier())[1],
    "torch's": lambda t, rank: torch_dist.all_reduce(t),
}


def is_in_an_operator(frame):
    """A subclass's and the doubles' are Python, which a handler may cut short like any other."""
    callers = [each.f_code for each, _ in traceback.walk_stack(frame)]
    is_a_copy = any(code.co_name == "copy_back" for code in callers[1:])
    return is_a_copy or any("doubles" in code.co_filename for code in callers)


def raise_interrupt():
    raise KeyboardInterrupt


def run(call, first, interrupt=raise_interrupt):
    """Interrupt at the earliest place from `first` on. Returns it, or None if there is none."""
    places, reached = itertools.count(), None

    def profile(frame, event, _):
        nonlocal reached
        if reached is not None:  # It was reached in a finalizer, as Python was about to call this.
            return
        if event in EVENTS and (place := next(places)) >= first and not is_in_an_operator(frame):
            reached = place
            sys.setprofile(None)
            interrupt()

    with contextlib.suppress(KeyboardInterrupt):
        sys.setprofile(profile)
        call()
        sys.setprofile(None)
    return reached


def counted(call_log):
    return call_log.count + (sum(call_log.p2p_log.counts().values()) if call_log.p2p_log else 0)


def assert_each_is_finished_exactly_if_counted(rank, device):
    """Rank 0 makes a call again if it was not counted. A wrong count would hang, or mismatch."""
    call_log = session.observer_of(dist.group.WORLD, device).call_log
    lines, lost = record_log(), set()
    sys.unraisablehook = lambda failure: lost.add(failure.exc_type)

    def attempt(name, stride, first):
        """The place to try next, or 0."""
        tensor, before = torch.ones(2, stride, device=device)[:, 0], counted(call_log)
        handles = []

        def call():
            handles.append(CALLS[name](tensor, rank))
            if isinstance(handles[0], dist.Work):
                handles[0].is_completed() if name.startswith("polled") else handles[0].wait()

        place = run(call, math.inf if rank else first)
        if counted(call_log) == before:
            call()
        assert all(each.wait() for each in handles if isinstance(each, dist.Work))
        assert counted(call_log) == before + 1 and not lines, (name, stride, place)
        assert lost <= {KeyboardInterrupt}, (name, stride, place)
        if rank == 0 or name.endswith("send"):
            eventually(lambda: tensor.tolist() == [2, 2], about=(name, stride, place))
        dist.broadcast(
            following := torch.tensor(0 if place is None else place + 1, device=device), 0
        )
        return int(following)

    for name, stride in [*itertools.product(CALLS, (1, 2))][:-1]:
        firsts = [0]
        while following := attempt(name, stride, firsts[-1]):
            firsts.append(following)
        assert len(firsts) > 10
