"""Ranks that disagree are told so."""

import ctypes
import inspect
import os
import pickle
import re
import socket
import time

import pytest
import torch
import torch.distributed as torch_dist
from torch import ones, zeros
from torch.nn.parallel import DistributedDataParallel

import safecoll as dist
from safecoll import ReduceOp
from safecoll._torch import dispatcher
from tests.programs import torchrun
from tests.ranks import eventually, on_ranks, record_log

# From a module, whether this is the odd rank, and a tensor factory; then words of the report.
FAULTS = {
    "dtype": (lambda d, odd, t: d.all_reduce(t(2, dtype=torch.int32 if odd else None)), "int32[2]"),
    "shape": (lambda d, odd, t: d.all_reduce(t(3, 2) if odd else t(2, 3)), "float32[3,2]"),
    "size": (lambda d, odd, t: d.all_reduce(t(8 if odd else 4)), "float32[8]"),
    "larger": (lambda d, odd, t: d.broadcast(t(8 if odd else 4), 0), "float32[8] root 0"),
    "moved dtype": (
        lambda d, odd, t: d.broadcast(t(2, dtype=torch.int32 if odd else None), 0),
        "int32[2] root 0",
    ),
    "too few bytes": (
        lambda d, odd, t: d.broadcast(t(2, dtype=torch.uint8 if odd else None), 0),
        "uint8[2] root 0",
    ),
    "summed bytes": (
        lambda d, odd, t: d.all_reduce(t(8, dtype=torch.uint8) if odd else t(2)),
        "all_reduce uint8[8]",
    ),
    "barrier": (lambda d, odd, t: d.barrier() if odd else d.all_reduce(t(1)), "1  barrier"),
    "object": (
        lambda d, odd, t: (
            d.all_gather_object([0, 0], 1) if odd else d.all_gather([t(2), t(2)], t(2))
        ),
        "rank 1  all_gather_object",
    ),
    "max": (lambda d, odd, t: d.all_reduce(t(2), ReduceOp.MAX if odd else ReduceOp.SUM), "MAX"),
    "avg": (lambda d, odd, t: d.all_reduce(t(2), ReduceOp.AVG if odd else ReduceOp.SUM), "AVG"),
    "root": (lambda d, odd, t: d.broadcast(t(2), int(odd)), "different roots"),
    "uneven": (lambda d, odd, t: dist.all_gather([t(1), t(2 + odd)], t(1 + 2 * odd)), "[1,3]"),
    "splits": (
        lambda d, odd, t: d.all_to_all_single(t(2 + odd), t(2), [1 + odd, 1], [1, 1]),
        "receives [2,1]",
    ),
    "names": (lambda d, odd, t: dist.barrier(name="save" if odd else "eval"), "barrier 'save'"),
}


def assert_stopped_before_data_moves(module, fault, rank):
    call, words = FAULTS[fault]
    made = []

    def tensor(*shape, dtype=None):
        made.append(torch.full(shape, rank + 1, dtype=dtype or torch.float32))
        return made[-1]

    with pytest.raises(RuntimeError) as first:
        call(module, rank == 1, tensor)
    # A rank that waits in plain torch gets Gloo's error first, and ours from its next call.
    assert isinstance(first.value, dist.MismatchError) or module is torch_dist or fault == "object"
    with pytest.raises(dist.MismatchError, match=re.escape(words)) as later:
        dist.all_reduce(ones(1))
    assert sorted(later.value.calls) == [0, 1]
    assert all((each == rank + 1).all() for each in made)


NEEDS_CPU_FSDP = pytest.mark.skipif(torch.__version__ < "2.8", reason="its FSDP2 needs a GPU")


def cases():
    unreadable = pytest.mark.skipif(
        not dispatcher.can_read_boxed_ops(), reason="this torch hides a plain call's reduce op"
    )
    for fault in FAULTS:
        yield fault, "safecoll"
        yield pytest.param(fault, "torch", marks=[unreadable] * (fault in ("max", "avg")))


@pytest.mark.parametrize(("fault", "module"), list(cases()))
@on_ranks(2)
def test_on_one_host(rank, join, fault, module):
    join()
    assert_stopped_before_data_moves(dist if module == "safecoll" else torch_dist, fault, rank)


@pytest.mark.parametrize(
    ("fault", "checks"),
    [*((fault, "on") for fault in FAULTS), *((f, "strict") for f in ("size", "splits", "names"))],
)
@on_ranks(2)
def test_across_hosts(rank, join, fault, checks):
    dist.configure(checks=checks)
    join(hosts=2)
    assert_stopped_before_data_moves(dist, fault, rank)
    dist.destroy_process_group()


