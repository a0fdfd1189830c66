"""Correct programs, however unusual, run without an error or a word in the log."""

import contextlib
import itertools
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as torch_dist
from torch import ones, zeros
from torch.distributed.algorithms import Join
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import safecoll as dist
from safecoll._checks import session
from safecoll._torch import stores
from tests.programs import torchrun
from tests.ranks import on_ranks, record_log, tcp_store


def counts():
    return sorted(group.call_log.count for group in session.current.registry.groups)


def ddp_with_join(rank, size):
    model = DistributedDataParallel(
        torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    )
    with Join([model]):
        for _ in range(2 + 2 * rank):
            model(torch.randn(3, 2)).sum().backward()


class Branching(torch.nn.ModuleList):
    def forward(self, x, branch):
        return self[branch](x)


def ddp_with_unused_parameters_or_a_static_graph(rank, size):
    for options, branch in (("find_unused_parameters", rank % 2), ("static_graph", 0)):
        layers = Branching(torch.nn.Linear(2, 2) for _ in range(2))
        model = DistributedDataParallel(layers, **{options: True})
        for step in range(4):
            with model.no_sync() if step == 2 else contextlib.nullcontext():
                model(ones(2), branch).sum().backward()


def ddp_with_powersgd(rank, size):
    model = DistributedDataParallel(torch.nn.Linear(32, 32))
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.1)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    for _ in range(6):
        model(torch.randn(4, 32)).sum().backward()


def different_entry_points(rank, size):
    d, is_async = (dist if rank else torch_dist), rank == 1
    for call in (
        lambda **k: d.all_reduce(ones(6) if rank else ones(2, 3), **k),
        lambda **k: d.all_reduce(ones(2, dtype=torch.cfloat), **k),
        lambda **k: d.all_reduce(ones(2, dtype=torch.bool), **k),
        lambda **k: d.broadcast(ones(2, 3, 1) if rank else ones(1, 2, 3), 1, **k),
        lambda **k: d.gather(ones(2), None if rank else list(ones(size, 2)), **k),
        lambda **k: d.scatter(ones(2), None if rank else list(ones(size, 2)), **k),
        lambda **k: d.reduce_scatter_tensor(ones(2), ones(2 * size), **k),
        lambda **k: (
            d.all_gather_into_tensor(ones(2 * size), ones(2), **k)
            if rank
            else d.all_gather(list(ones(size, 2)), ones(2), **k)
        ),
        lambda **k: d.barrier(**k, **({"name": "é" * 300} if rank else {})),
    ):
        if handle := call(async_op=is_async):
            handle.wait()
    with torch.profiler.profile() if rank else contextlib.nullcontext():
        dist.all_reduce(ones(1))
    with torch_dist._coalescing_manager():
        d.all_reduce(ones(2))
        d.all_reduce(ones(3))


def sends_between_collectives(rank, size):
    for _ in range(3):
        if rank < 2:
            (dist.recv if rank else torch_dist.send)(ones(2), 1 - rank)
        dist.all_reduce(ones(1))
    torch_dist.monitored_barrier()


def legally_uneven_calls(rank, size):
    dist.all_gather([zeros(peer + 1, 2) for peer in range(size)], ones(rank + 1, 2))
    dist.reduce_scatter(zeros(rank), [ones(peer) for peer in range(size)])
    received, sent = [rank + 1] * size, list(range(1, size + 1))
    (dist if rank else torch_dist).all_to_all_single(
        zeros(sum(received)), ones(sum(sent)), received, sent
    )
    dist.all_to_all([zeros(rows) for rows in received], [ones(rows) for rows in sent])
    dist.all_gather_object([None] * size, "x" * 100 * rank)
    dist.all_reduce(torch.eye(4)[: rank + 1].sum(0).to_sparse())


def moves_in_other_shapes_and_as_bytes(rank, size):
    def formed(tensor):
        """Each rank has its own view of the same memory."""
        return [tensor.view(-1, 3), tensor.view(-1, 2), tensor.view(torch.uint8)][rank]

    def own():
        return torch.full((6,), rank + 1.0)

    everyones = torch.arange(1.0, size + 1).repeat_interleave(6)
    for d in (dist, torch_dist):
        d.broadcast(formed(received := own()), 0)
        assert received.eq(1).all()
        d.all_gather([*map(formed, (whole := zeros(6 * size)).split(6))], formed(own()))
        assert whole.equal(everyones)
        parts = None if rank else [*map(formed, (whole := zeros(6 * size)).split(6))]
        d.gather(formed(own()), parts)
        assert whole.equal(everyones)
        d.scatter(formed(received := zeros(6)), parts)
        assert received.equal(own())
        d.all_to_all_single(formed(whole := zeros(6 * size)), formed(own().repeat(size)))
        assert whole.equal(everyones)


