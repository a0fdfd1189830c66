"""CUDA's rules about captures, devices and host memory, and that the doubles enforce them."""

import ctypes
import gc
import os
import threading
import time

import pytest
import torch

import safecoll as dist
from safecoll._core.buffers import checksum
from safecoll._core.communicator import communicator_of
from safecoll._nccl import marks
from safecoll._torch import driver
from tests.gpu.gpus import (
    GPUS,
    keep_busy,
    needs_a_gpu,
    needs_the_direct_path,
    needs_the_doubles,
    on_gpus,
    ones,
    take,
    warm_up,
    why_not_direct,
)
from tests.nccl.doubles import cuda
from tests.ranks import record_log

pytestmark = needs_a_gpu


def capturing(graph):
    return torch.cuda.graph(graph, capture_error_mode="thread_local")


def misaligned_bytes(count):
    """Its storage starts one byte into an allocation, as one from DLPack may."""
    return torch.from_dlpack(torch.arange(count + 1, dtype=torch.uint8).cuda()[1:])


@on_gpus(2)
def test_no_copy_crosses_the_start_or_the_end_of_a_capture(join):
    def reduce_a_column():
        dist.all_reduce(matrix[:, 0], async_op=True).get_future().wait()

    join()
    take("torch")
    matrix, total, graph = ones(2, 2), ones(1), torch.cuda.CUDAGraph()
    reduce_a_column()
    with capturing(graph):
        dist.all_reduce(total)
        reduce_a_column()
    dist.all_reduce(total)
    reduce_a_column()
    dist.barrier()
    graph.replay()
    assert (matrix.tolist(), total.item()) == ([[8, 1], [8, 1]], 4)
    graph.reset()


@on_gpus(2)
def test_a_barrier_leaves_another_threads_capture_whole(join):
    join()
    group, value, graph, results = (
        dist.new_group(backend="gloo"),
        ones(1),
        torch.cuda.CUDAGraph(),
        [],
    )
    thread = threading.Thread(target=lambda: results.append(dist.barrier(group)))
    with capturing(graph):
        value += 1
        thread.start()
        thread.join()
    graph.replay()
    assert results == [None] and value.item() == 2


@pytest.mark.parametrize("async_op", [False, True])
@on_gpus(2)
def test_a_barrier_is_no_error_in_sync_debug_mode(rank, join, async_op):
    if async_op and torch.__version__ < "2.15":
        pytest.skip("on torch's older NCCL backend, its own barrier is such an error")
    join()
    warm_up()
    value, group = ones(1), dist.new_group()
    (dist.recv if rank else dist.send)(value, 1 - rank, group)
    receive = rank and dist.irecv(value, 0, group)  # The barrier then waits for one stream alone.
    torch.cuda.set_sync_debug_mode("error")
    for _ in range(2):
        if handle := dist.barrier(async_op=async_op):
            assert handle.wait()
    torch.cuda.set_sync_debug_mode("default")
    receive.wait() if rank else dist.send(value * 3, 1, group)
    assert value.item() == 1 + 2 * rank


@pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
@on_gpus(2)
def test_marks_follow_the_tensors_device(rank, join):
    join(is_bound=False)
    torch.cuda.set_device(0)
    value = torch.ones(1, device=f"cuda:{rank}")
    for _ in range(4):
        dist.all_reduce(value)
        torch.cuda.synchronize(rank)
    progress = communicator_of(dist.group.WORLD, "cuda").observer.call_log.progress
    assert value.item() == 16 and progress.default_stream().landed() > 0
    assert torch.cuda.current_device() == 0


@on_gpus(1)
def test_a_checksum_of_memory_that_starts_anywhere():
    tensor = misaligned_bytes(64)
    assert tensor.data_ptr() % 8 and not tensor.storage_offset()
    first, second = checksum.of_each([tensor, tensor.clone()], tensor.device).tolist()
    assert first == second


@needs_the_doubles
@needs_the_direct_path
@on_gpus(2)
def test_memory_that_cannot_be_registered_leaves_no_error(join):
    cuda.variable("register_result").value = 304
    lines = record_log()
    join()
    warm_up()
    assert "gave error 304" in why_not_direct()
    assert dist.functional.all_reduce(ones(1) + 1).item() == 4 and not lines


@on_gpus(2)
def test_a_forked_child_touches_no_pinned_memory(join):
    join()
    warm_up()
    dist.all_reduce(ones(1))
    if not (child := os.fork()):
        try:
            dist.configure(checks="off")
            gc.collect()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@needs_the_doubles
@on_gpus(2)
def test_no_thread_of_ours_calls_cuda_in_a_healthy_job(join):
    join()
    warm_up()
    with cuda.traced() as calls:
        for _ in range(6):
            dist.all_reduce(ones(1))
            dist.all_reduce(ones(2, 2)[:, 0], async_op=True).wait()
            time.sleep(0.5)
    ours = {each.native_id for each in threading.enumerate() if each.name.startswith("safecoll-")}
    assert ours and calls
    assert [function for thread, function in calls if thread in ours] == []


def _wait_for_an_outside_event():
    event = torch.cuda.current_stream().record_event()
    with capturing(torch.cuda.CUDAGraph()):
        event.wait()


def _query_a_captured_event():
    with capturing(torch.cuda.CUDAGraph()):
        event = torch.cuda.current_stream().record_event()
    event.query()


def _synchronize_during_a_capture():
    with capturing(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError):
        torch.cuda.synchronize()


def _load_from_a_misaligned_address():
    misaligned_bytes(8).view(torch.int64).sum()


def _launch_after_a_failed_registration():
    cuda.variable("register_result").value = 304
    torch.cuda.cudart().cudaHostRegister(4096, 4096, 0)
    ones(1)


def _write_to_the_hosts_address():
    word = ctypes.c_void_p(ctypes.addressof(marks.Page().counter(0)))
    if driver.function(marks.WRITE_FUNCTION)(None, word, 1, 0):
        raise RuntimeError("CUDA refused it")


def _read_pinned_memory_in_a_child():
    word = marks.Page().counter(0)
    if not (child := os.fork()):
        os._exit(word.value)
    if os.waitpid(child, 0)[1]:
        raise RuntimeError("CUDA's memory was not there")


@needs_the_doubles
@pytest.mark.parametrize(
    "mistake",
    [
        _wait_for_an_outside_event,
        _query_a_captured_event,
        _synchronize_during_a_capture,
        _load_from_a_misaligned_address,
        _launch_after_a_failed_registration,
        _write_to_the_hosts_address,
        _read_pinned_memory_in_a_child,
    ],
)
@on_gpus(1)
def test_the_doubles_refuse_what_cuda_refuses(join, mistake):
    ones(1)
    with pytest.raises(RuntimeError, match="CUDA"):
        mistake()


@needs_the_doubles
@pytest.mark.parametrize("mode", ["CUDA_DOUBLE_LAZY_LOADING", "CUDA_DEVICE_MAX_CONNECTIONS", None])
@on_gpus(1)
def test_in_two_modes_of_the_doubles_a_side_stream_holds_up_a_kernel(join, mode):
    os.environ.update({mode: "1"} if mode else {})
    value, busy, waiting = ones(1), torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(busy):
        keep_busy()
    waiting.wait_stream(busy)
    value.cos_()
    assert busy.query() == bool(mode)
