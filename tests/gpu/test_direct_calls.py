"""What reaches libnccl on the direct path, as its test double records it."""

import contextlib
import logging
import os
import signal
import threading
from ctypes import c_int
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as torch_dist
from torch.utils._python_dispatch import TorchDispatchMode

import safecoll as dist
from safecoll._checks import session
from safecoll._torch import direct as torch_direct
from safecoll._torch import groups, nccl
from tests.gpu.gpus import (
    needs_a_gpu,
    needs_the_direct_path,
    needs_the_doubles,
    on_gpus,
    ones,
    take,
    transport,
    went_through_torch,
    why_not_direct,
)
from tests.nccl import wheel
from tests.nccl.doubles import libnccl
from tests.nccl.doubles.libnccl import Call
from tests.nccl.wheel import DTYPE_NAMES, OP_NAMES
from tests.ranks import record_log

pytestmark = [needs_a_gpu, needs_the_doubles, needs_the_direct_path]


def number(name):
    return wheel.numbers()[f"nccl{name}"]


def at(tensor):
    return tensor.data_ptr()


@contextlib.contextmanager
def recording():
    """Calls in the block go direct, and no further than the double's records."""
    take("direct")
    torch.cuda.synchronize()
    backend = groups.backend_of(torch_dist.group.WORLD, "cuda")
    before = backend._get_sequence_number_for_group()
    with libnccl.load().muted() as double:
        yield double
    assert backend._get_sequence_number_for_group() == before


def allocations(call):
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    call()
    return torch.cuda.memory_stats()["allocation.all.allocated"] - before


def gathers_flat():
    return nccl.list_form(groups.backend_name(torch_dist.group.WORLD, "cuda")) == "flat"


@on_gpus(3)
def test_safe_tensors_go_by_pointer(rank):
    x, y, whole, parts = ones(2, 3), ones(2, 3), ones(6, 3), [ones(2, 3) for _ in range(3)]
    f32, top, uneven = number("Float32"), number("Max"), [ones(1), ones(6), ones(2)]

    def assert_sends(expected, function, *args, **kwargs):
        assert not allocations(lambda: function(*args, **kwargs))
        assert double.calls() == expected

    with recording() as double:
        assert_sends([Call("AllReduce", at(x), at(x), 6, f32, top)], dist.all_reduce, x, "max")
        expected = [Call("AllReduce", at(x), at(y), 6, f32, top)]
        assert_sends(expected, dist.all_reduce, x, "max", out=y)
        expected = [Call("Reduce", at(x), at(x) if rank == 1 else None, 6, f32, top, 1)]
        assert_sends(expected, dist.reduce, x, 1, "max")
        assert_sends([Call("Broadcast", at(x), at(x), 6, f32, peer=1)], dist.broadcast, x, 1)
        for part in (x, whole.chunk(3)[rank]):  # NCCL's in-place forms too.
            expected = [Call("AllGather", at(part), at(whole), 6, f32)]
            assert_sends(expected, dist.all_gather_into_tensor, whole, part)
            expected = [Call("ReduceScatter", at(whole), at(part), 6, f32, top)]
            assert_sends(expected, dist.reduce_scatter_tensor, part, whole, "max")
        if rank == 1:
            expected = [Call("Recv", None, at(parts[peer]), 6, f32, peer=peer) for peer in (0, 2)]
            assert_sends(expected, dist.gather, x, parts, 1)
        else:
            assert_sends([Call("Send", at(x), None, 6, f32, peer=1)], dist.gather, x, dst=1)

        for outputs in [uneven] if gathers_flat() else [uneven, parts]:
            own = torch.empty_like(outputs[rank])
            expected = [
                Call("Broadcast", at(own if root == rank else t), at(t), t.numel(), f32, peer=root)
                for root, t in enumerate(outputs)
            ]
            assert_sends(expected, dist.all_gather, outputs, own)
        if gathers_flat():
            expected = [Call("AllGather", at(x), at(whole), 6, f32)]
            assert_sends(expected, dist.all_gather, list(whole.chunk(3)), x)
            assert allocations(lambda: dist.all_gather(parts, x)) == 1
            [call] = double.calls()
            assert call._replace(receive=None) == Call("AllGather", at(x), None, 6, f32)