def a_rank_far_ahead(rank, size):
    side = dist.new_group()
    if rank:
        dist.barrier(side)
    handles = [dist.all_reduce(ones(1 + step % 3), async_op=True) for step in range(4500)]
    if not rank:  # Reached only if async calls do not wait for a peer.
        dist.barrier(side)
    assert all(handle.wait() for handle in handles)


def threads(rank, size):
    def work(group, length):
        for _ in range(100):
            (dist if length % 2 else torch_dist).all_reduce(ones(length), group=group)

    groups = [dist.new_group(), dist.new_group()]
    running = [threading.Thread(target=work, args=(groups[n], 1 + n)) for n in range(2)]
    for thread in running[:: 1 if rank else -1]:
        thread.start()
    for thread in running:
        thread.join()
    assert counts() == [2, 100, 100]  # The first is of the calls of new_group.


def forked_data_loader_workers(rank, size):
    for _ in range(2):
        loader = torch.utils.data.DataLoader(
            ones(4, 2), num_workers=1, multiprocessing_context="fork"
        )
        for batch in loader:
            dist.all_reduce(batch)
    assert counts() == [8]


def calls_that_the_backend_rejects(rank, size):
    rejected = [
        lambda: torch_dist.all_gather([zeros(2)] * (size + 1), ones(2)),
        lambda: torch_dist.all_gather([zeros(3)] * size, ones(2)),
        lambda: dist.group.WORLD.broadcast(ones(2), size),
        lambda: torch_dist.all_reduce(ones(4).to_mkldnn()),
        lambda: dist.all_reduce(ones(4).to_mkldnn()),
    ]
    if torch.__version__ >= "2.13":  # Earlier Gloo takes it, and fails when it has half sent it.
        rejected.append(lambda: torch_dist.all_to_all_single(zeros(size, 2), ones(2, size).t()))
    for failing, is_late in itertools.product(([0], range(size)), (False, True)):
        for call in rejected:
            time.sleep(0.02 * (is_late == (rank == 0)))
            if rank in failing:
                with pytest.raises((RuntimeError, ValueError)):
                    call()
            dist.barrier()
    assert counts() == [4 * len(rejected)]


