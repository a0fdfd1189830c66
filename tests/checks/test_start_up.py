"""The start-up check explains a job that does not start, and leaves one that does alone."""

import itertools
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as torch_dist

import safecoll as dist
from benchmarks import hosts, start_up
from safecoll._checks.devices import RankGpus
from safecoll._checks.start_up import detector
from tests import job, programs, ranks
from tests.checks.test_acting import status
from tests.ranks import eventually, on_ranks, record_log

WAYS = ["env", "tcp", "file", "store"]


def start(way, rank, size, port, folder, *, module=dist, serves=None, seconds=60):
    options = {"rank": rank, "world_size": size, "timeout": timedelta(seconds=seconds)}
    if way == "env":
        variables = {"RANK": options.pop("rank"), "WORLD_SIZE": options.pop("world_size")}
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        os.environ.update({name: str(value) for name, value in variables.items()})
    elif way == "store":
        options["store"] = ranks.tcp_store(rank if serves is None else not serves, folder)
    else:
        options["init_method"] = f"tcp://127.0.0.1:{port}" if way == "tcp" else f"file://{folder}/f"
    module.init_process_group("gloo", **options)


def meet(folder, rank, size):
    """Without a group."""
    (folder / f"here-{rank}").touch()
    eventually(lambda: len(list(folder.glob("here-*"))) == size, 40)


@pytest.mark.parametrize("way", WAYS)
@on_ranks(3)
def test_a_late_rank_is_named_once_and_the_job_goes_on(rank, join, way, port, tmp_path):
    lines, reports = record_log(), []
    dist.configure(stall_after=1.5, on_report=reports.append, report_dir=tmp_path / "reports")
    if rank == 1:
        eventually(lambda: list(tmp_path.glob("reports/*.json")))
    start(way, rank, 3, port, tmp_path)
    [text] = itertools.chain(*dist.functional.all_gather_object(lines))
    assert "Not registered: rank 1 of 3" in text and "only a warning" in text
    assert re.search(rf"ranks 0,2 +on {socket.gethostname()} +torch \S+ +test_start_up.py", text)
    [saved] = [json.loads(path.read_text()) for path in tmp_path.glob("reports/*.json")]
    assert (saved["kind"], saved["suspects"], saved["is_fatal"]) == ("stall", [1], False)


@pytest.mark.parametrize("is_patched", [False, True])
@on_ranks(2)
def test_fail_after_raises_on_the_ranks_that_came(rank, join, is_patched, port, tmp_path):
    dist.configure(fail_after=1.5)
    if is_patched:
        dist.patch()
    with pytest.raises(dist.StallError, match="Not registered: ranks 2-3 of 4"):
        start("env", rank, 4, port, tmp_path, module=torch_dist if is_patched else dist)
    assert not dist.is_initialized()


@pytest.mark.parametrize(("way", "taken"), [("env", [0, 1, 1]), ("store", [2, 1, 1])])
@on_ranks(3)
def test_two_processes_with_one_rank(rank, join, way, taken, port, tmp_path):
    """Rank 0 never gets to Gloo here, so all wait on the store."""
    (tmp_path / f"pid-{rank}").write_text(str(os.getpid()))
    with pytest.raises(dist.MismatchError, match="registered as rank 1") as caught:
        start(way, taken[rank], 4, port, tmp_path, serves=rank == 0)
    for twin in (1, 2):
        pid = (tmp_path / f"pid-{twin}").read_text()
        assert f"rank 1 of 4 is pid {pid} on {socket.gethostname()}" in str(caught.value)
    meet(tmp_path, rank, 3)


def start_with_a_twin(rank, join, port):
    start("env", min(rank, 1), 3, port, None)


def test_a_twin_that_fills_the_job_ends_every_process_with_the_report(port):
    """Gloo may leave a twin waiting for a connection that goes to the other. It cannot raise."""
    statuses, outputs = job.run(start_with_a_twin, port, ranks=3, seconds=30)
    assert statuses == [1, 1, 1], outputs
    assert all("MismatchError: several processes have registered as rank 1" in x for x in outputs)


