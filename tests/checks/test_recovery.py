"""Whatever happens to the checks, the job goes on, and they work again when they can."""

import gc
import os
import re
import shutil
import signal
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as torch_dist
from torch import ones

import safecoll as dist
from safecoll._checks import session, times
from safecoll._checks.exchange import tcp
from safecoll._checks.record.events import Receipt
from safecoll._checks.record.fingerprint import Fingerprint
from safecoll._checks.watchdog.inbox import Inbox, Restart
from safecoll._torch import stores
from tests.ranks import eventually, on_ranks, record_log, tcp_store


def assert_still_checked(rank, group=None):
    with pytest.raises(dist.MismatchError):
        dist.barrier(group) if rank else dist.all_reduce(ones(1), group=group)


class Flaky(torch_dist.Store):
    """A store in Python with only the basic methods, and those in `also`."""

    def __init__(self, inner, also=()):
        super().__init__()
        self.failures = 0
        for name in ("set", "get", "add", "wait", *also):
            setattr(self, name, self._method(getattr(inner, name), name in also))

    def _method(self, call, may_fail):
        def method(*args):
            if may_fail and self.failures:
                self.failures -= 1
                raise ConnectionError("a hiccup")
            return call(*args)

        return method


@pytest.mark.parametrize("checks", ["on", "strict"])
@on_ranks(2)
def test_after_one_store_error(rank, join, tmp_path, checks):
    flaky = Flaky(tcp_store(rank, tmp_path), also=["compare_set", "append", "delete_key"])
    dist.configure(checks=checks)
    join(store=flaky, hosts=2)
    dist.barrier()
    flaky.failures = 1
    dist.barrier()
    eventually(lambda: not flaky.failures)
    assert_still_checked(rank)
    dist.destroy_process_group()


@pytest.mark.parametrize("hosts", [1, 2])
@on_ranks(2)
def test_a_store_without_compare_set(rank, join, tmp_path, hosts):
    lines, basic = record_log(), Flaky(tcp_store(rank, tmp_path))
    dist.configure(checks="strict")
    join(store=basic, hosts=hosts, init=torch_dist.init_process_group)
    time.sleep(0.3 * rank)  # Until it is on the board, a rank seems to be on another host.
    dist.watch()
    with pytest.raises(ZeroDivisionError):
        dist.run_on_main(lambda: 1 / 0)
    assert dist.run_on_main(int) == 0
    if hosts == 1:
        assert not lines
        assert_still_checked(rank)
    else:
        [warning] = lines
        assert "other hosts are not checked" in warning
        dist.barrier()


@on_ranks(2)
def test_a_store_that_stops_and_goes_on(rank, join, tmp_path):
    if rank == 0 and not (server := os.fork()):
        tcp_store(0, tmp_path)
        time.sleep(30)
        os._exit(0)
    lines, times.REQUEST = record_log(), 0.5
    dist.configure(checks="strict")
    join(store=tcp_store(1, tmp_path), hosts=2)
    try:
        dist.barrier()
        if rank == 0:
            os.kill(server, signal.SIGSTOP)
        for _ in range(20):
            dist.all_reduce(ones(1))
        assert len(lines) == 1 and "store cannot be reached" in lines[0]
        if rank == 0:
            os.kill(server, signal.SIGCONT)
        eventually(lambda: not session.current.channel.store.failure)
        dist.barrier()
        with pytest.raises(dist.MismatchError):
            dist.all_reduce(ones(1 + rank))
    finally:
        dist.destroy_process_group()
        if rank == 0:
            os.kill(server, signal.SIGKILL)


@pytest.mark.parametrize("checks", ["on", "strict"])
@pytest.mark.parametrize("fault", ["raises", "hangs"])
@on_ranks(1)
def test_checks_that_cannot_start(join, checks, fault):
    lines, times.JOINING_THE_STORE = record_log(), 0.2
    join(init=torch_dist.init_process_group)
    dist.configure(checks=checks)
    broken = mock.Mock()
    broken.compare_set.side_effect = (
        OSError("no") if fault == "raises" else lambda *_: time.sleep(9)
    )
    with mock.patch.object(stores, "default_store", lambda: broken):
        if checks == "strict":
            with pytest.raises(RuntimeError, match=r'could not start \(no.*checks is "strict"'):
                dist.watch()
        else:
            dist.watch()
    assert len(lines) == (checks == "on") and not session.current
    dist.watch()
    assert session.current