@on_gpus(3)
def test_dtypes_and_ops():
    with recording() as double:
        for dtype, dtype_name in DTYPE_NAMES.items():
            sent_for = {op: op for op in ("SUM", "PRODUCT", "MIN", "MAX")}
            if dtype is torch.bool:
                sent_for |= {"SUM": "MAX", "BOR": "MAX", "BAND": "MIN"}
            elif dtype.is_floating_point or dtype is torch.int64:
                sent_for["AVG"] = "AVG"
            x, numbers = ones(5, dtype=dtype), wheel.numbers()
            for op, sent in sent_for.items():
                dist.all_reduce(x, getattr(dist.ReduceOp, op))
                expected = at(x), at(x), 5, numbers[dtype_name], numbers[OP_NAMES[sent]]
                assert double.calls() == [Call("AllReduce", *expected)]


@on_gpus(1)
def test_a_count_above_32_bits_arrives_whole(join):
    join()
    with recording() as double:
        dist.broadcast(torch.empty(2**32 + 5, dtype=torch.uint8, device="cuda"), 0)
        assert [call.count for call in double.calls()] == [2**32 + 5]


@on_gpus(3)
def test_dtypes_that_nccl_lacks():
    short, z = ones(5, dtype=torch.int16), ones(5, dtype=torch.complex64)
    with recording() as double:
        dist.broadcast(short, 0)
        dist.all_reduce(z, out=(w := torch.empty_like(z)))
        dist.all_reduce(short)
        as_bytes, as_pairs, widened = double.calls()
    assert as_bytes == Call("Broadcast", at(short), at(short), 10, number("Uint8"), peer=0)
    assert as_pairs == Call("AllReduce", at(z), at(w), 10, number("Float32"), number("Sum"))
    assert (widened.count, widened.dtype) == (5, number("Int32"))


@on_gpus(3)
def test_unsafe_tensors_are_staged_and_make_the_same_call(rank):
    calls = [
        lambda t: dist.all_reduce(t(2), "mean"),
        lambda t: dist.all_reduce(t(2), out=t(2)),
        lambda t: dist.reduce(t(2), 2),
        lambda t: dist.broadcast(t(2), 2),
        lambda t: dist.all_gather_into_tensor(t(6), t(2)),
        lambda t: dist.reduce_scatter_tensor(t(2), t(6), "min"),
        lambda t: dist.all_gather([t(2), t(2), t(2)], t(2)),
        lambda t: dist.gather(t(2), [t(2), t(2), t(2)] if rank == 1 else None, 1),
    ]
    made = []

    def column(length):
        made.append(ones(length, 2)[:, 0])
        return made[-1]

    with recording() as double:
        for call in calls:
            call(ones)
            safe = [(c.function, *c[3:]) for c in double.calls()]
            call(column)
            staged = double.calls()
            assert [(c.function, *c[3:]) for c in staged] == safe != []
            assert not {pointer for c in staged for pointer in c[1:3]} & set(map(at, made))


@on_gpus(3)
def test_out_never_clones_an_input_that_is_safe():
    x, column = torch.nn.Parameter(ones(2)), ones(2, 2)[:, 0]
    with recording() as double:
        assert allocations(lambda: dist.all_reduce(x, out=column)) == 1
        with torch.inference_mode():
            y = ones(2)
            assert not allocations(lambda: dist.all_reduce(x, out=y))
        assert not allocations(lambda: dist.all_reduce(column, out=y))
        assert [call.send for call in double.calls()] == [at(x), at(x), at(y)]


@on_gpus(3)
def test_functional_all_reduce_makes_no_clone_in_either_direction():
    take("direct")
    x, gradient = ones(3).requires_grad_(), ones(3)
    libnccl.load().records()
    total = dist.functional.all_reduce(x)
    [grad] = torch.autograd.grad(total, x, gradient)
    pairs = [(at(x), at(total)), (at(gradient), at(grad))]
    assert [(call.send, call.receive) for call in libnccl.load().calls()] == pairs
    assert (x.tolist(), total.tolist(), grad.tolist()) == ([1] * 3, [3] * 3, [3] * 3)


# Results

