"""What reaches libnccl on the direct path, as its C test double records it."""

import logging
import threading
from ctypes import c_int
from datetime import timedelta

import pytest
import torch
import torch.distributed as torch_dist
from safecoll._backends.route import route_of
from torch import ones, zeros
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

import safecoll as dist
from safecoll import _compat
from tests.nccl import wheel
from tests.nccl.doubles.backend import BACKENDS, CPU, DTYPE_NAMES, OP_NAMES
from tests.nccl.doubles.gpu import STREAMS
from tests.nccl.doubles.libnccl import Call


def number(name):
    return wheel.numbers()[f"nccl{name}"]


def at(tensor):
    return tensor.data_ptr()


@pytest.fixture
def direct(doubles, nccl):
    """Makes rank 1 of three, in a group that has already made its first call."""

    def build(kind="legacy", **options):
        dist.configure(nccl="direct")
        gpu, group = doubles(kind, **{"rank": 1, "size": 3, "current": CPU} | options)
        torch_dist.all_reduce(ones(1), group=group)
        dist.all_reduce(ones(1), group=group)
        nccl.records()
        return gpu, group

    return build


def allocations(call):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    return sum(event.self_cpu_memory_usage > 0 for event in profiler.events())


@pytest.mark.parametrize("kind", BACKENDS)
def test_safe_tensors_go_by_pointer(direct, nccl, kind):
    _, group = direct(kind)
    x, y, whole = ones(2, 3), ones(2, 3), ones(6, 3)
    parts, f32, top = [ones(2, 3) for _ in range(3)], number("Float32"), number("Max")
    uneven = [ones(1), ones(6), ones(2)]

    def assert_sends(expected, function, *args, **kwargs):
        assert not allocations(lambda: function(*args, group=group, **kwargs))
        assert nccl.calls() == expected

    assert_sends([Call("AllReduce", at(x), at(x), 6, f32, top)], dist.all_reduce, x, "max")
    assert_sends([Call("AllReduce", at(x), at(y), 6, f32, top)], dist.all_reduce, x, "max", out=y)
    for root, target in ((1, at(x)), (2, None)):
        expected = [Call("Reduce", at(x), target, 6, f32, top, root)]
        assert_sends(expected, dist.reduce, x, op="max", group_dst=root)
        expected = [Call("Broadcast", at(x), at(x), 6, f32, peer=root)]
        assert_sends(expected, dist.broadcast, x, group_src=root)
    for part in (x, whole[2:4]):  # NCCL's in-place forms too.
        expected = [Call("AllGather", at(part), at(whole), 6, f32)]
        assert_sends(expected, dist.all_gather_into_tensor, whole, part)
        expected = [Call("ReduceScatter", at(whole), at(part), 6, f32, top)]
        assert_sends(expected, dist.reduce_scatter_tensor, part, whole, "max")
    assert_sends([Call("Send", at(x), None, 6, f32, peer=0)], dist.gather, x, group_dst=0)
    expected = [Call("Recv", None, at(parts[peer]), 6, f32, peer=peer) for peer in (0, 2)]
    assert_sends(expected, dist.gather, x, parts, group_dst=1)

    for outputs in [uneven, *[parts] * (kind == "nccl2")]:
        expected = [
            Call("Broadcast", at(x if root == 1 else each), at(each), each.numel(), f32, peer=root)
            for root, each in enumerate(outputs)
        ]
        assert_sends(expected, dist.all_gather, outputs, x)
    if kind == "legacy":
        expected = [Call("AllGather", at(x), at(whole), 6, f32)]
        assert_sends(expected, dist.all_gather, list(whole.chunk(3)), x)
    assert group.calls_run == 1


def test_separate_outputs_share_one_buffer_where_torchs_backend_gathers_flat(direct, nccl):
    _, group = direct("legacy")
    x, parts = ones(2), [ones(2) for _ in range(3)]
    assert allocations(lambda: dist.all_gather(parts, x, group)) == 1
    [call] = nccl.calls()
    assert call._replace(receive=None) == Call("AllGather", at(x), None, 2, number("Float32"))