@on_ranks(3)
def test_another_world_size(rank, join, port, tmp_path):
    with pytest.raises(dist.MismatchError, match="world size\n  rank 0 of 4 is pid") as caught:
        start("tcp", rank, 3 if rank else 4, port, tmp_path)
    assert caught.value.report["suspects"] == [0]


@on_ranks(2)
def test_under_warn_it_is_only_logged(rank, join, port, tmp_path):
    lines = record_log()
    dist.configure(checks="warn")
    with pytest.raises(RuntimeError) as caught:
        start("tcp", rank, 3 + rank, port, tmp_path, seconds=4)
    assert not isinstance(caught.value, dist.MismatchError) and "world size" in lines[0]


@on_ranks(2)
def test_the_report_is_logged_beside_torchs_timeout(rank, join, port, tmp_path):
    lines = record_log()
    with pytest.raises(RuntimeError) as caught:
        start("env", rank, 3, port, tmp_path, seconds=5 + 3 * rank)
    assert not hasattr(caught.value, "report")
    assert rank or "Not registered: rank 2 of 3" in lines[0]


@on_ranks(1)
def test_a_store_that_refuses(join, port, tmp_path):
    dist.configure(fail_after=1)
    with pytest.raises(dist.StallError, match=f"127.0.0.1:{port}, and the connection is refused"):
        start("env", 1, 2, port, tmp_path)


OWN = detector.Process(1, 4, "node1", 7, "", "2", "token", "0", "train.py:3", seconds=60)


@pytest.mark.parametrize(
    ("host", "failure", "variables", "words"),
    [
        ("nod0", socket.gaierror(), {}, "no such name"),
        ("node0", TimeoutError(), {}, "no answer"),
        ("localhost", ConnectionRefusedError(), {"LOCAL_WORLD_SIZE": "2"}, "has several hosts"),
        ("127.0.0.1", ConnectionRefusedError(), {"LOCAL_WORLD_SIZE": "4"}, "rank 0 has started"),
        ("node0", ConnectionRefusedError(), {"LOCAL_WORLD_SIZE": "2"}, "rank 0 has started"),
    ],
)
def test_why_a_store_cannot_be_reached(host, failure, variables, words):
    assert words in detector.unreachable_store(OWN, (host, 1), failure, 99, variables).text


@pytest.mark.parametrize(
    ("step", "is_told"), [("", True), ("-6", True), ("4294967291", True), ("0", False)]
)
def test_a_lone_task_of_a_slurm_job_is_told_of_srun(step, is_told):
    variables = {"SLURM_JOB_ID": "5", "SLURM_STEP_ID": step}
    assert ("srun" in detector.absence_among(OWN, [OWN], 99, variables).text) == is_told


@pytest.mark.parametrize("way", WAYS)
@on_ranks(3)
def test_a_healthy_start_with_a_rank_on_plain_torch(rank, join, way, port, tmp_path):
    lines = record_log()
    start(way, rank, 3, port, tmp_path, module=torch_dist if rank == 1 else dist)
    for _ in range(2):
        torch_dist.all_reduce(total := torch.ones(1))
    eventually(lambda: "safecoll-start-up" not in [each.name for each in threading.enumerate()])
    assert total == 3 and not lines


@on_ranks(3)
def test_a_store_from_before_a_restart_misleads_nobody(rank, join, tmp_path):
    """Its keys show other ranks, other world sizes, and a fatal report."""
    with pytest.raises(dist.MismatchError):
        store = ranks.tcp_store(rank, tmp_path)
        dist.init_process_group("gloo", store=store, rank=rank + 3, world_size=7 + rank)
    meet(tmp_path, rank, 3)
    store, lines = ranks.tcp_store(1, tmp_path), record_log()
    dist.configure(stall_after=1.5, report_dir=tmp_path / "reports")
    if rank == 2:
        eventually(lambda: list(tmp_path.glob("reports/*.json")))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=3)
    [text] = itertools.chain(*dist.functional.all_gather_object(lines))
    assert "Not registered: rank 2 of 3" in text