SENDS = {
    "ncclAllReduce": lambda: dist.all_reduce(ones(1)),
    "ncclReduce": lambda: dist.reduce(ones(2, 2)[:, 0], 0),
    "ncclBroadcast": lambda: dist.broadcast(ones(1), 0),
    "ncclAllGather": lambda: dist.all_gather_into_tensor(ones(3), ones(1)),
    "ncclReduceScatter": lambda: dist.reduce_scatter_tensor(ones(1), ones(3)),
}


@pytest.mark.parametrize("function", SENDS)
@on_gpus(3)
def test_every_error_is_raised_with_nccls_text_and_never_retried(function):
    with recording() as double:
        for name in ("UnhandledCudaError", "SystemError", "InternalError", "RemoteError"):
            for waits in ([], ["ncclInProgress"] * 2):
                double.script(*waits, f"nccl{name}")
                with pytest.raises(torch_dist.DistBackendError) as caught:
                    SENDS[function]()
                assert str(caught.value) == (
                    f"NCCL error {number(name)} in {function}: a scripted error\n"
                    "Last error: the double's last error"
                )
                assert len(double.calls()) == 1


@on_gpus(3)
def test_nothing_is_copied_back_after_an_error():
    matrix = ones(2, 2) * 0
    with recording() as double:
        double.script("ncclSystemError")
        with pytest.raises(RuntimeError):
            dist.all_reduce(ones(2, 2)[:, 0], out=matrix[:, 0])
    assert not matrix.any()


@pytest.mark.parametrize(
    ("successes", "function"),
    [(0, "ncclGroupStart"), (1, "ncclRecv"), (2, "ncclRecv"), (3, "ncclGroupEnd")],
)
@on_gpus(3)
def test_an_error_in_a_group_is_raised_and_the_group_closed(rank, successes, function):
    outputs = [ones(1) * 0 for _ in range(3)]
    with recording() as double:
        if rank == 1:  # It was not sent, so it is not counted.
            double.script(*["ncclSuccess"] * successes, "ncclInternalError")
            with pytest.raises(RuntimeError, match=f"error 3 in {function}"):
                dist.gather(ones(1), outputs, 1)
        assert double.variable("depth", c_int).value == 0 and not outputs[1]


@on_gpus(3)
def test_a_call_in_progress_is_polled_until_it_is_queued(rank):
    with recording() as double:
        left = double.variable("script_length", c_int)
        double.script(*["ncclInProgress"] * 20, "ncclSuccess", "ncclSystemError")
        dist.all_reduce(ones(1))
        assert left.value == 1
        # In a group, only its end may be polled.
        double.script("ncclSuccess", *["ncclInProgress"] * 4, "ncclSuccess", "ncclSystemError")
        dist.gather(ones(1), None if rank else [ones(1), ones(1), ones(1)])
        assert left.value == 1 and len(double.calls()) == (2 if rank else 3)


@on_gpus(1)
def test_polling_ends_at_the_groups_timeout(join):
    join(timeout=timedelta(seconds=1))
    with recording() as double:
        double.script(then="ncclInProgress")
        with pytest.raises(RuntimeError, match=r"ncclAllReduce is still in progress .* of 1 s"):
            dist.all_reduce(ones(1))


@on_gpus(1)
def test_a_signal_during_polling_leaves_the_call_counted_and_copied_back(join):
    def alarm(*_):
        raise TimeoutError

    join()
    take("direct")
    signal.signal(signal.SIGALRM, alarm)
    source, matrix = ones(2), ones(2, 2) * 0
    libnccl.load().script(then="ncclInProgress")
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    with pytest.raises(TimeoutError):
        dist.all_reduce(source, out=matrix[:, 0])
    assert matrix.tolist() == [[1, 0], [1, 0]]