@pytest.mark.parametrize("dtype", DTYPE_NAMES, ids=str)
def test_dtypes_and_ops(direct, nccl, dtype):
    _, group = direct()
    sent_for = {op: op for op in ("SUM", "PRODUCT", "MIN", "MAX")}
    if dtype is torch.bool:
        sent_for |= {"SUM": "MAX", "BOR": "MAX", "BAND": "MIN"}
    elif dtype.is_floating_point or dtype is torch.int64:
        sent_for["AVG"] = "AVG"
    x, numbers = ones(5, dtype=dtype), wheel.numbers()
    for op, sent in sent_for.items():
        dist.all_reduce(x, getattr(dist.ReduceOp, op), group)
        expected = at(x), at(x), 5, numbers[DTYPE_NAMES[dtype]], numbers[OP_NAMES[sent]]
        assert nccl.calls() == [Call("AllReduce", *expected)]
    assert group.calls_run == 1


def test_a_count_above_32_bits_arrives_whole(direct, nccl, tmp_path):
    _, group = direct()
    huge = torch.from_file(str(tmp_path / "sparse"), True, 2**32 + 5, dtype=torch.uint8)
    dist.broadcast(huge, group=group, group_src=0)
    assert [call.count for call in nccl.calls()] == [2**32 + 5]


def test_dtypes_that_nccl_lacks(direct, nccl):
    _, group = direct()
    short, z = ones(5, dtype=torch.int16), ones(5, dtype=torch.complex64)
    dist.broadcast(short, group=group, group_src=0)
    dist.all_reduce(z, group=group, out=(w := torch.empty_like(z)))
    dist.all_reduce(short, group=group)
    as_bytes, as_pairs, widened = nccl.calls()
    assert as_bytes == Call("Broadcast", at(short), at(short), 10, number("Uint8"), peer=0)
    assert as_pairs == Call("AllReduce", at(z), at(w), 10, number("Float32"), number("Sum"))
    assert (widened.count, widened.dtype, group.calls_run) == (5, number("Int32"), 1)


def test_unsafe_tensors_are_staged_and_make_the_same_call(direct, nccl):
    _, group = direct()
    calls = [
        lambda t: dist.all_reduce(t(2), "mean", group),
        lambda t: dist.all_reduce(t(2), group=group, out=t(2)),
        lambda t: dist.reduce(t(2), group=group, group_dst=2),
        lambda t: dist.broadcast(t(2), group=group, group_src=2),
        lambda t: dist.all_gather_into_tensor(t(6), t(2), group),
        lambda t: dist.reduce_scatter_tensor(t(2), t(6), "min", group),
        lambda t: dist.all_gather([t(2), t(2), t(2)], t(2), group),
        lambda t: dist.gather(t(2), [t(2), t(2), t(2)], group=group, group_dst=1),
    ]
    made = []

    def column(length):
        made.append(ones(length, 2)[:, 0])
        return made[-1]

    for call in calls:
        call(ones)
        safe = nccl.calls()
        call(column)
        staged = nccl.calls()
        assert [(c.function, *c[3:]) for c in staged] == [(c.function, *c[3:]) for c in safe] != []
        assert not {pointer for c in staged for pointer in c[1:3]} & set(map(at, made))
    assert group.calls_run == 1


def test_out_never_clones_an_input_that_is_safe(direct, nccl):
    _, group = direct()
    x, column = torch.nn.Parameter(ones(2)), ones(2, 2)[:, 0]
    assert allocations(lambda: dist.all_reduce(x, group=group, out=column)) == 1
    with torch.inference_mode():
        y = zeros(2)
        assert not allocations(lambda: dist.all_reduce(x, group=group, out=y))
    assert not allocations(lambda: dist.all_reduce(column, group=group, out=y))
    assert [call.send for call in nccl.calls()] == [at(x), at(x), at(y)]


def test_calls_use_torchs_communicator_the_current_stream_and_the_tensors_device(direct, nccl):
    gpu, group = direct(current=2)
    communicator, devices = group._comm_ptr, []
    group._comm_ptr = lambda: (devices.append(gpu.device), communicator())[1]
    dist.configure(nccl="direct")
    dist.all_reduce(ones(1), group=group)
    group.communicator = renewed = nccl.double_open(b"", 3, 1, CPU)
    with gpu.on_side_stream():
        dist.gather(ones(1), [ones(1), ones(1), ones(1)], group=group, group_dst=1)
    first, *receives = nccl.records()
    assert first.stream == STREAMS["main"] and first.comm != renewed
    assert [(r.comm, r.stream, r.launch) for r in receives] == [
        (renewed, STREAMS["side"], first.launch + 1)
    ] * 2
    assert (devices, gpu.device) == ([CPU, CPU], 2)