@on_ranks(4)
def test_the_report_names_ranks_calls_and_lines(rank, join, tmp_path):
    join()
    model = DistributedDataParallel(torch.nn.BatchNorm1d(2))
    lines, pids = record_log(), dist.functional.all_gather(torch.tensor(os.getpid()))
    first = inspect.currentframe().f_lineno
    dist.all_reduce(ones(74))
    with pytest.raises(RuntimeError):
        if rank == 1:
            dist.barrier()
        model(ones(2, 2)).sum().backward()  # A broadcast alone can finish without rank 1.
    with pytest.raises(dist.MismatchError) as caught:
        torch_dist.barrier()

    error, here = (
        pickle.loads(pickle.dumps(caught.value)),
        "test_the_report_names_ranks_calls_and_lines",
    )
    assert isinstance(error, RuntimeError) and error.ranks == (0, 1, 2, 3)
    assert [" ".join(line.split()) for line in str(error).splitlines()] == [
        f"ranks disagree on collective #{error.number} of the default group (4 ranks)",
        f"rank 1 barrier test_mismatch.py:{first + 4} in {here}",
        f"ranks 0,2-3 broadcast float32[4] root 0 test_mismatch.py:{first + 5} in {here}, "
        "inside DistributedDataParallel.forward",
        f"Last agreed: #{error.number - 1} all_reduce float32[74] SUM, "
        f"test_mismatch.py:{first + 1} in {here}",
        "Likely cause: rank 1 made an extra call, which the other ranks did not.",
        "Try: look for a collective under a condition that differs by rank, such as "
        "`if rank == 0`.",
        f"Rank 1 is pid {pids[1]} on {socket.gethostname()}.",
    ]
    assert [call["call"] for call in error.calls.values()] == [
        "broadcast",
        "barrier",
        *["broadcast"] * 2,
    ]
    assert (error.calls[0]["shape"], error.calls[0]["root"]) == ((4,), 0)
    assert all(str(error) in line for line in lines)


WAITS = {
    "sync": lambda: dist.all_reduce(ones(2)),
    "staged": lambda: dist.all_reduce(ones(2, 2)[:, 0]),
    "async": lambda: dist.all_reduce(ones(2), async_op=True).wait(),
    "async staged": lambda: dist.all_reduce(ones(2, 2)[:, 0], async_op=True).wait(),
    "reduce_scatter": lambda: dist.reduce_scatter_tensor(ones(1), ones(2)),
    "recv": lambda: (dist.barrier(async_op=True), dist.recv(ones(1), 1)),
    "irecv": lambda: (dist.barrier(async_op=True), dist.irecv(ones(1), 1).wait()),
}


@pytest.mark.parametrize("wait", WAITS)
@on_ranks(2)
def test_a_rank_that_is_already_waiting_raises_too(rank, join, wait):
    join()
    side = dist.new_group()
    dist.barrier()
    time.sleep(0.1 * rank)
    with pytest.raises(dist.MismatchError) as caught:
        dist.broadcast(ones(1), 1) if rank else WAITS[wait]()
    for later in (dist.barrier, lambda: dist.send(ones(1), 1 - rank)):
        with pytest.raises(dist.MismatchError):
            later()
    dist.all_gather_object(reports := [None, None], str(caught.value), side)
    assert reports[0] == reports[1]
    dist.destroy_process_group()


@on_ranks(2)
def test_a_rank_blocked_in_cpp_logs_the_report(rank, join):
    join()
    lines = record_log()
    time.sleep(0.2 * rank)
    with pytest.raises(RuntimeError):
        dist.barrier() if rank else torch_dist.all_reduce(ones(1))
    if rank == 0:
        assert "ranks disagree on collective #1" in eventually(lambda: lines)[0]


@on_ranks(4)
def test_a_silent_mismatch_across_hosts_is_found_in_a_busy_job(rank, join):
    join(hosts=2)
    dist.barrier()
    with pytest.raises(dist.MismatchError, match=r"#302 of the default group") as caught:
        for step in range(10**6):  # By step 300, either op is familiar after either.
            is_max = step in (1, 2) or (step == 300 and rank > 1)
            dist.all_reduce(zeros(1), "max" if is_max else "sum")
    assert [call["op"] for call in caught.value.calls.values()] == ["SUM", "SUM", "MAX", "MAX"]
    dist.destroy_process_group()


@on_ranks(2)
def test_a_hang_across_hosts_is_ended(rank, join):
    join(hosts=2)
    with pytest.raises(dist.MismatchError, match="rank 1  barrier"):
        dist.barrier() if rank else dist.all_reduce(ones(1))
    dist.destroy_process_group()


