"""What is done with a report: `fail_after`, `on_report`, `report_dir` and `safecoll status`."""

import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch.distributed as torch_dist
from torch import ones

import safecoll as dist
from safecoll._coordination import meeting
from tests import job, programs
from tests.ranks import eventually, on_ranks, record_log

STORED = Path(__file__).with_name("report-format-1.json")


def mismatch(rank):
    with pytest.raises(dist.MismatchError) as caught:
        dist.all_reduce(ones(1 + (rank == 1)))
    return caught.value


def types_in(value):
    if isinstance(value, dict):
        return {key: types_in(each) for key, each in value.items()}
    return [types_in(value[0])] if isinstance(value, list) else type(value)


@pytest.mark.parametrize("hosts", [1, 3])
@on_ranks(3)
def test_the_error_the_callback_and_the_one_file_hold_the_same(rank, join, tmp_path, hosts):
    seen, folder = [], tmp_path / "new" / "rapports é %s"
    dist.configure(on_report=seen.append, report_dir=folder, checks="strict")
    join(hosts=hosts)
    dist.barrier(name="before")
    error = mismatch(rank)
    [path] = folder.glob("*.json")
    report = json.loads(path.read_text())
    assert eventually(lambda: seen) == [report] == [error.report]
    assert types_in(report) == types_in(json.loads(STORED.read_text()))
    assert (report["format"], report["kind"], report["suspects"]) == (1, "mismatch", [1])
    assert report["text"] == str(error)
    own = report["ranks"][rank]
    assert (own["rank"], own["pid"]) == (rank, os.getpid())
    assert [call.split()[0] for call in own["last_calls"]] == ["barrier", "all_reduce"]
    assert any("in mismatch" in line for line in own["stack"])
    dist.destroy_process_group()


@on_ranks(2)
def test_a_helpers_mismatch_is_a_report_too(rank, join, tmp_path):
    dist.configure(report_dir=tmp_path)
    join()
    with pytest.raises(dist.MismatchError) as caught:
        dist.functional.all_reduce({f"loss{rank}": 1.0})
    [path] = tmp_path.glob("*.json")
    assert json.loads(path.read_text()) == caught.value.report


CALLBACKS = {
    "raises": lambda report: 1 / 0,
    "exits": lambda report: sys.exit(3),
    "hangs": lambda report: threading.Event().wait(),
    "changes it": dict.clear,
    "is missing": "no.such.module:function",
}


@pytest.mark.parametrize("callback", CALLBACKS)
@on_ranks(2)
def test_a_bad_callback_harms_nothing(rank, join, callback):
    lines = record_log()
    dist.configure(on_report=CALLBACKS[callback])
    join()
    assert mismatch(rank).report["kind"] == "mismatch"
    dist.destroy_process_group()
    assert len(lines) == (callback not in ("hangs", "changes it"))


@on_ranks(2)
def test_a_folder_that_cannot_be_written_gets_one_warning(rank, join, tmp_path):
    (tmp_path / "file").touch()
    lines = record_log()
    dist.configure(report_dir=tmp_path / "file" / "reports")
    join()
    side = dist.new_group()
    mismatch(rank)
    with pytest.raises(dist.MismatchError):
        dist.all_reduce(ones(1 + rank), group=side)
    assert len(lines) == 1 and "reports cannot be saved in" in lines[0]


@on_ranks(3)
def test_fail_after_raises_on_every_rank(rank, join):
    seen = []
    dist.configure(fail_after=0.8, on_report=seen.append)
    join()
    side = dist.new_group()
    for _ in range(4):  # Slow, but never for long enough.
        time.sleep(0.3 * (rank == 1))
        dist.barrier()
    if rank == 1:
        eventually(lambda: seen)
        time.sleep(0.3)
    with pytest.raises(dist.StallError, match=r"longer than fail_after \(0.8 s\)") as caught:
        dist.barrier(side if rank == 1 else None)
    assert (caught.value.report["kind"], caught.value.report["suspects"]) == ("stall", [1])