# Results

SENDS = {
    "ncclAllReduce": lambda group: dist.all_reduce(ones(1), group=group),
    "ncclReduce": lambda group: dist.reduce(ones(2, 2)[:, 0], group=group, group_dst=0),
    "ncclBroadcast": lambda group: dist.broadcast(ones(1), group=group, group_src=0),
    "ncclAllGather": lambda group: dist.all_gather([ones(1), ones(1), ones(1)], ones(1), group),
    "ncclReduceScatter": lambda group: dist.reduce_scatter_tensor(ones(1), ones(3), group=group),
}


@pytest.mark.parametrize("function", SENDS)
def test_every_error_is_raised_with_nccls_text_and_never_retried(direct, nccl, function):
    _, group = direct()
    for name in ("UnhandledCudaError", "SystemError", "InternalError", "RemoteError"):
        for waits in ([], ["ncclInProgress"] * 2):
            nccl.script(*waits, f"nccl{name}")
            with pytest.raises(torch_dist.DistBackendError) as caught:
                SENDS[function](group)
            assert str(caught.value) == (
                f"NCCL error {number(name)} in {function}: a scripted error\n"
                "Last error: the double's last error"
            )
            assert len(nccl.calls()) == group.calls_run == 1


def test_nothing_is_copied_back_after_an_error(direct, nccl):
    _, group = direct()
    matrix = zeros(2, 2)
    nccl.script("ncclSystemError")
    with pytest.raises(RuntimeError):
        dist.all_reduce(ones(2, 2)[:, 0], group=group, out=matrix[:, 0])
    assert not matrix.any()


@pytest.mark.parametrize(
    ("successes", "function"),
    [(0, "ncclGroupStart"), (1, "ncclRecv"), (2, "ncclRecv"), (3, "ncclGroupEnd")],
)
def test_an_error_in_a_group_is_raised_and_the_group_closed(direct, nccl, successes, function):
    _, group = direct()
    nccl.script(*["ncclSuccess"] * successes, "ncclInternalError")
    with pytest.raises(RuntimeError, match=f"error 3 in {function}"):
        dist.gather(ones(1), outputs := [zeros(1), zeros(1), zeros(1)], group=group, group_dst=1)
    assert nccl.variable("depth", c_int).value == 0 and not outputs[1]


def test_a_call_in_progress_is_polled_until_it_is_queued(direct, nccl):
    _, group = direct()
    left = nccl.variable("script_length", c_int)
    nccl.script(*["ncclInProgress"] * 20, "ncclSuccess", "ncclSystemError")
    dist.all_reduce(ones(1), group=group)
    assert left.value == 1
    # In a group, only its end may be polled.
    nccl.script("ncclSuccess", *["ncclInProgress"] * 3, "ncclSuccess", "ncclSystemError")
    dist.gather(ones(1), group=group, group_dst=0)
    assert left.value == 1 and len(nccl.calls()) == 2


def test_polling_ends_at_the_groups_timeout(direct, nccl, monkeypatch):
    monkeypatch.setattr(_compat, "group_timeout", lambda *_: timedelta(milliseconds=5))
    _, group = direct()
    nccl.script(then="ncclInProgress")
    with pytest.raises(RuntimeError, match=r"ncclAllReduce is still in progress .* 0\.005 s"):
        dist.all_reduce(ones(1), group=group)


@pytest.mark.parametrize("kind", BACKENDS)
def test_polling_ends_on_an_abort(direct, nccl, kind):
    _, group = direct(kind)
    nccl.script(then="ncclInProgress")
    (timer := threading.Timer(0.05, group.abort)).start()
    with pytest.raises(torch_dist.DistBackendError, match="aborted"):
        dist.all_reduce(ones(1), group=group)
    timer.join()