@on_ranks(4)
def test_a_device_mesh_group_is_covered_and_the_others_go_on(rank, join):
    join(init=torch_dist.init_process_group)
    dist.watch()
    rows = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")).get_group("tp")
    if rank < 2:
        dist.all_reduce(ones(1), group=rows)
    else:
        title = "mesh_tp" if rows.group_desc == "mesh_tp" else f"of group {rows.group_name} "
        with pytest.raises(dist.MismatchError, match=title) as caught:
            dist.broadcast(ones(1), rank, rows)
        assert [(r, call["root"]) for r, call in caught.value.calls.items()] == [(2, 2), (3, 3)]
    dist.barrier()


@on_ranks(2)
def test_a_widened_mean_against_a_plain_one_is_a_mismatch_and_not_an_abort(rank, join):
    join()
    time.sleep(0.2 * rank)
    with pytest.raises(RuntimeError) as caught:
        (dist if rank else torch_dist).all_reduce(
            ones(64).half(), ReduceOp.AVG if rank else ReduceOp.SUM
        )
    assert not rank or "float16->float32[64] AVG" in str(caught.value)


@pytest.mark.parametrize(
    "source", ["dtensor", pytest.param("fsdp2", marks=NEEDS_CPU_FSDP), "compiled"]
)
@on_ranks(2, timeout=120)
def test_collectives_issued_below_python_are_covered(rank, join, source):
    from tests.checks.torch_parts import Replicate, Shard, distribute_tensor, fully_shard

    join()
    mesh = dist.init_device_mesh("cpu", (2,))
    if source == "dtensor":
        sharded = distribute_tensor(ones(4), mesh, [Shard(0)])
        issue = lambda: sharded.redistribute(mesh, [Replicate()]).to_local().sum().item()  # noqa: E731
    elif source == "fsdp2":
        model = fully_shard(torch.nn.Linear(2, 2), mesh=mesh)
        issue = lambda: model(ones(2)).sum().backward()  # noqa: E731
    else:
        compiled = torch.compile(lambda x: (torch_dist.all_reduce(x), x + 1), backend="aot_eager")
        issue = lambda: compiled(ones(2))  # noqa: E731
    issue()
    with pytest.raises(RuntimeError):
        dist.barrier(mesh.get_group()) if rank else issue()
    with pytest.raises(dist.MismatchError, match=r"rank 0 +all_\w+ float32"):
        dist.barrier(mesh.get_group())


@pytest.mark.slow
@pytest.mark.parametrize("hosts", [1, 2])
def test_a_torchrun_job_ends_promptly_with_the_report(hosts, tmp_path):
    output = torchrun(
        f"""
        import os, time, torch, safecoll as dist
        os.makedirs(shm := f"{tmp_path}/{{int(os.environ['RANK']) % {hosts}}}", exist_ok=True)
        dist.configure(shm_dir=shm)
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        for step in range(3 - dist.get_rank()):
            model(torch.ones(2)).sum().backward()
        dist.barrier()
        """,
        status=1,
        timeout=60,
    )
    assert "MismatchError: ranks disagree" in output
    assert re.search(
        r"rank 0 +all_reduce float32\[6\].* train.py:8 in <module>, inside .*backward", output
    )
    assert re.search(r"rank 1 +barrier +train.py:9 in <module>", output)
    assert "SIGABRT" not in output and "SIGSEGV" not in output


@on_ranks(2)
def test_a_busy_group_does_not_hide_another(rank, join):
    join()
    slow, busy = dist.new_group(), dist.new_group()
    handle = None if rank else dist.all_reduce(ones(4), group=slow, async_op=True)
    for step in range(4200):
        dist.broadcast(ones(1 + step % 300), 0, busy)
    with pytest.raises(dist.MismatchError, match=r"rank 0 +all_reduce float32\[4\]"):
        handle.wait() if handle else dist.all_reduce(ones(8), group=slow)


@on_ranks(3)
def test_a_rank_that_holds_the_gil_is_reported_from_the_board(rank, join):
    join()
    dist.barrier()
    time.sleep(0.2 * rank)
    if rank == 0:
        dist.all_reduce(ones(2), async_op=True)
        return ctypes.PyDLL(None).sleep(4)
    with pytest.raises(dist.MismatchError) as caught:
        dist.all_reduce(ones(2 + rank // 2))
    assert "in test_a_rank_that_holds" in caught.value.calls[0]["site"]


@on_ranks(3)
def test_ranks_that_find_one_fault_at_once_leave_one_report(rank, join, tmp_path):
    seen = []
    dist.configure(report_dir=tmp_path, on_report=seen.append)
    join()
    groups = [dist.new_group() for _ in range(12)]
    for group in groups:
        with pytest.raises(dist.MismatchError):
            dist.all_reduce(ones(1), "max" if rank == 1 else "sum", group)
    dist.barrier()
    dist.destroy_process_group()
    assert len(seen) == len(list(tmp_path.glob("*.json"))) == len(groups)