@on_ranks(4)
def test_two_jobs_on_one_store_and_ranks_that_change_places(rank, join, tmp_path):
    store, lines = ranks.tcp_store(rank, tmp_path), record_log()
    for turn in range(2):
        own = dist.PrefixStore(f"{rank // 2}/{turn}", store)
        dist.init_process_group("gloo", store=own, rank=(rank + turn) % 2, world_size=2)
        time.sleep(0.6)
        dist.destroy_process_group()
    assert not lines


@pytest.mark.slow
@on_ranks(3)
def test_status_sees_other_hosts_during_the_start(rank, join, port, tmp_path):
    (own := tmp_path / f"host{rank}").mkdir()
    dist.configure(shm_dir=own)
    if rank == 2:
        [found] = eventually(lambda: json.loads(status(tmp_path / "host1", "--json"))["jobs"])
        states = [(each["rank"], each["state"]) for each in found["ranks"]]
        assert states == [(2, "absent"), (0, "starting"), (1, "starting")]
    start("env", rank, 3, port, tmp_path)
    assert [name for name in os.listdir(own) if "starting" in name] == []


def test_a_large_job_takes_no_more_requests_of_each_rank():
    small, large = (start_up.simulate([(r, n) for r in range(n)], 12)[0] / n for n in (64, 4096))
    assert large <= small


def test_a_large_job_hears_of_a_rank_that_is_taken_twice():
    _, callers = start_up.simulate([(max(rank, 1), 2048) for rank in range(2048)], 25)
    assert {each.fatal.suspects for each in callers} == {(1,)}


def start_in_namespaces(places, variables):
    """`places` has each rank's namespace, 0 or 1, and its MASTER_ADDR. Returns their outputs."""
    if not (os.geteuid() == 0 and shutil.which("ip")):
        pytest.skip("needs root and ip")
    if subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip("cannot make a network namespace")
    program = [sys.executable, "-c", "import safecoll; safecoll.init_process_group('gloo')"]
    shared = {"MASTER_PORT": "29500", "WORLD_SIZE": str(len(places)), "LOCAL_WORLD_SIZE": "1"}
    shared |= {"SAFECOLL_FAIL_AFTER": "8", **variables}

    def run(rank):
        host, address = places[rank]
        command = ["ip", "netns", "exec", names[host], *program]
        own = {"RANK": str(rank), "MASTER_ADDR": address}
        return programs.run(command, env=shared | own, status=1, timeout=60)

    with hosts.namespaces() as names, ThreadPoolExecutor(len(places)) as pool:
        return list(pool.map(run, range(len(places))))


@pytest.mark.slow
def test_gloo_offers_a_loopback_address_to_another_host():
    places = [(0, hosts.ADDRESSES[0]), (1, hosts.ADDRESSES[0])]
    for output in start_in_namespaces(places, {"GLOO_SOCKET_IFNAME": "lo"}):
        assert "Gloo offers its peers a loopback address" in output, output
        assert "rank 0 has started" not in output


@pytest.mark.slow
def test_across_network_namespaces():
    places = [(0, hosts.ADDRESSES[0]), (1, hosts.ADDRESSES[0]), (1, "127.0.0.1")]
    outputs = start_in_namespaces(places, {"GLOO_SOCKET_IFNAME": "wire"})
    assert all("Not registered: rank 2 of 3" in outputs[rank] for rank in (0, 1))
    assert "this host's own, and the job has several hosts" in outputs[2]


