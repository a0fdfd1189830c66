"""With no setting, a call goes direct wherever the user loses nothing by that."""

import ctypes
import logging
import os
import threading

import pytest
import torch
import torch.distributed as torch_dist

import safecoll
import safecoll as dist
from safecoll._nccl import libnccl as binding
from safecoll._nccl.marks import WRITE_FUNCTION
from safecoll._torch import groups
from tests.gpu.gpus import (
    needs_a_gpu,
    needs_the_direct_path,
    needs_the_doubles,
    on_gpus,
    ones,
    take,
    warm_up,
    went_through_torch,
    why_not_direct,
)
from tests.nccl.doubles import cuda, libnccl
from tests.ranks import record_log

pytestmark = [needs_a_gpu, needs_the_direct_path]
needs_hooks = pytest.mark.skipif(not groups.GROUPS_HAVE_HOOKS, reason="needs torch 2.14")


def goes_direct():
    return not went_through_torch(dist.all_reduce, ones(1))


@on_gpus(2)
def test_it_is_the_default_and_is_never_a_mismatch(rank, join):
    join()
    warm_up()
    assert goes_direct()
    for other in ("torch", "direct"):
        dist.configure(nccl=other if rank else "auto")
        assert went_through_torch(dist.all_reduce, total := ones(1)) == (other == "torch" and rank)
        assert total.item() == 2


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0", "forbids ending the process"),
        ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2", "forbids ending the process"),
        ("TORCH_NCCL_USE_COMM_NONBLOCKING", "1", "non-blocking"),
        ("TORCH_FR_BUFFER_SIZE", "2000", "TORCH_FR_BUFFER_SIZE is set"),
        ("TORCH_NCCL_TRACE_BUFFER_SIZE", "2000", "TRACE_BUFFER_SIZE is set"),
        ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1", None),  # As under torchrun.
        ("TORCH_FR_BUFFER_SIZE", "0", None),
    ],
)
@on_gpus(1)
def test_what_the_user_has_asked_of_torch(join, variable, value, reason):
    os.environ[variable] = value
    join()
    warm_up()
    assert goes_direct() == (reason is None)
    assert reason is None or reason in why_not_direct()
    take("direct")


@on_gpus(1)
def test_it_does_not_depend_on_the_checks(join):
    join()
    for level in ("off", "warn", "on"):
        dist.configure(checks=level)
        dist.watch()
        warm_up()
        assert goes_direct(), (level, why_not_direct())


@on_gpus(2)
def test_a_group_that_torch_made_goes_direct_and_does_so_again(join):
    join(init=torch_dist.init_process_group)
    dist.watch()
    for path in ("auto", "torch", "auto"):
        dist.configure(nccl=path)
        warm_up()
        assert goes_direct() == (path == "auto"), why_not_direct()


@needs_the_doubles
@pytest.mark.parametrize(("checks", "marks"), [("on", 2), ("off", 1)])
@on_gpus(2)
def test_all_that_one_direct_call_asks_of_cuda_and_nccl(join, checks, marks):
    dist.configure(checks=checks)
    join()
    warm_up()
    value = ones(4)
    for _ in range(2):  # The first call from a line also looks at the GPUs in use.
        libnccl.load().records()
        with cuda.traced() as calls:
            dist.all_reduce(value)
    own = [function for thread, function in calls if thread == threading.get_native_id()]
    assert [call.function for call in libnccl.load().calls()] == ["AllReduce"]
    assert [function for function in own if function != "cudaGetDevice"] == [WRITE_FUNCTION] * marks
    assert own.count("cudaGetDevice") <= 3 * marks  # Torch's getters of device and stream call it.


@on_gpus(1)
def test_a_profiler_and_a_capture_see_the_call(join):
    join()
    warm_up()
    value, graph = ones(1), torch.cuda.CUDAGraph()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        dist.all_reduce(value)
    assert "c10d::allreduce_" in [event.name for event in profile.events()]
    assert goes_direct()
    with torch.cuda.graph(graph):
        dist.all_reduce(value)
        assert "captured" in why_not_direct()
    assert goes_direct()


@needs_hooks
@pytest.mark.parametrize("kind", ["pre", "post"])
@pytest.mark.parametrize("is_before_the_checks", [False, True])
@on_gpus(1)
def test_a_hook_sees_every_call(join, kind, is_before_the_checks):
    join(init=torch_dist.init_process_group if is_before_the_checks else None)
    group, seen = dist.group.WORLD, []
    if not is_before_the_checks:
        warm_up()
    getattr(group, f"register_{kind}_hook")(7, lambda call: seen.append(call))
    dist.watch()
    for count in range(1, 5):
        dist.all_reduce(ones(1))
        torch.cuda.synchronize()
        assert len(seen) == count
    if not is_before_the_checks:
        getattr(group, f"unregister_{kind}_hook")(7)
        assert goes_direct()


@on_gpus(1)
def test_under_the_patch_only_calls_written_as_safecolls(join):
    join()
    warm_up()
    value = ones(1)
    with dist.patch():
        assert went_through_torch(lambda: torch_dist.all_reduce(value))
        assert went_through_torch(lambda: torch.distributed.all_reduce(value))
        assert went_through_torch(torch_dist.all_reduce, value)
        assert not went_through_torch(dist.all_reduce, value)
        assert not went_through_torch(lambda: dist.all_reduce(value))
        assert not went_through_torch(lambda: safecoll.all_reduce(value))
        assert not went_through_torch(dist.functional.all_reduce, value)
        dist.configure(nccl="direct")
        assert not went_through_torch(lambda: torch_dist.all_reduce(value))


@needs_the_doubles
@pytest.mark.parametrize(
    ("fault", "reason"),
    [("lost", "not in the host's memory"), ("refused", "gave error 801"), ("nccl", "NCCL error")],
)
@on_gpus(2)
def test_a_failed_self_check_leaves_one_rank_on_torchs_path(rank, join, fault, reason):
    logging.getLogger("safecoll").setLevel(logging.INFO)
    lines = record_log(logging.INFO)
    join()
    if rank and fault != "nccl":
        result = ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "double_mark_result")
        result.value = -1 if fault == "lost" else 801
    torch_dist.all_reduce(ones(1))
    torch.cuda.synchronize()
    if rank and fault == "nccl":
        libnccl.load().script("ncclInvalidArgument")
    libnccl.load().records()
    dist.all_reduce(total := ones(1))
    assert len(libnccl.load().records()) == 1  # The self-check sends nothing.
    warm_up()
    assert goes_direct() == (rank == 0) and total.item() == 2
    assert [reason in line for line in lines] == [True] * rank


@needs_the_doubles
@on_gpus(1)
def test_the_binding_is_to_the_library_that_ld_preload_gave_torch():
    def address(library):
        return ctypes.cast(library.ncclAllReduce, ctypes.c_void_p).value

    assert address(binding.load()) == address(libnccl.load())
