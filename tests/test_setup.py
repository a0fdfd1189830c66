"""`setup()` under each launcher, and under none."""

import os
import shutil
import socket
import subprocess
import sys
from datetime import timedelta
from unittest import mock

import pytest
import torch

import safecoll as dist
from safecoll._checks import session
from safecoll._coordination import launchers, setup
from tests.programs import run, torchrun
from tests.ranks import eventually, on_ranks

TORCHRUN = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "node1", "MASTER_PORT": "29500"}
SLURM = {"SLURM_PROCID": "5", "SLURM_NTASKS": "8", "SLURM_LOCALID": "1", "SLURM_JOB_ID": "77"}
FIRST_TASK = SLURM | {"SLURM_PROCID": "0", "SLURM_STEP_ID": "3", "SLURM_JOB_NODELIST": "node1"}
OPEN_MPI = {
    f"OMPI_COMM_WORLD_{name}": value
    for name, value in {"RANK": "3", "SIZE": "4", "LOCAL_RANK": "1", "LOCAL_SIZE": "2"}.items()
}
HYDRA = {"PMI_RANK": "3", "PMI_SIZE": "4", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}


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
        SLURM | {"SLURM_STEP_ID": "-6"},
        FIRST_TASK | {"SLURM_PTY_PORT": "40123"},
        FIRST_TASK
        | {"ENVIRONMENT": "BATCH", "SLURM_GTIDS": "0", "SLURM_STEP_TASKS_PER_NODE": "4(x2)"},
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
        (OPEN_MPI, "not MASTER_ADDR.*-x MASTER_ADDR=HOST"),
        (HYDRA, "not MASTER_ADDR.*-genv MASTER_ADDR HOST"),
        ({"PMI_RANK": "0"}, "PMI_SIZE is not"),
        ({"PMIX_RANK": "1"}, "PMIX_RANK is set, but nothing gives the job's size"),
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


@pytest.mark.parametrize("launcher", [OPEN_MPI, HYDRA])
@pytest.mark.parametrize("around", [{}, SLURM | {"SLURM_STEP_ID": "0"}, {"LOCAL_RANK": "0"}])
def test_an_mpi_launcher_comes_before_what_is_around_it(environment, launcher, around):
    environment(around | launcher | {"MASTER_ADDR": "node1", "MASTER_PORT": "1234"})
    places = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
    assert launchers.variables() == places | {"MASTER_ADDR": "node1", "MASTER_PORT": "1234"}


def test_the_mpi_variables_that_srun_sets_leave_it_to_slurm(environment):
    environment(FIRST_TASK | {"PMI_RANK": "0", "PMI_SIZE": "8", "PMIX_RANK": "0"})
    assert launchers.variables()["MASTER_ADDR"] == "node1"


@pytest.mark.skipif(sys.platform != "linux", reason="Slurm runs only on Linux")
@pytest.mark.parametrize(
    ("command", "is_a_rank"),
    [(["sh"], False), (["sh", "slurm_script"], False), (["sh", "train.sh"], True)],
)
def test_the_command_of_slurms_task_tells_a_shell_from_a_rank(
    environment, tmp_path, command, is_a_rank
):
    for name in ("slurm_script", "train.sh"):
        (tmp_path / name).write_text("read line")
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE) as task:
        inherited = {"SLURM_PTY_PORT": "40123", "ENVIRONMENT": "BATCH"}
        environment(FIRST_TASK | inherited | {"SLURM_TASK_PID": str(task.pid)})
        eventually(lambda: bool(launchers.variables()) == is_a_rank, 2)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["mpirun.openmpi --oversubscribe", "mpiexec.mpich"])
def test_under_a_real_mpi_launcher(launcher):
    if not shutil.which(launcher.split()[0]):
        pytest.skip("it is not installed")
    program = (
        "import safecoll as d; d.setup(); print(f'{d.is_main()} of {d.functional.all_reduce(1)}')"
    )
    as_root = dict.fromkeys(["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"], "1")
    output = run([*launcher.split(), "-n", "2", sys.executable, "-c", program], env=as_root)
    assert "True of 2" in output and "False of 2" in output


def test_the_local_rank_under_crays_launcher(environment):
    environment(TORCHRUN | {"PALS_RANKID": "1", "PALS_LOCAL_RANKID": " 3"})
    assert launchers.variables()["LOCAL_RANK"] == "3"
    environment(TORCHRUN | {"LOCAL_RANK": "0", "PALS_LOCAL_RANKID": "3"})
    assert launchers.variables()["LOCAL_RANK"] == "0"


def test_another_accelerator_gets_its_own_backend_and_device(environment, monkeypatch):
    xpu_double = mock.Mock(type="xpu", count=lambda: 4)
    environment(TORCHRUN | {"LOCAL_RANK": "3"})
    monkeypatch.setattr(setup.devices, "available_accelerator", lambda: xpu_double)
    monkeypatch.setitem(setup.c10d.Backend.default_device_backend_map, "xpu", "xccl")
    monkeypatch.setattr(setup.c10d, "is_backend_available", lambda name: True)
    monkeypatch.setattr(setup, "init_process_group", starting := mock.Mock())
    monkeypatch.setattr(setup, "exiting", mock.Mock())
    assert dist.setup() == torch.device("xpu", 3)
    assert starting.call_args.args == ("xccl",)
    xpu_double.set_device.assert_called_once_with(3)


@on_ranks(2)
def test_a_library_can_ask_whether_the_checks_run(join):
    assert not dist.is_watching()
    join(init=torch.distributed.init_process_group)
    assert not dist.is_watching()
    dist.watch()
    assert dist.is_watching()
    dist.destroy_process_group()
    assert not dist.is_watching()