@pytest.mark.parametrize("stray", [0, 1])
@on_ranks(3)
def test_a_stray_process_does_not_end_a_job_that_has_connected(rank, join, stray, port, tmp_path):
    lines = record_log()
    if rank == 2:
        eventually(lambda: len(list(tmp_path.glob("here-*"))) == 2)
        with ranks.in_a_child(True) as is_the_child:  # It cannot be freed, and is ended.
            if is_the_child:
                start("tcp", stray, 2, port, tmp_path, seconds=3)
    else:
        start("tcp", rank, 2, port, tmp_path)
    meet(tmp_path, rank, 3)
    if rank < 2:
        time.sleep(1.5)
        dist.all_reduce(total := torch.ones(1))
        assert total == 2 and (stray or not lines)


@pytest.mark.parametrize("is_patched", [False, True])
@on_ranks(2)
def test_a_device_mesh_that_starts_the_group(rank, join, is_patched, port, tmp_path):
    (own := tmp_path / f"host{rank}").mkdir()
    dist.configure(stall_after=1.5, report_dir=tmp_path / "reports", shm_dir=own)
    os.environ.update(
        RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
    )
    if is_patched:
        dist.patch()
    if rank == 1:
        [path] = eventually(lambda: list(tmp_path.glob("reports/*.json")))
        assert "Not registered: rank 1 of 2" in path.read_text()
    dist.init_device_mesh("cpu", (2,))
    [folder] = own.iterdir()
    assert "starting" not in folder.name and (folder / f"{rank}.table").exists()
    dist.barrier()


def test_ranks_whose_eager_start_failed_on_one_gpu():
    gpus = [RankGpus("node1", {uuid: 0}, ("default",)) for uuid in "aab"]
    present = [OWN._replace(rank=rank, gpus=each) for rank, each in enumerate(gpus)]
    assert detector.shared_gpus_among(present).suspects == (0, 1)
    assert detector.shared_gpus_among(present[1:]) is None


@on_ranks(3)
def test_a_stray_process_only_warns_a_job_whose_backend_has_yet_to_connect(rank, join, tmp_path):
    """As NCCL does, this backend starts without meeting its peers."""
    lines, reports, store = record_log(), [], ranks.tcp_store(rank, tmp_path)
    dist.configure(on_report=reports.append)

    class Lazy(dist.ProcessGroup):
        def getBackendName(self):  # Old torch crashes on a group that has no name.
            return "lazy"

    dist.Backend.register_backend("lazy", lambda _, r, n, __: Lazy(r, n), devices=["cpu"])
    if rank == 2:
        eventually(lambda: len(list(tmp_path.glob("here-*"))) == 2)
    dist.init_process_group("lazy", store=store, rank=min(rank, 1), world_size=2)
    meet(tmp_path, rank, 3)
    eventually(lambda: reports and lines)
    assert "registered as rank 1" in lines[0] and not reports[0]["is_fatal"]
    dist.destroy_process_group()


def start_twice(rank, join, folder):
    store = ranks.tcp_store(rank, folder)
    dist.configure(stall_after=2, fail_after=6)
    for late in (0, 1, 0, 1):
        options = {"rank": rank, "world_size": 2, "timeout": timedelta(seconds=15)}
        dist.init_process_group("gloo", store=store, **options)
        dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()
        time.sleep(0.5 * (rank == late))


def test_a_second_start_that_meets_the_first_ones_addresses(tmp_path):
    statuses, outputs = job.run(start_twice, str(tmp_path))
    text = "".join(outputs)
    assert 1 in statuses and "An earlier process group used this same store" in text, outputs
    assert "firewall" not in text and "Not registered" not in text


def test_the_advice_follows_what_the_ranks_records_show():
    def advice(*present, gone=()):
        return detector.absence_among(OWN._replace(size=2), present, 99, {}, gone).text

    first, second = (OWN._replace(rank=rank, network=f"node{rank}") for rank in range(2))
    looping = second._replace(offers_loopback=True)
    assert "firewall" in advice(first, second)
    assert "On rank 1, Gloo offers its peers a loopback address" in advice(first, looping)
    assert "loopback" not in advice(first, looping._replace(network=first.network))
    assert "failed or ended since: rank 1" in advice(first, gone=[1])
    assert "Not registered" not in advice(first, gone=[1])
