"""The checks cannot break or stall a job through its store, and they clean up in it."""

import os
import sys
import threading
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as torch_dist
from torch import ones

import safecoll as dist
from benchmarks.many_ranks import Simulation
from safecoll._checks import session
from safecoll._checks.record.events import Receipt
from safecoll._checks.record.fingerprint import Fingerprint
from tests import job
from tests.checks.test_across_hosts import go_wrong_unseen
from tests.proxy import Proxy
from tests.ranks import on_ranks, record_log, tcp_store

# On torch 2.4, a store behind a relay can hang without safecoll too.
needs_a_relay = pytest.mark.skipif(torch.__version__ < "2.5", reason="needs a relay")


def join_through_a_proxy(rank, join, folder, **options):
    proxy = Proxy(tcp_store(rank, folder).port)
    store = torch_dist.TCPStore("127.0.0.1", proxy.port, wait_for_workers=False)
    join(store=store, hosts=2, **options)
    dist.barrier()
    return proxy


@needs_a_relay
@on_ranks(2)
def test_a_distant_store_costs_one_budget_and_barriers_are_still_compared(rank, join, tmp_path):
    proxy, slow_calls = join_through_a_proxy(rank, join, tmp_path), 0
    proxy.delay = 0.1
    for length in range(1, 400):
        start = time.monotonic()
        dist.all_reduce(ones(length))
        slow_calls += time.monotonic() - start >= proxy.delay
    assert 10 <= slow_calls <= 9 / proxy.delay
    with pytest.raises(dist.MismatchError):
        dist.all_reduce(ones(1), "max" if rank else "sum")
        dist.barrier()


@needs_a_relay
@on_ranks(2)
def test_a_slow_store_never_holds_a_call_until_the_groups_timeout(rank, join, tmp_path):
    proxy = join_through_a_proxy(rank, join, tmp_path, timeout=timedelta(seconds=6))
    for group in [dist.new_group() for _ in range(20)] * 3:
        dist.all_reduce(ones(1), group=group)
    proxy.delay = 0.5 * rank
    dist.barrier()  # Comparing all groups first would take 10 s, and rank 0 would time out.


@needs_a_relay
@on_ranks(2)
def test_a_rank_adds_one_connection(rank, join, tmp_path):
    proxy = join_through_a_proxy(rank, join, tmp_path)
    time.sleep(1.5)  # The start-up check and the watchdog now both use the store.
    assert "safecoll-start-up" in [each.name for each in threading.enumerate()]
    assert proxy.most_connections == 2
    dist.barrier()


@on_ranks(2)
def test_waiting_for_a_late_rank_in_a_blocking_call_is_not_charged(rank, join):
    join(hosts=2)
    dist.barrier()
    for length in range(1, 4):
        time.sleep(0.8 * rank)
        dist.all_reduce(ones(length))
    assert session.current._precheck.budget.left > 8


@pytest.mark.parametrize("hosts", [1, 2])
@on_ranks(2)
def test_a_job_starts_again_on_its_port_whichever_rank_ends_first(
    rank,
    join,
    hosts,
    port,
    tmp_path,
):
    (own := tmp_path / f"host{rank % hosts}").mkdir(exist_ok=True)
    dist.configure(shm_dir=own)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    lines = record_log()
    for late in (0, 1, None, 0):
        dist.init_process_group("gloo", rank=rank, world_size=2, timeout=timedelta(seconds=10))
        dist.all_reduce(total := ones(1))
        dist.barrier()
        time.sleep(0.5 * (rank == late))
        dist.destroy_process_group()
        assert total == 2 and not lines


@on_ranks(1)
def test_another_version_finds_none_of_this_ones_records(join, tmp_path):
    join(shm_dir=tmp_path, store=(store := dist.HashStore()))
    assert not list(tmp_path.glob(f"safecoll-{os.getuid()}-*"))  # Those of version 0.4.0.
    assert list(tmp_path.glob("safecoll-v3-*/0.table"))
    assert session.current.channel.store.prefix.startswith("safecoll/v3/")
    assert store.check([f"{session.current.channel.store.prefix}joined/0"])


def inquiry_keys(simulation):
    return [key for key in simulation.store.values if key.startswith("inquiry/")]


def stall_once(simulation):
    for observer in simulation.observers[1:]:
        observer.record(Fingerprint("barrier"), Receipt())
    while not inquiry_keys(simulation):
        simulation.tick()
    # The first inquiry may be rank 0's, about the suspended rank, and come too soon for a warning.
    for _ in range(20):
        simulation.tick()
    simulation.observers[0].record(Fingerprint("barrier"), Receipt())
    for _ in range(30):
        simulation.tick()


@on_ranks(1)
def test_finished_inquiries_are_erased_and_a_rank_that_missed_them_catches_up(join):
    lines, simulation = record_log(), Simulation(4)
    simulation.work(2)
    suspended = simulation.watchdogs.pop()
    for _ in range(2):
        stall_once(simulation)
        assert not inquiry_keys(simulation)
    assert sum("have been waiting" in line for line in lines) == 2
    simulation.watchdogs.append(suspended)
    simulation.mismatch(lambda rank: Fingerprint("barrier" if rank else "gather"))


def destroy_with_torch(rank, join, keeps_the_group):
    join(hosts=2)
    kept = dist.group.WORLD if keeps_the_group else None
    go_wrong_unseen(rank, 1)
    torch_dist.destroy_process_group()
    del kept


@pytest.mark.parametrize("keeps_the_group", [False, True])
def test_the_last_call_is_compared_if_torch_destroys_the_group(keeps_the_group):
    statuses, outputs = job.run(destroy_with_torch, keeps_the_group)
    assert statuses == [1, 1] and all("ranks disagree" in each for each in outputs), outputs


def exit_where_no_thread_can_start(rank, join, folder):
    os.makedirs(own := f"{folder}/host{rank}")
    join(shm_dir=own)
    go_wrong_unseen(rank, 1)
    if sys.version_info < (3, 12):  # As Python 3.12 does once it is exiting.
        refusal = RuntimeError("can't create new thread at interpreter shutdown")
        mock.patch.object(threading.Thread, "start", side_effect=refusal).start()


def test_a_job_on_a_file_store_makes_its_last_comparison_without_new_threads(tmp_path):
    statuses, outputs = job.run(exit_where_no_thread_can_start, str(tmp_path))
    assert statuses == [1, 1] and all("ranks disagree" in each for each in outputs), outputs