def one_rank_is_stuck(rank, join, how):
    dist.configure(fail_after=1)
    join()
    dist.barrier()
    if rank == 1:
        {
            "sleeps": lambda: time.sleep(60),
            "holds the GIL": lambda: ctypes.PyDLL(None).sleep(60),
            "is stopped": lambda: os.kill(os.getpid(), signal.SIGSTOP),
        }[how]()
    (torch_dist if rank else dist).barrier()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["sleeps", "holds the GIL", "is stopped"])
def test_fail_after_ends_the_stuck_rank_too(how):
    statuses, outputs = job.run(one_rank_is_stuck, how, ranks=3, seconds=20)
    assert statuses == [1, 1 if how == "sleeps" else -signal.SIGKILL, 1]
    for output in outputs if how == "sleeps" else outputs[::2]:
        assert output.count("safecoll.StallError: ranks have been waiting") == 1


def status(folder, *flags):
    return programs.run(
        [sys.executable, "-m", "safecoll", "status", *flags], env={"SAFECOLL_SHM_DIR": str(folder)}
    )


@on_ranks(3)
def test_status_puts_a_frozen_laggard_first(rank, join, tmp_path):
    join(shm_dir=tmp_path)
    pids = dist.functional.all_gather(ones(1).int() * os.getpid()).view(-1).tolist()
    if rank == 2:
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGSTOP)
    handle = dist.all_reduce(ones(2), async_op=True)
    if rank == 0:
        try:
            time.sleep(1)
            text, [found] = status(tmp_path), json.loads(status(tmp_path, "--json"))["jobs"]
        finally:
            os.kill(pids[2], signal.SIGCONT)
        rows = [(r["rank"], r["pid"], r["state"], r["behind"]) for r in found["ranks"]]
        assert rows == [
            (2, pids[2], "frozen", 1),
            (0, pids[0], "running", 0),
            (1, pids[1], "waiting", 0),
        ]
        assert found["ranks"][2]["call"] == "all_reduce float32[2] SUM on the default group"
        assert "test_acting.py" in found["ranks"][2]["line"]
        assert "test_acting.py" in found["ranks"][0]["call_line"]
        assert text.splitlines()[2].split()[:3] == ["2", socket.gethostname(), str(pids[2])]
    handle.wait()


def test_status_says_when_there_is_no_job(tmp_path):
    assert "No job" in status(tmp_path / "missing")
    assert json.loads(status(tmp_path, "--json")) == {"jobs": []}


@pytest.mark.slow
def test_run_passes_the_settings_on(tmp_path):
    flags = ["--fail-after", " 90 ", "--checks", "Debug", "--report-dir", tmp_path]
    show = "from safecoll._core.settings import settings as s\n"
    show += "print(s.fail_after, s.checks, s.report_dir)"
    command = [sys.executable, "-m", "safecoll", "run"]
    assert programs.run([*command, *flags, sys.executable, "-c", show]).endswith(
        f"90.0 debug {tmp_path}\n"
    )
    assert "use one of on, warn, strict, debug, off" in programs.run(
        [*command, "--checks=x", "ls"], status=2
    )


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ({"fail_after": -1}, "above 0, or off"),
        ({"fail_after": True}, "above 0"),
        ({"on_report": 3}, "use a function"),
        ({"report_dir": 3}, "path of a folder"),
    ],
)
def test_a_bad_setting_names_the_valid_ones(setting, words):
    with pytest.raises(ValueError, match=words):
        dist.configure(**setting)


@pytest.mark.slow
@pytest.mark.parametrize("wait", ["barrier", "run_on_main"])
@on_ranks(2)
def test_the_time_that_a_whole_job_is_suspended_is_no_stall(rank, join, wait):
    lines = record_log()
    join()
    pids = " ".join(map(str, dist.functional.all_gather_object(os.getpid())))
    dist.configure(stall_after=4, fail_after=4)
    meeting._SILENCE_SECONDS = 4

    def work():
        subprocess.run(f"sleep 0.5; kill -STOP {pids}; sleep 5; kill -CONT {pids}", shell=True)
        time.sleep(0.7)

    if wait == "run_on_main":
        dist.run_on_main(work)
    elif rank:
        work()
    dist.barrier()
    assert not lines