@pytest.mark.parametrize("name", ["all_reduce", "barrier", "gather", "uneven all_gather"])
@on_gpus(3)
def test_a_call_is_sent_whole_or_not_at_all_wherever_a_signal_falls(rank, join, name):
    def handler(*_):
        if is_armed:
            raise KeyboardInterrupt

    join()
    x, outputs, uneven = ones(1), [ones(1), ones(1), ones(1)], [ones(1), ones(2), ones(3)]
    call, parts = {
        "all_reduce": (lambda: dist.all_reduce(x), 1),
        "barrier": (dist.barrier, 1),
        "gather": (lambda: dist.gather(outputs[0], outputs), 2),
        "uneven all_gather": (lambda: dist.all_gather(uneven, uneven[0]), 3),
    }[name]
    call_log, interrupted = session.observer_of(dist.group.WORLD, "cuda").call_log, 0
    signal.signal(signal.SIGALRM, handler)
    with recording() as double:
        for step in () if rank else range(3000):
            before = call_log.count
            try:
                is_armed = True
                signal.setitimer(signal.ITIMER_REAL, (1 + step % 150) * 1e-6)
                call()
                is_armed = False
            except KeyboardInterrupt:
                is_armed, interrupted = False, interrupted + 1
            signal.setitimer(signal.ITIMER_REAL, 0)
            assert double.variable("depth", c_int).value == 0
            assert len(double.records()) == parts * (call_log.count - before)
            torch.cuda.synchronize()
            assert not any(track.oldest() for track in transport()._deadline.tracks.values())
    assert rank or interrupted > 50


@on_gpus(1)
def test_polling_ends_on_an_abort_and_the_communicator_is_not_used_again(join):
    join()
    take("direct")
    (double := libnccl.load()).script(then="ncclInProgress")
    (timer := threading.Timer(0.05, groups.aborter(dist.group.WORLD, "cuda"))).start()
    with pytest.raises(torch_dist.DistBackendError, match="abort"):
        dist.all_reduce(ones(1))
    timer.join()
    double.script()
    aborted = {record.comm for record in double.records()}
    with contextlib.suppress(RuntimeError):  # One of torch's backends connects anew.
        dist.all_reduce(ones(1))
    assert not aborted & {record.comm for record in double.records()}


# What goes through torch


@on_gpus(1)
def test_a_declined_call_with_out_still_reduces_its_input(join):
    join()
    take("direct")
    for out in (ones(2), ones(2, 2)[:, 0]):
        group = dist.new_group()
        dist.all_reduce(ones(2) * 3, group=group, out=out)
        assert out.tolist() == [3, 3] and "no communicator in use yet" in why_not_direct(group)
    assert not went_through_torch(dist.all_reduce, ones(1))
    dist.configure(nccl="torch")
    assert went_through_torch(dist.all_reduce, ones(1))


@on_gpus(3)
def test_calls_that_need_torch():
    class Subclass(torch.Tensor):
        pass

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            return function(*args, **(kwargs or {}))

    def under(mode):
        with mode:
            dist.all_reduce(x)

    take("direct")
    x, premultiplied = ones(2), torch_dist._make_nccl_premul_sum(2.0)
    for call in (
        lambda: dist.all_reduce(x, async_op=True).wait(),
        lambda: dist.all_reduce(ones(2, 2)[:, 0], async_op=True).wait(),
        lambda: dist.all_reduce(x, premultiplied),
        lambda: dist.all_reduce(x.as_subclass(Subclass)),
        lambda: dist.all_reduce(x, out=ones(2).as_subclass(Subclass)),
        lambda: under(Mode()),
        lambda: under(torch.device("cuda")),
    ):
        assert went_through_torch(call)


OBSTACLES = {
    "torch before 2.8": lambda: mock.patch.object(torch_direct, "SHOWS_COMMUNICATOR", False),
    "ncclx backend": lambda: mock.patch.object(groups, "backend_name", lambda *_: "ncclx"),
    "TORCH_NCCL_BLOCKING_WAIT is set": lambda: mock.patch.dict(
        os.environ, TORCH_NCCL_BLOCKING_WAIT="1"
    ),
    "TORCH_NCCL_NAN_CHECK is set": lambda: mock.patch.dict(os.environ, TORCH_NCCL_NAN_CHECK="True"),
    "ENABLE_INTRA_NODE_COMM is set": lambda: mock.patch.dict(
        os.environ, ENABLE_INTRA_NODE_COMM="1"
    ),
    "not one of torch's own": lambda: mock.patch.object(groups, "needs_torch_functions", bool),
}


@pytest.mark.parametrize("reason", OBSTACLES)
@on_gpus(1)
def test_groups_that_need_torch_say_why_once(join, reason):
    logging.getLogger("safecoll").setLevel(logging.INFO)
    lines = record_log(logging.INFO)
    join()
    with OBSTACLES[reason]():
        for _ in range(3):
            dist.configure(nccl="direct")
            assert went_through_torch(dist.all_reduce, ones(1))
    [message] = lines
    assert "go through torch, because" in message and reason in message
