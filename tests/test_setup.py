"""`setup()` under each launcher, and under none."""

import os
import socket
from datetime import timedelta

import pytest
import torch

import safecoll as dist
from safecoll._checks.monitor import session
from safecoll._coordination import launchers
from tests.programs import torchrun
from tests.ranks import eventually, on_ranks

TORCHRUN = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "node1", "MASTER_PORT": "29500"}
SLURM = {"SLURM_PROCID": "5", "SLURM_NTASKS": "8", "SLURM_LOCALID": "1", "SLURM_JOB_ID": "77"}


@pytest.fixture
def environment(monkeypatch):
    def use(variables):
        monkeypatch.setattr(os, "environ", dict(variables))

    return use


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"MASTER_ADDR": "node1"},
        SLURM | {"ENVIRONMENT": "BATCH"},
        SLURM | {"SLURM_STEP_ID": "4294967290"},
    ],
)
def test_a_plain_process_starts_nothing(environment, variables):
    environment(variables)
    assert dist.setup() == dist.setup() == torch.device("cpu") and not dist.is_initialized()
    assert dist.is_main() and (dist.functional.get_rank(), dist.functional.get_world_size()) == (
        0,
        1,
    )


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        *(({k: v for k, v in TORCHRUN.items() if k != name}, f"not {name}") for name in TORCHRUN),
        ({"LOCAL_RANK": "0"}, "LOCAL_RANK is set, but not RANK or WORLD_SIZE"),
        (TORCHRUN | {"RANK": "2"}, "RANK is '2'.*below 2"),
        (TORCHRUN | {"MASTER_PORT": "http"}, "MASTER_PORT is 'http'"),
        (SLURM, "not SLURM_JOB_NODELIST or MASTER_ADDR"),
        ({"SLURM_PROCID": "0"}, "SLURM_NTASKS is not"),
    ],
)
def test_a_half_set_environment_names_what_is_missing(environment, variables, words):
    environment(variables)
    with pytest.raises(RuntimeError, match=words):
        dist.setup()
    assert os.environ == variables and not dist.is_initialized()


@pytest.mark.parametrize(
    ("hosts", "first"),
    [("gpu[07-09,12],cpu3", "gpu07"), ("a1,b[2-3]", "a1"), ("r[1,2]n[03-04]", "r1n03")],
)
def test_slurms_first_host_serves(environment, hosts, first):
    environment(SLURM | {"SLURM_JOB_NODELIST": hosts, "SLURM_STEP_ID": "0", "ENVIRONMENT": "BATCH"})
    found = launchers.variables()
    assert [found[name] for name in ("MASTER_ADDR", "RANK", "WORLD_SIZE", "LOCAL_RANK")] == [
        first,
        "5",
        "8",
        "1",
    ]


@on_ranks(2)
def test_under_slurm(rank, join, tmp_path):
    if rank == 0:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            (tmp_path / f"port-{probe.getsockname()[1]}").touch()
    [path] = eventually(lambda: list(tmp_path.glob("port-*")))
    os.environ.update(SLURM_PROCID=f" {rank}", SLURM_NTASKS="2", SLURM_JOB_NODELIST="127.0.0.1")
    os.environ["MASTER_PORT"] = path.name[5:]
    dist.configure(shm_dir=tmp_path)
    assert dist.setup(timeout=timedelta(seconds=30)) == dist.setup() == torch.device("cpu")
    assert session.current and dist.is_main() == (rank == 0)
    assert dist.functional.all_reduce(1) == dist.functional.get_world_size() == 2


@pytest.mark.slow
def test_under_torchrun_the_group_is_destroyed_at_exit():
    output = torchrun("""
        import atexit, torch, safecoll as dist
        atexit.register(lambda: print(f"at exit: {dist.is_initialized()}", flush=True))
        dist.all_reduce(total := torch.ones(1, device=dist.setup()))
        assert total == 2
    """)
    assert output.count("at exit: False") == 2 and "safecoll" not in output