class Swallowing(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "c10d":
            raise LookupError
        return function(*args, **kwargs or {})


def calls_that_a_mode_keeps_from_being_sent(rank, size):
    x, column = ones(2), ones(2, 2)[:, 0]
    if rank == 0:
        with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
            dist.all_reduce(x)
        for call in (dist.barrier, lambda: dist.broadcast(x, 0), lambda: dist.all_reduce(column)):
            with Swallowing(), pytest.raises(LookupError):
                call()
    with FlopCounterMode(display=False) if rank else contextlib.nullcontext():
        dist.all_reduce(ones(3))
        dist.barrier()
    assert counts() == [2]


def groups_that_come_and_go(rank, size):
    for length in (1, 2, 3):
        group = dist.new_group()
        for _ in range(length):
            dist.all_reduce(ones(length), group=group)
        dist.barrier()
        dist.destroy_process_group(group)


PROGRAMS = [
    *(ddp_with_join, ddp_with_unused_parameters_or_a_static_graph, ddp_with_powersgd),
    *(different_entry_points, sends_between_collectives, legally_uneven_calls, a_rank_far_ahead),
    moves_in_other_shapes_and_as_bytes,
    *(
        threads,
        forked_data_loader_workers,
        calls_that_the_backend_rejects,
        calls_that_a_mode_keeps_from_being_sent,
        groups_that_come_and_go,
    ),
]


def end_quietly(lines):
    """Have the watchdogs compare everything, and expect no word of them."""
    torch_dist.barrier()
    dist.destroy_process_group()
    assert not lines


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
@pytest.mark.parametrize(("checks", "hosts"), [("on", 1), ("on", 3), ("strict", 3)])
@on_ranks(3)
def test_a_correct_program(rank, size, join, program, checks, hosts):
    lines = record_log()
    dist.configure(checks=checks)
    join(hosts=hosts)
    program(rank, size)
    end_quietly(lines)


@pytest.mark.slow
@on_ranks(3)
def test_correct_programs_under_the_eyes_of_the_watchdog(rank, size, join):
    lines = record_log()
    join(hosts=3)
    for program in (ddp_with_join, different_entry_points, legally_uneven_calls):
        program(rank, size)
        time.sleep(0.8)
    end_quietly(lines)


@on_ranks(2, timeout=120)
def test_torchs_compiled_collectives_against_eager(rank, join):
    def step(x):
        gathered = [torch.empty_like(x), torch.empty_like(x)]
        torch_dist.all_reduce(x)
        torch_dist.all_gather(gathered, x)
        return gathered[0] + gathered[1]

    lines = record_log()
    join()
    run = torch.compile(step, fullgraph=True, backend="aot_eager") if rank else step
    assert run(ones(2, 3)).tolist() == [[4] * 3] * 2
    assert counts() == [2]
    end_quietly(lines)


@pytest.mark.parametrize("checks", ["on", "strict"])
@on_ranks(3)
def test_ranks_that_do_not_run_safecoll(rank, join, checks):
    lines, d = record_log(), (torch_dist if rank == 1 else dist)
    dist.configure(checks=checks)
    join(init=d.init_process_group)
    for length in range(1, 50):
        d.all_reduce(ones(length))
    end_quietly(lines)


@on_ranks(2)
def test_destroy_and_init_again_on_one_store(rank, join, tmp_path):
    lines, store = record_log(), tcp_store(rank, tmp_path)
    dist.configure(checks="strict")
    for attempt, destroy in enumerate([dist, torch_dist, torch_dist, dist]):
        # Gloo needs fresh keys, which the checks must not rely on.
        join(
            store=torch_dist.PrefixStore(str(attempt), store),
            hosts=2,
            init=torch_dist.init_process_group,
        )
        with mock.patch.object(stores, "default_store", lambda: store):
            dist.watch()
        for _ in range(3):
            dist.all_reduce(ones(attempt + 1))
        assert counts() == [3]
        destroy.destroy_process_group()
    store.add("done", 1)
    while rank == 0 and store.add("done", 0) < 2:
        time.sleep(0.01)
    assert not lines
    assert not [thread for thread in threading.enumerate() if "safecoll" in thread.name]


@on_ranks(4)
def test_two_jobs_on_one_host(rank, join, tmp_path):
    lines, job = record_log(), rank // 2
    dist.configure(shm_dir=tmp_path)
    dist.init_process_group("gloo", f"file://{tmp_path}/store{job}", rank=rank % 2, world_size=2)
    for _ in range(200):
        dist.all_reduce(ones(job + 1))
    assert len(session.current.channel.shm.peers) == 1
    end_quietly(lines)


@pytest.mark.slow
def test_a_torchrun_restart_after_a_mismatch():
    output = torchrun(
        """
        import os, time, torch, safecoll as dist
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        store, rank, size = next(dist.rendezvous("env://"))
        # Some torch versions reuse Gloo's keys after a restart, and then fail to connect.
        store = dist.PrefixStore(f"{attempt}", store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
        dist.all_reduce(torch.ones(5 if attempt else 1 + rank))
        time.sleep(0.5)
        dist.barrier()
        print(f"attempt {attempt} ends", flush=True)
        """,
        "--max-restarts=1",
    )
    assert "ranks disagree" in output and output.count("attempt 1 ends") == 2


@pytest.mark.parametrize("hosts", [1, 2])
@on_ranks(2)
def test_one_patched_block_after_another(rank, join, hosts):
    lines = record_log()
    join(init=torch_dist.init_process_group, hosts=hosts)
    time.sleep(0.5 * rank)
    for length in (0, 0, 1, 2, 0, 3):
        with dist.patch():
            for _ in range(length):
                torch_dist.all_reduce(ones(length))
    assert not lines
    with dist.patch(), pytest.raises(dist.MismatchError):
        torch_dist.barrier() if rank else torch_dist.all_reduce(ones(1))
