"""The checks never take a job down, and leave nothing behind."""

import gc
import os
import pickle
import resource
import signal
import stat
import threading
import time
import weakref
import zlib

import pytest
import torch
import torch.distributed as torch_dist
from torch import ones

import safecoll as dist
from safecoll._checks import session
from safecoll._checks.record.events import Receipt
from tests.programs import python
from tests.ranks import eventually, on_ranks, record_log, tcp_store


def traces(shm_dir):
    """Whether there is a kernel, a thread and a file."""
    return (
        torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", "BackendSelect"),
        any("safecoll" in thread.name for thread in threading.enumerate()),
        bool(os.listdir(shm_dir)),
    )


@on_ranks(1)
def test_off_leaves_no_hook_thread_or_file(join, tmp_path):
    dist.configure(checks="off")
    join(shm_dir=tmp_path)
    dist.watch()
    dist.all_reduce(ones(1))
    assert traces(tmp_path) == (False,) * 3
    for end in (lambda: dist.configure(checks="off"), torch_dist.destroy_process_group):
        dist.configure(checks="on")
        dist.watch()
        dist.watch()
        dist.all_reduce(ones(1))
        assert traces(tmp_path) == (True,) * 3
        assert [group.call_log.count for group in session.current.registry.groups] == [1]
        end()
        assert traces(tmp_path) == (False,) * 3


@pytest.mark.parametrize("fault", ["missing", "full", "read-only"])
@on_ranks(2)
def test_without_shared_memory_the_watchdog_still_works(rank, join, tmp_path, fault):
    lines, store = record_log(), tcp_store(rank, tmp_path)
    if fault == "full":  # To a writer, a limit on file size looks like a full disk.
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, 2**19))
    folders = {"missing": tmp_path / "none", "full": tmp_path, "read-only": "/proc/sys"}
    join(store=store, shm_dir=folders[fault])
    dist.all_reduce(ones(1))
    assert len(lines) == 1 and "shared memory in" in lines[0]
    with pytest.raises(dist.MismatchError):
        dist.barrier() if rank else dist.all_reduce(ones(1))
    dist.destroy_process_group()
    assert not list(tmp_path.glob("safecoll-*"))


@on_ranks(3)
def test_without_the_store_the_board_still_works(rank, join, tmp_path):
    if rank == 0 and not (server := os.fork()):  # The store gets a process that can be ended.
        _store = tcp_store(0, tmp_path)
        time.sleep(60)
        os._exit(0)
    lines = record_log()
    dist.configure(checks="strict")
    join(store=tcp_store(1, tmp_path), hosts=2)
    dist.barrier()
    if rank == 0:
        os.kill(server, signal.SIGKILL)
        os.waitpid(server, 0)
    for _ in range(5):
        dist.all_reduce(ones(1))
    assert len(lines) == 1 and "store cannot be reached" in lines[0]
    if rank < 2:
        with pytest.raises(dist.MismatchError):
            dist.all_reduce(ones(1 + rank))


@pytest.mark.slow
def test_files_are_private_and_those_of_killed_jobs_are_swept(tmp_path):
    program = """
        import os, signal, safecoll as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        if os.environ["END"] == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
    """
    for _ in range(2):
        python(program, status=-9, env={"SAFECOLL_SHM_DIR": str(tmp_path), "END": "kill"})
        [folder] = tmp_path.iterdir()
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())]
    assert modes == [0o700, 0o600]
    assert not python(program, env={"SAFECOLL_SHM_DIR": str(tmp_path), "END": "exit"}).count(
        "safecoll"
    )
    assert not list(tmp_path.iterdir())


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@on_ranks(2)
def test_what_a_peer_publishes_is_only_data(rank, join, tmp_path):
    lines = record_log()
    dist.configure(checks="strict")
    join(hosts=2)
    dist.barrier()
    call_log, store = (
        session.observer_of(dist.group.WORLD, "cpu").call_log,
        session.current.channel.store,
    )
    junk = pickle.dumps(Marker(str(tmp_path / "unpickled")))
    if rank == 0:
        store.put(f"{call_log.key}/strict/2", junk)
        store.put("inquiry/0", zlib.compress(junk))
        store.put("inquiries", b"1")
    assert "could not use what a peer published" in eventually(lambda: lines)[0]
    for _ in range(3):
        dist.all_reduce(ones(1))
    assert len(lines) == 1 and not (tmp_path / "unpickled").exists()


@on_ranks(2)
def test_no_tensor_is_kept_alive(rank, join):
    join()
    kept = []
    for call in (dist.all_reduce, torch_dist.all_reduce, lambda t: dist.all_reduce(t[: 1 + rank])):
        tensor = ones(2)
        kept.append(weakref.ref(tensor))
        try:
            call(tensor)
        except dist.MismatchError:
            kept.append(lambda: None)
        del tensor
    assert len(kept) == 4
    eventually(lambda: gc.collect() >= 0 and not any(reference() is not None for reference in kept))


@on_ranks(2)
def test_a_rank_in_a_round_left_over_from_before_a_restart_raises_nothing(rank, join, tmp_path):
    lines = record_log()
    dist.configure(checks="strict")
    join(hosts=2)
    dist.barrier()
    if rank:  # What it left in the store is now all that remains of rank 1 in this round.
        observer = session.observer_of(dist.group.WORLD, "cpu")
        observer.record(observer.call_log.event_at(1).fingerprint, Receipt())
        session.stop()
        (tmp_path / "stopped").touch()
    eventually((tmp_path / "stopped").exists)
    dist.all_reduce(ones(1))
    assert rank or "raises no error" in lines[0]


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ({"checks": "yes"}, "on, warn, strict, debug, off"),
        ({"stall_after": 0}, "above 0"),
        ({"stall_after": 10**400}, "out of range"),
        ({"fail_after": -(10**5000)}, "out of range"),
        ({"shm_dir": 3}, "path"),
    ],
)
def test_a_bad_setting_names_the_valid_ones(setting, words):
    with pytest.raises(ValueError, match=words):
        dist.configure(**setting)