@pytest.mark.parametrize("failing", [[0], [0, 1]])
@on_ranks(2)
def test_checks_that_fail_late_in_their_start_leave_nothing_running(rank, join, failing):
    def refuse(library, name, *arguments, **options):
        if name == "barrier":  # As torch 2.4 does if another library has a kernel there.
            raise RuntimeError("there's already a kernel registered")
        register(library, name, *arguments, **options)

    lines, register = record_log(), torch.library.Library.impl
    dist.configure(fail_after=1)
    with mock.patch.object(torch.library.Library, "impl", refuse if rank in failing else register):
        join()
    for _ in range(12):
        time.sleep(0.2 * rank)
        dist.all_reduce(ones(1))
    time.sleep(2)
    dist.barrier()
    assert len(lines) == (rank in failing) and all("could not start" in line for line in lines)
    if rank in failing:
        assert not [each for each in threading.enumerate() if "safecoll" in each.name]
        assert not torch._C._dispatch_has_kernel_for_dispatch_key(
            "c10d::allreduce_", "BackendSelect"
        )


@on_ranks(2)
def test_after_the_shared_folder_is_deleted(rank, join, tmp_path):
    lines = record_log()
    (tmp_path / "shm").mkdir(exist_ok=True)
    join(shm_dir=tmp_path / "shm")
    dist.barrier()
    if rank == 0:
        shutil.rmtree(tmp_path / "shm", ignore_errors=True)
    dist.barrier()
    group = dist.new_group()
    with pytest.raises(dist.MismatchError, match=r"rank 0 .*float32\[1\].*\n +rank 1 ") as caught:
        dist.all_reduce(ones(1 + rank), group=group)
    assert "Not there" not in str(caught.value) and not lines


@on_ranks(2)
def test_a_call_that_is_taken_back_after_a_peer_has_seen_it(rank, join):
    lines = record_log()
    join()
    dist.barrier()
    if rank == 0:  # As when a backend rejects a call for a reason that nobody could foresee.
        observer = session.observer_of(dist.group.WORLD, "cpu")
        with mock.patch.object(session.current.watchdog, "step"):  # It answers only afterwards.
            observer.record(Fingerprint("gather"), receipt := Receipt())
            eventually(lambda: observer.call_log.call_in_shm(1, 2))
            observer.call_log.retract(receipt.call_id)
    else:
        time.sleep(0.2)
    dist.all_reduce(total := ones(1))
    assert (total, lines) == (2, [])
    assert_still_checked(rank)


@on_ranks(2)
def test_a_peer_that_did_not_answer_is_trusted_again(rank, join, tmp_path):
    lines, times.FIRST_DISTRUST = record_log(), 0.5
    dist.configure(checks="strict")
    join(hosts=2)
    dist.barrier()
    if rank:  # It publishes a call that it never makes, and is silent when asked about it.
        observer = session.observer_of(dist.group.WORLD, "cpu")
        with mock.patch.object(session.current.watchdog, "step"):
            observer.record(Fingerprint("gather"), receipt := Receipt())
            observer.call_log.retract(receipt.call_id)
            (tmp_path / "silent").touch()
            eventually((tmp_path / "doubted").exists)
    else:
        eventually((tmp_path / "silent").exists)
    handle = dist.all_reduce(ones(1), async_op=True)
    if rank == 0:
        assert "raises no error" in lines[0]
        (tmp_path / "doubted").touch()
    handle.wait()
    time.sleep(0.6 + 0.3 * (rank == 0))  # Rank 0 comes later, so it must believe rank 1.
    with pytest.raises(dist.MismatchError):
        dist.all_reduce(ones(1 + rank))
    dist.destroy_process_group()


@pytest.mark.parametrize("hosts", [1, 2])
@pytest.mark.parametrize("first", [0, 1])
@on_ranks(2)
def test_a_restart_after_only_one_rank_had_started_its_checks(rank, join, tmp_path, hosts, first):
    shared, lines = tcp_store(rank, tmp_path), record_log()
    if rank == 0:  # Rank 0's process before the restart.
        if not (earlier := os.fork()):
            from safecoll._checks.exchange import rounds

            rounds.join(tcp_store(1, tmp_path), 0)
            os._exit(0)
        os.waitpid(earlier, 0)
    dist.configure(checks="strict")
    join(store=shared, hosts=hosts, init=torch_dist.init_process_group)
    time.sleep(0.3 * (rank != first))
    with mock.patch.object(stores, "default_store", lambda: shared):
        dist.watch()
    dist.barrier()
    assert not lines
    with pytest.raises(dist.MismatchError):
        dist.all_reduce(ones(1 + 1000 * rank))
    dist.destroy_process_group()


@on_ranks(2)
def test_the_collector_may_run_inside_the_watchdog(rank, join):
    class Garbage:
        def __init__(self):
            self.cycle, self.local = self, threading.local()

        def __del__(self):
            if not is_done:
                Garbage()

    is_done = False
    dist.configure(stall_after=0.2)
    join()
    Garbage()
    gc.set_threshold(1)
    time.sleep(1.5 * rank)
    dist.barrier()
    is_done = True
    assert gc.isenabled()
    gc.disable()
    time.sleep(0.5)
    assert not gc.isenabled()


