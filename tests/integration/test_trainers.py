"""Unmodified jobs on the real packages, with and without `safecoll run`."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
import torch

from tests.programs import TORCHRUN, run

JOBS = Path(__file__).with_name("jobs.py")
TORCH_PARTS = "ddp ddp_static_graph ddp_join ddp_comm_hook zero_optimizer dtensor"
if torch.__version__ >= "2.6":  # Earlier, FSDP2 needs a GPU.
    TORCH_PARTS += " fsdp2_with_checkpoint async_save pipelining"


def launch(folder, names, patched, flags=(), restarts=0, **options):
    folder.mkdir()
    prefix = [sys.executable, "-m", "safecoll", "run", *flags] if patched else []
    command = [*prefix, *TORCHRUN, "--nproc-per-node=2", f"--max-restarts={restarts}"]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])  # For ninja.
    variables = {"HF_HUB_OFFLINE": "1", "DS_ACCELERATOR": "cpu", "PATH": path}
    output = run([*command, JOBS, folder, *names.split()], env=variables, **options)
    return output, {path.stem: json.loads(path.read_text()) for path in folder.glob("*-[01].json")}


def warnings_in(output):
    return set(re.findall(r"\w*Warning: .{0,40}", re.sub(r"[\d/]\S*", "", output)))


@pytest.mark.parametrize(
    "names",
    [
        f"{TORCH_PARTS} torchmetrics",
        "lightning_trainer",
        "fabric",
        "accelerate",
        "transformers_trainer",
        "deepspeed_zero_2 deepspeed_zero_3",
    ],
    ids=lambda names: names.split()[0],
)
def test_results_are_bit_identical_and_no_warning_is_added(tmp_path, names):
    plain_output, plain = launch(tmp_path / "plain", names, patched=False)
    safe_output, safe = launch(tmp_path / "safe", names, patched=True)
    flags = "--replicas-every", "1", "--trace-nans", "--audit"
    watched_output, watched = launch(tmp_path / "watched", names, patched=True, flags=flags)
    assert watched == safe
    assert "audit: rank 0 found no line" in watched_output
    # DeepSpeed's parameters are sharded, and the setting is told so.
    watched_output, told = re.subn("safecoll: replicas_every is set, but no.*", "", watched_output)
    assert bool(told) == ("deepspeed" in names)
    safe_output += watched_output
    assert len(plain) == 2 * len(names.split())
    assert {job.pop("module").split(".")[0] for job in plain.values()} == {"torch"}
    assert {job.pop("module").split(".")[0] for job in safe.values()} == {"safecoll"}
    assert all(
        job["parameters"] and (job["metrics"] or "join" in name) for name, job in plain.items()
    )
    assert safe == plain  # JSON keeps every bit of a float.
    assert warnings_in(safe_output) <= warnings_in(plain_output)
    assert not re.search("safecoll[.:] ?[A-Za-z]", safe_output)


def test_an_elastic_restart_gives_plain_torchs_results_and_no_false_alarm(tmp_path):
    _, plain = launch(tmp_path / "plain", "elastic", patched=False, restarts=1)
    output, safe = launch(tmp_path / "safe", "elastic", patched=True, restarts=1)
    assert len(plain) == 2 and all(job.pop("module") for job in [*plain.values(), *safe.values()])
    assert safe == plain
    assert not re.search("ranks disagree|have been waiting|could not", output)


def test_fabric_reduces_a_column_rightly_only_under_safecoll_and_the_audit_says_so(tmp_path):
    right = [[0, 4, 8], [[0, 1], [4, 3], [8, 5]]]
    for patched in (False, True):
        output, results = launch(tmp_path / str(patched), "fabric_column", patched, ["--audit"])
        assert output.count("plain torch gives wrong values\n  all_reduce") == patched
        assert [job["metrics"] == right for job in results.values()] == [patched] * 2


@pytest.mark.parametrize("job", ["transformers_stopping_early", "transformers_with_fewer_batches"])
def test_a_transformers_rank_that_leaves_the_loop_is_named(tmp_path, job):
    output, _ = launch(tmp_path / "safe", job, patched=True, status=1)
    assert "MismatchError: ranks disagree" in output and "SIGABRT" not in output
    for rank in (0, 1):
        assert re.search(rf"rank {rank} +\w+ .*jobs.py:\d+ in transformers_trainer, via ", output)


def test_accelerate_launch_is_patched(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import torch; print('all_reduce is from', torch.distributed.all_reduce.__module__)"
    )
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--cpu", script]
    assert "all_reduce is from safecoll" in run(
        [sys.executable, "-m", "safecoll", "run", *launcher]
    )


def test_planted_faults_get_the_right_suspect_and_no_wrong_cause():
    command = [sys.executable, "-m", "tests.integration.planted", "skipped module|early stop"]
    output = run(command, timeout=600)
    totals = json.loads(output.splitlines()[-1])
    assert totals["culprit among the suspects"] == totals["jobs"] == 9, output
    assert not totals["cause wrong"] and totals["silent without a fault"] == 5, output