@pytest.mark.parametrize("kind", BACKENDS)
def test_an_aborted_communicator_is_never_used(direct, nccl, kind):
    _, group = direct(kind)
    group.abort()
    with pytest.raises(torch_dist.DistBackendError, match="aborted"):
        dist.all_reduce(ones(1), group=group)
    assert not nccl.calls()


# What goes through torch


def went_through_torch(group, call):
    before = group.calls_run
    call()
    return group.calls_run == before + 1


@pytest.mark.parametrize("kind", BACKENDS)
def test_the_path_is_opt_in_and_a_groups_first_call_is_torchs(doubles, kind):
    def call():
        dist.all_reduce(ones(1), group=group)

    _, group = doubles(kind)
    assert went_through_torch(group, call) and went_through_torch(group, call)
    dist.configure(nccl="direct")
    assert not went_through_torch(group, call)
    _, group = doubles(kind)
    assert went_through_torch(group, call) and not went_through_torch(group, call)
    dist.configure(nccl="torch")
    assert went_through_torch(group, call)


def test_a_declined_call_with_out_still_reduces_its_input(doubles):
    dist.configure(nccl="direct")
    for out in (zeros(2), zeros(2, 2)[:, 0]):
        _, group = doubles(name=f"stride{out.stride(0)}")
        dist.all_reduce(torch.tensor([1.0, 2.0]), group=group, out=out)
        assert (out.tolist(), group.calls_run) == ([1, 2], 1)


def test_calls_that_need_torch(direct):
    class Subclass(torch.Tensor):
        pass

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            return function(*args, **(kwargs or {}))

    def under(mode):
        with mode:
            dist.all_reduce(x, group=group)

    _, group = direct()
    x, premultiplied = ones(2), torch_dist._make_nccl_premul_sum(2.0)
    for call in (
        lambda: dist.all_reduce(x, group=group, async_op=True).wait(),
        lambda: dist.all_reduce(ones(2, 2)[:, 0], group=group, async_op=True).wait(),
        lambda: dist.all_reduce(x, premultiplied, group),
        lambda: dist.all_reduce(x.as_subclass(Subclass), group=group),
        lambda: dist.all_reduce(x, group=group, out=ones(2).as_subclass(Subclass)),
        lambda: under(Mode()),
        lambda: under(torch.device("cpu")),
    ):
        assert went_through_torch(group, call)


def test_a_communicator_on_another_device_is_left_to_torch(direct):
    _, group = direct(device=3)
    assert went_through_torch(group, lambda: dist.all_reduce(ones(1), group=group))
    assert route_of(group, "cpu").direct.declined == "the group's communicator is on device 3"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda m: m.setattr(_compat, "NCCL_SHOWS_COMMUNICATOR", False), "torch before 2.8"),
        (lambda m: m.delattr(BACKENDS["legacy"], "_comm_ptr"), "does not show its communicator"),
        (lambda m: m.setattr(BACKENDS["legacy"], "backend_name", "ncclx"), "ncclx backend"),
        (lambda m: m.setenv("TORCH_NCCL_BLOCKING_WAIT", "1"), "TORCH_NCCL_BLOCKING_WAIT is set"),
        (lambda m: m.setenv("TORCH_NCCL_NAN_CHECK", "True"), "TORCH_NCCL_NAN_CHECK is set"),
        (lambda m: m.setenv("ENABLE_INTRA_NODE_COMM", "1"), "ENABLE_INTRA_NODE_COMM is set"),
        (lambda m: m.setattr(_compat, "needs_torch_wrappers", bool), "not one of torch's own"),
    ],
)
def test_groups_that_need_torch_say_why_once(doubles, monkeypatch, caplog, change, reason):
    _, group = doubles()
    change(monkeypatch)
    with caplog.at_level(logging.INFO, "safecoll"):
        for _ in range(3):
            dist.configure(nccl="direct")
            assert went_through_torch(group, lambda: dist.all_reduce(ones(1), group=group))
    [message] = caplog.messages
    assert "go through torch, because" in message and reason in message


def test_a_bad_setting_names_the_valid_ones():
    with pytest.raises(ValueError, match="nccl is 'fast'; use one of torch, direct"):
        dist.configure(nccl="fast")