@on_ranks(1)
def test_settings_may_change_while_other_threads_call(join):
    def work(module, group):
        while not is_done:
            module.all_reduce(tensor := ones(2, 2), group=group)
            module.all_gather([ones(2)], tensor[:, 0].contiguous(), group)
            dist.all_reduce(tensor[:, 0], group=group, async_op=True).wait()
            rounds.append(module)

    join()
    is_done, rounds, failures = False, [], []
    threading.excepthook = failures.append
    threads = [
        threading.Thread(target=work, args=(m, dist.new_group())) for m in (dist, torch_dist)
    ]
    sys.setswitchinterval(1e-5)
    for thread in threads:
        thread.start()
    eventually(lambda: len(set(rounds)) == 2)
    for step in range(60):
        dist.configure(checks=["off", "on", "strict"][step % 3], nccl=["direct", "torch"][step % 2])
        dist.watch()
    is_done = True
    for thread in threads:
        thread.join()
    assert not failures
    dist.configure(checks="off")
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", "BackendSelect")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it counts descriptors in /proc")
@pytest.mark.parametrize("destroyer", ["safecoll", "torch"])
@on_ranks(2)
def test_destroyed_groups_leave_no_files_or_descriptors(rank, join, tmp_path, destroyer):
    def held():
        gc.collect()
        mapped = Path("/proc/self/maps").read_text().count(str(tmp_path))
        return len(os.listdir("/proc/self/fd")), mapped

    def life(attempt):
        join(shm_dir=tmp_path, init_method=f"file://{tmp_path}/store{attempt}")
        kept = []
        for _ in range(5):
            dist.all_reduce(ones(1), group=(group := dist.new_group()))
            module.destroy_process_group(group)
            kept += [group] * (
                module is dist
            )  # Its own function does not wait for the last reference.
        del group
        if attempt == 0:
            # One for each rank stays: that of the calls of new_group.
            eventually(lambda: len(list(tmp_path.glob("safecoll-*/*window*"))) > 2)
            eventually(lambda: len(list(tmp_path.glob("safecoll-*/*window*"))) == 2)
        dist.barrier()
        module.destroy_process_group()

    module = dist if destroyer == "safecoll" else torch_dist
    life(0)
    before = held()
    for attempt in (1, 2, 3):
        life(attempt)
    assert held() == before == (before[0], 0)
    eventually(lambda: not list(tmp_path.glob("safecoll-*")))


@on_ranks(1)
def test_the_tcp_client_speaks_torchs_protocol(join):
    server = torch_dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    client, large = tcp.connector(server)(5), os.urandom(300_000)
    client.set("key", b"a")
    client.append("key", large)
    assert client.compare_set("key", b"other", b"b") == server.get("key") == b"a" + large
    assert (client.add("count", 2), server.add("count", 3), client.add("count", -1)) == (2, 5, 4)
    client.delete_key("key")
    assert not server.check(["key"])
    header = Path(torch.__file__).parent / "include/torch/csrc/distributed/c10d/TCPStoreBackend.hpp"
    if header.exists():
        names = re.findall(
            r"\w+", re.search(r"QueryType : uint8_t \{(.*?)\}", header.read_text(), re.S)[1]
        )
        assert {name: names.index(name) for name in tcp.QUERIES} == tcp.QUERIES


@on_ranks(2)
def test_a_mismatch_is_raised_although_the_watchdog_is_stuck(rank, join):
    record_log()
    times.STUCK_WATCHDOG = 0.5
    join()
    dist.barrier()
    call_log = session.observer_of(dist.group.WORLD, "cpu").call_log
    with mock.patch.object(session.current.watchdog, "step"):
        if rank:
            eventually(lambda: call_log.call_in_shm(0, 2))
            with pytest.raises(dist.MismatchError, match=r"float32\[2\]"):
                dist.all_reduce(ones(2))
        else:
            with pytest.raises(RuntimeError):
                dist.all_reduce(ones(1))


def test_looking_at_an_empty_inbox_never_blocks_and_a_message_ends_a_wait():
    def look_often():
        for _ in range(200_000):
            list(Inbox().take())

    (looking := threading.Thread(target=look_often, daemon=True)).start()
    looking.join(60)
    assert not looking.is_alive()
    inbox, message = Inbox(), Restart()
    assert not list(inbox.take())
    threading.Timer(0.05, inbox.post, [message]).start()
    assert list(inbox.take(3600)) == [message]
