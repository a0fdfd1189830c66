import os
import re
import sys

import pytest

from safecoll._cli import main
from safecoll._cli.hazards import HAZARDS
from safecoll._core.settings import PARSERS
from tests.programs import ROOT, TORCHRUN, python, run, torchrun

ALL_RIGHT = rf"plain torch \d of {len(HAZARDS)}, safecoll {len(HAZARDS)} of"


@pytest.mark.slow
def test_selftest_starts_its_own_ranks_and_survives_crashes():
    output = run([sys.executable, "-m", "safecoll", "selftest"], env={"SAFECOLL_NCCL": "direct"})
    assert re.search(ALL_RIGHT, output)
    assert "Path: through torch, because NCCL does not carry this group's cpu tensors." in output
    assert re.search(r"to 0-dim.*WRONG crash \(SIG\w+\) +ok +2", output)


@pytest.mark.slow
def test_selftest_uses_the_ranks_of_torchrun():
    output = run([*TORCHRUN, "--nproc-per-node=3", "-m", "safecoll", "selftest"])
    assert output.count(", 3 ranks") == len(re.findall(ALL_RIGHT, output)) == 1


@pytest.mark.slow
def test_selftest_fails_when_safecoll_is_wrong(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import safecoll, torch\n"
        "from safecoll._cli import hazards\n"
        "safecoll.all_reduce = torch.distributed.all_reduce\n"
        "del hazards.HAZARDS[2:]\n"
    )
    path = {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    command = [sys.executable, "-m", "safecoll", "selftest"]
    assert "safecoll 1 of 2" in run(command, status=1, env=path)


@pytest.mark.slow
def test_the_example_trains():
    output = run([*TORCHRUN, "--nproc-per-node=2", ROOT / "docs" / "train.py"])
    losses = [float(loss) for loss in re.findall(r"mean loss ([\d.]+)", output)]
    assert losses[-1] < losses[0] / 10
    assert "replicas agree" in output


@pytest.mark.slow
def test_a_program_ends_cleanly_with_transfers_still_open():
    output = torchrun("""
        import time, torch, safecoll as dist
        dist.init_process_group("gloo")
        never_sent = dist.irecv(torch.zeros(1), 1 - dist.get_rank(), tag=9)
        assert not never_sent.is_completed()
        dist.all_reduce(torch.ones(2, 2).t(), async_op=True).wait()
        if dist.get_rank():
            dist.isend(torch.full((2,), 7), 0)
        else:
            time.sleep(1)
            dist.recv(got := torch.zeros(2, dtype=torch.int64), 1)
            print("got", got.tolist())
    """)
    assert "got [7, 7]" in output


def test_the_help_of_run_explains_each_flag(capsys):
    with pytest.raises(SystemExit):
        main(["run", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    for name in PARSERS:
        assert re.search(rf"--{name.replace('_', '-')} VALUE \w+\W+\w+\W+\w+", text), name


def test_audit_is_a_flag_that_needs_no_value():
    printing = ["sh", "-c", "echo audit=$SAFECOLL_AUDIT"]
    assert "audit=True" in run([sys.executable, "-m", "safecoll", "run", "--audit", *printing])


def test_an_unknown_variable_gets_one_warning_with_the_nearest_name():
    variables = {"SAFECOLL_STAL_AFTER": "5", "safecoll_checks": "off", "SAFECOLL_AUDIT": "0"}
    lines = python("import safecoll; safecoll.configure(checks='warn')", env=variables)
    assert re.findall(r"variable (\w+) is not a setting.* mean (\w+)\?", lines) == [
        ("SAFECOLL_STAL_AFTER", "SAFECOLL_STALL_AFTER"),
        ("safecoll_checks", "SAFECOLL_CHECKS"),
    ]


def test_settings_come_from_the_environment_and_name_their_valid_values():
    import safecoll

    with pytest.raises(ValueError, match="sync_device is 'maybe'; use one of 1, true, on"):
        safecoll.configure(sync_device="maybe")
    source = "import safecoll._core.settings as c; assert c.settings.sync_device is False"
    python(source, env={"SAFECOLL_SYNC_DEVICE": "Off"})
